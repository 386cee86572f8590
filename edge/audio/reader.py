"""Reading of an audio file or pipe as a stream of mono float32 blocks."""

import itertools
import math
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from edge.audio.containers import iter_file_segments
from edge.audio.decoder import open_decoder, open_track_decoder
from edge.audio.dsp import Resampler, downmix_blocks, rechunk_blocks
from edge.audio.events import (
    BLOCK_FRAMES,
    DecodeGap,
    Pause,
    PcmBlock,
    TrackDecoder,
    UnreadableSegmentError,
    UnsupportedFormatError,
)
from edge.audio.ffmpeg import MAX_PAUSE_SECONDS
from edge.audio.multitrack import mix_tracks
from edge.audio.source import UNBOUNDED, ByteSource, FileSegment
from edge.errors import IncompleteError, InputError
from models_onnx.arrays import Floats

SAMPLE_RATES = range(4000, 384001)
MAX_MIXED_TRACKS = 32
_MAX_REPORTED_GAPS = 10


class AudioReader:
    """A single-use iterable of mono blocks at `sample_rate`. `read_audio` describes the parameters.

    The constructor decodes the first block, so that unusable input raises `InputError` at once.
    If `stream` is given, it is read, and `path` only names it. An input that states a duration
    above `max_seconds` is not scanned for its peak, so that the caller can refuse it quickly.
    """

    def __init__(
        self,
        path: Path | None,
        sample_rate: int,
        channel: int | None,
        default_channel: int,
        track: int | None = None,
        *,
        stream: BinaryIO | None = None,
        max_seconds: float = math.inf,
    ) -> None:
        self.name = "standard input" if path is None else str(path)
        # The estimated duration, or None if the input does not state it.
        self.duration_seconds: float | None = None
        # The channel that is read, counted from 1, or 0 for a downmix.
        self.channel = channel or 0
        self.gaps: list[DecodeGap] = []
        # Messages for the user, such as skipped tracks. The list is complete after the last block.
        self.warnings: list[str] = []
        self._path, self._sample_rate, self._track = path, sample_rate, track
        self._stream, self._max_seconds = stream, max_seconds
        self._default_channel = default_channel if channel is None else 0
        self._is_channel_resolved = False
        self._track_delays: dict[TrackDecoder, float] = {}
        self._peak = 1.0
        blocks = _iterate_in_thread(self._read_blocks())
        self._blocks = itertools.chain([next(blocks)], blocks)

    def __iter__(self) -> Iterator[Floats]:
        yield from self._blocks
        if error := self.get_gap_error():
            raise error

    def iter_available_blocks(self) -> Iterator[Floats]:
        """Yield the blocks without raising `IncompleteError`. The caller reports the gaps."""
        return self._blocks

    def get_gap_error(self, before_seconds: float = math.inf) -> IncompleteError | None:
        """Return an error that lists the gaps found so far in the first `before` seconds."""
        gaps = sorted(
            (gap for gap in self.gaps if gap.start_seconds < before_seconds),
            key=lambda gap: gap.start_seconds,
        )
        # Damage to a container appears in each of its tracks.
        descriptions = list(dict.fromkeys(map(str, gaps)))
        if not descriptions:
            return None
        spans = ", ".join(descriptions[:_MAX_REPORTED_GAPS])
        if (omitted_count := len(descriptions) - _MAX_REPORTED_GAPS) > 0:
            spans += f", and {omitted_count} more spans"
        return IncompleteError(
            f"{self.name} is truncated or damaged, and lacks {spans}",
            hint="copy or export it again; `record` and `models roundtrip` keep all the rest",
        )

    def _read_blocks(self) -> Iterator[Floats]:
        try:
            with self._open_input() as file:
                source = ByteSource(file)
                if not source.read_at(0, 1):
                    raise InputError(
                        f"{self.name} is empty", hint="check the program that produced it"
                    )
                if file.seekable():
                    self._scan_duration_and_peak(source)
                yield from self._convert_blocks(self._decode_segments(source))
        except OSError as error:
            raise InputError(
                f"cannot read {self.name}: {error.strerror}",
                hint="check the path and its permissions",
            ) from error
        except UnreadableSegmentError as error:
            damaged = "" if isinstance(error, UnsupportedFormatError) else "is damaged, or "
            raise InputError(
                f"{self.name} {damaged}is not audio in a supported format ({error})",
                hint="convert it to a format such as WAV, FLAC, MP3, M4A, Ogg, WebM or MP4; "
                "headerless audio, such as .ulaw or .raw, must be converted first",
            ) from error

    def _open_input(self) -> AbstractContextManager[BinaryIO]:
        if self._stream is not None:
            return nullcontext(self._stream)
        if self._path is not None:
            return self._path.open("rb", buffering=0)
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("standard input is a terminal", hint="pipe audio in, or name a file")
        # Python aborts at exit if a thread is still blocked inside the buffered reader.
        return nullcontext(getattr(sys.stdin.buffer, "raw", sys.stdin.buffer))

    def _scan_duration_and_peak(self, source: ByteSource) -> None:
        """Estimate the duration, and find the peak of any floating-point samples."""
        durations = []
        for segment in iter_file_segments(source):
            with suppress(UnreadableSegmentError):
                decoders = self._open_decoders(segment).values()
                durations.append(_get_longest_duration(decoders))
                if sum(filter(None, durations)) > self._max_seconds:
                    continue
                for decoder in decoders:
                    for event in decoder.iter_events() if decoder.is_float else ():
                        if isinstance(event, PcmBlock):
                            self._update_peak(event.channels)
        self.duration_seconds = None if None in durations else sum(filter(None, durations))

    def _open_decoders(self, segment: FileSegment) -> dict[int, TrackDecoder]:
        """Return a decoder for each selected track of `segment`, by track number."""
        first_decoder = open_decoder(segment)
        is_decodable = dict(enumerate(first_decoder.decodable_tracks, start=1))
        numbers = [number for number in is_decodable if is_decodable[number]]
        if self._track is not None:
            if self._track not in numbers:
                problem = (
                    f"track {self._track} of {self.name} is in a codec that FFmpeg cannot decode"
                    if self._track in is_decodable
                    else f"{self.name} has no audio track {self._track}: it has {len(is_decodable)}"
                )
                raise InputError(
                    problem, hint=f"select one of the tracks {numbers}, or none to mix them"
                )
            numbers = [self._track]
        elif len(numbers) > MAX_MIXED_TRACKS:
            raise InputError(
                f"{self.name} has {len(numbers)} audio tracks; "
                f"at most {MAX_MIXED_TRACKS} can be mixed",
                hint="select one with --track",
            )
        else:
            for number in sorted(is_decodable.keys() - numbers):
                self._warn_of_skipped_track(number, "FFmpeg has no decoder for its codec")
        if len(is_decodable) == 1:
            return {1: first_decoder}
        return {number: open_track_decoder(segment, number - 1) for number in numbers}

    def _warn_of_skipped_track(self, number: int, reason: str) -> None:
        message = f"skipped audio track {number} of {self.name}: {reason}"
        if message not in self.warnings:
            self.warnings.append(message)

    def _decode_segments(self, source: ByteSource) -> Iterator[PcmBlock]:
        """Yield the samples of each of the concatenated files in `source`."""
        elapsed_seconds, has_opened = 0.0, False
        for segment in iter_file_segments(source):
            try:
                decoders = self._open_decoders(segment)
            except UnreadableSegmentError:
                if not has_opened:
                    raise
                self.gaps.append(DecodeGap(elapsed_seconds))
                continue
            if not has_opened and self.duration_seconds is None and source.size != UNBOUNDED:
                self.duration_seconds = _get_longest_duration(decoders.values())
            has_opened = True
            self._track_delays.clear()
            if len(decoders) == 1:
                (decoder,) = decoders.values()
                blocks = self._fill_gaps(decoder, elapsed_seconds)
            else:
                blocks = self._mix_decoders(decoders, elapsed_seconds)
            for block in blocks:
                elapsed_seconds += block.channels.shape[1] / block.sample_rate
                yield block
        if not has_opened:
            raise UnreadableSegmentError("it contains only zeros or tags")

    def _fill_gaps(self, decoder: TrackDecoder, start_seconds: float) -> Iterator[PcmBlock]:
        """Yield the decoder's samples, with silence for gaps and pauses, and record the gaps."""
        last_block = None
        for event in decoder.iter_events():
            if isinstance(event, PcmBlock):
                yield (last_block := event)
                continue
            # `_mix_decoders` sets the delay once it has seen the first block of each track.
            offset = start_seconds + self._track_delays.get(decoder, 0)
            if isinstance(event, Pause):
                silent_seconds = event.duration_seconds if event.is_filled else 0
                if not event.is_filled:
                    self.warnings.append(
                        f"omitted a pause of {event.duration_seconds:.0f} s at "
                        f"{offset + event.start_seconds:.2f} s of {self.name}: "
                        f"the limit is {MAX_PAUSE_SECONDS} s"
                    )
            else:
                silent_seconds = (event.duration_seconds or 0) if event.is_filled else 0
                self.gaps.append(replace(event, start_seconds=offset + event.start_seconds))
            if last_block:
                yield from _generate_silence(last_block, silent_seconds)

    def _mix_decoders(
        self, decoders: dict[int, TrackDecoder], start_seconds: float
    ) -> Iterator[PcmBlock]:
        """Yield the mono mix of several tracks, aligned by the timestamps of their first blocks."""
        max_delay = (_get_longest_duration(decoders.values()) or 0) + MAX_PAUSE_SECONDS
        tracks = []
        for number, decoder in decoders.items():
            blocks = self._fill_gaps(decoder, start_seconds)
            if (first_block := next(blocks, None)) is None:
                self._warn_of_skipped_track(number, "it contains no decodable samples")
            else:
                tracks.append((decoder, first_block, blocks))
        if not tracks:
            return
        self._resolve_channel(max(len(first_block.channels) for _, first_block, _ in tracks))
        origin = min(decoder.start_seconds for decoder, _, _ in tracks)
        mono_tracks = []
        for decoder, first_block, blocks in tracks:
            delay = decoder.start_seconds - origin
            # A start far beyond the end of every track is a wrong timestamp.
            self._track_delays[decoder] = delay = delay if delay <= max_delay else 0
            delayed = itertools.chain(_generate_silence(first_block, delay), [first_block], blocks)
            mono_tracks.append(self._downmix_and_resample(delayed, is_one_of_several=True))
        for samples in mix_tracks(mono_tracks, self._sample_rate):
            yield PcmBlock(self._sample_rate, samples[None])

    def _convert_blocks(self, blocks: Iterable[PcmBlock]) -> Iterator[Floats]:
        """Yield mono blocks at the output rate, or raise `InputError` if there are no samples."""
        is_empty = True
        for samples in self._downmix_and_resample(blocks):
            is_empty = False
            yield samples.clip(-1, 1)
        if is_empty:
            cause = "is truncated or damaged" if self.gaps else "is empty"
            raise InputError(
                f"{self.name} {cause}: it holds no samples", hint="record or export it again"
            )

    def _downmix_and_resample(
        self, blocks: Iterable[PcmBlock], is_one_of_several: bool = False
    ) -> Iterator[Floats]:
        """Yield non-empty mono blocks at the output rate. The input format may change midway."""
        mono, has_output = None, False
        runs = itertools.groupby(
            blocks, lambda block: (block.sample_rate, len(block.channels), block.is_float)
        )
        for (input_rate, channel_count, is_float), run in runs:
            if input_rate not in SAMPLE_RATES:
                raise InputError(
                    f"{self.name} has a sample rate of {input_rate} Hz",
                    hint=f"resample it to between {SAMPLE_RATES[0]} and {SAMPLE_RATES[-1]} Hz",
                )
            self._resolve_channel(channel_count)
            # A mono segment or a track that lacks the selected channel is kept whole.
            if channel_count > 1 and not is_one_of_several:
                self._require_channel(channel_count)
            has_channel = 0 < self.channel <= channel_count
            selection = slice(self.channel - 1, self.channel) if has_channel else slice(None)
            arrays: Iterable[Floats] = (block.channels[selection] for block in run)
            if is_float:
                arrays = (
                    step / self._update_peak(step) for step in rechunk_blocks(arrays, BLOCK_FRAMES)
                )
            resampler = Resampler(input_rate, self._sample_rate)
            for mono in downmix_blocks(arrays, input_rate):
                if len(samples := resampler.push_samples(mono)):
                    has_output = True
                    yield samples
            if len(samples := resampler.flush_samples()):
                has_output = True
                yield samples
        if mono is not None and not has_output:
            # The input is shorter than half a sample at the output rate.
            yield mono.mean(keepdims=True)

    def _resolve_channel(self, channel_count: int) -> None:
        """Choose the channel to read, once, from the channel count at the start of the input."""
        if not self._is_channel_resolved:
            self._is_channel_resolved = True
            if channel_count > 1 and 0 < self._default_channel <= channel_count:
                self.channel = self._default_channel
            self._require_channel(channel_count)

    def _require_channel(self, channel_count: int) -> None:
        if not 0 <= self.channel <= channel_count:
            raise InputError(
                f"{self.name} has no channel {self.channel}: it has {channel_count}",
                hint="count channels from 1, or select none to mix them",
            )

    def _update_peak(self, channels: Floats) -> np.float32:
        """Return the largest magnitude seen so far, including `channels`, and at least 1."""
        peak = float(np.abs(channels).max())
        if not math.isfinite(peak):
            raise InputError(
                f"{self.name} holds samples that are NaN or infinite", hint="export the audio again"
            )
        self._peak = max(self._peak, peak)
        return np.float32(self._peak)


def _get_longest_duration(decoders: Iterable[TrackDecoder]) -> float | None:
    return max(
        (decoder.duration_seconds for decoder in decoders if decoder.duration_seconds is not None),
        default=None,
    )


def _generate_silence(template: PcmBlock, seconds: float) -> Iterator[PcmBlock]:
    """Yield `seconds` of silence with the sample rate and channel count of `template`."""
    for remaining in range(round(seconds * template.sample_rate), 0, -BLOCK_FRAMES):
        shape = (len(template.channels), min(remaining, BLOCK_FRAMES))
        yield replace(template, channels=np.zeros(shape, np.float32))


def _iterate_in_thread(blocks: Iterator[Floats]) -> Iterator[Floats]:
    """Advance `blocks` on a background thread.

    FFmpeg calls back into Python to read, and on the main thread would swallow KeyboardInterrupt.
    """

    def read_next_block(result: Future[Floats | None]) -> None:
        try:
            result.set_result(next(blocks, None))
        except Exception as error:
            result.set_exception(error)

    while True:
        result: Future[Floats | None] = Future()
        # A thread pool joins its threads at exit, which a stalled pipe would block forever.
        thread = threading.Thread(
            target=read_next_block, args=(result,), name="decoder", daemon=True
        )
        try:
            thread.start()
            block = result.result()
        except KeyboardInterrupt:
            # Python aborts if it exits while this thread is inside a C++ library.
            if thread.is_alive():
                thread.join(1)
            raise
        if block is None:
            return
        yield block
