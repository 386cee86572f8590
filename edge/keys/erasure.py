"""An erasure code that restores any 128 corrupt shards of a key file.

It is a Cauchy Reed-Solomon code modulo the prime 65,537: parity[r] is the sum over n of shard[n] /
(r + n + 1). That field allows tens of thousands of shards, where libraries for GF(256) allow 256,
and it makes encoding one exact matrix product.
"""

import hashlib
from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

PARITY_SHARD_COUNT = 128
_FIELD_MODULUS = 65537
_CHECKSUM_BYTES = 8
_SHARDS_PER_BATCH = 256

_FieldArray = NDArray[np.int64]


def encode_repair_data(message: bytes | bytearray) -> bytes:
    """Return the checksum table, the parity shards, and a second copy of the table."""
    shard_size = _compute_shard_size(len(message))
    parity = (
        _compute_parity_rows(message, shard_size, np.arange(PARITY_SHARD_COUNT))
        .astype("<u4")
        .tobytes()
    )
    table = b"".join(
        _compute_shard_checksums(message, shard_size)
        + _compute_shard_checksums(parity, 2 * shard_size)
    )
    return table + parity + table


def compute_message_size(encoded_size: int) -> int | None:
    """Return the message size that gives `encoded_size` with its repair data, or None."""
    size = bisect_left(range(encoded_size), encoded_size, key=_compute_encoded_size)
    return size if size and _compute_encoded_size(size) == encoded_size else None


def repair_message(data: bytearray) -> bool:
    """Replace `data` (message and repair data) with the repaired message. Return success."""
    message_size = compute_message_size(len(data))
    if message_size is None:
        return False
    shard_size, repair_data = _compute_shard_size(message_size), bytes(data[message_size:])
    del data[message_size:]
    table_size = len(repair_data) // 2 - PARITY_SHARD_COUNT * shard_size
    parity = repair_data[table_size:-table_size]
    tables = (repair_data[:table_size], repair_data[-table_size:])
    is_valid = np.array(
        [
            any(table.startswith(checksum, index * _CHECKSUM_BYTES) for table in tables)
            for index, checksum in enumerate(
                _compute_shard_checksums(data, shard_size)
                + _compute_shard_checksums(parity, 2 * shard_size)
            )
        ]
    )
    erased_indices = np.flatnonzero(~is_valid[:-PARITY_SHARD_COUNT])
    rows = np.flatnonzero(is_valid[-PARITY_SHARD_COUNT:])[: len(erased_indices)]
    if len(rows) < len(erased_indices):
        return False
    data.extend(bytes(-message_size % shard_size))
    for index in erased_indices:
        data[index * shard_size : (index + 1) * shard_size] = bytes(shard_size)
    stored_parity = (
        np.frombuffer(parity, "<u4").reshape(PARITY_SHARD_COUNT, -1)[rows].astype(np.int64)
    )
    shards = _solve_linear_system(
        _build_cauchy_matrix(rows, erased_indices),
        stored_parity - _compute_parity_rows(data, shard_size, rows),
    )
    for index, shard in zip(erased_indices, shards, strict=True):
        data[index * shard_size : (index + 1) * shard_size] = shard.astype("<u2").tobytes()
    del data[message_size:]
    return True


def _compute_shard_size(length: int) -> int:
    """Return a size near sqrt(length) / 4, which balances the tables against the parity."""
    size = 64
    while length > 16 * size * size:
        size *= 2
    return size


def _compute_encoded_size(length: int) -> int:
    size = _compute_shard_size(length)
    shards = -(-length // size) + PARITY_SHARD_COUNT
    return length + 2 * shards * _CHECKSUM_BYTES + 2 * PARITY_SHARD_COUNT * size


def _compute_shard_checksums(data: bytes | bytearray, size: int) -> list[bytes]:
    shards = (data[start : start + size] for start in range(0, len(data), size))
    return [hashlib.sha256(shard).digest()[:_CHECKSUM_BYTES] for shard in shards]


def _build_cauchy_matrix(rows: NDArray[np.intp], shards: NDArray[np.intp]) -> _FieldArray:
    """Return the matrix 1 / (row + shard + 1), of which every square submatrix is invertible."""
    sums, inverse_indices = np.unique(rows[:, None] + shards + 1, return_inverse=True)
    inverses = np.array([pow(int(index), -1, _FIELD_MODULUS) for index in sums], np.int64)
    return inverses[inverse_indices].reshape(len(rows), len(shards))


def _compute_parity_rows(
    message: bytes | bytearray, size: int, rows: NDArray[np.intp]
) -> _FieldArray:
    # Fewer than 2^16 products below 2^32 each: float64 holds every sum exactly.
    sums, step = np.zeros((len(rows), size // 2)), _SHARDS_PER_BATCH * size
    for start in range(0, len(message), step):
        part = message[start : start + step]
        shards = np.frombuffer(part + bytes(-len(part) % size), "<u2").reshape(-1, size // 2)
        weights = _build_cauchy_matrix(rows, start // size + np.arange(len(shards)))
        sums += weights.astype(np.float64) @ shards.astype(np.float64)
    return sums.astype(np.int64) % _FIELD_MODULUS


def _solve_linear_system(matrix: _FieldArray, values: _FieldArray) -> _FieldArray:
    """Solve by Gauss-Jordan elimination. A Cauchy matrix never gives a zero pivot."""
    system = np.hstack([matrix, values]) % _FIELD_MODULUS
    for index in range(len(matrix)):
        pivot = system[index] * pow(int(system[index, index]), -1, _FIELD_MODULUS) % _FIELD_MODULUS
        system = (system - np.outer(system[:, index], pivot)) % _FIELD_MODULUS
        system[index] = pivot
    return np.asarray(system[:, len(matrix) :])
