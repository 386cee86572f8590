"""The link parameters that the recorder needs. None of them describes the PSF.

The field names of these classes are stored in keys and enrollments.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from calibration.signals.exposure import Timing
from calibration.signals.measurement import compute_dct
from calibration.signals.patterns import Grid
from models_onnx.arrays import Floats, Ints

CHECKSUM_BYTES = 4
MAX_CODEWORD_BYTES = 255
# Cells per side in analog mode, where 16x16 or 32x32 latent frames are tiled up to 4x4.
ANALOG_SIDES = (16, 32, 48, 64, 96, 128)


@dataclass(frozen=True)
class AcquisitionSettings:
    """The timing, DCT window and quantizer that reduce an exposure to integers."""

    timing: Timing
    window: tuple[int, int]
    # The quantizer step of each sensor color, in units of full scale.
    steps: tuple[float, ...]

    def quantize(self, images: Floats) -> Ints:
        """Return the quantized DCT coefficients of `images` (..., colors, rows, columns)."""
        return np.rint(compute_dct(images, self.window) / self._step_array).astype(np.int32)

    def dequantize(self, quantized: Ints) -> Floats:
        return np.asarray(quantized.astype(np.float32) * self._step_array)

    @property
    def _step_array(self) -> Floats:
        return np.array(self.steps, np.float32)[:, None, None]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "AcquisitionSettings":
        rows, columns = fields["window"]
        return cls(Timing(**fields["timing"]), (rows, columns), tuple(fields["steps"]))


@dataclass(frozen=True)
class LinkSettings:
    """The cell grid, the acquisition settings of each mode, and the inner code."""

    # In exact mode, each color of each cell carries one bit.
    grid: Grid
    exact: AcquisitionSettings
    analog: AcquisitionSettings
    # The relative intensity, from 0 to 1, of each of the 256 screen levels.
    screen_response: tuple[float, ...]
    # The LDPC check count, or the parity bytes per Reed-Solomon codeword in format version 1. The
    # other field is 0.
    checks: int
    parity_bytes: int = 0

    @property
    def payload_bytes(self) -> int:
        """The user bytes in one exact exposure, after parity and checksum."""
        if self.checks:
            return count_ldpc_payload_bytes(self.grid, self.checks)
        byte_count, codeword_count = get_reed_solomon_layout(self.grid)
        return byte_count - codeword_count * self.parity_bytes - CHECKSUM_BYTES

    def make_analog_grid(self, cells_per_side: int) -> Grid:
        return self.grid.divide_area(cells_per_side, cells_per_side)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "LinkSettings":
        return cls(
            Grid(**fields["grid"]),
            AcquisitionSettings.from_json(fields["exact"]),
            AcquisitionSettings.from_json(fields["analog"]),
            tuple(fields["screen_response"]),
            fields.get("checks", 0),
            fields["parity_bytes"],
        )


def count_ldpc_payload_bytes(grid: Grid, check_count: int) -> int:
    return (3 * grid.cells - check_count) // 8 - CHECKSUM_BYTES


def get_reed_solomon_layout(grid: Grid) -> tuple[int, int]:
    """Return the byte count and codeword count of one exact exposure in format version 1."""
    byte_count = 3 * grid.cells // 8
    return byte_count, -(-byte_count // MAX_CODEWORD_BYTES)
