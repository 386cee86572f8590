"""Bounded reads, atomic private writes, and translation of OS errors into `LmicError`."""

import errno
import os
import secrets
import select
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from edge.storage.protected_files import ProtectedFileType, detect_protected_file_type
from models_onnx.errors import LmicError

# A named pipe that has no writer after this time reads as empty.
_PIPE_WRITER_TIMEOUT_SECONDS = 2
_HINT_BY_ERRNO = {
    errno.EEXIST: "choose another name, or move that file away",
    errno.ENOENT: "check the path, and that its directory exists",
    errno.ENOSPC: "free some space, or choose another disk",
    errno.EDQUOT: "free some space, or choose another disk",
    errno.EFBIG: "choose a disk that takes larger files",
    errno.EROFS: "choose a directory that you can write to",
    errno.EACCES: "check the permissions of the file and its directory",
}


@contextmanager
def translate_os_errors(verb: str, path: object) -> Iterator[None]:
    """Turn an OSError into "cannot VERB PATH: cause", with a hint."""
    try:
        yield
    except OSError as error:
        cause = "it already exists" if error.errno == errno.EEXIST else error.strerror or error
        hint = _HINT_BY_ERRNO.get(error.errno or 0, "check the path and the disk")
        raise LmicError(f"cannot {verb} {path}: {cause}", hint=hint) from error


def open_regular_file(path: Path) -> BinaryIO:
    """Open `path` for reading. Refuse a pipe or a device, which could block indefinitely."""
    with translate_os_errors("read", path):
        _require_regular_file(path)
        return path.open("rb", buffering=0)


def read_small_file(path: Path, max_bytes: int, allow_stream: bool = False) -> bytes:
    """Return the contents of `path`, or raise `LmicError` if they exceed `max_bytes`.

    `allow_stream` accepts a pipe or a device, such as the shell's `<(command)`.
    """
    with translate_os_errors("read", path):
        if not allow_stream:
            _require_regular_file(path)
        with _open_pipe(path) if path.is_fifo() else path.open("rb") as file:
            data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise LmicError(
            f"{path} exceeds the limit of {max_bytes:,} bytes",
            hint="check that it is the right file, and that nothing was appended to it",
        )
    return data


@contextmanager
def _open_pipe(path: Path) -> Iterator[BinaryIO]:
    """Open a pipe for reading. A plain `open` would wait for a writer without a timeout."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        select.select([file], [], [], _PIPE_WRITER_TIMEOUT_SECONDS)
        os.set_blocking(file.fileno(), True)
        yield file


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive advisory lock on `directory`. Windows has no such lock.

    A lock on a file would not survive `write_atomically`, which replaces the inode.
    """
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with translate_os_errors("lock", directory):
                descriptor = os.open(directory, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def create_private_file(path: Path) -> BinaryIO:
    """Create an unbuffered file of mode 0600. Raise FileExistsError if `path` exists."""
    return open(path, "x+b", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to the disk, if the file system supports that."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


def require_new_path(path: str | Path) -> None:
    """Raise `LmicError` if `path` cannot be created. Call this before long work."""
    require_writable_path(path, overwrite=False)


def require_writable_path(
    path: str | Path, overwrite: bool, replaces: ProtectedFileType | None = None
) -> None:
    """Raise `LmicError` if `write_atomically` would refuse the same arguments."""
    with translate_os_errors("write", path):
        target = _resolve_target(path, overwrite)
        if overwrite and target.exists():
            _require_replaceable(Path(path), replaces)
        else:
            with suppress(FileNotFoundError):
                os.lstat(target)
                raise OSError(errno.EEXIST, "")
        if not target.parent.is_dir():
            raise OSError(errno.ENOENT, f"the directory {target.parent} does not exist")
        if not os.access(target.parent, os.W_OK | os.X_OK):
            raise OSError(errno.EROFS, f"the directory {target.parent} is not writable")


@contextmanager
def write_atomically(
    path: str | Path, overwrite: bool = False, replaces: ProtectedFileType | None = None
) -> Iterator[BinaryIO]:
    """Yield a seekable file that becomes `path`, with mode 0600, only if the block succeeds.

    Until then the file is unnamed, so even SIGKILL leaves nothing behind. `overwrite` does not
    replace a key, a bundle or device state, unless `replaces` names that file type.
    """
    require_writable_path(path, overwrite, replaces)
    with translate_os_errors("write", path):
        target = _resolve_target(path, overwrite)
        with _create_unnamed_file(target.parent) as raw_file:
            with open(raw_file.fileno(), "r+b", closefd=False) as file:
                yield file
            if overwrite or not _link_unnamed_file(raw_file, target):
                with _stage_file(raw_file, target) as staged_path:
                    # Another command may have put a key there during the work.
                    require_writable_path(path, overwrite, replaces)
                    (Path.replace if overwrite else rename_without_replacing)(staged_path, target)
        sync_directory(target.parent)


def _resolve_target(path: str | Path, overwrite: bool) -> Path:
    # Overwriting follows a symbolic link, or the old contents would live on behind it.
    return Path(os.path.realpath(path) if overwrite else path)


def _require_replaceable(path: Path, replaces: ProtectedFileType | None) -> None:
    _require_regular_file(path)
    if (file_type := detect_protected_file_type(path)) not in (None, replaces):
        raise LmicError(
            f"will not replace the {file_type} {path}, even with --force",
            hint="name another output, or move that file away yourself",
        )


def _create_unnamed_file(directory: Path) -> BinaryIO:
    if sys.platform == "linux":
        # Unlike a TemporaryFile, this file can be linked later. FAT and NFS do not support it.
        with suppress(OSError):
            return os.fdopen(
                os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o600), "r+b", buffering=0
            )
    return tempfile.TemporaryFile(buffering=0, dir=directory)


def _link_unnamed_file(file: BinaryIO, name: Path) -> bool:
    """Link the unnamed `file` to `name`. Return False if the system does not support that."""
    os.fsync(file.fileno())
    try:
        # An absolute path ignores src_dir_fd, which only makes Python follow the link in /proc.
        os.link(f"/proc/self/fd/{file.fileno()}", name, src_dir_fd=file.fileno())
    except FileExistsError:
        raise
    except (OSError, NotImplementedError):
        return False
    return True


@contextmanager
def _stage_file(file: BinaryIO, target: Path) -> Iterator[Path]:
    """Yield a temporary path beside `target` that holds the contents of `file`.

    The name is not hidden, so that the user notices the file if the process is killed.
    """
    staged_path = target.with_name(f"{target.name[:40]}.{secrets.token_hex(4)}.part")
    try:
        if not _link_unnamed_file(file, staged_path):
            file.seek(0)
            with create_private_file(staged_path) as raw_file:
                with open(raw_file.fileno(), "wb", closefd=False) as copy:
                    shutil.copyfileobj(file, copy)
                os.fsync(raw_file.fileno())
        yield staged_path
    finally:
        with suppress(OSError):
            staged_path.unlink()


def _require_regular_file(path: Path) -> None:
    if not stat.S_ISREG(path.stat().st_mode):
        raise LmicError(f"{path} is a directory, pipe or device", hint="name a regular file")


def rename_without_replacing(temporary_path: Path, target: Path) -> None:
    try:
        os.link(temporary_path, target)
    except FileExistsError:
        raise
    except OSError:
        # FAT and exFAT have no hard links: create an exclusive placeholder, then replace it.
        create_private_file(target).close()
        try:
            temporary_path.replace(target)
        finally:
            if temporary_path.exists():
                target.unlink()
