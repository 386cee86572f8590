"""Copies, verifies and optionally removes each file of a recorder, across reconnections."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from edge.errors import DamagedError, LmicError
from edge.storage.files import create_private_file, lock_directory, translate_os_errors
from edge.sync.connection import Connection, ConnectionLostError, SessionError, open_connection
from edge.sync.destination import Destination, create_marker, flush_and_hash_file, publish_copy
from edge.sync.protocol import SourceFile
from edge.sync.verification import verify_copy

# The delay before each consecutive reconnection. Any progress restarts the sequence.
_RECONNECT_DELAYS_SECONDS = (1, 3, 10)
_MAX_DOWNLOAD_ATTEMPTS = 2


@dataclass
class SyncResult:
    """`copied` holds local paths. `removed` and `in_progress` hold paths on the recorder."""

    copied: list[Path] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    in_progress: list[str] = field(default_factory=list)
    unchanged_count: int = 0
    received_bytes: int = 0
    errors: list[LmicError] = field(default_factory=list)


class Transfer:
    """One run of `sync`. `show_progress` yields a function that takes a file's received size."""

    def __init__(
        self,
        host: str,
        destination: Destination,
        remove_source: bool,
        show_progress: Callable[[SourceFile], AbstractContextManager[Callable[[int], object]]],
        on_warning: Callable[[str], object],
    ) -> None:
        self._host, self._destination, self._remove_source = host, destination, remove_source
        self._show_progress, self._on_warning = show_progress, on_warning
        self._result = SyncResult()
        self._finished_paths: set[str] = set()
        self._has_connected = False

    def sync_files(self) -> SyncResult:
        """Transfer every file. Errors are returned in the result, with the completed work."""
        # Concurrent runs would append to the same partial file.
        with lock_directory(self._destination.bundle_directory):
            try:
                self._sync_with_reconnection()
            except SessionError as error:
                self._result.errors.append(error)
        return self._result

    def _sync_with_reconnection(self) -> None:
        delays, last_progress = iter(_RECONNECT_DELAYS_SECONDS), (0, 0)
        while True:
            try:
                with open_connection(self._host) as connection:
                    self._sync_listings(connection)
                return
            except ConnectionLostError as error:
                progress = self._result.received_bytes, len(self._finished_paths)
                if progress != last_progress:
                    delays, last_progress = iter(_RECONNECT_DELAYS_SECONDS), progress
                if not self._has_connected or (delay_seconds := next(delays, None)) is None:
                    raise
                self._on_warning(f"{error}; reconnecting in {delay_seconds} s")
                time.sleep(delay_seconds)

    def _sync_listings(self, connection: Connection) -> None:
        for sources, errors in connection.iter_listings():
            self._has_connected = True
            known_messages = set(map(str, self._result.errors))
            self._result.errors += [error for error in errors if str(error) not in known_messages]
            for source in sources:
                if source.path not in self._finished_paths:
                    try:
                        self._sync_file(connection, source)
                    except SessionError:
                        raise
                    except LmicError as error:
                        self._result.errors.append(error)
                    self._finished_paths.add(source.path)

    def _sync_file(self, connection: Connection, source: SourceFile) -> None:
        result, destination = self._result, self._destination
        if source.is_in_progress:
            result.in_progress.append(source.path)
            return
        # Hashing every old bundle would read the whole card on each run.
        if not (self._remove_source or source.is_key) and destination.has_same_size_and_time(
            source
        ):
            result.unchanged_count += 1
            return
        sha256 = connection.fetch_sha256(source)
        path, has_copy = destination.find_copy_path(source, sha256)
        if not has_copy:
            partial_path = self._download_file(connection, source, sha256)
            publish_copy(partial_path, path, source.modified_ns)
            result.copied.append(path)
            if path.name != source.name:
                self._on_warning(
                    f"{source.path} is stored as {path}, because its name is invalid here or "
                    "belongs to a different or damaged file"
                )
        elif path not in result.copied:
            result.unchanged_count += 1
        verify_copy(path, source.is_key)
        if self._remove_source:
            with create_marker(path.parent) as marker:
                connection.remove_source(source, sha256, marker)
            result.removed.append(source.path)
            if source.is_key:
                self._on_warning(f"the recorder no longer has the key {path}; back it up now")

    def _download_file(self, connection: Connection, source: SourceFile, sha256: str) -> Path:
        """Return the path of a flushed partial file whose hash is `sha256`."""
        path = self._destination.get_partial_path(source, sha256)
        for _ in range(_MAX_DOWNLOAD_ATTEMPTS):
            with translate_os_errors("write", f"the copy of {source.name} in {path.parent}"):
                if not os.path.lexists(path):
                    create_private_file(path).close()
                with path.open("ab") as file, self._show_progress(source) as set_progress:
                    while (offset := file.tell()) < source.size_bytes:
                        set_progress(offset)
                        self._result.received_bytes += file.write(
                            connection.read_chunk(source, offset)
                        )
                if flush_and_hash_file(path) == sha256:
                    return path
                path.unlink()
        raise DamagedError(
            f"{_MAX_DOWNLOAD_ATTEMPTS} copies of {source.path} did not match its SHA-256",
            hint="run `lmic-edge sync` again; if this repeats, check the card and the disk",
        )
