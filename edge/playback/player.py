"""Decoding of recovered codes to audio, with the receptive field of each lost frame muted."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from edge.bundle.records import AUDIO_SLOTS_PER_BLOCK, make_malformed_error
from edge.errors import InputError
from edge.playback.accumulator import ResultAccumulator
from edge.playback.blocks import (
    StoredBlock,
    check_output_length,
    iter_stored_blocks,
    read_duration_seconds,
)
from edge.playback.decoder import DecodedBlock, decode_blocks
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.playback.result import Findings, Span, merge_spans
from edge.playback.time_format import format_duration
from models_onnx.arrays import Floats, Ints
from models_onnx.codecs.gains import GainRemover, slice_gains
from models_onnx.codecs.parallel import create_fastest_decoder
from models_onnx.codecs.runtime import Codec

# Lost frames are replaced by zero codes, at most this many at a time.
_FILLER_CHUNK_FRAMES = 500
# Short output chunks keep progress displays and the response to Ctrl-C prompt.
_MAX_CHUNK_SAMPLES = 1 << 14
# The format's sample counts are below this.
_MAX_SAMPLE_COUNT = 2**48

# Its arguments are chunks of samples and their sample rate.
AudioFilter = Callable[[Iterable[Floats], int], Iterable[Floats]]


class ConcealingDecoder:
    """Decodes blocks to samples from `start_sample` on. Blocks must start by `first_frame`.

    Each sample either equals that of decoding the whole recording, or is muted because it lies in
    the receptive field of a lost frame.
    """

    def __init__(self, codec: Codec, is_normalized: bool, start_sample: int) -> None:
        self._gain_remover = GainRemover(codec.info.hop, is_normalized)
        self._codec_info, self._start_sample = codec.info, start_sample
        # The graph of a built-in codec runs on one core, and other graphs already use all cores.
        self._decoder = create_fastest_decoder(codec)
        self.receptive_field_samples = codec.info.reach_frames * codec.info.hop
        # A sample is final once the codes reach this far past it.
        self.latency_samples = self._decoder.chunk_frames * codec.info.hop + max(
            self.receptive_field_samples, self._decoder.delay_rows
        )
        # Aligning with the decoder's chunks gives the same rounding as in a whole playback.
        min_frame = max(start_sample - self.receptive_field_samples, 0) // codec.info.hop
        self.first_frame = min_frame - min_frame % self._decoder.chunk_frames
        self._next_frame, self._next_sample = self.first_frame, self.first_frame * codec.info.hop
        self._pending_samples: Floats = np.empty(0, np.float32)
        self._muted_spans: list[Span] = []
        self._end_frame = self.first_frame
        self._total_samples = math.inf

    def decode_block(self, block: DecodedBlock) -> Iterator[Floats]:
        """Add `block`, and yield finished samples. Nothing is yielded before the first codes."""
        hop = self._codec_info.hop
        self._total_samples = block.trailer.samples if block.trailer else math.inf
        for frame_range in block.frame_ranges:
            self._end_frame = frame_range.end_frame
            if frame_range.codes is None:
                muted_span = (
                    frame_range.start_frame * hop - self.receptive_field_samples,
                    frame_range.end_frame * hop + self.receptive_field_samples,
                )
                self._muted_spans[-1:] = merge_spans([*self._muted_spans[-1:], muted_span])
            elif frame_range.end_frame > self._next_frame:
                yield from self._fill_to_frame(frame_range.start_frame)
                first_row = self._next_frame - frame_range.start_frame
                codes = frame_range.codes[first_row:]
                gains = slice_gains(frame_range.gains, first_row, len(codes))
                yield self._decode_codes(codes, gains)

    def flush_samples(self) -> Iterator[Floats]:
        """Yield the samples that remain after the last block."""
        if self._next_frame > self.first_frame:
            yield from self._fill_to_frame(self._end_frame)
            # Without a trailer, the last samples would depend on frames that were never stored.
            end_sample = self._total_samples
            if end_sample == math.inf:
                end_sample = self._count_final_samples()
            yield self._emit_samples(self._decoder.flush_output(), int(end_sample))

    def _fill_to_frame(self, frame: int) -> Iterator[Floats]:
        while (frame_count := min(frame - self._next_frame, _FILLER_CHUNK_FRAMES)) > 0:
            yield self._decode_codes(np.zeros((frame_count, self._codec_info.codebooks), np.int64))

    def _decode_codes(self, codes: Ints, gains: bytes = b"") -> Floats:
        if codes.max() >= self._codec_info.codebook_size:
            raise make_malformed_error()
        self._next_frame += len(codes)
        self._gain_remover.add_frames(len(codes), gains)
        return self._emit_samples(
            self._decoder.push_rows(codes),
            int(min(self._count_final_samples(), self._total_samples)),
        )

    def _count_final_samples(self) -> int:
        """Return the number of samples that no later lost frame can mute."""
        return self._next_frame * self._codec_info.hop - self.receptive_field_samples

    def _emit_samples(self, samples: Floats, end_sample: int) -> Floats:
        """Buffer `samples`, and return the buffered ones before `end_sample`, after muting."""
        offset, samples = self._next_sample, self._gain_remover.restore_level(samples)
        output, self._pending_samples = np.split(
            np.concatenate([self._pending_samples, samples]), [max(end_sample - offset, 0)]
        )
        self._next_sample += len(output)
        self._muted_spans = [span for span in self._muted_spans if span[1] > offset]
        for start, end in self._muted_spans:
            output[max(int(start) - offset, 0) : int(end) - offset] = 0
        return np.asarray(output[max(self._start_sample - offset, 0) :])


class AudioStream:
    """The audio from `start_seconds` to `end_seconds`. Iterate it once, then call `get_result`."""

    def __init__(
        self, bundle: DecryptedBundle, start_seconds: float = 0, end_seconds: float = math.inf
    ) -> None:
        self.bundle, self.sample_rate = bundle, bundle.stream_info.sample_rate
        max_seconds = _MAX_SAMPLE_COUNT / self.sample_rate
        if start_seconds > max_seconds:
            raise self._make_start_error(start_seconds)
        if not 0 <= start_seconds <= end_seconds - 1 / self.sample_rate:
            raise InputError(
                f"there is no audio from {start_seconds:g} s to {end_seconds:g} s",
                hint="give a start from 0 on, and an end after it",
            )
        self._start_sample = round(start_seconds * self.sample_rate)
        self._end_sample = (
            math.inf if end_seconds > max_seconds else round(end_seconds * self.sample_rate)
        )
        self._remaining_samples = self._end_sample - self._start_sample
        is_normalized = bundle.stream_info.normalized
        self._decoder = ConcealingDecoder(bundle.codec, is_normalized, self._start_sample)
        self._accumulator = ResultAccumulator(bundle)

    def estimate_duration_seconds(self) -> float:
        """Return the duration, which is slightly too long for a truncated bundle."""
        end = min(self._end_sample / self.sample_rate, read_duration_seconds(self.bundle))
        return max(end - self._start_sample / self.sample_rate, 0)

    def estimate_sample_count(self) -> int:
        """Return the number of samples, which is slightly too high for a truncated bundle."""
        return round(self.estimate_duration_seconds() * self.sample_rate)

    def __iter__(self) -> Iterator[Floats]:
        for block in decode_blocks(self.bundle, self._iter_required_blocks()):
            self._accumulator.add_block(block)
            yield from self._truncate_samples(self._decoder.decode_block(block))
            if not self._remaining_samples:
                return
        yield from self._truncate_samples(self._decoder.flush_samples())

    def _iter_required_blocks(self) -> Iterator[StoredBlock]:
        """Yield the stored blocks that the span depends on, so that no others are prefetched."""
        stream_info = self.bundle.stream_info
        required_samples = self._end_sample + self._decoder.latency_samples
        frames_per_block = AUDIO_SLOTS_PER_BLOCK * stream_info.frames_per_slot
        for block in iter_stored_blocks(self.bundle, self._decoder.first_frame // frames_per_block):
            end_sample = min(block.end_frame * stream_info.hop, self._end_sample)
            check_output_length(self.bundle, end_sample - self._start_sample)
            yield block
            if block.end_frame * stream_info.hop >= required_samples:
                return

    def _truncate_samples(self, chunks: Iterable[Floats]) -> Iterator[Floats]:
        """Yield the samples of `chunks` up to the requested end, in short, non-empty chunks."""
        for samples in chunks:
            sample_count = int(min(self._remaining_samples, len(samples)))
            self._remaining_samples -= sample_count
            for offset in range(0, sample_count, _MAX_CHUNK_SAMPLES):
                yield samples[offset : min(offset + _MAX_CHUNK_SAMPLES, sample_count)]
            if not self._remaining_samples:
                return

    def apply_filter(self, audio_filter: AudioFilter | None) -> Iterable[Floats]:
        """Return the audio, passed through `audio_filter` if there is one."""
        return audio_filter(self, self.sample_rate) if audio_filter else self

    def get_result(self) -> Findings:
        """Return the findings for the played span. Raise if it holds no audio."""
        findings = self._accumulator.get_result(
            self._decoder.receptive_field_samples, self._start_sample, self._end_sample
        )
        if findings.lost_seconds >= (findings.audio_seconds or 0) - 1e-3:
            if error := findings.get_error():
                raise error
            if self._start_sample and not findings.audio_seconds:
                raise self._make_start_error(self._start_sample / self.sample_rate)
        return findings

    def _make_start_error(self, start_seconds: float) -> InputError:
        duration = format_duration(read_duration_seconds(self.bundle))
        return InputError(
            f"{self.bundle.path} ends before {start_seconds:g} s",
            hint=f"give a start within its length of {duration}",
        )
