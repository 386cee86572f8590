"""Reads a file on failing media, where some sectors return EIO."""

import errno
from typing import BinaryIO

SECTOR_BYTES = 4096


class SectorReader:
    """Returns zeros for an unreadable sector, and never retries it, since a retry can be slow."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._unreadable_sectors: set[int] = set()

    def read_range(self, offset: int, size: int) -> bytes:
        """Return exactly `size` bytes from `offset`, zero-padded past the end of the file."""
        end = offset + size
        sectors = range(offset // SECTOR_BYTES, -(-end // SECTOR_BYTES))
        if self._unreadable_sectors.isdisjoint(sectors):
            try:
                return self._read_padded(offset, size)
            except OSError as error:
                if error.errno != errno.EIO:
                    raise
        if len(sectors) <= 1:
            self._unreadable_sectors.update(sectors)
            return bytes(size)
        spans = (
            (max(offset, sector * SECTOR_BYTES), min(end, (sector + 1) * SECTOR_BYTES))
            for sector in sectors
        )
        return b"".join(self.read_range(start, stop - start) for start, stop in spans)

    def _read_padded(self, offset: int, size: int) -> bytes:
        # Linux ends a read early before a bad sector, and fails only the next one.
        self._file.seek(offset)
        data = b""
        while len(data) < size and (chunk := self._file.read(size - len(data))):
            data += chunk
        return data.ljust(size, b"\0")
