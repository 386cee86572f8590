"""Searching a bundle for authentic records and for damage, in linear time and constant memory."""

from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

from edge.bundle import framing, parity
from edge.bundle.framing import Header, Record
from edge.bundle.source import ByteSource

# This much of a file's end holds at least one parity block, unless a record is very large.
_TAIL_BYTES = 3 * parity.SPAN_BYTES


class LocatedRecord(NamedTuple):
    offset: int
    data: bytes
    record: Record


class ScanResult(NamedTuple):
    """The result of `scan_bundle`.

    `damage_offset` is where damage starts. A truncated file or a torn last write is not damage, and
    only makes `is_finished` false.
    """

    record_count: int
    has_all_records: bool
    is_finished: bool
    damage_offset: int | None
    # Whether the file has the size, and every record the offset, that the writer gave it.
    has_original_layout: bool


class _ChainStart(NamedTuple):
    """The first record of a span, from which a scan follows the hash chain."""

    offset: int
    record_index: int
    previous_hash: bytes


class _IntactPrefix(NamedTuple):
    """The leading part of a file that is byte for byte as it was written."""

    end_offset: int
    record_count: int
    # The offset and record index from which a parity block could still change what is read.
    rescan_point: tuple[int, int]
    ending: Literal["finished", "cut after the final record"] | None = None


def iter_authentic_records(
    source: ByteSource, header: Header, start_offset: int = 0
) -> Iterator[LocatedRecord]:
    """Yield the authentic records from `start_offset` on, in index order, after parity repair."""
    for located, is_in_order in _iter_ordered_records(source, header, start_offset, 0):
        if is_in_order:
            yield located


def scan_bundle(source: ByteSource, header: Header) -> ScanResult:
    """Count the authentic records of a bundle, and classify any damage."""
    return _scan_from(source, header, _ChainStart(header.first_record_offset, 0, header.chain_hash))


def scan_bundle_tail(source: ByteSource, header: Header) -> ScanResult | None:
    """Scan only the last few spans, and assume that all records before them are intact.

    Return None if the bundle is too short for that to save time, or if no authentic span start is
    found near its end.
    """
    tail_offset = source.size - _TAIL_BYTES
    if header.version == 1 or tail_offset <= header.first_record_offset:
        return None
    span = parity.find_span(source, header, tail_offset)
    if span is None or (located := _read_record(source, header, span.start)) is None:
        return None
    record = located.record
    if not header.verify_signature(record.digest, record.signature):
        return None
    chain_start = _ChainStart(span.start, record.record_index, record.previous_hash)
    return _scan_from(source, header, chain_start)


def _scan_from(source: ByteSource, header: Header, chain_start: _ChainStart) -> ScanResult:
    intact = _find_intact_prefix(source, header, chain_start)
    if intact.ending:
        is_finished = intact.ending == "finished"
        return ScanResult(intact.record_count, True, is_finished, None, is_finished)
    offset, record_count = intact.rescan_point
    has_all_records = is_damaged = False
    layout_check = _LayoutCheck(intact.end_offset)
    for (start, data, record), is_in_order in _iter_ordered_records(
        source, header, offset, record_count
    ):
        layout_check.add_record(start, len(data), record.is_final)
        # Parity may repair a torn last write, but an intact record after one proves damage.
        is_damaged = (
            is_damaged
            or record.is_final
            or (start >= intact.end_offset and source.read_bytes(start, len(data)) == data)
        )
        if record.is_final:
            has_all_records = is_in_order and record.record_index == record_count
        elif is_in_order:
            record_count += 1
    is_damaged = is_damaged or (
        header.version == 1 and _has_corrupt_final_record(source, intact.end_offset)
    )
    has_original_layout = (
        has_all_records
        and header.version > 1
        and layout_check.ends_at(source.size - framing.get_header_size(header.version))
    )
    return ScanResult(
        record_count,
        has_all_records,
        False,
        intact.end_offset if is_damaged else None,
        has_original_layout,
    )


class _LayoutCheck:
    """Compares record offsets, from the start of a span on, with those that the writer chooses.

    This distinguishes bytes that were corrupted in place from inserted or removed bytes.
    """

    def __init__(self, intact_end: int) -> None:
        self._intact_end = intact_end
        self._next_offset: int | None = None
        self._span_length = 0
        self._offsets_match = True

    def add_record(self, offset: int, size: int, is_final: bool) -> None:
        self._offsets_match &= offset == (self._next_offset or min(offset, self._intact_end))
        self._next_offset = offset + size
        self._span_length += size
        if is_final or self._span_length >= parity.SPAN_BYTES:
            self._next_offset += parity.compute_block_size(self._span_length)
            self._span_length = 0

    def ends_at(self, offset: int) -> bool:
        """Return whether all offsets matched, and the last parity block ends at `offset`."""
        return self._offsets_match and self._next_offset == offset


def _has_corrupt_final_record(source: ByteSource, end: int) -> bool:
    """Return whether a corrupt version 1 final record follows offset `end`, or ends the file."""
    record_size = framing.get_record_overhead(1)
    starts = end + len(framing.make_final_padding(end)), source.size - record_size
    candidates = (source.read_bytes(start, record_size) for start in starts)
    return any(
        len(candidate) == record_size and framing.resembles_final_record(candidate)
        for candidate in candidates
    )


def _find_intact_prefix(
    source: ByteSource, header: Header, chain_start: _ChainStart
) -> _IntactPrefix:
    """Follow the hash chain, and verify the signature at its end, which covers the whole chain.

    The chain does not check its last record, so the record before it is tried too.
    """
    last_two = deque(_iter_chained_records(source, header, chain_start), maxlen=2)
    for record, intact in reversed(last_two):
        if header.verify_signature(record.digest, record.signature):
            return intact
    offset, record_index, _ = chain_start
    return _IntactPrefix(offset, record_index, (offset, record_index))


def _iter_chained_records(
    source: ByteSource, header: Header, chain_start: _ChainStart
) -> Iterator[tuple[Record, _IntactPrefix]]:
    """Yield each record that continues the hash chain and the writer's layout.

    Each comes with the prefix that is intact if its signature is valid.
    """
    offset, next_index, chain_hash = chain_start
    rescan_point, span = (offset, next_index), bytearray()
    while located := _read_record(source, header, offset) or _read_padded_final_record(
        source, header, offset
    ):
        start, data, record = located
        if (record.record_index, record.previous_hash) != (next_index, chain_hash):
            return
        end, trailer = start + len(data), b""
        if header.version > 1:
            span += data
            if record.is_final or len(span) >= parity.SPAN_BYTES:
                trailer = parity.pack_span_trailer(header, bytes(span), record.is_final)
                span = bytearray()
        elif record.is_final and start != offset + len(framing.make_final_padding(offset)):
            return
        is_trailer_intact = source.read_bytes(end, len(trailer)) == trailer
        offset = end + len(trailer)
        if record.is_final:
            if source.size < offset:
                yield (
                    record,
                    _IntactPrefix(end, next_index, rescan_point, "cut after the final record"),
                )
            elif is_trailer_intact and source.size == offset:
                yield record, _IntactPrefix(offset, next_index, rescan_point, "finished")
            return
        next_index, chain_hash = next_index + 1, record.chain_hash
        if is_trailer_intact and not span:
            rescan_point = end, next_index
        yield record, _IntactPrefix(offset if is_trailer_intact else end, next_index, rescan_point)
        if not is_trailer_intact:
            return


def _read_padded_final_record(
    source: ByteSource, header: Header, offset: int
) -> LocatedRecord | None:
    padding = framing.make_final_padding(offset)
    if header.version > 1 or source.read_bytes(offset, len(padding)) != padding:
        return None
    located = _read_record(source, header, offset + len(padding))
    return located if located and located.record.is_final else None


def _iter_ordered_records(
    source: ByteSource, header: Header, start: int, next_index: int
) -> Iterator[tuple[LocatedRecord, bool]]:
    """Yield each authentic record up to the final one, and whether its index is a new maximum."""
    start = max(start, header.first_record_offset)
    if header.version > 1:
        source = parity.RepairedSource(source, header, start)
    for located in _iter_signed_records(source, header, start):
        is_in_order = located.record.record_index >= next_index
        yield located, is_in_order
        if is_in_order:
            if located.record.is_final:
                return
            next_index = located.record.record_index + 1


def _iter_signed_records(
    source: ByteSource, header: Header, offset: int
) -> Iterator[LocatedRecord]:
    """Yield each record from `offset` on whose signature is valid, in file order."""
    # An invalid record may overlap the start of a valid one, so the search continues inside it.
    # Bytes inside two invalid records are skipped, or nested forgeries would take quadratic time.
    invalid_end = offset
    while (start := source.find_marker(framing.MARKER, offset)) is not None:
        offset = start + 1
        if located := _read_record(source, header, start):
            end = start + len(located.data)
            if header.verify_signature(located.record.digest, located.record.signature):
                yield located
                offset = end
            else:
                offset = max(offset, min(invalid_end, end))
                invalid_end = max(invalid_end, end)


def _read_record(source: ByteSource, header: Header, offset: int) -> LocatedRecord | None:
    size = framing.parse_record_size(header, source.read_bytes(offset, framing.RECORD_HEADER_SIZE))
    if size is None or offset + size > source.size:
        return None
    data = source.read_bytes(offset, size)
    return LocatedRecord(offset, data, Record.from_bytes(header, data))
