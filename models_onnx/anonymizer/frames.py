"""The anonymizer's frame rate, its overlapping analysis windows, and mel filter banks."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from models_onnx.arrays import Floats

SAMPLE_RATE, HOP_SAMPLES = 16000, 320
WINDOW_FRAMES, CONTEXT_FRAMES = 500, 50
_WINDOW_SAMPLES, _CONTEXT_SAMPLES = WINDOW_FRAMES * HOP_SAMPLES, CONTEXT_FRAMES * HOP_SAMPLES
_STRIDE_SAMPLES = _WINDOW_SAMPLES - 2 * _CONTEXT_SAMPLES


class Window(NamedTuple):
    """One analysis window: leading context, a core that no other core overlaps, and the rest."""

    samples: Floats
    # The number of samples in the core.
    core_sample_count: int

    @property
    def core_frames(self) -> slice:
        """The frames of the core."""
        return slice(CONTEXT_FRAMES, CONTEXT_FRAMES - (-self.core_sample_count // HOP_SAMPLES))


def iter_windows(blocks: Iterable[Floats]) -> Iterator[Window]:
    """Yield windows that do not depend on the block boundaries, zero-padded at both ends."""
    pending: Floats = np.zeros(_CONTEXT_SAMPLES, np.float32)
    for block in blocks:
        pending = np.concatenate([pending, block], dtype=np.float32)
        while len(pending) >= _WINDOW_SAMPLES:
            yield Window(pending[:_WINDOW_SAMPLES], _STRIDE_SAMPLES)
            pending = pending[_STRIDE_SAMPLES:]
    while len(pending) > _CONTEXT_SAMPLES:
        yield Window(
            np.pad(pending, (0, _WINDOW_SAMPLES - len(pending))),
            min(len(pending) - _CONTEXT_SAMPLES, _STRIDE_SAMPLES),
        )
        pending = pending[_STRIDE_SAMPLES:]


def compute_mel_frequencies(count: int) -> Floats:
    """Return `count` frequencies from 0 to 8000 Hz, evenly spaced on Slaney's mel scale.

    The scale is linear up to 1000 Hz, which is 15 mel, and then grows by a factor of 6.4 every 27
    mel.
    """
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(8) / log_step, count)
    return np.asarray(np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(log_step * (mels - 15))))


def make_triangular_filters(frequencies: Floats, bin_count: int) -> Floats:
    """Return filters (frequencies, bins), each 1 at its frequency and 0 at the adjacent ones."""
    bin_frequencies = np.linspace(0, SAMPLE_RATE / 2, bin_count)
    return np.stack(
        [np.interp(bin_frequencies, frequencies, row) for row in np.eye(len(frequencies))]
    )


def make_mel_filters(band_count: int, bin_count: int) -> Floats:
    """Return triangular mel filters of equal area, shaped (bin_count, band_count)."""
    frequencies = compute_mel_frequencies(band_count + 2)
    return np.asarray(
        make_triangular_filters(frequencies, bin_count)[1:-1].T
        * 2
        / (frequencies[2:] - frequencies[:-2])
    )
