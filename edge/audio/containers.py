"""Splits concatenated audio files at their signatures, so that each is decoded separately.

In nearly every format, FFmpeg stops at the end of the first file without an error, or drops part of
the second.
"""

import re
import struct
from collections.abc import Iterator

from edge.audio.chunks import CHUNK_FORMATS, find_chunked_segment, find_next_file_offset
from edge.audio.signatures import (
    ADTS_FRAME,
    APE_TAG,
    ASF,
    FILE_SIGNATURES,
    FLAC,
    ID3,
    MATROSKA,
    MP4,
    MPEG_FRAME,
    OGG,
    XING,
    match_signature,
)
from edge.audio.source import ByteSource, FileSegment

_OGG_PAGE_HEADER = struct.Struct("<5sBqIIIB")
_OGG_BOS_FLAG, _OGG_EOS_FLAG = 2, 4


def iter_file_segments(source: ByteSource) -> Iterator[FileSegment]:
    """Yield a segment for each file in `source`. From a pipe, read each before the next."""
    start, is_first = 0, True
    while source.read_at(file_start := _skip_tags_and_zeros(source, start), 1):
        header = source.read_at(file_start, 64)
        is_known = _is_file_start(source, file_start)
        if not (is_known or is_first):
            start = source.find_pattern((ID3, *FILE_SIGNATURES), file_start + 1)
            continue
        segment = _find_segment(source, file_start, header)
        if not is_known and file_start and not any(source.read_at(0, 16)):
            segment.discontinuities.insert(0, 0)  # Zeros have replaced the start of the file.
        yield segment
        start, is_first = max(find_next_file_offset(segment), file_start + 1), False


def _skip_tags_and_zeros(source: ByteSource, offset: int) -> int:
    while header := source.read_at(offset, 129):
        if match_signature(header, ID3):
            # The size is four base-128 digits, and excludes the header and any footer.
            size = sum(digit << 7 * index for index, digit in enumerate(header[9:5:-1]))
            offset += size + (20 if header[5] & 0x10 else 10)
        elif match_signature(header, APE_TAG) and len(header) >= 32:
            # This flag marks a header, which precedes the tag's data. A footer follows it.
            offset += 32 + (int.from_bytes(header[12:16], "little") if header[23] & 0x20 else 0)
        elif header.startswith(b"TAG"):
            offset += 128
        elif (zero_count := _count_zeros(source, offset)) > 0:
            offset += zero_count
        else:
            break
    return offset


def _count_zeros(source: ByteSource, offset: int) -> int:
    """Return the number of padding zeros at `offset`, excluding those of a file's header."""
    if any(source.read_at(offset, 1)):
        return 0
    count = source.find_pattern([rb"[^\0]"], offset) - offset
    if count >= 3 and match_signature(source.read_at(offset + count - 3, 8), MP4):
        return count - 3
    is_known = match_signature(
        source.read_at(offset + count, 64), ID3, *FILE_SIGNATURES, *CHUNK_FORMATS
    )
    return count if offset or is_known or count >= 16 else 0


def _find_segment(source: ByteSource, start: int, header: bytes) -> FileSegment:
    """Return the segment at `start`, whose first bytes are `header`."""
    for pattern, chunk_format in CHUNK_FORMATS.items():
        if match_signature(header, pattern) and (
            segment := find_chunked_segment(source, start, chunk_format)
        ):
            return segment
    source.buffer_to_end()
    if match_signature(header, OGG):
        return _find_ogg_segment(source, start)
    if match_signature(header, MP4):
        return _find_mp4_segment(source, start)
    if match_signature(header, MATROSKA):
        return _find_matroska_segment(source, start)
    if match_signature(header, FLAC, ADTS_FRAME, ASF):
        return FileSegment(source, start, source.find_pattern(FILE_SIGNATURES, start + 1))
    if match_signature(header, MPEG_FRAME):
        return _find_mp3_segment(source, start, header)
    segment = FileSegment(source, start, source.size)
    if match_signature(header, rb"\.snd....\0\0\0\0"):
        segment.header_patches[start + 8] = b"\xff" * 4  # Mark an AU data size of 0 as unknown.
    return segment


def _find_mp3_segment(source: ByteSource, start: int, header: bytes) -> FileSegment:
    """Return an MP3 segment without tags or padding, which make FFmpeg ignore its duration."""
    end = source.find_pattern((ID3, APE_TAG, *FILE_SIGNATURES), start + 1)
    # If both flags are set, the frame count and the byte count follow them.
    if (
        (xing := match_signature(header, XING))
        and len(header) == 64
        and header[xing.end()] & 3 == 3
    ):
        stated_end = start + int.from_bytes(header[xing.end() + 5 :][:4])
        if start < stated_end < end <= _skip_tags_and_zeros(source, stated_end):
            end = stated_end
    return FileSegment(source, start, end)


def _find_ogg_segment(source: ByteSource, start: int) -> FileSegment:
    """Return the pages up to the next chained stream (RFC 3533), and locate lost pages.

    End-of-stream flags are often wrong, so only a beginning-of-stream flag ends the segment.
    """
    segment = FileSegment(source, start, start)
    next_page_numbers: dict[int, int] = {}
    past_first_pages, flags = False, 0
    while len(header := source.read_at(segment.end, _OGG_PAGE_HEADER.size + 255)) > 0:
        if len(header) < _OGG_PAGE_HEADER.size or not header.startswith(b"OggS\0"):
            next_page_start = source.find_pattern([rb"OggS\0"], segment.end + 1)
            if source.read_at(next_page_start, 6)[5:] in (b"", b"\2"):
                segment.is_truncated = not flags & _OGG_EOS_FLAG
                return segment
            segment.discontinuities.append(next_page_start - start)
            segment.end = next_page_start
            continue
        _, page_flags, granule, serial, page_number, _, lacing_count = _OGG_PAGE_HEADER.unpack_from(
            header
        )
        if page_flags & _OGG_BOS_FLAG and past_first_pages:
            break
        flags = page_flags
        past_first_pages |= not flags & _OGG_BOS_FLAG
        if page_number > next_page_numbers.get(serial, page_number):
            segment.discontinuities.append(segment.end - start)
        # In a saved broadcast, any page number may follow the headers, whose granule is 0.
        if granule > 0 or serial in next_page_numbers:
            next_page_numbers[serial] = page_number + 1
        page_start, lacing_values = segment.end, header[_OGG_PAGE_HEADER.size :][:lacing_count]
        segment.end += _OGG_PAGE_HEADER.size + lacing_count + sum(lacing_values)
        if source.read_at(segment.end, 4) != b"OggS" and segment.end != source.size:
            # The stated size of a page that lost bytes overlaps the next page.
            next_page_start = source.find_pattern([rb"OggS\0"], page_start + 1)
            if next_page_start < segment.end:
                segment.end, flags = next_page_start, 0
                if source.read_at(next_page_start, 6)[5:] in (b"", b"\2"):
                    segment.is_truncated = True
                    break
                segment.discontinuities.append(next_page_start - start)
    return segment


def _find_matroska_segment(source: ByteSource, start: int) -> FileSegment:
    """Return the EBML header and Segment elements: each is an ID, a size and a body (RFC 8794)."""
    end = start
    for _ in range(2):
        size = source.read_at(end + 4, 8).ljust(8, b"\0")
        # The first set bit gives the width of the size field, and is not part of the value.
        width = min(9 - size[0].bit_length(), 8)
        end += 4 + width + int.from_bytes(size[:width]) % (1 << 7 * width)
    if end != source.size and not _is_file_start(source, end):
        end = source.find_pattern([MATROSKA], start + 1)  # Browsers write an unknown size.
    return FileSegment(source, start, end)


def _is_file_start(source: ByteSource, offset: int) -> bool:
    return bool(
        match_signature(
            source.read_at(offset, 64), ID3, MPEG_FRAME, *FILE_SIGNATURES, *CHUNK_FORMATS
        )
    )


def _find_mp4_segment(source: ByteSource, start: int) -> FileSegment:
    """Return the top-level boxes up to the start of the next file."""
    offset = start
    while len(header := source.read_at(offset, 16)) >= 8:
        size, box_type = int.from_bytes(header[:4]), header[4:8]
        size = {0: source.size - offset, 1: int.from_bytes(header[8:])}.get(size, size)
        if offset > start and _is_file_start(source, offset):
            return FileSegment(source, start, offset)
        if size < 8 or not re.fullmatch(rb"[ -~]{4}", box_type) or offset + size > source.size:
            end = source.find_pattern([MP4], offset + 1)
            is_truncated = (
                box_type in (b"mdat", b"moof")
                or source.find_pattern([rb"moof\0\0\0\x10"], offset) < end
            )
            return FileSegment(source, start, end, is_truncated=is_truncated)
        offset += size
    return FileSegment(source, start, source.size)
