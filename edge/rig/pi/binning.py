"""Bins raw Bayer frames: averages square blocks of pixels for each color."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibration.signals.measurement import bin_pixels
from edge.errors import HardwareError
from models_onnx.arrays import Bytes, Floats

# Every sensor gets about as many bins as the HQ camera. Enrollments depend on this number.
_TARGET_BIN_COUNT = 95 * 126
_MIN_BIT_DEPTH = 10


@dataclass(frozen=True)
class RawLayout:
    """Samples of `bit_depth` bits, shifted left by `bit_shift` in little-endian 16-bit words."""

    # The colors of a 2x2 tile in row-major order, such as "BGGR".
    bayer_order: str
    bit_depth: int
    bit_shift: int
    width: int
    height: int

    @classmethod
    def from_format(cls, name: str, bit_depth: int, size: tuple[int, int]) -> "RawLayout":
        """Parse a libcamera format name: SBGGR10 or SBGGR12 on a Pi 4, SBGGR16 on a Pi 5."""
        match = re.fullmatch(f"S(RGGB|GRBG|GBRG|BGGR)({bit_depth}|16)", name)
        if not match or bit_depth < _MIN_BIT_DEPTH:
            raise HardwareError(
                f"the camera delivers {name}, not uncompressed and unpacked Bayer frames of "
                f"{_MIN_BIT_DEPTH} bits or more",
                hint="use a color camera, and update libcamera: `sudo apt full-upgrade`",
            )
        return cls(match[1], bit_depth, int(match[2]) - bit_depth, *size)

    @property
    def bin_size(self) -> int:
        """The side of a square bin in pixels, which is a whole number of Bayer tiles."""
        return 2 * max(1, round(math.sqrt(self.width * self.height / _TARGET_BIN_COUNT) / 2))

    @property
    def binned_shape(self) -> tuple[int, int, int]:
        """(3, rows, columns). Partial bins at the right and bottom edges are dropped."""
        return 3, self.height // self.bin_size, self.width // self.bin_size


def bin_raw_frame(
    raw: Bytes, layout: RawLayout, black_levels: Sequence[int]
) -> tuple[Floats, float]:
    """Return the image, shaped `layout.binned_shape`, and the fraction of clipped pixels.

    `raw` has shape (height, stride in bytes). `black_levels` is libcamera's (R, Gr, Gb, B) on a
    16-bit scale. The image averages every pixel of a bin. A pixel at 63/64 of full scale or above
    is clipped; this is sampled on one row of Bayer tiles in each row of bins.
    """
    (_, rows, columns), bin_size, level_count = (
        layout.binned_shape,
        layout.bin_size,
        1 << layout.bit_depth,
    )
    width = columns * bin_size
    bands = raw.view("<u2")[: rows * bin_size, :width].reshape(rows, bin_size, width)
    sum_type = np.uint16 if bin_size // 2 * level_count <= 1 << 16 else np.uint32

    # Working band by band keeps the shifted copy in the cache.
    means = np.empty((rows, 2, columns, 2), np.float32)
    clipped_count = 0
    for row, band in enumerate(bands):
        samples = band >> layout.bit_shift if layout.bit_shift else band
        clipped_count += int(np.count_nonzero(samples[:2] >= level_count * 63 // 64))
        means[row] = bin_pixels(samples.astype(sum_type, copy=False), bin_size, mosaic_size=2)[0]

    image = np.zeros(layout.binned_shape, np.float32)
    for site, color in enumerate(layout.bayer_order):
        site_count = layout.bayer_order.count(color)
        image["RGB".index(color)] += means[:, site // 2, :, site % 2] / site_count
    red, green, other_green, blue = black_levels
    black = np.array([red, (green + other_green) / 2, blue], np.float32)[:, None, None]
    black /= 1 << 16 - layout.bit_depth
    return (image - black) / (level_count - 1 - black), clipped_count / (rows * 2 * width)
