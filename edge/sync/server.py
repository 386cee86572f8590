"""The recorder's side of `sync`: lists, hashes, reads and removes bundles and keys."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from edge.config import RecordingConfig, load_config
from edge.errors import InputError, LmicError
from edge.storage.files import (
    lock_directory,
    open_regular_file,
    sync_directory,
    translate_os_errors,
)
from edge.storage.locks import is_locked
from edge.storage.protected_files import detect_protected_file_type
from edge.storage.sectors import SectorReader
from edge.sync import protocol
from edge.sync.protocol import CHUNK_BYTES, SourceFile


def serve_files(scope: str, state_path: Path, requests: IO[bytes], responses: IO[bytes]) -> None:
    """Serve the files of `scope` until the client quits or disconnects."""
    listing = _Listing()
    key_parent = Path.home() if scope == "user" else state_path
    for directory in key_parent, key_parent / "keys":
        listing.add_directory(directory, protocol.KEY_SUFFIX)
    if scope == "service":
        listing.add_recordings(state_path)
    # The newline ends any output of the login shell.
    responses.write(b"\n" + protocol.GREETING)
    protocol.write_message(
        responses, {"files": list(map(asdict, listing.files)), "errors": listing.errors}
    )
    with suppress(EOFError):
        while True:
            try:
                request = protocol.read_message(requests)
                if request["operation"] == "quit":
                    return
                response, data = _handle_request(request, listing.files)
            except LmicError as error:
                response, data = _serialize_error(error), b""
            except (ValueError, LookupError, TypeError, OverflowError) as error:
                raise InputError(
                    f"sync-server received an invalid request: {error!r:.200}",
                    hint="run `lmic-edge sync` on your computer, which starts this command",
                ) from error
            protocol.write_message(responses, response, data)


class _Listing:
    """The files to serve. An unreadable file or directory is an error that hides no other."""

    def __init__(self) -> None:
        self.files: list[SourceFile] = []
        self.errors: list[dict[str, str]] = []

    def add_recordings(self, state_path: Path) -> None:
        """Add the service's fallback directory, and the configured one if it differs."""
        fallback = RecordingConfig().resolve_directory(state_path)
        self.add_directory(fallback, protocol.BUNDLE_SUFFIX)
        with self._capture_errors(state_path):
            primary = load_config(state_path).recording.resolve_directory(state_path)
            if primary.resolve() != fallback.resolve():
                if not primary.exists():
                    raise InputError(
                        f"recording.folder {primary} does not exist on the recorder",
                        hint="mount its disk, and run `lmic-edge sync` again",
                    )
                self.add_directory(primary, protocol.BUNDLE_SUFFIX)

    def add_directory(self, directory: Path, suffix: str) -> None:
        with self._capture_errors(directory), suppress(FileNotFoundError, NotADirectoryError):
            for path in sorted(directory.iterdir()):
                if protocol.is_transferable_name(path.name) and path.suffix.lower() == suffix:
                    with self._capture_errors(path), suppress(FileNotFoundError):
                        self._add_file(path)

    def _add_file(self, path: Path) -> None:
        if path.is_symlink() or not path.is_file():
            return
        if path.suffix.lower() == protocol.KEY_SUFFIX and detect_protected_file_type(path) != "key":
            return
        # The writer locks a bundle before its first byte, so a file that has bytes and then has no
        # lock is closed. Its size is final only after the lock is tested.
        is_empty = not path.stat().st_size
        is_in_progress = is_locked(path)
        status = path.stat()
        if is_in_progress or not is_empty:
            modified_ns = max(status.st_mtime_ns, 0)
            self.files.append(
                SourceFile(len(self.files), str(path), status.st_size, modified_ns, is_in_progress)
            )

    @contextmanager
    def _capture_errors(self, path: Path) -> Iterator[None]:
        try:
            with translate_os_errors("read", f"{path} on the recorder"):
                yield
        except LmicError as error:
            if isinstance(error.__cause__, PermissionError):
                error.hint = "wait for other lmic-edge commands there to end, or check its owner"
            self.errors.append(_serialize_error(error))


def _serialize_error(error: LmicError) -> dict[str, str]:
    return {"error": str(error), "hint": error.hint}


def _handle_request(
    request: dict[str, Any], files: list[SourceFile]
) -> tuple[dict[str, Any], bytes]:
    source = files[request["index"]]
    path = Path(source.path)
    match request["operation"]:
        case "hash":
            return {"sha256": _compute_sha256(path)}, b""
        case "read":
            size = min(CHUNK_BYTES, max(source.size_bytes - request["offset"], 0))
            with open_regular_file(path) as file, translate_os_errors("read", path):
                return {}, SectorReader(file).read_range(request["offset"], size)
        case "remove":
            _remove_file(path, request["sha256"], request["marker"])
            return {}, b""
    raise ValueError(f"unknown operation {request['operation']!r}")


def _compute_sha256(path: Path) -> str:
    """Hash the file as `read` serves it, with unreadable sectors as zeros for parity to repair."""
    digest = hashlib.sha256()
    with open_regular_file(path) as file, translate_os_errors("read", path):
        size, reader = os.fstat(file.fileno()).st_size, SectorReader(file)
        for offset in range(0, size, CHUNK_BYTES):
            digest.update(reader.read_range(offset, min(CHUNK_BYTES, size - offset)))
    return digest.hexdigest()


def _remove_file(path: Path, copy_sha256: str, marker: str) -> None:
    """Remove `path` if it equals the client's copy. `marker` names a file beside that copy."""
    if not re.fullmatch("[0-9a-f]{32}", marker):
        raise ValueError(f"invalid marker {marker!r}")
    if os.path.lexists(path.with_name(protocol.MARKER_PREFIX + marker)):
        raise InputError(
            f"{path} was not removed, because its copy is in the same directory",
            hint="sync to a directory that is not the recorder's own",
        )
    # `key passwd` replaces a key under the same lock.
    with lock_directory(path.parent), translate_os_errors("remove", path):
        if is_locked(path) or _compute_sha256(path) != copy_sha256:
            raise LmicError(
                f"{path} was not removed, because it changed after it was copied",
                hint="run `lmic-edge sync` again",
            )
        path.unlink()
        sync_directory(path.parent)
