"""The preconditioner of the model fit.

L-BFGS works on a vector z, with parameters = origin + S @ z. S is block diagonal and approximates
the inverse square root of the Gauss-Newton Hessian. The PSF block is a filter by the inverse square
root of the scenes' power spectrum, followed by a spatial weight. The other blocks orthonormalize
their polynomial bases, scaled by finite-difference sensitivities.
"""

from dataclasses import replace

import numpy as np
from scipy import fft

from calibration.optics.model import to_spectra
from calibration.optics.objective import ModelParameters, Objective
from models_onnx.arrays import Floats

_DIFFERENCE_STEP = 0.01
_POWER_FLOOR = 0.003
_COVERAGE_FLOOR = 0.05
_GAMMA_RANGE = (0.3, 5)


class Preconditioner:
    """The change of variables S, under which the loss has similar curvature in all directions."""

    def __init__(self, objective: Objective, origin: ModelParameters, fit_all: bool) -> None:
        self._origin, self._fft_shape = origin, objective.fft_shape
        scenes = objective.render_scenes(origin)[2]
        power = np.square(np.abs(to_spectra(scenes, self._fft_shape))).sum(axis=0).mean(axis=0)
        # The floor keeps frequencies that no pattern excites from filling with noise.
        self._frequency_weights = (power + _POWER_FLOOR * np.median(power[:8, :8])) ** -0.5
        # A PSF entry is constrained only by the part of the scene that it maps onto the sensor.
        sensor_spectrum = fft.rfft2(np.ones(objective.sensor_shape, np.float32), self._fft_shape)
        energy = np.square(scenes).sum(axis=(0, 1))
        coverage = fft.irfft2(
            sensor_spectrum * fft.rfft2(energy / energy.sum(), self._fft_shape).conj(),
            self._fft_shape,
        )
        self._spatial_weights = (np.maximum(coverage, 0) + _COVERAGE_FLOOR) ** -0.5

        map_term_count, shading_term_count = origin.maps.shape[1], origin.log_shading.shape[1]
        self._map_steps = np.zeros((4, map_term_count, map_term_count))
        self._shading_steps = np.zeros((shading_term_count, shading_term_count))
        self._gamma_step = 0.0
        if fit_all:
            self._scale_non_psf_parameters(objective)
        self.size = origin.psf.size + origin.maps.size + origin.log_shading.size + 1

    def _scale_non_psf_parameters(self, objective: Objective) -> None:
        origin, grid = self._origin, objective.pairs.grid
        predicted = objective.predict_images(origin)

        def measure_sensitivity(perturbed: ModelParameters) -> float:
            return (
                float(np.linalg.norm(objective.predict_images(perturbed) - predicted))
                / _DIFFERENCE_STEP
            )

        gain = replace(objective.geometry, maps=origin.maps).compute_gain_and_blur(grid)[0]
        steps = _orthonormalize_basis(objective.geometry.evaluate_basis(grid), gain**2)
        for index in range(4):
            maps = origin.maps.copy()
            maps[index, 0] += _DIFFERENCE_STEP
            self._map_steps[index] = steps / measure_sensitivity(replace(origin, maps=maps))
        energy = np.square(predicted).sum(axis=(0, 1)).ravel()
        shading_steps = _orthonormalize_basis(
            objective.shading_basis.reshape(energy.size, -1), energy
        )
        self._shading_steps = shading_steps / np.sqrt(energy.sum() / predicted.shape[1])
        gamma_sensitivity = measure_sensitivity(
            replace(origin, gamma=origin.gamma + _DIFFERENCE_STEP)
        )
        self._gamma_step = 1 / gamma_sensitivity if gamma_sensitivity else 0.0

    def _filter_psf(self, psf: Floats) -> Floats:
        return np.asarray(fft.irfft2(fft.rfft2(psf) * self._frequency_weights, self._fft_shape))

    def to_parameters(self, point: Floats) -> ModelParameters:
        """Return origin + S @ `point`."""
        origin = self._origin
        psf, maps, shading, gamma = np.split(
            point, np.cumsum([origin.psf.size, origin.maps.size, origin.log_shading.size])
        )
        return ModelParameters(
            origin.psf
            + self._spatial_weights
            * self._filter_psf(psf.reshape(origin.psf.shape).astype(np.float32)),
            origin.maps + np.einsum("mij,mj->mi", self._map_steps, maps.reshape(4, -1)),
            origin.log_shading + shading.reshape(origin.log_shading.shape) @ self._shading_steps.T,
            float(np.clip(origin.gamma + self._gamma_step * gamma[0], *_GAMMA_RANGE)),
        )

    def transform_gradient(self, gradient: ModelParameters) -> Floats:
        """Return S.T @ `gradient`, the gradient in the optimizer's variables."""
        parts = [
            self._filter_psf(self._spatial_weights * gradient.psf).ravel(),
            np.einsum("mij,mi->mj", self._map_steps, gradient.maps).ravel(),
            (gradient.log_shading @ self._shading_steps).ravel(),
            np.array([gradient.gamma * self._gamma_step]),
        ]
        return np.concatenate(parts, dtype=np.float64)


def _orthonormalize_basis(basis: Floats, weights: Floats) -> Floats:
    """Return T such that the columns of `basis` @ T are orthonormal under `weights`."""
    gram = (basis.T * (weights / weights.sum())) @ basis
    return np.asarray(np.linalg.inv(np.linalg.cholesky(gram + 1e-4 * np.eye(len(gram)))).T)
