"""Slot payloads: the bit packing of codes, and the parity payloads of a block.

The parity is a systematic Reed-Solomon erasure code over GF(256), with primitive polynomial 0x11d
and a = 2. Byte j of each of a block's k payloads gives the coefficients of a polynomial m, highest
degree first, and byte j of the two parity payloads gives those of

    p(x) = m(x) * x**2 mod (x - 1) * (x - a)

Any two of the k + 2 payloads can then be recovered from the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from reedsolo import RSCodec

from edge.bundle.records import PARITY_SLOTS_PER_BLOCK
from models_onnx.arrays import Bytes, Ints
from models_onnx.codecs.description import CodecInfo


@dataclass(frozen=True)
class CodePacking:
    """Packs codes (frames, codebooks) in row-major order, most significant bit first."""

    codebook_count: int
    code_bits: int

    @classmethod
    def from_codec_info(cls, codec_info: CodecInfo) -> Self:
        return cls(codec_info.codebooks, codec_info.code_bits)

    @property
    def frame_bits(self) -> int:
        return self.codebook_count * self.code_bits

    def count_frames(self, byte_count: int) -> int:
        return 8 * byte_count // self.frame_bits

    def pack_codes(self, codes: Ints) -> bytes:
        bits = (codes[..., None] >> np.arange(self.code_bits)[::-1]) & 1
        return np.packbits(bits.astype(np.uint8)).tobytes()

    def unpack_codes(self, packed: bytes, frame_count: int) -> Ints:
        bit_count = frame_count * self.frame_bits
        bits = np.unpackbits(np.frombuffer(packed, np.uint8), count=bit_count)
        bit_weights = 1 << np.arange(self.code_bits)[::-1]
        return np.asarray(
            bits.reshape(frame_count, self.codebook_count, self.code_bits) @ bit_weights
        )


def encode_parity_payloads(payloads: Sequence[bytes], payload_bytes: int) -> list[bytes]:
    """Return the parity payloads of `payloads`, which are zero-padded to `payload_bytes`."""
    padded = [np.frombuffer(payload.ljust(payload_bytes, b"\0"), np.uint8) for payload in payloads]
    bits = np.unpackbits(np.stack(padded), axis=0)
    # The code is linear, so a column's parity is the XOR of the parities of its set bits.
    terms = _compute_unit_parities(len(payloads))[:, :, None] * bits[:, None]
    return [row.tobytes() for row in np.bitwise_xor.reduce(terms)]


@cache
def _compute_unit_parities(payload_count: int) -> Bytes:
    """Return the parity bytes of each column that has one set bit, shaped (bits, parity slots)."""
    code = RSCodec(PARITY_SLOTS_PER_BLOCK)
    columns = np.packbits(np.eye(8 * payload_count, dtype=np.uint8), axis=1)
    parities = [code.encode(column.tobytes())[-PARITY_SLOTS_PER_BLOCK:] for column in columns]
    return np.array(parities, np.uint8)


def recover_erased_payloads(
    payloads: Sequence[bytes | None], payload_bytes: int
) -> list[bytes | None]:
    """Return the audio payloads, given them and then the parity payloads, with None for a loss.

    If there are more losses than parity payloads, the lost ones stay None.
    """
    erased_indices = [index for index, payload in enumerate(payloads) if payload is None]
    audio_slot_count = len(payloads) - PARITY_SLOTS_PER_BLOCK
    if (
        not erased_indices
        or erased_indices[0] >= audio_slot_count
        or len(erased_indices) > PARITY_SLOTS_PER_BLOCK
    ):
        return list(payloads[:audio_slot_count])
    code = RSCodec(PARITY_SLOTS_PER_BLOCK)
    columns = zip(
        *((payload or b"").ljust(payload_bytes, b"\0") for payload in payloads), strict=True
    )
    recovered_columns = [
        code.decode(bytes(column), erase_pos=list(erased_indices), only_erasures=True)[0]
        for column in columns
    ]
    return [bytes(row) for row in zip(*recovered_columns, strict=True)]
