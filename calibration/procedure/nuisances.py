"""Estimation of a whitener's noise level and nuisance subspace from the model's residuals."""

from dataclasses import replace

import numpy as np

from calibration.optics.system import Whitener
from models_onnx.arrays import Floats

_MAX_NUISANCE_RANK = 24
# A component is a nuisance if its power exceeds the noise edge by this factor.
_NOISE_EDGE_FACTOR = 1.4


def normalize_noise(whitener: Whitener, residuals: Floats) -> Whitener:
    """Return a whitener that gives `residuals` unit RMS in each color."""
    deviations = np.sqrt(np.square(whitener.whiten(residuals)).mean(axis=(0, 2)))
    return replace(whitener, noise=whitener.noise * deviations)


def add_learned_nuisances(whitener: Whitener, residuals: Floats) -> Whitener:
    """Return a whitener that also projects out the principal components of `residuals`.

    Light through closed mask cells and flickering ambient light are examples. Components are
    compared with the Marchenko-Pastur edge, the largest power that white noise would give:

        median(s^2) * (1 + sqrt(frames / coefficients))^2
    """
    problem_count = 1 if whitener.is_joint else len(whitener.mean)
    errors = (
        whitener.whiten(residuals).reshape(len(residuals), problem_count, -1).transpose(1, 2, 0)
    )
    components, singular_values, _ = np.linalg.svd(errors, full_matrices=False)
    aspect = np.sqrt(errors.shape[2] / errors.shape[1])
    noise_edge = np.median(singular_values**2, axis=1, keepdims=True) * (1 + aspect) ** 2
    rank = min(
        int((singular_values**2 > _NOISE_EDGE_FACTOR * noise_edge).sum(axis=1).max()),
        _MAX_NUISANCE_RANK,
    )
    return replace(whitener, nuisances=(*whitener.nuisances, components[..., :rank].copy()))
