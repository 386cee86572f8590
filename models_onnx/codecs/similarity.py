"""Measures whether a codec's output is the speech that it was given.

A neural codec need not preserve phase, so the measure compares spectrograms. Even random weights
pass on the input's amplitude envelope, so that is removed first, as is the average spectrum.
"""

from typing import NamedTuple

import numpy as np

from models_onnx.arrays import Floats

_WINDOW_SECONDS = 0.032
# Third-octave bands over the range that carries most of the intelligibility.
_BAND_EDGES_HZ = 130 * 2 ** (np.arange(16) / 3)
# A band's power is floored this far below the mean, so that the pauses carry no weight.
_FLOOR_DB = -30
_MIN_POWER = 1e-20


class Similarity(NamedTuple):
    """`correlation` is 1 for the same speech and near 0 for unrelated sound."""

    correlation: float
    level_change_db: float


def measure_similarity(reference: Floats, decoded: Floats, sample_rate: int) -> Similarity:
    """Compare `decoded` with `reference`. They must be aligned, and of the same length."""
    powers = [_compute_band_powers(samples, sample_rate) for samples in (reference, decoded)]
    expected, actual = map(_compute_spectral_contrast, powers)
    norm_product = np.linalg.norm(expected) * np.linalg.norm(actual)
    return Similarity(
        float(np.vdot(expected, actual) / (norm_product + _MIN_POWER)),
        float(10 * np.log10(powers[1].mean() / powers[0].mean())),
    )


def _compute_band_powers(samples: Floats, sample_rate: int) -> Floats:
    """Return the power of half-overlapping windows, with the shape (windows, bands)."""
    size = round(_WINDOW_SECONDS * sample_rate)
    windows = np.lib.stride_tricks.sliding_window_view(samples, size)[:: size // 2]
    bin_powers = np.abs(np.fft.rfft(windows * np.hanning(size))) ** 2
    edges = np.searchsorted(np.fft.rfftfreq(size, 1 / sample_rate), _BAND_EDGES_HZ)
    return np.asarray(np.add.reduceat(bin_powers, edges, axis=1)[:, :-1] + _MIN_POWER)


def _compute_spectral_contrast(powers: Floats) -> Floats:
    """Return the log powers less each band's mean and its linear dependence on the frame level."""
    levels = np.log(powers + powers.mean() * 10 ** (_FLOOR_DB / 10))
    regressors = np.column_stack([np.ones(len(levels)), levels.mean(axis=1)])
    return np.asarray(levels - regressors @ np.linalg.lstsq(regressors, levels)[0])
