"""Random access to the bytes of a file or pipe, and a file-like view of a range of them."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import BinaryIO

from edge.errors import InputError

# Piped input that cannot be decoded sequentially is buffered in memory, never on disk.
MAX_BUFFERED_BYTES = 256 << 20
UNBOUNDED = 1 << 62
_READ_SIZE = 1 << 18
_MAX_MATCH_BYTES = 64


class ByteSource:
    """Reads `file` by offset. The bytes of a pipe are buffered until they are released."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._is_pipe = file, not file.seekable()
        self._buffer = bytearray()
        self._bytes_read = 0
        self._origin = 0 if self._is_pipe else file.tell()
        # A pipe's size is known only once it has ended.
        self.size = UNBOUNDED if self._is_pipe else file.seek(0, os.SEEK_END) - self._origin

    def read_at(self, offset: int, count: int) -> bytes:
        """Return `count` bytes from `offset`, or fewer at the end of the input."""
        if offset >= self.size:
            return b""
        if not self._is_pipe:
            self._file.seek(self._origin + offset)
            return self._file.read(count)
        self._fill_buffer(offset + count)
        return bytes(self._buffer[offset - self._origin : offset - self._origin + count])

    def buffer_to_end(self) -> None:
        """Buffer a pipe to its end, so that `size` is known."""
        self._fill_buffer(UNBOUNDED)

    def release_before(self, offset: int) -> None:
        """Discard the buffered bytes before `offset`. They cannot be read again."""
        if self._is_pipe:
            del self._buffer[: offset - self._origin]
            self._origin = offset

    def find_pattern(self, patterns: Iterable[bytes], start: int) -> int:
        """Return the offset of the first match of any pattern from `start`, or else `size`."""
        # Patterns that start with a literal are much faster to search for separately.
        compiled = [re.compile(pattern, re.DOTALL) for pattern in patterns]
        while chunk := self.read_at(start, _READ_SIZE + _MAX_MATCH_BYTES):
            match_offsets = [
                match.start() for pattern in compiled if (match := pattern.search(chunk))
            ]
            if match_offsets and min(match_offsets) < _READ_SIZE:
                return start + min(match_offsets)
            start += _READ_SIZE
        return self.size

    def _fill_buffer(self, end: int) -> None:
        while self.size == UNBOUNDED and (missing_count := end - self._bytes_read) > 0:
            if len(self._buffer) > MAX_BUFFERED_BYTES:
                raise InputError(
                    f"audio other than WAV from a pipe is limited to "
                    f"{MAX_BUFFERED_BYTES >> 20} MiB",
                    hint="name the file instead, or pipe WAV, which may be of any length",
                )
            chunk = self._file.read(min(missing_count, _READ_SIZE))
            self._buffer += chunk
            self._bytes_read += len(chunk)
            if not chunk:
                self.size = self._bytes_read


@dataclass
class FileSegment:
    """A file-like view of one of the concatenated files in `source`.

    It has no `name`, so decoders detect the format from the contents alone.
    """

    source: ByteSource
    start: int
    end: int
    # The container's structure shows that its end is missing.
    is_truncated: bool = False
    # Offsets within the segment at which bytes are missing or invalid.
    discontinuities: list[int] = field(default_factory=list)
    # Replacements for wrong size fields in the header, by offset in the source.
    header_patches: dict[int, bytes] = field(default_factory=dict)
    # For a chunked container, the source offsets that the sample data should occupy.
    data_range: range | None = None
    position: int = 0
    # Until a decoder accepts the segment, another may need to read it from the start.
    is_opening: bool = True

    def read(self, count: int) -> bytes:
        offset = self.start + self.position
        data = self.source.read_at(offset, max(min(count, self.end - offset), 0))
        for patch_offset, patch in self.header_patches.items():
            if offset - len(patch) < patch_offset < offset + len(data):
                prefix_size, skipped = max(patch_offset - offset, 0), max(offset - patch_offset, 0)
                suffix = data[patch_offset + len(patch) - offset :]
                data = (data[:prefix_size] + patch[skipped:] + suffix)[: len(data)]
        self.position += len(data)
        return data

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = max((0, self.position, self.end - self.start)[whence] + offset, 0)
        return self.position

    def tell(self) -> int:
        return self.position
