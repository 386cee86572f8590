"""Builds and parses the outer zip archive of a key file, including a damaged one."""

import io
import json
import struct
import zlib
from contextlib import suppress
from typing import NamedTuple

from edge.keys import erasure
from edge.storage.npz import read_npz
from models_onnx.errors import LmicError

MAX_KEY_BYTES = 64 << 20
MAX_HEADER_BYTES = 64 << 10
# Fixed from version 2 on, so that the file size alone determines the offset of each part.
HEADER_BYTES = 512

_NPY_PREAMBLE_BYTES = 128
_LOCAL_HEADER_BYTES, _DIRECTORY_ENTRY_BYTES, _END_RECORD_BYTES = 30, 46, 22
# The position of the CRC-32 in the fields that `_build_zip_entry` returns.
_CRC_SLICE = slice(10, 14)
FRAMING_BYTES = _LOCAL_HEADER_BYTES + len("header.npy") + _NPY_PREAMBLE_BYTES
_CENTRAL_DIRECTORY_BYTES = 2 * (_DIRECTORY_ENTRY_BYTES + len("header.npy")) + _END_RECORD_BYTES


class ContainerMembers(NamedTuple):
    header: bytes
    ciphertext: memoryview


def build_zip_container(
    header: bytes, ciphertext: bytes | bytearray | memoryview
) -> list[bytes | memoryview]:
    """Return the outer .npz in five parts: framing, header, framing, ciphertext, directory.

    The bytes are laid out here because zipfile's output varies between Python versions. With one
    canonical encoding, a change to any field is detected, even one that unzipping ignores.
    """
    parts: list[bytes | memoryview] = []
    directory = b""
    for name, data in (b"header.npy", memoryview(header)), (b"sealed.npy", memoryview(ciphertext)):
        entry, preamble = _build_zip_entry(data)
        offset = sum(map(len, parts))
        directory += b"PK\1\2\x14\0" + entry + struct.pack("<10xI", offset) + name
        parts += [b"PK\3\4" + entry + name + preamble, data]
    end = struct.pack("<4x2H2I2x", 2, 2, len(directory), sum(map(len, parts)))
    return [*parts, directory + b"PK\5\6" + end]


def parse_intact_header(first_bytes: bytes) -> bytes | None:
    """Return the header in `first_bytes`, or None if it or its framing is damaged."""
    header = _read_declared_header(first_bytes)
    return header if first_bytes.startswith(build_zip_container(header, b"")[0]) else None


def parse_intact_members(data: bytes) -> ContainerMembers | None:
    """Return the members, or None unless `data` is exactly what `build_zip_container` builds."""
    header = _read_declared_header(data)
    header_end = FRAMING_BYTES + len(header)
    ciphertext = memoryview(data)[header_end + FRAMING_BYTES : -_CENTRAL_DIRECTORY_BYTES]
    header_framing, _, ciphertext_framing, _, directory = parts = build_zip_container(
        header, ciphertext
    )
    is_intact = (
        sum(map(len, parts)) == len(data)
        and data.startswith(header_framing)
        and data.startswith(ciphertext_framing, header_end)
        and data.endswith(directory)
    )
    return ContainerMembers(header, ciphertext) if is_intact else None


def repair_members(data: bytes) -> ContainerMembers | None:
    """Return the members of a damaged key, or None if its repair data cannot restore them."""
    message = bytearray(data[FRAMING_BYTES : FRAMING_BYTES + HEADER_BYTES])
    message += memoryview(data)[2 * FRAMING_BYTES + HEADER_BYTES : -_CENTRAL_DIRECTORY_BYTES]
    if not erasure.repair_message(message):
        return None
    return ContainerMembers(bytes(message[:HEADER_BYTES]), memoryview(message)[HEADER_BYTES:])


def parse_rezipped_members(data: bytes) -> ContainerMembers | None:
    """Return the members of a key that another program has zipped again, or None."""
    if b"sealed.npy" in data:
        with suppress(LmicError, KeyError):
            arrays = read_npz(io.BytesIO(data), MAX_KEY_BYTES)
            return ContainerMembers(
                arrays["header"].tobytes(), memoryview(arrays["sealed"].tobytes())
            )
    return None


def scan_for_header(data: bytes) -> tuple[bytes, int] | None:
    """Return the JSON header and its end offset, found without the zip structure."""
    start = data.find(b'{"version": ', 0, MAX_HEADER_BYTES)
    if start < 0:
        return None
    try:
        text = data[start : start + MAX_HEADER_BYTES].decode("latin-1")
        fields, size = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return None
    end = start + (size if fields["version"] == 1 else HEADER_BYTES)
    return data[start:end], end


def has_valid_checksums(data: bytes, header: bytes, header_end: int) -> bool:
    """Return whether the surviving framing holds the CRC-32 of both members."""
    start = header_end + FRAMING_BYTES
    framing = data[:start] + data[-2 * _CENTRAL_DIRECTORY_BYTES :]
    candidate_ends = (
        len(data) - _CENTRAL_DIRECTORY_BYTES,
        start + _read_declared_size(data, header_end),
    )
    return _build_zip_entry(memoryview(header))[0][_CRC_SLICE] in framing and any(
        _build_zip_entry(memoryview(data)[start:end])[0][_CRC_SLICE] in framing
        for end in candidate_ends
        if end > start
    )


def _build_zip_entry(data: memoryview) -> tuple[bytes, bytes]:
    """Return the zip entry fields and the .npy preamble of a member that holds `data`."""
    shape = f"{{'descr': '|u1', 'fortran_order': False, 'shape': ({len(data)},), }}"
    preamble = b"\x93NUMPY\1\0v\0" + shape.encode().ljust(_NPY_PREAMBLE_BYTES - 11) + b"\n"
    crc, size = zlib.crc32(data, zlib.crc32(preamble)), len(preamble) + len(data)
    return struct.pack("<5H3I2H", 20, 0, 0, 0, 33, crc, size, size, 10, 0), preamble


def _read_declared_size(data: bytes, member_offset: int) -> int:
    return max(
        int.from_bytes(data[member_offset + 18 : member_offset + 22], "little")
        - _NPY_PREAMBLE_BYTES,
        0,
    )


def _read_declared_header(data: bytes) -> bytes:
    return data[FRAMING_BYTES : FRAMING_BYTES + _read_declared_size(data, 0)]
