"""Random access to the bytes of a bundle, in constant memory."""

import os
from abc import ABC, abstractmethod
from pathlib import Path

from edge.storage.files import open_regular_file, translate_os_errors
from edge.storage.sectors import SectorReader

_WINDOW_BYTES = 1 << 16


class ByteSource(ABC):
    """A sequence of `size` bytes, of which one window is cached."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._window_offset, self._window = 0, b""

    def read_bytes(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer at the end of the source."""
        size = min(size, self.size - offset)
        if size <= 0:
            return b""
        if not self._window_offset <= offset <= self._window_offset + len(self._window) - size:
            self._window = self._load_window(
                offset, min(max(size, _WINDOW_BYTES), self.size - offset)
            )
            self._window_offset = offset
        return self._window[offset - self._window_offset : offset - self._window_offset + size]

    def find_marker(self, marker: bytes, offset: int) -> int | None:
        """Return the offset of the first `marker` at or after `offset`, or None."""
        while len(self.read_bytes(offset, len(marker))) == len(marker):
            window_index = self._window.find(marker, offset - self._window_offset)
            if window_index >= 0:
                return self._window_offset + window_index
            offset = self._window_offset + len(self._window) - len(marker) + 1
        return None

    @abstractmethod
    def _load_window(self, offset: int, size: int) -> bytes: ...


class FileSource(ByteSource):
    """A file, with the size that it had when it was opened. Unreadable sectors read as zeros."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = open_regular_file(path)
        self._sector_reader = SectorReader(self._file)
        super().__init__(os.fstat(self._file.fileno()).st_size)

    def close(self) -> None:
        self._file.close()

    def _load_window(self, offset: int, size: int) -> bytes:
        with translate_os_errors("read", self._path):
            return self._sector_reader.read_range(offset, size)
