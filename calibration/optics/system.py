"""Measurement whitening, and the linear system that ADMM solves.

For cell values x in [-1, 1], a measurement y is unmixed, aligned, divided by its brightness b and
whitened, so that

    W(y / b) = A @ x + white noise
    b = <y, mean> / <mean, mean>
    W(y) = (I - N @ N.T) @ (I - u @ u.T) @ M @ y / noise

M zeroes the lowest 3x3 DCT coefficients, u is the unit vector along M @ mean, and N is an
orthonormal basis of each nuisance subspace in turn. A is stored as A @ V, where A.T @ A = V @
diag(e) @ V.T.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from calibration.signals.measurement import compute_dct, make_dct_matrix, undo_shift
from models_onnx.arrays import Floats

# Changes in ambient light and flicker affect this many DCT coefficients along each axis.
LOW_FREQUENCY_COUNT = 3
_MIN_BRIGHTNESS = 0.01


def unmix_colors(unmix: Floats, images: Floats) -> Floats:
    """Convert `images` (frames, sensor colors, rows, columns) to the screen's colors."""
    return np.asarray((unmix @ images.reshape(*images.shape[:2], -1)).reshape(images.shape))


@dataclass(frozen=True)
class Whitener:
    """The operator W: it projects out what does not depend on the cells, and scales the noise."""

    # The measurement of a half-lit grid, with shape (colors, window rows, window columns).
    mean: Floats
    # The standard deviation, per color, that is scaled to 1.
    noise: Floats
    # Whether the colors form one problem, and therefore share one brightness.
    is_joint: bool = False
    # Orthonormal bases to project out, each with shape (colors or 1, coefficients, rank).
    nuisances: tuple[Floats, ...] = ()

    def add_row_gain_nuisance(self, mean_image: Floats) -> Self:
        """Return a whitener that also removes any per-row gain of `mean_image`.

        A rolling shutter turns flicker of the screen or the mask into such a gain.
        """
        gains = make_dct_matrix(self.mean.shape[1], mean_image.shape[1])[1:, None, :, None]
        bands = self.whiten(compute_dct(gains * mean_image, self.mean.shape[1:])).transpose(1, 2, 0)
        basis = np.stack([np.linalg.qr(color_bands)[0] for color_bands in bands])
        return replace(self, nuisances=(*self.nuisances, basis))

    def estimate_brightness(self, measurements: Floats) -> Floats:
        """Return the least-squares gain relative to `mean`, with shape (frames, colors)."""
        energy = np.square(self.mean).sum(axis=(1, 2))
        per_color = np.einsum("fcij,cij->fc", measurements, self.mean) / energy
        return np.asarray(
            per_color.mean(axis=1, keepdims=True).repeat(3, axis=1) if self.is_joint else per_color
        )

    def whiten(self, measurements: Floats) -> Floats:
        """Map (frames, colors, rows, columns) linearly to (frames, colors, coefficients)."""
        weights = np.ones(self.mean.shape[1:], np.float32)
        # Ambient light changes the lowest frequencies, and flicker acts along the mean.
        weights[:LOW_FREQUENCY_COUNT, :LOW_FREQUENCY_COUNT] = 0
        mean_direction = (self.mean * weights).reshape(len(self.mean), -1)
        mean_direction /= np.linalg.norm(mean_direction, axis=1, keepdims=True)
        coefficients = (measurements * weights).reshape(*measurements.shape[:2], -1)
        coefficients -= (
            np.einsum("fcm,cm->fc", coefficients, mean_direction)[..., None] * mean_direction
        )
        coefficients = np.ascontiguousarray(coefficients / self.noise[:, None], np.float32)
        for basis in self.nuisances:
            grouped = coefficients.reshape(len(coefficients), len(basis), -1).swapaxes(0, 1)
            grouped -= grouped @ basis @ basis.swapaxes(1, 2)
        return coefficients


@dataclass(frozen=True)
class FrontEnd:
    """The preprocessing that the solver and the recorder's exposure validation share."""

    sensor_shape: tuple[int, ...]
    unmix: Floats
    whitener: Whitener
    problem_count: int

    def prepare_measurements(self, measurements: Floats, shift_bins: Floats) -> Floats:
        """Unmix, align, normalize and whiten `measurements` (frames, colors, rows, columns).

        The result has shape (problems, frames, coefficients).
        """
        aligned = undo_shift(unmix_colors(self.unmix, measurements), self.sensor_shape, shift_bins)
        brightness = np.maximum(self.whitener.estimate_brightness(aligned), _MIN_BRIGHTNESS)
        whitened = self.whitener.whiten(aligned / brightness[..., None, None])
        return np.ascontiguousarray(
            whitened.reshape(len(whitened), self.problem_count, -1).swapaxes(0, 1)
        )


@dataclass(frozen=True)
class LinearSystem:
    """The diagonalized response A. The colors form three separate problems or one joint one."""

    sensor_shape: tuple[int, ...]
    unmix: Floats
    whitener: Whitener
    # V with shape (problems, cells, rank), e with shape (problems, 1, rank), and A @ V with shape
    # (problems, coefficients, rank).
    basis: Floats
    eigenvalues: Floats
    response: Floats
    # Each cell's contribution to the frame's brightness, with shape (problems, cells).
    brightness_weights: Floats

    @property
    def front_end(self) -> FrontEnd:
        return FrontEnd(self.sensor_shape, self.unmix, self.whitener, len(self.basis))

    def prepare_measurements(self, measurements: Floats, shift_bins: Floats) -> Floats:
        return self.front_end.prepare_measurements(measurements, shift_bins)

    def undo_brightness_normalization(self, gray_cells: Floats) -> Floats:
        """Correct solved cells for the part of the brightness that they caused themselves."""
        return np.asarray(gray_cells / (1 - gray_cells @ self.brightness_weights.T))
