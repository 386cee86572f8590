"""A size-limited reader for untrusted .npz files.

np.load allocates whatever a header requests. These functions check sizes first, and raise one of
`PARSE_ERRORS` for malformed input.
"""

import io
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

type Arrays = dict[str, NDArray[Any]]

MAX_ARRAYS = 256
MAX_DIMENSIONS = 8
MAX_HEADER_BYTES = 4096
MAX_DIRECTORY_BYTES = 1 << 20
_READ_CHUNK_BYTES = 1 << 18

# Regular expressions keep untrusted text away from Python's and NumPy's parsers.
_DTYPE = re.compile(rb"'descr': *'([<>|=]?(?:b1|[iu][1248]|f[248]|f16|c8|c16|[SU][1-9]\d{0,7}))'")
_ORDER = re.compile(rb"'fortran_order': *(True|False)")
_SHAPE = re.compile(rb"'shape': *\(([\d, ]*)\)")
PARSE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    OverflowError,
    RuntimeError,
    TypeError,
    ValueError,
)


class ArchiveTooLargeError(ValueError):
    """The archive exceeds the caller's size limit, or `MAX_ARRAYS`."""


class NotPlainError(ValueError):
    """The array has an object or structured dtype."""


@dataclass(frozen=True)
class Member:
    """An unread archive member: its decompressed size in bytes, and a function that opens it."""

    size: int
    open: Callable[[], IO[bytes]]


@dataclass(frozen=True)
class ArrayHeader:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    order: Literal["C", "F"]

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _BoundedReader(io.RawIOBase):
    """A file wrapper that rejects large reads.

    zipfile loads a central directory of any size before its entries can be counted.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = file.seek(0, io.SEEK_END)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_SET and not 0 <= offset <= self._size:
            raise ValueError("it points outside itself")
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        if size > MAX_DIRECTORY_BYTES:
            raise ValueError(f"its directory is over the limit of {MAX_DIRECTORY_BYTES} bytes")
        return self._file.read(size if size >= 0 else MAX_DIRECTORY_BYTES)


@contextmanager
def open_archive(file: BinaryIO) -> Iterator[dict[str, Member]]:
    """Yield the members by array name, without reading their data."""
    with zipfile.ZipFile(_BoundedReader(file)) as archive:
        members = {}
        for entry in archive.infolist():
            key = entry.filename.removesuffix(".npy")
            if key in members:
                raise ValueError(f"it holds {key!r} twice")
            members[key] = Member(entry.file_size, partial(_open_member, archive, entry))
        yield members


def read_header(stream: IO[bytes], name: str) -> ArrayHeader:
    """Parse an .npy header, leaving `stream` at the first value."""
    magic = stream.read(8)
    if magic not in (b"\x93NUMPY\1\0", b"\x93NUMPY\2\0", b"\x93NUMPY\3\0"):
        raise ValueError(f"{name} is not an array")
    size = int.from_bytes(stream.read(2 if magic[6] == 1 else 4), "little")
    if size > MAX_HEADER_BYTES:
        raise ValueError(f"the header of {name} is over the limit of {MAX_HEADER_BYTES} bytes")
    header = stream.read(size)
    if len(header) != size:
        raise EOFError
    type_code, order, dimensions = (pattern.search(header) for pattern in (_DTYPE, _ORDER, _SHAPE))
    if not (type_code and order and dimensions):
        raise NotPlainError(f"{name} is not a plain array of numbers or text")
    shape = tuple(int(length) for length in re.findall(rb"\d+", dimensions[1]))
    if len(shape) > MAX_DIMENSIONS or any(length >= 1 << 31 for length in shape):
        raise ValueError(f"the shape of {name} is over the limit")
    return ArrayHeader(np.dtype(type_code[1].decode()), shape, "F" if order[1] == b"True" else "C")


def read_values(stream: IO[bytes], header: ArrayHeader) -> NDArray[Any]:
    """Read the array. The caller must first check `header.data_bytes`, which is allocated."""
    data = np.empty(header.data_bytes, np.uint8)
    for start in range(0, len(data), _READ_CHUNK_BYTES):
        chunk_size = min(_READ_CHUNK_BYTES, len(data) - start)
        chunk = stream.read(chunk_size)
        if len(chunk) != chunk_size:
            raise EOFError
        data[start : start + chunk_size] = np.frombuffer(chunk, np.uint8)
    dtype = header.dtype
    if dtype.kind == "U" and data.view(dtype.byteorder + "u4").max(initial=0) > 0x10FFFF:
        raise ValueError("an array is not valid text")
    return data.view(dtype).reshape(header.shape, order=header.order)


def read_archive(file: BinaryIO, max_bytes: int) -> Arrays:
    """Read all arrays, which may decompress to at most `max_bytes` in total."""
    with open_archive(file) as members:
        total_bytes = sum(member.size for member in members.values())
        if total_bytes > max_bytes or len(members) > MAX_ARRAYS:
            raise ArchiveTooLargeError(
                f"unpacks to {total_bytes:,} bytes in {len(members)} arrays, over the limit "
                f"of {max_bytes:,} bytes in {MAX_ARRAYS} arrays"
            )
        return {key: _read_array(member, repr(key)) for key, member in members.items()}


def _open_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    # zipfile decompresses the other methods without a size limit.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("its compression is not deflate")
    return archive.open(entry)


def _read_array(member: Member, name: str) -> NDArray[Any]:
    with member.open() as stream:
        header = read_header(stream, name)
        if header.data_bytes != member.size - stream.tell():
            raise ValueError(f"the shape of {name} does not match its size")
        return read_values(stream, header)
