"""Selection of a decoder for a file segment: FFmpeg, or libsndfile for a few rare formats."""

from collections.abc import Iterator
from dataclasses import replace

import soundfile

from edge.audio.chunks import CHUNK_FORMATS
from edge.audio.events import (
    BLOCK_FRAMES,
    DecodeGap,
    DecoderEvent,
    PcmBlock,
    TrackDecoder,
    UnreadableSegmentError,
    UnsupportedFormatError,
)
from edge.audio.ffmpeg import FfmpegDecoder
from edge.audio.signatures import FILE_SIGNATURES, match_signature
from edge.audio.source import UNBOUNDED, FileSegment

# FFmpeg has no demuxer for most of these. It reads the bits of G.721 and G.723 in the opposite
# order, and truncates ALAC that libsndfile wrote.
_SNDFILE_ONLY_FORMATS = (
    *("HTK", "MAT4", "MAT5", "MPC2K", "PAF", "SDS", "WVE", "XI"),
    *("DWVW", "G721", "G723", "NMS", "ALAC"),
)
# FFmpeg also cannot read big-endian WAV, little-endian AU or free-format MP3.
_RARE_VARIANT_SIGNATURES = (rb"RIFX", rb"dns\.", rb"\xff[\xe2-\xfb][\0-\x0f]")
_RARE_VARIANT_FORMATS = ("WAV", "AU", "MP3")


def open_decoder(segment: FileSegment) -> TrackDecoder:
    """Return a decoder for the first decodable audio track, or raise `UnreadableSegmentError`."""
    if match_signature(segment.source.read_at(segment.start, 4), *_RARE_VARIANT_SIGNATURES) and (
        fallback := _open_with_sndfile(segment, _RARE_VARIANT_FORMATS)
    ):
        return fallback
    try:
        decoder = FfmpegDecoder(segment)
    except UnreadableSegmentError as error:
        # libsndfile uses its own codec tags for little-endian AIFF.
        if fallback := _open_with_sndfile(segment, (*_SNDFILE_ONLY_FORMATS, "AIFF")):
            return fallback
        if _may_be_damaged(segment):
            raise
        raise UnsupportedFormatError(str(error)) from error
    # FFmpeg guesses a codec for a WAV file whose codec tag it does not know.
    may_be_guess = segment.data_range is not None and not decoder.codec.startswith("pcm_")
    if (may_be_guess or "g726" in decoder.codec) and (fallback := _open_with_sndfile(segment)):
        return fallback
    segment.is_opening = False
    return decoder


def open_track_decoder(segment: FileSegment, track_index: int) -> TrackDecoder:
    """Return a decoder for one track of a multi-track segment, counted from 0.

    Each decoder reads the segment at its own position, so memory use does not depend on how the
    tracks are interleaved.
    """
    return FfmpegDecoder(replace(segment, position=0), track_index)


class _SndfileDecoder:
    """Decodes a single-track file with libsndfile."""

    def __init__(self, sound_file: soundfile.SoundFile, is_truncated: bool) -> None:
        self._sound_file, self._is_truncated = sound_file, is_truncated
        self.is_float = sound_file.subtype in ("FLOAT", "DOUBLE")
        self.start_seconds = 0.0
        self.decodable_tracks = [True]
        self.duration_seconds: float | None = sound_file.frames / sound_file.samplerate

    def iter_events(self) -> Iterator[DecoderEvent]:
        with self._sound_file as sound_file:
            frame_count = 0
            try:
                while len(block := sound_file.read(BLOCK_FRAMES, "float32", always_2d=True)):
                    frame_count += len(block)
                    yield PcmBlock(sound_file.samplerate, block.T, self.is_float)
            except soundfile.LibsndfileError:
                self._is_truncated = True
            if self._is_truncated:
                yield DecodeGap(frame_count / sound_file.samplerate)


def _open_with_sndfile(
    segment: FileSegment, formats: tuple[str, ...] = _SNDFILE_ONLY_FORMATS
) -> TrackDecoder | None:
    """Return a libsndfile decoder if the segment's format or subtype is among `formats`."""
    source = segment.source
    source.buffer_to_end()
    file = FileSegment(source, segment.start, source.size if segment.data_range else segment.end)
    try:
        sound_file = soundfile.SoundFile(file, "r")
    except soundfile.LibsndfileError:
        return None
    if any(name.startswith(formats) for name in (sound_file.format, sound_file.subtype)):
        data_end = segment.data_range.stop if segment.data_range else 0
        return _SndfileDecoder(sound_file, is_truncated=source.size < data_end < UNBOUNDED)
    sound_file.close()
    return None


def _may_be_damaged(segment: FileSegment) -> bool:
    """Return whether a segment that no decoder accepts is a known format with broken structure."""
    if segment.data_range is not None:
        return segment.source.size < segment.data_range.stop < UNBOUNDED
    header = segment.source.read_at(segment.start, 64)
    return bool(match_signature(header, *FILE_SIGNATURES, *CHUNK_FORMATS))
