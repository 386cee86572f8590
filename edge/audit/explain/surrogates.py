"""Surrogate models of a recognizer's output as a function of band masks.

`masks` has shape (perturbations, bands), with 1 for a kept band and 0 for a deleted one.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from models_onnx.arrays import Floats

_KERNEL_WIDTH = 0.5
_RIDGE = 1e-4
_ADMM_STEPS = 40
_COMPONENT_COUNT, _EM_STEPS = 3, 25
# Both are in standard deviations of the output.
_FUSION_PENALTY, _MIN_NOISE_STD = 2e-3, 0.1


@dataclass(frozen=True)
class Surrogate:
    """A mixture of linear regressions with a softmax gate. The last column is the intercept."""

    regressions: Floats
    gate: Floats

    def predict(self, masks: Floats) -> Floats:
        """Predict from `masks` alone. Gating on the true output would inflate the held-out fit."""
        design = _append_intercept(masks)
        responsibilities = softmax(design @ self.gate.T, axis=1)
        return np.asarray((responsibilities * (design @ self.regressions.T)).sum(axis=1))

    def compute_importance(self, masks: Floats) -> Floats:
        """Return each band's proximity-weighted mean effect: for one regression, its slope."""
        effects = [
            self.predict(np.where(band, 1, masks)) - self.predict(np.where(band, 0, masks))
            for band in np.eye(masks.shape[1], dtype=bool)
        ]
        return np.asarray(np.average(effects, axis=1, weights=_compute_proximity(masks)))


def fit_lime(masks: Floats, outputs: Floats) -> Surrogate:
    """Fit LIME (Ribeiro et al., 2016): least squares, weighted by proximity to the intact clip."""
    gram, moment = _build_normal_equations(
        _append_intercept(masks), outputs, _compute_proximity(masks)
    )
    slopes = np.linalg.solve(gram, moment)[None]
    return Surrogate(slopes, np.zeros_like(slopes))


def fit_lemna(masks: Floats, outputs: Floats) -> Surrogate:
    """Fit LEMNA (Guo et al., 2018): a mixture of fused-lasso regressions, estimated by EM."""
    design, scale = _append_intercept(masks), float(outputs.std()) or 1.0
    outputs = outputs / scale
    ranks = np.argsort(np.argsort(masks.sum(axis=1), kind="stable"))
    responsibilities = 0.02 + np.eye(_COMPONENT_COUNT)[ranks * _COMPONENT_COUNT // len(ranks)].T
    for _ in range(_EM_STEPS):
        responsibilities = responsibilities + 1e-6
        regressions = np.stack(
            [
                fit_fused_lasso(design, outputs, weights, _FUSION_PENALTY)
                for weights in responsibilities
            ]
        )
        squared_errors = np.square(regressions @ design.T - outputs)
        sizes = responsibilities.sum(axis=1, keepdims=True)
        variances = (responsibilities * squared_errors).sum(
            axis=1, keepdims=True
        ) / sizes + _MIN_NOISE_STD**2
        # Naive Bayes: how often each band is kept among a component's samples.
        rates = (responsibilities @ masks + 1) / (sizes + 2)
        bias = np.log(sizes[:, 0]) + np.log1p(-rates).sum(axis=1)
        gate = np.c_[np.log(rates / (1 - rates)), bias]
        responsibilities = softmax(
            gate @ design.T - (squared_errors / variances + np.log(variances)) / 2, axis=0
        )
    return Surrogate(regressions * scale, gate)


def fit_fused_lasso(design: Floats, outputs: Floats, weights: Floats, penalty: float) -> Floats:
    """Minimize weighted_mse / 2 + penalty * sum(abs(diff(slopes))), and return the coefficients."""
    gram, moment = _build_normal_equations(design, outputs, weights)
    difference_matrix = np.diff(np.eye(design.shape[1])[:-1], axis=0)
    # ADMM, with `rho` near the diagonal entries of `gram`.
    rho = 0.1
    inverse = np.linalg.inv(gram + rho * difference_matrix.T @ difference_matrix)
    sparse, dual = np.zeros(len(difference_matrix)), np.zeros(len(difference_matrix))
    for _ in range(_ADMM_STEPS):
        slopes = inverse @ (moment + rho * difference_matrix.T @ (sparse - dual))
        shifted_differences = difference_matrix @ slopes + dual
        dual = shifted_differences.clip(-penalty / rho, penalty / rho)
        sparse = shifted_differences - dual
    return np.asarray(slopes)


def _build_normal_equations(
    design: Floats, outputs: Floats, weights: Floats
) -> tuple[Floats, Floats]:
    weighted = design.T * (weights / weights.sum())
    ridge = np.diag([_RIDGE] * (design.shape[1] - 1) + [0])
    return weighted @ design + ridge, weighted @ outputs


def _compute_proximity(masks: Floats) -> Floats:
    return np.asarray(np.exp(-np.square((1 - masks.mean(axis=1)) / _KERNEL_WIDTH)))


def _append_intercept(masks: Floats) -> Floats:
    return np.asarray(np.c_[masks, np.ones(len(masks))])
