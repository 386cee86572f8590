"""The WAV container of an excerpt, which has exactly one valid encoding.

It consists of a 44-byte header for mono 16-bit PCM, the samples, and one `lmic` chunk that holds
the proof. docs/format-excerpts.md defines it.
"""

import os
import struct
from typing import BinaryIO, NamedTuple

SAMPLE_BYTES = 2
MAX_PROOF_BYTES = 32 << 20
_PROOF_CHUNK_ID = b"lmic"
_HEADER_STRUCT = struct.Struct("<4sI8sIHHIIHH4sI")
_CHUNK_HEADER_STRUCT = struct.Struct("<4sI")
_FMT_CHUNK_BYTES, _PCM_FORMAT_TAG, _CHANNEL_COUNT = 16, 1, 1
SAMPLES_OFFSET = _HEADER_STRUCT.size


class Container(NamedTuple):
    """Everything in an excerpt but its samples. `data_size` is their size in bytes."""

    header: bytes
    data_size: int
    proof_bytes: bytes


def build_header(sample_rate: int, data_size: int, proof_size: int) -> bytes:
    """Return the bytes that precede the samples. Both sizes are in bytes."""
    return _HEADER_STRUCT.pack(
        b"RIFF",
        _compute_file_size(data_size, proof_size) - _CHUNK_HEADER_STRUCT.size,
        b"WAVEfmt ",
        _FMT_CHUNK_BYTES,
        _PCM_FORMAT_TAG,
        _CHANNEL_COUNT,
        sample_rate,
        sample_rate * SAMPLE_BYTES,
        SAMPLE_BYTES,
        8 * SAMPLE_BYTES,
        b"data",
        data_size,
    )


def write_proof_chunk(file: BinaryIO, proof_bytes: bytes) -> None:
    """Write the `lmic` chunk, with the pad byte that RIFF requires after an odd size."""
    file.write(_CHUNK_HEADER_STRUCT.pack(_PROOF_CHUNK_ID, len(proof_bytes)))
    file.write(proof_bytes + bytes(len(proof_bytes) % 2))


def read_container(file: BinaryIO) -> Container:
    """Read the header and the proof. Raise `ValueError` unless the chunks have the valid layout.

    The header's fields depend on the proof, so the caller compares it with `build_header`.
    """
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    header = file.read(SAMPLES_OFFSET)
    if len(header) < SAMPLES_OFFSET or not header.startswith(b"RIFF"):
        raise ValueError("it does not start with a WAV header")
    *_, data_chunk_id, data_size = _HEADER_STRUCT.unpack(header)
    file.seek(SAMPLES_OFFSET + data_size)
    chunk_header = file.read(_CHUNK_HEADER_STRUCT.size).ljust(_CHUNK_HEADER_STRUCT.size, b"\0")
    chunk_id, proof_size = _CHUNK_HEADER_STRUCT.unpack(chunk_header)
    if (data_chunk_id, chunk_id) != (b"data", _PROOF_CHUNK_ID):
        raise ValueError(
            "it has no proof directly after its samples, so it is an ordinary WAV file, or was "
            "edited or truncated"
        )
    if proof_size > MAX_PROOF_BYTES:
        raise ValueError(
            f"its proof has {proof_size:,} bytes, over the limit of {MAX_PROOF_BYTES:,}"
        )
    if file_size != (expected_size := _compute_file_size(data_size, proof_size)):
        raise ValueError(f"it has {file_size:,} bytes, but its proof ends at {expected_size:,}")
    proof_bytes = file.read(proof_size)
    if any(file.read(proof_size % 2)):
        raise ValueError("the pad byte after its proof is not zero")
    return Container(header, data_size, proof_bytes)


def _compute_file_size(data_size: int, proof_size: int) -> int:
    return SAMPLES_OFFSET + data_size + _CHUNK_HEADER_STRUCT.size + proof_size + proof_size % 2
