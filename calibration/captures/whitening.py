"""Measurement and whitening for a sensor that clips and drifts."""

import numpy as np

from calibration.optics.system import Whitener
from calibration.signals.measurement import compute_dct
from models_onnx.arrays import Floats


class FrameWhitener:
    """Whitens one capture, whose `weights` are 1 / noise deviation, or 0 where it clips.

    `mean_image` is the image of an average frame, and `drift_basis` is that of `FittedCamera`. With
    U and s the singular vectors and values of the whitened drifts, the error covariance is I + U @
    diag(s^2) @ U.T. Its inverse square root is

        I - U @ diag(1 - 1 / sqrt(1 + s^2)) @ U.T
    """

    def __init__(
        self, weights: Floats, window: tuple[int, int], mean_image: Floats, drift_basis: Floats
    ) -> None:
        self._weights, self._window = weights, window
        self._whitener = Whitener(self._compute_weighted_dct(mean_image)[0], np.ones(1, np.float32))
        self._drift_directions, singular_values, _ = np.linalg.svd(
            self._compute_coefficients(drift_basis).T, full_matrices=False
        )
        self._drift_shrinkage = 1 - 1 / np.sqrt(1 + singular_values**2)

    def whiten(self, images: Floats) -> Floats:
        """Map `images` linearly to (images, coefficients), where noise plus drift is white."""
        coefficients = self._compute_coefficients(images)
        coefficients -= (
            coefficients @ self._drift_directions * self._drift_shrinkage
        ) @ self._drift_directions.T
        return coefficients

    def _compute_weighted_dct(self, images: Floats) -> Floats:
        return compute_dct(
            images.reshape(-1, 1, *self._weights.shape) * self._weights, self._window
        )

    def _compute_coefficients(self, images: Floats) -> Floats:
        measured = self._compute_weighted_dct(images)
        # The recorder divides by the brightness, since its scrambled pictures are all half lit.
        # These frames differ in mean level, so brightness is kept as one more coefficient.
        brightness = self._whitener.estimate_brightness(measured) * np.linalg.norm(
            self._whitener.mean
        )
        return np.hstack([self._whitener.whiten(measured)[:, 0], brightness], dtype=np.float32)
