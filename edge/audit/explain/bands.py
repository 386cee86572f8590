"""Frequency bands, as rows of (low, high) edges in hertz, and their removal from audio."""

import numpy as np
from scipy import fft, signal

from edge.audit.corpus import SAMPLE_RATE
from models_onnx.arrays import Bools, Floats

NYQUIST_HZ = SAMPLE_RATE / 2
_FIRST_LOG_EDGE_HZ = 120
_WELCH_SEGMENT_SAMPLES = 512


def make_bands(layout: str, band_count: int, samples: Floats) -> Floats:
    """Return `band_count` bands in `layout`, with shape (bands, 2).

    The `peaks` layout centers a band on each prominent spectral peak, and may return fewer bands.
    """
    if layout == "overlapping":
        edges = np.linspace(0, NYQUIST_HZ, band_count + 2)
        return np.stack([edges[:-2], edges[2:]], axis=1)
    if layout == "peaks":
        padded = np.pad(samples, (0, max(0, _WELCH_SEGMENT_SAMPLES - len(samples))))
        frequencies_hz, power = signal.welch(padded, SAMPLE_RATE, nperseg=_WELCH_SEGMENT_SAMPLES)
        peaks, properties = signal.find_peaks(np.log(power + 1e-20), prominence=0)
        centers = np.sort(
            frequencies_hz[peaks[np.argsort(properties["prominences"])[-band_count:]]]
        )
        edges = np.r_[0, (centers[1:] + centers[:-1]) / 2, NYQUIST_HZ]
    elif layout == "log":
        edges = np.r_[0, np.geomspace(_FIRST_LOG_EDGE_HZ, NYQUIST_HZ, band_count)]
    else:
        edges = np.linspace(0, NYQUIST_HZ, band_count + 1)
    return np.stack([edges[:-1], edges[1:]], axis=1)


def compute_band_membership(bands: Floats, frequencies_hz: Floats) -> Bools:
    """Return whether each band contains each frequency, with shape (bands, frequencies)."""
    clamped_hz = np.minimum(frequencies_hz, NYQUIST_HZ - 1e-3)
    return np.asarray((bands[:, :1] <= clamped_hz) & (clamped_hz < bands[:, 1:]))


def apply_band_masks(samples: Floats, bands: Floats, masks: Bools) -> Floats:
    """Return one clip per row of `masks`, without the frequencies of any band that is False."""
    # The padding keeps the filters' ringing from wrapping around.
    length = fft.next_fast_len(len(samples) + SAMPLE_RATE // 4, real=True)
    zeroed = ~masks @ compute_band_membership(bands, fft.rfftfreq(length, 1 / SAMPLE_RATE))
    return np.asarray(fft.irfft(fft.rfft(samples, length) * ~zeroed, length)[:, : len(samples)])
