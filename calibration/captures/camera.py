"""The fitted parameters of the camera that took a set of captures."""

from dataclasses import dataclass

import numpy as np

from calibration.captures.prior import FramePrior
from calibration.captures.sensor import SensorCurve
from calibration.optics.geometry import evaluate_legendre_basis
from calibration.optics.model import OpticalModel
from models_onnx.arrays import Floats

_DRIFT_DEGREE = 3


@dataclass(frozen=True)
class FittedCamera:
    """The optical model, screen gamma, sensor response and frame prior of one camera."""

    model: OpticalModel
    gamma: float
    sensor: SensorCurve
    # Smooth errors that vary between frames, with shape (rank, bins). Their covariance is
    # `drift_basis.T @ drift_basis`.
    drift_basis: Floats
    prior: FramePrior
    captured_shape: tuple[int, ...]
    # The height and width of a cell, in pixels of a shown frame.
    cell_pixels: tuple[int, ...]


def separate_drifts(
    residuals: Floats, weights: Floats, mean_image: Floats
) -> tuple[Floats, Floats]:
    """Split `residuals` (frames, rows, columns) into a drift basis and the remaining noise.

    The drift of a frame is a cubic gain on `mean_image` plus a constant offset, fitted by weighted
    least squares.
    """
    y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in mean_image.shape), indexing="ij")
    gains = evaluate_legendre_basis(y.ravel(), x.ravel(), _DRIFT_DEGREE).T
    basis = np.vstack([gains * mean_image.ravel(), gains[:1]])
    flat_residuals = residuals.reshape(len(residuals), -1)
    coefficients = np.array(
        [
            np.linalg.lstsq((basis * weight).T, residual * weight, rcond=None)[0]
            for residual, weight in zip(
                flat_residuals, weights.reshape(flat_residuals.shape), strict=True
            )
        ]
    )
    drift_basis = np.linalg.qr(coefficients / np.sqrt(len(coefficients)), mode="r") @ basis
    noise = (flat_residuals - coefficients @ basis).reshape(residuals.shape)
    return drift_basis.astype(np.float32), noise.astype(np.float32)
