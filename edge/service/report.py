"""The report of the `status` command. It opens no device, and needs no private file."""

import os
import shutil
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from edge.config import RecordingConfig, load_config
from edge.errors import InputError, LmicError
from edge.service.status_file import (
    STOPPED,
    LastRecording,
    find_last_recording,
    read_service_status,
)
from edge.storage.files import translate_os_errors
from edge.storage.paths import is_directory


def build_status_report(state_path: Path) -> dict[str, Any]:
    if not is_directory(state_path):
        raise InputError(
            f"there is no device state in {state_path}",
            hint="run this on the recorder, as in `ssh HOST lmic-edge status`, or give --home",
        )
    status = read_service_status(state_path)
    faults, last_recording = list(status.faults), status.last_recording
    try:
        config = load_config(state_path).recording
    except LmicError as error:
        config = RecordingConfig()
        if (message := f"{error}; {error.hint}") not in faults:
            faults.append(message)
    directory = config.resolve_directory(state_path).absolute()
    if status.state != STOPPED:
        directory = Path(status.output_directory or directory)
    else:
        # `record` may have stored a bundle since the service stopped.
        newest = find_last_recording({directory, RecordingConfig().resolve_directory(state_path)})
        if newest and (not last_recording or newest.modified_time > last_recording.modified_time):
            last_recording = newest
    free_bytes = _measure_free_bytes(directory)
    usable_bytes = max(free_bytes - config.min_free_mb * 10**6, 0)
    return {
        "state": status.state,
        "faults": faults,
        "recording": status.is_recording,
        "directory": str(directory),
        "free_mb": free_bytes // 10**6,
        "free_hours": status.bytes_per_second and usable_bytes / status.bytes_per_second / 3600,
        "last_recording": last_recording and _describe_recording(last_recording),
    }


def _measure_free_bytes(directory: Path) -> int:
    """Measure `directory` or, if it is absent or hidden from this user, its nearest parent."""
    with translate_os_errors("read", directory):
        return shutil.disk_usage(next(filter(os.path.exists, [directory, *directory.parents]))).free


def _describe_recording(recording: LastRecording) -> dict[str, Any]:
    finished = datetime.fromtimestamp(recording.modified_time, UTC)
    return {
        "bundle": recording.bundle,
        "finished": finished.isoformat(timespec="seconds"),
        "bytes": recording.size_bytes,
        "audio_seconds": recording.audio_seconds,
    }
