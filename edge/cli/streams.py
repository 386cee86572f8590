"""Wraps the standard streams so that a write error never produces a traceback."""

import errno
import io
import os
import sys
from typing import Any, TextIO

from edge.storage.files import translate_os_errors


class _GuardedFile(io.FileIO):
    """Discards all writes after a failure, so that the flush at exit cannot fail again."""

    is_required = False
    write_error: OSError | None = None

    def write(self, data: Any) -> int:
        if self.write_error is None:
            try:
                return super().write(data)
            except OSError as error:
                self.write_error = error
                self.raise_write_error()
        return memoryview(data).nbytes

    def raise_write_error(self) -> None:
        if self.is_required and self.write_error:
            if self.write_error.errno == errno.EPIPE:
                raise self.write_error  # The reader closed the pipe; click exits quietly.
            with translate_os_errors("write", "standard output"):
                raise self.write_error


def flush_stdout() -> None:
    """Flush standard output, and raise if any write failed, even one that was caught."""
    sys.stdout.flush()
    if isinstance(
        raw_file := getattr(getattr(sys.stdout, "buffer", None), "raw", None), _GuardedFile
    ):
        raw_file.raise_write_error()


def guard_standard_streams() -> None:
    """Make a write error on stdout fail the command, and ignore one on stderr.

    A lost diagnostic message must not stop a recording.
    """
    # A closed descriptor would be reused by the next open file, which would receive messages.
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdin = sys.stdin or os.fdopen(0, closefd=False)
    sys.stdout = _guard_stream(1, sys.stdout, is_required=True)
    sys.stderr = _guard_stream(2, sys.stderr, is_required=False)


def _guard_stream(descriptor: int, original_stream: TextIO | None, is_required: bool) -> TextIO:
    raw_file = _GuardedFile(descriptor, "w", closefd=False)
    raw_file.is_required = is_required
    encoding = original_stream.encoding if original_stream else None
    return io.TextIOWrapper(
        io.BufferedWriter(raw_file), encoding, "backslashreplace", line_buffering=True
    )
