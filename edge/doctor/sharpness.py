"""Measures the sharpness of the image of a small spot, which approximates the PSF."""

import numpy as np

from calibration.signals.measurement import compute_dct
from calibration.signals.patterns import Grid, Picture, make_solid_picture
from models_onnx.arrays import Floats

# A larger spot would blur more as the gap grows, and so favor a gap shorter than the focus.
_SPOTS_PER_HEIGHT = 32
# The band of spatial frequencies that counts as fine detail, in cycles per bin.
_DETAIL_BAND = (1 / 12, 1 / 3)
# The optics pass almost nothing above this frequency, so the power there is noise.
_NOISE_FREQUENCY = 0.45
# A rolling shutter turns flickering room light into horizontal bands, which fill the first columns
# of the DCT and would count as detail.
_FLICKER_COLUMN_COUNT = 6


def make_spot_picture(screen_size: tuple[int, int]) -> Picture:
    """Return a small white square at the center of a black screen."""
    side = max(1, min(screen_size) // _SPOTS_PER_HEIGHT)
    spot = Grid(1, 1, 0, 0, *screen_size).make_centered_grid(1, 1, side, side)
    return make_solid_picture(spot, (255, 255, 255))


def measure_sharpness(spot_image: Floats, mean_level: float) -> float | None:
    """Return the RMS amplitude of fine detail in `spot_image`, as a percentage of `mean_level`.

    `spot_image` has shape (3, rows, columns), with the image of a black screen subtracted.
    `mean_level` is its mean, measured separately because black-level drift is as large as the spot.
    The noise power is subtracted. Return None if `mean_level` is not above the noise.
    """
    rows, columns = spot_image.shape[1:]
    power = np.square(compute_dct(spot_image.mean(axis=0), (rows, columns)))
    frequencies = np.hypot.outer(np.arange(rows) / rows, np.arange(columns) / columns) / 2
    power, frequencies = power[:, _FLICKER_COLUMN_COUNT:], frequencies[:, _FLICKER_COLUMN_COUNT:]
    noise_power = power[frequencies > _NOISE_FREQUENCY].mean()
    if mean_level <= np.sqrt(noise_power):
        return None
    detail_power = power[(frequencies >= _DETAIL_BAND[0]) & (frequencies < _DETAIL_BAND[1])]
    detail_variance = max((detail_power - noise_power).sum(), 0) / (rows * columns)
    return 100 * float(np.sqrt(detail_variance) / mean_level)
