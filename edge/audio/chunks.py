"""Locates the sample data of WAV, AIFF, W64 and CAF files, whose size fields are often wrong."""

import re
import struct
from dataclasses import dataclass

from edge.audio.signatures import APE_TAG, FILE_SIGNATURES, ID3, WAV, match_signature
from edge.audio.source import UNBOUNDED, ByteSource, FileSegment

_MAX_METADATA_BYTES = 16 << 20
_MAX_CHUNKS = 1000
_MAX_PADDING_BYTES = 1 << 20


@dataclass(frozen=True)
class ChunkFormat:
    """The chunk structure of a container. A chunk consists of an ID, a size and a body."""

    first_chunk_offset: int
    size_format: str
    data_chunk_id: bytes = b"data"
    alignment: int = 2
    id_bytes: int = 4
    # The number of header bytes that a chunk's size field includes.
    counted_header_bytes: int = 0
    is_wav: bool = False

    @property
    def header_bytes(self) -> int:
        return self.id_bytes + struct.calcsize(self.size_format)

    def read_chunk_header(self, source: ByteSource, offset: int) -> tuple[bytes, range] | None:
        """Return the ID and body offsets of the chunk at `offset`, or None if it is invalid."""
        header = source.read_at(offset, self.header_bytes)
        if len(header) < self.header_bytes or not re.match(rb"[\w ]{4}", header):
            return None
        (size,) = struct.unpack_from(self.size_format, header, self.id_bytes)
        body_start = offset + self.header_bytes
        return header[:4], range(
            body_start, body_start + min(max(size - self.counted_header_bytes, 0), UNBOUNDED)
        )

    def get_next_offset(self, body: range) -> int:
        """Return the offset that follows `body` and its padding."""
        return body.stop + -len(body) % self.alignment


CHUNK_FORMATS = {
    rb"(RIFF|RF64|BW64)....WAVE": ChunkFormat(12, "<I", is_wav=True),
    rb"RIFX....WAVE": ChunkFormat(12, ">I", is_wav=True),
    rb"FORM....AIF[FC]": ChunkFormat(12, ">I", b"SSND"),
    rb"riff\x2e\x91\xcf\x11": ChunkFormat(
        40, "<Q", alignment=8, id_bytes=16, counted_header_bytes=24
    ),
    rb"caff\0\x01": ChunkFormat(8, ">Q", alignment=1),
}
_NON_SAMPLE_SIGNATURES = (ID3, APE_TAG, *FILE_SIGNATURES, *CHUNK_FORMATS)


@dataclass(kw_only=True)
class StreamedWavSegment(FileSegment):
    """A WAV segment that is read sequentially, so that a pipe may have any length.

    The stated end of the sample data is checked when reading reaches it.
    """

    chunk_format: ChunkFormat
    stated_range: range

    def read(self, count: int) -> bytes:
        offset = self.start + self.position
        if offset < self.stated_range.stop:
            count = min(count, self.stated_range.stop - offset)
        elif offset == self.stated_range.stop and self.end == UNBOUNDED:
            self.resolve_end()
        if self.data_range and self.data_range.stop == self.end == UNBOUNDED:
            self._stop_at_next_wav(max(offset, self.data_range.start), count)
        if not self.is_opening:
            self.source.release_before(offset)
        return super().read(count)

    def seekable(self) -> bool:
        return False

    def _stop_at_next_wav(self, offset: int, count: int) -> None:
        if match := re.search(WAV, self.source.read_at(offset, count + 16), re.DOTALL):
            self.end = offset + match.start()
            self.data_range = range(self.stated_range.start, self.end)

    def resolve_end(self) -> None:
        """Set the end of the segment to the actual end of its sample data."""
        self.data_range = _find_data_range(self.source, self.chunk_format, self.stated_range)
        self.end = min(self.data_range.stop, self.source.size)


def find_chunked_segment(
    source: ByteSource, start: int, chunk_format: ChunkFormat
) -> FileSegment | None:
    """Return the segment at `start`, or None if its data chunk cannot be found."""
    offset, rf64_size = start + chunk_format.first_chunk_offset, None
    for _ in range(_MAX_CHUNKS):
        if (chunk := chunk_format.read_chunk_header(source, offset)) is None:
            return None
        chunk_id, body = chunk
        if chunk_id == chunk_format.data_chunk_id:
            break
        if chunk_id == b"ds64":
            rf64_size = min(int.from_bytes(source.read_at(body.start + 8, 8), "little"), UNBOUNDED)
        offset = chunk_format.get_next_offset(body)
    else:
        return None
    if rf64_size is not None:
        body = range(body.start, body.start + rf64_size)
    if chunk_format.is_wav:
        wav = StreamedWavSegment(
            source, start, UNBOUNDED, chunk_format=chunk_format, stated_range=body
        )
        wav.data_range = range(body.start, UNBOUNDED) if _is_placeholder(body) else body
        if source.size != UNBOUNDED:
            wav.resolve_end()
        return wav
    source.buffer_to_end()
    data_range = _find_data_range(source, chunk_format, body)
    segment = FileSegment(
        source, start, min(_skip_metadata_chunks(source, chunk_format, data_range), source.size)
    )
    segment.data_range = data_range
    if data_range != body:
        size = min(
            data_range.stop - body.start + chunk_format.counted_header_bytes,
            _get_max_chunk_size(chunk_format),
        )
        segment.header_patches[offset + chunk_format.id_bytes] = struct.pack(
            chunk_format.size_format, size
        )
        if chunk_format.data_chunk_id == b"SSND":
            form_size = min(segment.end - start - 8, _get_max_chunk_size(chunk_format))
            segment.header_patches[start + 4] = struct.pack(chunk_format.size_format, form_size)
    return segment


def find_next_file_offset(segment: FileSegment) -> int:
    """Return the offset at which the next file may start. `segment` must have been read."""
    if isinstance(segment, StreamedWavSegment) and segment.data_range is not None:
        return _skip_metadata_chunks(segment.source, segment.chunk_format, segment.data_range)
    return segment.end


def _get_max_chunk_size(chunk_format: ChunkFormat) -> int:
    return (1 << 8 * struct.calcsize(chunk_format.size_format)) - 1


def _is_placeholder(body: range) -> bool:
    """Return whether the size of `body` is a placeholder from a writer that could not seek.

    Such writers store about 2 GiB, about 4 GiB, or the maximum of 64 bits.
    """
    size = len(body)
    # SoX writes 0x7F000000 in AIFF.
    distance = min(abs(size - limit) for limit in (0x7F000000, 1 << 31, 1 << 32))
    return distance < 1 << 16 or size == UNBOUNDED


def _find_data_range(source: ByteSource, chunk_format: ChunkFormat, stated: range) -> range:
    """Return the offsets of the sample data. They exceed the source only if it is truncated."""
    if stated and not source.read_at(stated.stop - 1, 1):
        return (
            _extend_to_next_wav(source, stated.start, stated.start)
            if _is_placeholder(stated)
            else stated
        )
    for offset in {stated.stop, chunk_format.get_next_offset(stated)}:
        header = source.read_at(offset, 129)
        is_id3v1 = len(header) == 128 and header.startswith(b"TAG")
        if (
            is_id3v1
            or match_signature(header, *_NON_SAMPLE_SIGNATURES)
            or _find_metadata_chunk(source, chunk_format, offset) is not None
        ):
            return stated
    if not any(source.read_at(stated.stop, 128)):
        trailer = source.read_at(stated.stop, _MAX_PADDING_BYTES)
        if (
            len(trailer) < _MAX_PADDING_BYTES
            and not trailer.strip(b"\0")
            and (stated or not trailer)
        ):
            return stated
    return _extend_to_next_wav(source, stated.start, stated.stop)


def _extend_to_next_wav(source: ByteSource, start: int, search_start: int) -> range:
    """Return the offsets from `start` to the next WAV header at or after `search_start`.

    The range is unbounded for an open pipe, which is searched as it is read.
    """
    return range(
        start, UNBOUNDED if source.size == UNBOUNDED else source.find_pattern([WAV], search_start)
    )


def _find_metadata_chunk(
    source: ByteSource, chunk_format: ChunkFormat, offset: int
) -> range | None:
    """Return the body offsets of a complete chunk at `offset`. Samples rarely resemble one."""
    chunk = chunk_format.read_chunk_header(source, offset)
    if chunk and len(chunk[1]) <= _MAX_METADATA_BYTES and source.read_at(chunk[1].stop - 1, 1):
        return chunk[1]
    return None


def _skip_metadata_chunks(source: ByteSource, chunk_format: ChunkFormat, body: range) -> int:
    """Return the offset after the metadata chunks that follow `body`."""
    while True:
        # Not every writer pads a chunk of odd size.
        offset = (
            body.stop if any(source.read_at(body.stop, 1)) else chunk_format.get_next_offset(body)
        )
        if match_signature(source.read_at(offset, 64), *_NON_SAMPLE_SIGNATURES):
            return offset
        if (tag := _find_metadata_chunk(source, chunk_format, offset)) is None:
            return offset
        body = tag
