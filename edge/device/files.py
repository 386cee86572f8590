"""Atomic replacement of a file in the state directory."""

import os
import sys
from pathlib import Path

from edge.storage.files import write_atomically
from edge.storage.protected_files import ProtectedFileType


def replace_state_file(path: Path, data: bytes, replaces: ProtectedFileType | None = None) -> None:
    """Write `data` to `path` atomically and durably."""
    with write_atomically(path, overwrite=True, replaces=replaces) as file:
        file.write(data)
        # A command that runs as root must leave the file readable by the state's owner.
        if sys.platform != "win32" and os.geteuid() == 0:
            status = (path if path.exists() else path.parent).stat()
            if status.st_uid != os.fstat(file.fileno()).st_uid:
                os.fchown(file.fileno(), status.st_uid, status.st_gid)
