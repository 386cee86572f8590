"""Exact mode: a payload with a CRC-32 and error correction, one bit per color of a cell.

displayed bits = LDPC(payload + CRC-32) XOR keystream
"""

import zlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from reedsolo import ReedSolomonError, RSCodec

from calibration.ldpc import LdpcCode, get_ldpc_code
from calibration.signals.patterns import Picture, make_binary_picture
from calibration.signals.settings import CHECKSUM_BYTES, LinkSettings, get_reed_solomon_layout
from edge.link.scrambler import Scrambler
from models_onnx.arrays import Bytes, Floats

_STUCK_CELL_DEVIATIONS = 3.0
# Past this many LDPC iterations, more ADMM iterations cost less.
_MAX_EARLY_ITERATIONS = 12


class ReedSolomonCode:
    """The inner code of version 1 calibrations: byte-interleaved Reed-Solomon codewords."""

    def __init__(self, settings: LinkSettings) -> None:
        self.interleaver = np.arange(3 * settings.grid.cells)
        self._coded_byte_count, self._codeword_count = get_reed_solomon_layout(settings.grid)
        self._codec = RSCodec(settings.parity_bytes)

    def encode(self, message: Bytes) -> Bytes:
        packed, coded = np.packbits(message).tobytes(), bytearray(self._coded_byte_count)
        for codeword_index in range(self._codeword_count):
            coded[codeword_index :: self._codeword_count] = self._codec.encode(
                packed[codeword_index :: self._codeword_count]
            )
        return np.unpackbits(np.frombuffer(coded, np.uint8), count=len(self.interleaver))

    def decode(self, cells: Floats) -> Bytes:
        codewords = np.packbits(cells > 0, axis=1)[:, : self._coded_byte_count]
        for codeword in (
            row[codeword_index :: self._codeword_count]
            for row in codewords
            for codeword_index in range(self._codeword_count)
        ):
            with suppress(ReedSolomonError):
                codeword[:] = self._codec.decode(codeword.tobytes())[1]
        return np.unpackbits(codewords, axis=1)


class ExactLink:
    """Modulates payloads as binary pictures (on-off keying), and demodulates estimated cells."""

    def __init__(self, settings: LinkSettings) -> None:
        self._grid, self._payload_bytes = settings.grid, settings.payload_bytes
        self._bit_count = 3 * settings.grid.cells
        self.code: LdpcCode | ReedSolomonCode = (
            get_ldpc_code(self._bit_count, settings.checks)
            if settings.checks
            else ReedSolomonCode(settings)
        )

    def encode_payload(self, scrambler: Scrambler, exposure_number: int, payload: bytes) -> Picture:
        keystream_bits = self._generate_keystream_bits(scrambler, [exposure_number])
        return make_binary_picture(self._grid, self._encode_bits(payload) ^ keystream_bits)

    def decode_early(
        self, scrambler: Scrambler, exposure_numbers: Sequence[int], cells: Floats
    ) -> tuple[list[bytes | None], Floats]:
        """Return the payloads that a few LDPC iterations recover, and the cells that they imply.

        The result's cells have the shape of `cells`, and are meaningless where a payload is None.
        """
        if not isinstance(self.code, LdpcCode):
            # Reed-Solomon correction is slower than the remaining ADMM iterations.
            return [None] * len(cells), cells
        keystream_bits = self._generate_keystream_bits(scrambler, exposure_numbers)
        messages = self.code.decode(_descramble_cells(cells, keystream_bits), _MAX_EARLY_ITERATIONS)
        payloads = [self._extract_valid_payload(bits) for bits in messages]
        bits = np.stack([self._encode_bits(payload or b"") for payload in payloads])
        return payloads, (np.float32(2) * (bits ^ keystream_bits) - 1).reshape(cells.shape)

    def decode_payloads(
        self, scrambler: Scrambler, exposure_numbers: Sequence[int], cells: Floats
    ) -> list[bytes | None]:
        """Return each exposure's payload, or None where its checksum fails.

        `cells` are soft values from -1 (dark) to 1 (lit). Hard decisions are tried first, then
        error correction, and then error correction with the stuck cells erased.
        """
        cells = cells.reshape(len(exposure_numbers), -1)
        keystream_bits = self._generate_keystream_bits(scrambler, exposure_numbers)
        descrambled = _descramble_cells(cells, keystream_bits)
        payloads = [
            self._extract_valid_payload(bits) for bits in descrambled[:, self.code.interleaver] > 0
        ]
        is_stuck = _find_stuck_cells(cells)
        for soft_bits in [descrambled, *([descrambled * ~is_stuck] if is_stuck.any() else [])]:
            if failed_indices := [
                index for index, payload in enumerate(payloads) if payload is None
            ]:
                for index, bits in zip(
                    failed_indices, self.code.decode(soft_bits[failed_indices]), strict=True
                ):
                    payloads[index] = self._extract_valid_payload(bits)
        return payloads

    def _encode_bits(self, payload: bytes) -> Bytes:
        message = _append_checksum(payload.ljust(self._payload_bytes, b"\0"))
        return self.code.encode(np.unpackbits(np.frombuffer(message, np.uint8)))

    def _generate_keystream_bits(
        self, scrambler: Scrambler, exposure_numbers: Sequence[int]
    ) -> Bytes:
        """Return one bit for each color of each cell, with the shape (exposures, bits)."""
        byte_count = -(-self._bit_count // 8)
        keystreams = [scrambler.generate_keystream(n, byte_count) for n in exposure_numbers]
        return np.unpackbits(np.stack(keystreams), axis=1, count=self._bit_count)

    def _extract_valid_payload(self, bits: Bytes) -> bytes | None:
        message = np.packbits(bits).tobytes()
        payload = message[: self._payload_bytes]
        return payload if message.startswith(_append_checksum(payload)) else None


def _descramble_cells(cells: Floats, keystream_bits: Bytes) -> Floats:
    return np.asarray(cells.reshape(keystream_bits.shape) * (1 - np.float32(2) * keystream_bits))


def _find_stuck_cells(cells: Floats) -> NDArray[np.bool_]:
    """Return a mask of the cells that are covered or saturated by glare.

    A scrambled cell has zero mean, so this is a z-test of its mean over all exposures and colors.
    """
    cells_by_position = cells.reshape(3 * len(cells), -1)
    return np.tile(
        np.abs(cells_by_position.mean(axis=0))
        > _STUCK_CELL_DEVIATIONS / np.sqrt(len(cells_by_position)),
        3,
    )


def _append_checksum(payload: bytes) -> bytes:
    return payload + zlib.crc32(payload).to_bytes(CHECKSUM_BYTES, "big")
