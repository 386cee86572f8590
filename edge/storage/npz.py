"""Reads untrusted .npz files within a size limit, and writes .npz files in constant memory.

`np.load` is unsuitable for untrusted files, because it allocates whatever a header declares.
"""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike, DTypeLike

from edge.errors import DamagedError
from edge.storage.files import open_regular_file, translate_os_errors, write_atomically
from models_onnx.errors import LmicError
from models_onnx.npz import PARSE_ERRORS, ArchiveTooLargeError, Arrays, read_archive


def read_npz(source: str | Path | BinaryIO, max_bytes: int) -> Arrays:
    """Read numeric or string arrays whose uncompressed size is at most `max_bytes` in total."""
    if isinstance(source, str | Path):
        with open_regular_file(Path(source)) as file, translate_os_errors("read", source):
            return _read_archive(file, max_bytes, str(source))
    return _read_archive(source, max_bytes, "the archive")


@contextmanager
def translate_array_errors(name: str, expected_formats: str = ".npz") -> Iterator[None]:
    """Translate the parse errors of `models_onnx.npz` into errors that name the file."""
    try:
        yield
    except PARSE_ERRORS as error:
        raise DamagedError(
            f"{name} is not a readable {expected_formats} file: "
            f"{str(error)[:200] or 'it ends early'}",
            hint="copy it again, or save plain arrays with numpy.savez",
        ) from error
    except MemoryError as error:
        raise LmicError(
            f"{name} does not fit in memory", hint="close other programs, or use a smaller file"
        ) from error


def _read_archive(file: BinaryIO, max_bytes: int, name: str) -> Arrays:
    with translate_array_errors(name):
        try:
            return read_archive(file, max_bytes)
        except ArchiveTooLargeError as error:
            raise LmicError(f"{name} {error}", hint="save fewer or smaller arrays") from error


@dataclass
class SpooledArray:
    """An array whose rows are buffered in an unnamed temporary file."""

    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]
    file: IO[bytes]
    row_count: int = 0

    def append_rows(self, rows: ArrayLike) -> None:
        array = np.asarray(rows, self.dtype).reshape(-1, *self.row_shape)
        self.file.write(array.tobytes())
        self.row_count += len(array)


class StreamingNpzWriter:
    """Writes an .npz in which several declared arrays grow at the same time."""

    def __init__(
        self, archive: zipfile.ZipFile, spool_directory: Path, exit_stack: ExitStack
    ) -> None:
        self._archive = archive
        self._spool_directory = spool_directory
        self._exit_stack = exit_stack
        self.spooled_arrays: dict[str, SpooledArray] = {}

    def declare_array(self, name: str, dtype: DTypeLike, *row_shape: int) -> None:
        file = self._exit_stack.enter_context(tempfile.TemporaryFile(dir=self._spool_directory))  # noqa: SIM115
        self.spooled_arrays[name] = SpooledArray(np.dtype(dtype), row_shape, file)

    def append_rows(self, **rows: ArrayLike) -> None:
        for name, new_rows in rows.items():
            self.spooled_arrays[name].append_rows(new_rows)

    def write_arrays(self, **arrays: ArrayLike) -> None:
        for name, array in arrays.items():
            with self._open_array_member(name) as member:
                np.save(member, array, allow_pickle=False)

    def write_spooled_arrays(self) -> None:
        for name, spooled_array in self.spooled_arrays.items():
            shape = spooled_array.row_count, *spooled_array.row_shape
            header = {"descr": spooled_array.dtype.str, "fortran_order": False, "shape": shape}
            with self._open_array_member(name) as member, spooled_array.file:
                npy.write_array_header_1_0(member, header)
                spooled_array.file.seek(0)
                shutil.copyfileobj(spooled_array.file, member, 1 << 20)

    def _open_array_member(self, name: str) -> IO[bytes]:
        return self._archive.open(f"{name}.npy", "w", force_zip64=True)


@contextmanager
def open_npz_writer(path: Path, overwrite: bool) -> Iterator[StreamingNpzWriter]:
    """Yield a writer whose file appears at `path` only if the block succeeds."""
    with (
        write_atomically(path, overwrite) as file,
        zipfile.ZipFile(file, "w") as archive,
        ExitStack() as exit_stack,
    ):
        writer = StreamingNpzWriter(archive, path.parent, exit_stack)
        yield writer
        writer.write_spooled_arrays()
