"""Advisory locks that show other processes that a file is in use. Windows has none."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


def lock_file(file: BinaryIO) -> None:
    """Lock `file` until it is closed. A file system without locks must not prevent a write."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)


def is_locked(path: Path) -> bool:
    """Return whether `lock_file` or `lock_directory` holds a lock on `path`."""
    if sys.platform != "win32":
        import fcntl

        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
    return False
