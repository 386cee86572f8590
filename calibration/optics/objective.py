"""The loss that the model fit minimizes, and its analytic gradient.

For frames f with screen levels l[f], images y[f] and weights w[f], the loss is

    min over o, a of  sum(|w[f] * (H(l[f] ** gamma) + o + m * (P @ a[f]) - y[f])|^2) / 2
    + ridge * |a|^2 / 2

H is the linear forward model, o is an offset per bin, m is the normalized mean image, and P @ a[f]
is a flicker gain that is linear in the row. o and a have a closed form, so they are eliminated
(variable projection). The gradient is computed with the adjoint of H.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy import fft, linalg

from calibration.optics.geometry import Footprints, Geometry, evaluate_legendre_basis
from calibration.optics.model import (
    OpticalModel,
    apply_transfer_function,
    compute_psf_shape,
    from_spectra,
    to_spectra,
)
from calibration.signals.patterns import Grid
from models_onnx.arrays import Floats

_SHADING_DEGREE = 4
_INITIAL_GAMMA = 2.2
# A rolling shutter turns screen flicker into a gain with a slope along the rows.
_FLICKER_DEGREE = 1
# The penalty on flicker. Without it, the overall brightness of the frames would not constrain the
# model.
_FLICKER_RIDGE = 0.02


@dataclass(frozen=True)
class TrainingPairs:
    """Displayed patterns and their captured images."""

    grid: Grid
    # Screen levels from 0 to 1, with shape (frames, colors, cells).
    levels: Floats
    # The captured images, with shape (frames, colors, rows, columns).
    images: Floats
    # Proportional to 1 / noise deviation, and broadcastable to `images`. 0 excludes a clipped bin.
    weights: Floats


@dataclass(frozen=True)
class ModelParameters:
    """The fitted variables, or a gradient with respect to them.

    `maps` is `Geometry.maps`, `log_shading` holds Legendre coefficients per color, and `gamma` is
    the screen's exponent.
    """

    psf: Floats
    maps: Floats
    log_shading: Floats
    gamma: float


class Objective:
    """Weighted least squares, with the per-bin offset and the per-frame flicker eliminated."""

    def __init__(self, pairs: TrainingPairs, geometry: Geometry) -> None:
        self.pairs, self.geometry = pairs, geometry
        self.sensor_shape = pairs.images.shape[2:]
        self.fft_shape = compute_psf_shape(geometry.scene_shape, self.sensor_shape)
        y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in self.sensor_shape), indexing="ij")
        # The constant term is excluded, since the scale of the PSF already covers it.
        self.shading_basis = evaluate_legendre_basis(y, x, _SHADING_DEGREE)[..., 1:].astype(
            np.float32
        )

        weights = np.broadcast_to(pairs.weights, pairs.images.shape).astype(np.float32)
        self.weights = weights / np.sqrt(np.square(weights).mean())
        self._offset_direction = self.weights / np.sqrt(np.square(self.weights).sum(axis=0) + 1e-20)
        mean = np.average(pairs.images, axis=0, weights=self.weights**2 + 1e-6).astype(np.float32)
        self._target = (pairs.images - mean).astype(np.float32)

        self.image_scale = self._target.std(axis=(0, 2, 3))[:, None, None]
        self._target /= self.image_scale

        self._flicker = self.weights * (mean / np.linalg.norm(mean, axis=(1, 2), keepdims=True))
        self._row_basis = legvander(y[:, 0], _FLICKER_DEGREE).astype(np.float32)
        self._inverse_flicker_grams = np.stack(
            [self._invert_flicker_gram(color) for color in range(len(mean))]
        )

    def _invert_flicker_gram(self, color: int) -> Floats:
        """Return the inverse of the regularized normal matrix of the flicker coefficients.

        Where frames clip in different bins, offsets couple the frames, so this inverts the Schur
        complement.
        """
        flicker, row_basis = self._flicker[:, color].astype(np.float64), self._row_basis
        frame_grams = np.einsum(
            "fi,ik,il->fkl", np.square(flicker).sum(axis=2), row_basis, row_basis
        )
        offset_coupling = (flicker * self._offset_direction[:, color])[:, None] * row_basis.T[
            ..., None
        ]
        offset_coupling = offset_coupling.reshape(-1, flicker[0].size)
        gram = linalg.block_diag(*frame_grams) - offset_coupling @ offset_coupling.T
        return np.asarray(np.linalg.inv(gram + _FLICKER_RIDGE * np.eye(len(gram))))

    def make_initial_parameters(self) -> ModelParameters:
        psf = np.zeros((self.pairs.images.shape[1], *self.fft_shape), np.float32)
        return ModelParameters(
            psf,
            self.geometry.maps,
            np.zeros((len(psf), self.shading_basis.shape[-1])),
            _INITIAL_GAMMA,
        )

    def extract_parameters(self, model: OpticalModel) -> ModelParameters:
        basis = self.shading_basis.reshape(-1, self.shading_basis.shape[-1])
        log_values = np.log(model.shading).reshape(len(model.psf), -1)
        log_shading = np.linalg.lstsq(basis, log_values.T, rcond=None)[0].T
        return ModelParameters(
            model.psf / self._get_psf_scale(model.psf),
            model.geometry.maps,
            log_shading,
            _INITIAL_GAMMA,
        )

    def _get_psf_scale(self, psf: Floats) -> Floats:
        return np.reshape(self.image_scale, (-1, *[1] * (psf.ndim - 1)))

    def build_model(self, parameters: ModelParameters) -> OpticalModel:
        """Return the optical model for `parameters`, with its least-squares offset."""
        psf = (parameters.psf * self._get_psf_scale(parameters.psf)).astype(np.float32)
        model = OpticalModel(
            self._build_geometry(parameters), psf, self._compute_shading(parameters), np.zeros(0)
        )
        forward = model.make_forward_operator(self.pairs.grid)
        residual = self.pairs.images - forward(self.pairs.levels**parameters.gamma)
        weights = self.weights**2 + 1e-6
        return replace(
            model, offset=np.average(residual, axis=0, weights=weights).astype(np.float32)
        )

    def _build_geometry(self, parameters: ModelParameters) -> Geometry:
        return replace(self.geometry, maps=parameters.maps)

    def _compute_shading(self, parameters: ModelParameters) -> Floats:
        return np.asarray(
            np.exp(np.inner(parameters.log_shading, self.shading_basis).clip(-8, 8)), np.float32
        )

    def render_scenes(self, parameters: ModelParameters) -> tuple[Footprints, Floats, Floats]:
        """Return the footprints, the mean-free intensities and the scenes that they produce.

        The intensities have shape (cells, frames * colors), and the scenes (frames, colors, rows,
        columns).
        """
        footprints = Footprints(self._build_geometry(parameters), self.pairs.grid)
        intensity = self.pairs.levels**parameters.gamma
        intensity = (
            (intensity - intensity.mean(axis=0))
            .reshape(-1, intensity.shape[-1])
            .T.astype(np.float32)
        )
        scenes = (footprints.matrix @ intensity).T
        return (
            footprints,
            intensity,
            scenes.reshape(*self._target.shape[:2], *self.geometry.scene_shape),
        )

    def predict_images(self, parameters: ModelParameters) -> Floats:
        """Return the weighted predicted images, with offsets and flicker projected out."""
        model = OpticalModel(
            self.geometry, parameters.psf, self._compute_shading(parameters), np.zeros(0)
        )
        return self._eliminate_nuisances(
            model.convolve_psf(self.render_scenes(parameters)[2]) * self.weights
        )[0]

    def _eliminate_nuisances(self, residual: Floats) -> tuple[Floats, float]:
        """Remove the best offsets and flicker from `residual` in place. Return it and the loss."""
        self._remove_offsets(residual)
        flicker_moments = np.einsum("fcij,fcij->cfi", residual, self._flicker) @ self._row_basis
        flicker = self._inverse_flicker_grams @ flicker_moments.reshape(len(flicker_moments), -1, 1)
        row_gains = flicker.reshape(flicker_moments.shape).astype(np.float32) @ self._row_basis.T
        residual -= self._flicker * row_gains.swapaxes(0, 1)[..., None]
        self._remove_offsets(residual)
        squared_error = np.square(residual).sum(axis=(2, 3)).sum(dtype=np.float64)
        return residual, 0.5 * float(squared_error + _FLICKER_RIDGE * np.square(flicker).sum())

    def _remove_offsets(self, residual: Floats) -> None:
        direction = self._offset_direction
        residual -= direction * np.einsum("fcij,fcij->cij", residual, direction)

    def compute_loss_and_gradient(
        self, parameters: ModelParameters, fit_all: bool
    ) -> tuple[float, ModelParameters]:
        """Return the loss and its gradient. Unless `fit_all`, only the PSF's part is nonzero."""
        footprints, intensity, scenes = self.render_scenes(parameters)
        spectra, transfer = to_spectra(scenes, self.fft_shape), fft.rfft2(parameters.psf)
        shading = self._compute_shading(parameters)
        predicted = (
            from_spectra(
                apply_transfer_function(spectra, transfer), self.fft_shape, self.sensor_shape
            )
            * shading
        )
        residual, loss = self._eliminate_nuisances((predicted - self._target) * self.weights)
        residual *= self.weights

        adjoint_spectra = to_spectra(residual * shading, self.fft_shape)
        is_joint = transfer.ndim == 4
        subscripts = "fcij,fsij->csij" if is_joint else "fcij,fcij->cij"
        psf_gradient = fft.irfft2(
            np.einsum(subscripts, adjoint_spectra, np.conjugate(spectra, out=spectra)),
            self.fft_shape,
        )
        if not fit_all:
            return loss, ModelParameters(
                psf_gradient, 0 * parameters.maps, 0 * parameters.log_shading, 0.0
            )
        adjoint_spectra = apply_transfer_function(
            adjoint_spectra, transfer.conj().swapaxes(0, 1) if is_joint else transfer.conj()
        )
        scene_gradient = from_spectra(adjoint_spectra, self.fft_shape, self.geometry.scene_shape)
        scene_gradient = np.ascontiguousarray(scene_gradient.reshape(intensity.shape[1], -1).T)
        cell_gradients = [
            derivative.T @ scene_gradient for derivative in footprints.compute_derivatives()
        ]
        maps_gradient = np.array(
            [(cell_gradient * intensity).sum(axis=1) for cell_gradient in cell_gradients]
        )
        levels = self.pairs.levels.reshape(intensity.shape[1], -1).T
        gamma_gradient = (
            cell_gradients[2] * levels**parameters.gamma * np.log(np.maximum(levels, 1e-9))
        ).sum()
        shading_gradient = np.tensordot((residual * predicted).sum(axis=0), self.shading_basis, 2)
        maps_gradient = maps_gradient @ self.geometry.evaluate_basis(self.pairs.grid)
        # The linear terms also scale each cell's area. Their small effect on its shape is ignored.
        maps_gradient[:2, 1:3] += maps_gradient[2, 0] * np.linalg.inv(parameters.maps[:2, 1:3]).T
        return loss, ModelParameters(
            psf_gradient, maps_gradient, shading_gradient, float(gamma_gradient)
        )
