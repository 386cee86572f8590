"""Decoding of one audio track with FFmpeg, and detection of the damage that FFmpeg skips."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import av
import av.logging
import av.stream
import numpy as np

from edge.audio.chunks import StreamedWavSegment
from edge.audio.events import (
    BLOCK_FRAMES,
    DecodeGap,
    DecoderEvent,
    Pause,
    PcmBlock,
    UnreadableSegmentError,
    UnsupportedFormatError,
)
from edge.audio.source import UNBOUNDED, FileSegment
from models_onnx.arrays import Floats

# Level, component name and message.
type _LogRecord = tuple[int, str, str]

# Playlists and other formats that refer to further files are excluded.
_FORMAT_WHITELIST = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,avr,caf,dsf,dss,dts,eac3,flac,flv,gsm,iff,ircam,loas,matroska,"
    "mov,mp3,mpc,mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,pvf,qcp,rm,shn,sox,tak,tta,voc,w64,wav,wv"
)
# These formats store timestamps. In the others, FFmpeg only counts the decoded samples.
_TIMESTAMPED_FORMATS = {
    *("asf", "flv", "matroska", "mov", "mpeg", "mpegts", "mxf", "nut", "ogg", "wv")
}
# A saved broadcast in one of these formats may start and end in the middle of a frame.
_BROADCAST_FORMATS = {"aac", "ac3", "dts", "eac3", "loas", "mp3", "mpeg", "mpegts"}
# With discontinuous transmission (DTX), these codecs send few or no packets during silence.
_DTX_CODECS = {"opus", "speex", "amrnb", "amrwb"}
# Timestamps and stated durations of intact files are inaccurate by up to this much.
_TOLERANCE_SECONDS = 0.1
_ROUNDING_SECONDS = 0.002
# The shortest DTX packet in common use lasts 10 ms.
_MIN_PAUSE_SECONDS = 0.009
# During DTX, Opus sends a comfort noise packet every 400 ms, or 420 ms in some versions.
_MAX_DTX_INTERVAL_SECONDS = 0.42
# A packet of at most this size encodes silence or comfort noise.
_MAX_SILENT_PACKET_BYTES = 10
# FFmpeg reports a corrupt Ogg page or Matroska cluster up to this long before its position.
_READ_AHEAD_SECONDS = 2.5
# Errors that are closer together than this are reported as one gap.
_ERROR_MERGE_SECONDS = 0.5
# A longer timestamp jump is probably a wrong timestamp, so it is reported but not filled.
_MAX_GAP_FILL_SECONDS = 600
MAX_PAUSE_SECONDS = 3600

# Much damage is visible only in FFmpeg's log.
av.logging.set_level(av.logging.ERROR)
av.logging.set_skip_repeated(False)
logging.getLogger("libav").addHandler(logging.NullHandler())


class FfmpegDecoder:
    """Decodes audio track `track_index` of `segment`. None selects the first decodable track."""

    def __init__(self, segment: FileSegment, track_index: int | None = None) -> None:
        self._segment = segment
        with _capture_log() as log:
            self._container = _open_container(segment, log)
        audio_streams = self._container.streams.audio
        self.decodable_tracks = [stream.codec_context is not None for stream in audio_streams]
        if not audio_streams:
            raise UnsupportedFormatError("it has no audio track")
        if not any(self.decodable_tracks):
            raise UnsupportedFormatError("FFmpeg has no decoder for any of its audio tracks")
        if track_index is None:
            track_index = self.decodable_tracks.index(True)
        self._stream: Any = audio_streams[track_index]
        for stream in self._container.streams:
            if stream.index != self._stream.index:
                stream.discard = av.stream.Discard.all
        self.codec: str = self._stream.codec_context.codec.canonical_name
        self.is_float = self.codec.startswith("pcm_f")
        # The timestamp of the first sample, in seconds. It is known once that sample is decoded.
        self.start_seconds = 0.0
        self._format = self._container.format.name.partition(",")[0]
        # FFmpeg trims too much from the end of a Vorbis file that has only one audio page.
        self._trims_manually = (
            self._format == "ogg" and self.codec == "vorbis" and self._stream.start_time == 0
        )
        options: dict[str, Any] = {"err_detect": "crccheck"}
        if self._trims_manually:
            options["flags2"] = "+skip_manual"
        self._stream.codec_context.options = options
        self._log_names = (self._container.format.name, self._stream.codec_context.name)
        # Opening reads ahead, so the position of an error that it logged is not known yet.
        self._has_unlocated_error = self._format == "matroska" and any(
            name == self._container.format.name for _, name, _ in log
        )
        self._is_truncated = segment.is_truncated
        self._discontinuities = list(segment.discontinuities)
        self._has_pending_error = False
        # Output positions, in seconds, of the errors that no timestamp jump has explained.
        self._error_positions: list[float] = []
        self._elapsed_seconds = 0.0
        # The timestamp at which the last frame's samples end.
        self._expected_time: float | None = None
        # The timestamp at which the last packet ends according to the container.
        self._packet_end_time = 0.0
        # The sizes in bytes of the previous packet and the current one.
        self._packet_sizes = (0, 0)
        self._unfilled_pause_seconds = 0.0
        self._last_pause_seconds = 0.0

    @property
    def duration_seconds(self) -> float | None:
        """The estimated duration, or None if the container does not state it."""
        if (data_range := self._segment.data_range) is not None and self._has_constant_bit_rate:
            end = min(data_range.stop, self._segment.source.size)
            return None if end >= UNBOUNDED else self._to_seconds(end - data_range.start)
        if self._stream.duration:
            return float(self._stream.duration * self._stream.time_base)
        return self._container.duration / av.time_base if self._container.duration else None

    def iter_events(self) -> Iterator[DecoderEvent]:
        with self._container:
            packets, has_ended = self._container.demux(self._stream), False
            while not has_ended:
                with _capture_log() as log:
                    events, has_ended = self._decode_packets(packets, log)
                yield from events
            yield from self._find_remaining_gaps()

    def _decode_packets(
        self, packets: Iterator[Any], log: list[_LogRecord]
    ) -> tuple[list[DecoderEvent], bool]:
        """Decode about `BLOCK_FRAMES` frames. Return the events and whether the track has ended."""
        events: list[DecoderEvent] = []
        frame_count = 0
        while frame_count < BLOCK_FRAMES:
            try:
                packet = next(packets)
            except StopIteration:
                return events, True
            except av.FFmpegError:
                self._is_truncated = True
                return events, True
            while self._discontinuities and (packet.pos or 0) >= self._discontinuities[0]:
                del self._discontinuities[0]
                self._has_pending_error = True
                if not self._elapsed_seconds:
                    self._error_positions.append(0)
            self._has_pending_error |= self._is_zeroed(packet)
            self._packet_sizes = (self._packet_sizes[1], packet.size)
            self._consume_log(log)
            try:
                frames = packet.decode()
            except av.FFmpegError:
                frames, self._has_pending_error = [], True
            for frame in frames:
                events += self._convert_frame(frame)
                frame_count += frame.samples
            if frames and packet.pts is not None:
                self._packet_end_time = _get_end_time(packet)
            self._consume_log(log)
        return events, False

    def _is_zeroed(self, packet: Any) -> bool:
        """Return whether `packet` holds zeros that its decoder would accept without an error."""
        if self.codec == "opus":
            # Opus DTX packets of one or two bytes may be zero.
            return packet.size > 2 and not any(bytes(packet))
        return self._format == "mp3" and bytes(packet)[:1] == b"\0"

    def _consume_log(self, log: list[_LogRecord]) -> None:
        if log:
            self._has_pending_error |= any(name in self._log_names for _, name, _ in log)
            log.clear()

    def _convert_frame(self, frame: av.AudioFrame) -> list[DecoderEvent]:
        """Return the samples of `frame`, preceded by the gap or pause before it, if any."""
        channels = _to_float_channels(frame)
        if self._trims_manually and frame.pts is not None:
            remaining = (self._stream.duration or 0) - frame.pts
            channels = channels[:, max(-frame.pts, 0) : remaining if remaining > 0 else None]
        if not channels.size:
            return []
        time = frame.time if self._format in _TIMESTAMPED_FORMATS else None
        if not self._elapsed_seconds:
            self.start_seconds = frame.time or 0.0
        jump = 0 if time is None or self._expected_time is None else time - self._expected_time
        events = self._classify_jump(jump)
        self._has_pending_error = False
        seconds = channels.shape[1] / frame.sample_rate
        self._elapsed_seconds += seconds
        self._expected_time = None if time is None else time + seconds
        return [*events, PcmBlock(frame.sample_rate, channels, self.is_float)]

    def _classify_jump(self, jump: float) -> list[DecoderEvent]:
        """Return the gap or pause that explains a timestamp jump of `jump` seconds, if any."""
        position = self._elapsed_seconds
        if jump < -max(self._last_pause_seconds / 2, 1) and self._last_pause_seconds > 1:
            # The timestamps return to where they were, so the last pause was a corrupt timestamp.
            self._has_pending_error, self._last_pause_seconds = True, 0
        if jump > _ROUNDING_SECONDS and self._has_pending_error:
            return [self._make_gap(jump)]
        if abs(jump) > _MIN_PAUSE_SECONDS and self._may_pause(jump):
            return self._accumulate_pause(jump)
        if jump > _TOLERANCE_SECONDS:
            return [self._make_gap(jump)]
        starts_mid_frame = position <= _TOLERANCE_SECONDS and self._format in _BROADCAST_FORMATS
        if self._has_pending_error and not starts_mid_frame:
            self._error_positions.append(position)
        return []

    def _may_pause(self, jump: float) -> bool:
        """Return whether the writer, and not damage, left the next `jump` seconds without audio."""
        last_error = max(self._error_positions, default=-np.inf)
        if (
            self._has_pending_error
            or self._has_unlocated_error
            or last_error >= self._elapsed_seconds - _READ_AHEAD_SECONDS
        ):
            return False
        if self._format == "mov" and self._expected_time is not None:
            # MP4 stores a pause as a long packet or an edit. A lost fragment leaves neither.
            is_stated = self._packet_end_time >= self._expected_time + jump - _ROUNDING_SECONDS
            return is_stated or bool(self._stream.frames) or self._is_dtx_pause(jump)
        if self._format == "matroska" and not self._container.duration:
            # A live stream states no total size, so a lost cluster leaves only a timestamp jump.
            return self._is_dtx_pause(jump)
        # In Matroska and Ogg, element sizes and page numbers reveal lost data.
        return self._format in ("matroska", "ogg") or self.codec in _DTX_CODECS

    def _is_dtx_pause(self, jump: float) -> bool:
        """Return whether DTX explains `jump`: it fits one DTX interval, or it adjoins silence."""
        return self.codec in _DTX_CODECS and (
            jump <= _MAX_DTX_INTERVAL_SECONDS or min(self._packet_sizes) <= _MAX_SILENT_PACKET_BYTES
        )

    def _accumulate_pause(self, jump: float) -> list[DecoderEvent]:
        """Return a pause once the jumps exceed the tolerance. Timestamp jitter sums to zero."""
        total = max(self._unfilled_pause_seconds + jump, -_TOLERANCE_SECONDS)
        if total <= _TOLERANCE_SECONDS:
            self._unfilled_pause_seconds = total
            return []
        self._unfilled_pause_seconds, self._last_pause_seconds = 0, total
        pause = Pause(self._elapsed_seconds, total, is_filled=total <= MAX_PAUSE_SECONDS)
        self._elapsed_seconds += total if pause.is_filled else 0
        return [pause]

    def _make_gap(self, seconds: float) -> DecodeGap:
        gap = DecodeGap(self._elapsed_seconds, seconds, is_filled=seconds <= _MAX_GAP_FILL_SECONDS)
        # This gap explains the errors that FFmpeg reported while it read ahead.
        horizon = self._elapsed_seconds - _READ_AHEAD_SECONDS
        self._error_positions = [start for start in self._error_positions if start < horizon]
        self._has_unlocated_error = False
        self._elapsed_seconds += seconds if gap.is_filled else 0
        return gap

    def _find_remaining_gaps(self) -> Iterator[DecodeGap]:
        """Yield the gaps that no timestamp jump revealed, including a truncated end."""
        missing_seconds = self._measure_missing_seconds()
        previous_positions = [-np.inf, *self._error_positions]
        positions = [
            position
            for position, previous in zip(self._error_positions, previous_positions, strict=False)
            if position - previous > _ERROR_MERGE_SECONDS
        ]
        has_exact_duration = self._format != "asf" and (
            self._has_pending_error or self._format in ("au", "flac") or self._has_constant_bit_rate
        )
        tolerance = _ROUNDING_SECONDS if positions or has_exact_duration else _TOLERANCE_SECONDS
        # After a track of the stated duration, an error is only a tag or padding.
        ends_in_error = (
            self._has_pending_error
            and self._format not in _BROADCAST_FORMATS
            and missing_seconds is None
        )
        if missing_seconds is not None and missing_seconds > tolerance:
            yield DecodeGap(
                positions.pop(0) if positions else self._elapsed_seconds, missing_seconds
            )
        elif (
            self._is_truncated
            or self._discontinuities
            or self._has_unlocated_error
            or ends_in_error
        ):
            positions.append(self._elapsed_seconds)
        yield from (DecodeGap(position) for position in positions)

    def _measure_missing_seconds(self) -> float | None:
        """Return the stated minus the decoded duration, or None if no duration is stated."""
        stream, container = self._stream, self._container
        if (data_range := self._segment.data_range) is not None and self._has_constant_bit_rate:
            stop = data_range.stop if data_range.stop < UNBOUNDED else 0
            return self._to_seconds(max(stop - self._segment.source.size, 0))
        # Ogg and fragmented MP4 state no duration. FFmpeg derives it from the remaining data.
        is_derived = self._format == "ogg" or (self._format == "mov" and not stream.frames)
        if container.duration_estimation_method != "stream" or is_derived:
            return None
        if stream.duration:
            stated_end = float(stream.duration * stream.time_base)
        elif container.duration and (len(container.streams) == 1 or self._format == "flv"):
            stated_end = container.duration / av.time_base
        else:
            return None
        # Formats differ on whether a duration includes a late start. Assume that it does.
        decoded_end = max(self._expected_time or 0, self._elapsed_seconds)
        if self._format in ("mov", "matroska"):
            # The duration of the last packet includes any pause that follows its samples.
            decoded_end = max(decoded_end, self._packet_end_time)
        missing_seconds = stated_end - decoded_end
        # Only MP4 reliably states a duration for each stream. Others state that of the longest.
        is_shared = len(container.streams) > 1 and self._format != "mov"
        if is_shared and missing_seconds > 0 and _reaches_time(self._segment, stated_end):
            return None
        return missing_seconds

    @property
    def _has_constant_bit_rate(self) -> bool:
        """Whether the duration follows from the size of the segment's data chunk."""
        is_variable = self.codec in ("aac", "alac", "flac", "opus")
        return self._segment.data_range is not None and bool(self._bit_rate) and not is_variable

    @property
    def _bit_rate(self) -> int:
        return int(self._stream.codec_context.bit_rate or 0)

    def _to_seconds(self, byte_count: int) -> float:
        return 8 * byte_count / self._bit_rate


@contextmanager
def _capture_log() -> Iterator[list[_LogRecord]]:
    """Collect this thread's FFmpeg log. A generator must not yield inside this context."""
    capture = av.logging.Capture()
    with capture:
        yield capture.logs


def _open_container(segment: FileSegment, log: list[_LogRecord]) -> av.container.InputContainer:
    options = {"format_whitelist": _FORMAT_WHITELIST, "protocol_whitelist": "none"}
    if isinstance(segment, StreamedWavSegment):
        options["ignore_length"] = "1"
    try:
        return av.open(segment, "r", container_options=options)
    except av.FFmpegError as error:
        message = log[-1][2].strip() if log else str(error.strerror)
        if "moov atom" in message:
            message = "its index is missing, as in a truncated recording or copy"
        elif "whitelist" in message:
            message = "it is a playlist, an image, headerless audio or another file type"
            raise UnsupportedFormatError(message) from error
        raise UnreadableSegmentError(message) from error


def _reaches_time(segment: FileSegment, end_time: float) -> bool:
    """Return whether any stream of `segment` lasts until `end_time` seconds, without decoding."""
    previous_times: dict[int, float] = {}
    with (
        _capture_log() as log,
        suppress(av.FFmpegError),
        _open_container(replace(segment, position=0), log) as container,
    ):
        for packet in container.demux():
            if packet.pts is None or packet.is_corrupt:
                continue
            time = float(packet.pts * packet.time_base)
            # A packet without a duration is assumed to last as long as its predecessor.
            interval = time - previous_times.get(packet.stream_index, time)
            previous_times[packet.stream_index] = time
            packet_end = _get_end_time(packet) if packet.duration else time + interval
            if packet_end >= end_time - _TOLERANCE_SECONDS:
                return True
    return False


def _get_end_time(packet: Any) -> float:
    return float((packet.pts + (packet.duration or 0)) * packet.time_base)


def _to_float_channels(frame: av.AudioFrame) -> Floats:
    """Return the samples of `frame` with shape (channels, frames) and a full scale of 1."""
    values: Any = frame.to_ndarray()
    if not frame.format.is_planar:
        values = values.reshape(frame.samples, -1).T
    if values.dtype.kind != "f":
        full_scale = np.float32(1 << 8 * values.itemsize - 1)
        is_unsigned = values.dtype.kind == "u"
        values = values.astype(np.float32) / full_scale - np.float32(is_unsigned)
    return np.asarray(values, np.float32)
