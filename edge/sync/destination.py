"""The directory that `sync` copies into. No file in it is ever replaced."""

import hashlib
import io
import itertools
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edge.storage.files import (
    create_private_file,
    rename_without_replacing,
    sync_directory,
    translate_os_errors,
)
from edge.storage.paths import create_private_directory
from edge.sync.protocol import MARKER_PREFIX, SourceFile

# With four bytes for each character, a name with a hash still fits in 255 bytes.
_MAX_STEM_LENGTH = 50


class Destination:
    """Creates `root`, with its subdirectories for bundles and keys."""

    def __init__(self, root: Path) -> None:
        self.bundle_directory, self.key_directory = root / "recordings", root / "keys"
        for directory in self.bundle_directory, self.key_directory:
            _create_durable_directory(directory)

    def get_partial_path(self, source: SourceFile, sha256: str) -> Path:
        """Return the path of an unfinished copy. Its hash prevents resuming with another file."""
        return self._get_directory(source) / f".{sha256}.part"

    def has_same_size_and_time(self, source: SourceFile) -> bool:
        with suppress(OSError, ValueError):
            status = (self._get_directory(source) / source.name).lstat()
            return stat.S_ISREG(status.st_mode) and (status.st_size, status.st_mtime_ns) == (
                source.size_bytes,
                source.modified_ns,
            )
        return False

    def find_copy_path(self, source: SourceFile, sha256: str) -> tuple[Path, bool]:
        """Return the path for `source`, and whether a flushed copy is already there."""
        for path in self._iter_candidate_paths(source, sha256):
            if not os.path.lexists(path):
                return path, False
            # A symbolic link could point to the source itself.
            with suppress(OSError):
                status = path.lstat()
                if (
                    stat.S_ISREG(status.st_mode)
                    and status.st_size == source.size_bytes
                    and flush_and_hash_file(path) == sha256
                ):
                    sync_directory(path.parent)
                    return path, True
        raise AssertionError("the candidate paths are unbounded")

    def _iter_candidate_paths(self, source: SourceFile, sha256: str) -> Iterator[Path]:
        directory, suffix = self._get_directory(source), "." + source.name.rpartition(".")[2]
        prefix = ""
        if _is_valid_file_name(source.name):
            yield directory / source.name
            prefix = source.name.removesuffix(suffix)[:_MAX_STEM_LENGTH] + "-"
        yield directory / f"{prefix}{sha256[:12]}{suffix}"
        for number in itertools.count(2):
            yield directory / f"{prefix}{sha256[:12]}-{number}{suffix}"

    def _get_directory(self, source: SourceFile) -> Path:
        return self.key_directory if source.is_key else self.bundle_directory


def _is_valid_file_name(name: str) -> bool:
    if sys.platform == "win32" and ("\\" in name or ":" in name or os.path.isreserved(name)):
        return False
    # JSON cannot portably hold, and macOS cannot store, a name that is not valid Unicode.
    return name.encode(errors="replace").decode() == name


def _create_durable_directory(directory: Path) -> None:
    paths = [directory.absolute(), *directory.absolute().parents]
    missing_paths = [path for path in paths if not os.path.lexists(path)]
    for path in reversed(missing_paths or [directory]):
        create_private_directory(path)
        with translate_os_errors("create", path):
            sync_directory(path.parent)


def flush_and_hash_file(path: Path) -> str:
    """Flush `path` to its disk, and return the SHA-256 of what is read back."""
    # Windows flushes only a writable descriptor.
    with io.FileIO(path, "r+" if sys.platform == "win32" else "r") as file:
        os.fsync(file.fileno())
        if sys.platform == "darwin":
            import fcntl

            # fsync alone leaves the data in the drive's cache. Network volumes lack this call.
            with suppress(OSError):
                fcntl.fcntl(file, fcntl.F_FULLFSYNC)
        if sys.platform == "linux":
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return hashlib.file_digest(file, "sha256").hexdigest()


def publish_copy(partial_path: Path, path: Path, modified_ns: int) -> None:
    """Durably rename a finished copy to `path`, which must not exist."""
    with translate_os_errors("write", path):
        # Without the time, the next run compares hashes instead.
        with suppress(OSError, OverflowError):
            os.utime(partial_path, ns=(modified_ns, modified_ns))
        rename_without_replacing(partial_path, path)
        partial_path.unlink(missing_ok=True)
        sync_directory(path.parent)


@contextmanager
def create_marker(directory: Path) -> Iterator[str]:
    """Yield the token of a temporary file, by which a server recognizes `directory` as its own."""
    token = secrets.token_hex(16)
    path = directory / (MARKER_PREFIX + token)
    with translate_os_errors("write in", directory):
        create_private_file(path).close()
    try:
        yield token
    finally:
        with suppress(OSError):
            path.unlink()
