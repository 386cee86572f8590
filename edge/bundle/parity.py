"""Parity blocks, each of which repairs any 4 KiB burst in the span of records before it.

A span is cut into 1 KiB shards, which are interleaved over five columns. The block stores the XOR
of each column and the CRC-32 of each shard, so one corrupt shard in each column can be located and
rebuilt. Blocks are not signed, because repaired records are authenticated like any others.
"""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from edge.bundle import framing
from edge.bundle.framing import Header
from edge.bundle.source import ByteSource

MARKER = b"\x8eFIX"
# A span ends once it reaches this size. That is about 12 s of audio, and its parity adds 5%.
SPAN_BYTES = 120 << 10

_SHARD_BYTES = 1024
# A burst of 4,096 bytes overlaps at most five shards, at any alignment.
_COLUMN_COUNT = 5
_ROW_BYTES = _COLUMN_COUNT * _SHARD_BYTES
# The marker, the copy index (0 before the parity row, 1 after it) and the span's length.
_BLOCK_HEADER_STRUCT = struct.Struct(">4sBI")
_BLOCK_HEADER_SIZE = _BLOCK_HEADER_STRUCT.size + framing.CRC_SIZE
_ALL_ONES = (1 << 8 * _ROW_BYTES) - 1

# Valid blocks need at most 2 bytes of work for each byte of the file.
_MAX_WORK_PER_BYTE = 4

# An offset, and the repaired shard that belongs there.
type _Patch = tuple[int, bytes]


class SpanBounds(NamedTuple):
    """The offsets of a span, and of the parity block header that describes it."""

    start: int
    end: int
    marker_offset: int


def pack_span_trailer(header: Header, span: bytes, is_final: bool) -> bytes:
    """Return the parity block of `span` and, if `is_final`, the last copy of the header."""
    crcs = [zlib.crc32(shard) for shard in _split_from_end(span, _SHARD_BYTES)]
    table = struct.pack(f">{len(crcs)}I", *crcs)
    first, second = (
        _pack_block_header(header, copy_index, len(span)) + table for copy_index in (0, 1)
    )
    return (
        first
        + _compute_parity(span).to_bytes(_ROW_BYTES)
        + second
        + (header.to_bytes() if is_final else b"")
    )


def compute_block_size(span_length: int) -> int:
    """Return the size in bytes of the parity block that follows `span_length` bytes of records."""
    return 2 * _compute_table_size(span_length) + _ROW_BYTES


def _compute_table_size(span_length: int) -> int:
    """Return the size in bytes of one copy of a parity block's header and CRC table."""
    return _BLOCK_HEADER_SIZE + framing.CRC_SIZE * -(-span_length // _SHARD_BYTES)


class RepairedSource(ByteSource):
    """A view of a bundle with its parity applied. Reads must move forwards from offset `start`."""

    def __init__(self, source: ByteSource, header: Header, start: int) -> None:
        super().__init__(source.size)
        self._source, self._spans = source, _iter_repaired_spans(source, header, start)
        self._repaired_end = 0
        self._patches: list[_Patch] = []

    def _load_window(self, offset: int, size: int) -> bytes:
        self._patches = [
            (shard_offset, shard)
            for shard_offset, shard in self._patches
            if shard_offset + len(shard) > offset
        ]
        while self._repaired_end < offset + size:
            self._repaired_end, patches = next(self._spans, (self.size, []))
            self._patches += patches
        data = bytearray(self._source.read_bytes(offset, size))
        for shard_offset, shard in self._patches:
            first, last = max(shard_offset, offset), min(shard_offset + len(shard), offset + size)
            if first < last:
                data[first - offset : last - offset] = shard[
                    first - shard_offset : last - shard_offset
                ]
        return bytes(data)


def find_span(source: ByteSource, header: Header, offset: int) -> SpanBounds | None:
    """Return the span of the first valid parity block header at or after `offset`, if any."""
    max_record_size = framing.get_record_overhead(header.version) + framing.MAX_PAYLOAD_BYTES
    while (marker_offset := source.find_marker(MARKER, offset)) is not None:
        offset = marker_offset + 1
        data = source.read_bytes(marker_offset, _BLOCK_HEADER_SIZE).ljust(_BLOCK_HEADER_SIZE)
        _, copy_index, length = _BLOCK_HEADER_STRUCT.unpack_from(data)
        end = marker_offset - copy_index * (_compute_table_size(length) + _ROW_BYTES)
        if (
            copy_index <= 1
            and 0 < length <= SPAN_BYTES + max_record_size
            and end - length >= header.first_record_offset
            and data == _pack_block_header(header, copy_index, length)
        ):
            return SpanBounds(end - length, end, marker_offset)
    return None


def _iter_repaired_spans(
    source: ByteSource, header: Header, offset: int
) -> Iterator[tuple[int, list[_Patch]]]:
    """Yield the end offset and the patches of each intact or repairable span after `offset`."""
    processed_bytes = 0
    while bounds := find_span(source, header, offset):
        start, end, marker_offset = bounds
        offset, length = marker_offset + 1, end - start
        size = length + compute_block_size(length)
        # The limit on the work keeps the time linear when a file is full of forged headers.
        if processed_bytes + size > _MAX_WORK_PER_BYTE * marker_offset:
            continue
        processed_bytes += size
        data = source.read_bytes(start, size).ljust(size, b"\0")
        with suppress(_UnrepairableError):
            patches = _compute_patches(data[:length], data[length:])
            yield end, [(start + shard_offset, shard) for shard_offset, shard in patches]
            offset = start + size


class _UnrepairableError(Exception):
    """A span has more corruption than its parity block can repair."""


def _compute_patches(span: bytes, block: bytes) -> list[_Patch]:
    """Return the shards of `span` that its parity `block` repairs, with offsets in `span`."""
    shards, table_size = _split_from_end(span, _SHARD_BYTES), _compute_table_size(len(span))
    tables = (
        struct.unpack_from(f">{len(shards)}I", block, start + _BLOCK_HEADER_SIZE)
        for start in (0, table_size + _ROW_BYTES)
    )
    crcs = list(zip(*tables, strict=True))
    corrupt_indices = [
        shard_index
        for shard_index, shard in enumerate(shards)
        if zlib.crc32(shard) not in crcs[shard_index]
    ]
    if not corrupt_indices:
        return []
    syndrome = (
        _compute_parity(span) ^ int.from_bytes(block[table_size : table_size + _ROW_BYTES])
    ).to_bytes(_ROW_BYTES)
    patches = []
    for shard_index in corrupt_indices:
        size = len(shards[shard_index])
        end = len(span) - (len(shards) - 1 - shard_index) * _SHARD_BYTES
        error = _split_from_end(syndrome, _SHARD_BYTES)[
            (shard_index - len(shards)) % _COLUMN_COUNT
        ][-size:]
        shard = (int.from_bytes(shards[shard_index]) ^ int.from_bytes(error)).to_bytes(size)
        if zlib.crc32(shard) not in crcs[shard_index]:
            raise _UnrepairableError
        patches.append((end - size, shard))
    return patches


def _split_from_end(data: bytes, size: int) -> list[memoryview]:
    """Split `data` into parts of `size` bytes, of which only the first may be shorter.

    Aligning to the end makes the parity row that follows a span continue the span's columns.
    """
    view, first_size = memoryview(data), len(data) % size or size
    return [
        view[:first_size],
        *(view[offset : offset + size] for offset in range(first_size, len(data), size)),
    ]


def _compute_parity(span: bytes) -> int:
    # Without the inversion, the parity of a short span would be a second copy of its records.
    parity = _ALL_ONES
    for row in _split_from_end(span, _ROW_BYTES):
        parity ^= int.from_bytes(row)
    return parity


def _pack_block_header(header: Header, copy_index: int, length: int) -> bytes:
    fields = _BLOCK_HEADER_STRUCT.pack(MARKER, copy_index, length)
    return fields + framing.compute_header_crc(header, fields)
