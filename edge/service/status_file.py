"""The file in which a running service publishes its status, for the `status` command.

The service locks the file's directory while it runs, so a reader can detect a killed service.
"""

import json
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from edge.errors import LmicError
from edge.storage.files import (
    lock_directory,
    read_small_file,
    translate_os_errors,
    write_atomically,
)
from edge.storage.locks import is_locked
from edge.storage.paths import create_private_directory

STOPPED = "stopped"
# The installer links `run` to a directory in memory.
_RELATIVE_PATH = Path("run", "status.json")
_MAX_FILE_BYTES = 1 << 20
_CLOSE_TIMEOUT_SECONDS = 2.0
_RETRY_INTERVAL_SECONDS = 1.0
_KILLED_FAULT = "the service was killed or lost power; `journalctl -u lmic-edge` may show why"


@dataclass(frozen=True)
class LastRecording:
    bundle: str
    # The time of the last write, in seconds since the epoch.
    modified_time: float
    size_bytes: int
    # The duration is encrypted, so only the service that stored the bundle knows it.
    audio_seconds: float | None = None

    @classmethod
    def from_path(cls, path: Path, audio_seconds: float | None = None) -> Self | None:
        """Describe the bundle at `path`, or return None if it is no longer there."""
        with suppress(OSError):
            status = path.stat()
            return cls(str(path.absolute()), status.st_mtime, status.st_size, audio_seconds)
        return None


def find_last_recording(directories: Iterable[Path]) -> LastRecording | None:
    """Return the bundle that was modified last, in those of `directories` that are readable."""
    paths = (path for directory in directories for path in directory.glob("*.lmic"))
    recordings = filter(None, map(LastRecording.from_path, paths))
    return max(recordings, key=lambda recording: recording.modified_time, default=None)


@dataclass(frozen=True)
class ServiceStatus:
    state: str = "starting"
    faults: tuple[str, ...] = ()
    # Unlike `state`, this shows a recording during a fault.
    is_recording: bool = False
    output_directory: str | None = None
    # The size of a bundle for each second of audio.
    bytes_per_second: float | None = None
    last_recording: LastRecording | None = None


class StatusFile:
    """As a context manager, writes each update on its own thread, so that no caller waits."""

    def __init__(self, state_path: Path) -> None:
        self._path = state_path / _RELATIVE_PATH
        self._status = ServiceStatus()
        self._changed_event = threading.Event()
        self._thread = threading.Thread(target=self._write_updates, name="status", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.update_status(state=STOPPED, is_recording=False)
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def update_status(self, **changes: Any) -> None:
        """Change fields of the `ServiceStatus`. Only one thread may call this."""
        if (status := replace(self._status, **changes)) != self._status:
            self._status = status
            self._changed_event.set()

    def _write_updates(self) -> None:
        # A failed write must not stop the recorder, so it is only retried.
        while True:
            with suppress(LmicError):
                # A mistyped --home is not created.
                if self._path.parent.parent.is_dir():
                    create_private_directory(self._path.parent)
                with lock_directory(self._path.parent):
                    while self._write_status().state != STOPPED:
                        self._changed_event.wait()
                    return
            if self._status.state == STOPPED:
                return
            self._changed_event.wait(_RETRY_INTERVAL_SECONDS)
            self._changed_event.clear()

    def _write_status(self) -> ServiceStatus:
        self._changed_event.clear()
        status = self._status
        with write_atomically(self._path, overwrite=True) as file:
            file.write(json.dumps(asdict(status)).encode())
            # Any user may read it, like the unit's status in systemd.
            with suppress(OSError):
                os.fchmod(file.fileno(), 0o644)
        return status


def read_service_status(state_path: Path) -> ServiceStatus:
    """Return the published status, with the state `STOPPED` unless a service is running."""
    path = state_path / _RELATIVE_PATH
    with translate_os_errors("read", path):
        try:
            path.stat()
        except FileNotFoundError:
            return ServiceStatus(STOPPED)
        # Testing on both sides of the read tolerates a service that starts or stops meanwhile.
        is_running = is_locked(path.parent)
        status = _parse_status(read_small_file(path, _MAX_FILE_BYTES), path)
        is_running = is_running or is_locked(path.parent) or os.name == "nt"
    if is_running or status.state == STOPPED:
        return status
    return replace(status, state=STOPPED, is_recording=False, faults=(_KILLED_FAULT,))


def _parse_status(data: bytes, path: Path) -> ServiceStatus:
    try:
        fields = json.loads(data)
        last_recording = fields["last_recording"] and LastRecording(**fields["last_recording"])
        return ServiceStatus(
            **fields | {"faults": tuple(fields["faults"]), "last_recording": last_recording}
        )
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise LmicError(
            f"{path} is not a valid status file: {error!r}",
            hint="restart the service, which writes it again",
        ) from error
