"""Simulates the optics from the monitor's pixels to an HQ camera's bins, in host and guest."""

import numpy as np

SCREEN_SIZE, SENSOR_SHAPE = (480, 640), (3, 95, 126)
_PIXELS_PER_BIN, _FFT_SHAPE = 5, (128, 160)
_FULL_SCALES_PER_SECOND, _NOISE_SIGMA = 6.0, 2e-4
_INTENSITY_BY_LEVEL = np.rint(2000 * (np.arange(256) / 255) ** 2.2).astype(np.uint16)


def _compute_transfer_function():
    spots = np.random.default_rng(1).random((3, 31, 31)) < 0.03
    psf = np.roll(np.pad(spots, ((0, 0), (0, 97), (0, 129))), (-15, -16), (1, 2))
    down, right = np.fft.fftfreq(_FFT_SHAPE[0])[:, None], np.fft.rfftfreq(_FFT_SHAPE[1])
    blur = np.exp(-2 * (np.pi * 0.9) ** 2 * (down**2 + right**2))
    return np.fft.rfft2(psf / psf.sum(axis=(1, 2), keepdims=True)) * blur


_TRANSFER_FUNCTION, _RNG = _compute_transfer_function(), np.random.default_rng()


def compute_scene(pixels):
    """Return the linear intensity of 8-bit pixels of shape (3, height, width), averaged per bin."""
    side = _PIXELS_PER_BIN
    rows = (
        _INTENSITY_BY_LEVEL[pixels]
        .reshape(3, -1, side, SCREEN_SIZE[1])
        .sum(axis=2, dtype=np.uint16)
    )
    return sum(rows[..., column::side] for column in range(side)) / (2000 * side**2)


def iter_exposure_fractions(flips, start, end):
    """Yield each frame of the (time, frame) `flips` with its fraction of the exposure.

    All rows are exposed together.
    """
    until = end
    for time, frame in sorted(flips, key=lambda flip: -flip[0]):
        if (since := max(time, start)) < until:
            yield frame, (until - since) / (end - start)
            until = since


def simulate_exposure(scene, seconds):
    """Return the 12-bit level of each bin after an exposure of `seconds`."""
    light = np.fft.irfft2(np.fft.rfft2(scene, _FFT_SHAPE) * _TRANSFER_FUNCTION)[
        :, : SENSOR_SHAPE[1], : SENSOR_SHAPE[2]
    ]
    exposed = (light + 0.01) * _FULL_SCALES_PER_SECOND * seconds + _RNG.normal(
        0, _NOISE_SIGMA, SENSOR_SHAPE
    )
    return np.rint(256 + 3839 * exposed).clip(0, 4095).astype(np.uint16)
