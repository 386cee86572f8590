"""Scales sensor images, shaped (3, rows, columns), for display."""

import numpy as np

from models_onnx.arrays import Bytes, Floats

# A quantile below 1 ignores hot pixels.
_PEAK_QUANTILE = 0.995


def measure_peak_level(image: Floats) -> float:
    """Return the peak level of the brightest color channel, ignoring hot pixels."""
    return float(np.quantile(image, _PEAK_QUANTILE, axis=(1, 2)).max())


def normalize_to_uint8(image: Floats) -> Bytes:
    """Return `image` as 8-bit levels, scaled so that its peak level is 255."""
    return np.asarray(255 * (image / max(measure_peak_level(image), 1e-6)).clip(0, 1), np.uint8)
