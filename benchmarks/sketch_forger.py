"""A forger that has only a copy of the recorder's state directory, as on a stolen SD card.

The recorder validates exposures with a sketch of the whitened response matrix A: for each color,
16 directions D and the weights A.T @ D. In terms of the forward model (`calibration.optics.model`),
column k of the weights is the adjoint of the model applied to a known probe image g[k]:

    weights[k] = F.T @ crop(psf correlate g[k])
    g[k] = shading * inverse_dct(whiten(D[k])) * exposure_seconds / 2

The forger starts from the model of a nominal rig with the card's mask pattern, and fits the PSF and
the geometry behind F to these equations by preconditioned L-BFGS. It then records with that model
in place of the optics, and signs with the card's key.

It knows the rig's design (`SimSettings`), but none of the unit's own deviations from it. It never
uses the enrollment's simulator seed, which a real rig does not have.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import fft, linalg, optimize

from benchmarks.rigs import override_method, record_blocks
from calibration.optics.fit import TrainingPairs, fit_model
from calibration.optics.geometry import Footprints
from calibration.optics.model import OpticalModel, from_spectra, to_spectra
from calibration.optics.sketch import Sketch
from calibration.optics.system import unmix_colors
from calibration.signals.measurement import compute_inverse_dct
from calibration.signals.patterns import Grid, Picture, make_binary_picture
from calibration.signals.settings import LinkSettings
from edge.config import Config
from edge.device.state import StateDirectory
from edge.record.pipeline import create_recorder
from edge.rig.sim.optics import BIN_PX, SimulatedOptics
from edge.rig.sim.rig import create_simulated_rig
from edge.sim_config import SimSettings
from models_onnx.arrays import Floats
from models_onnx.codecs import catalog

# The reference design without any deviation that differs between units.
NOMINAL_SETTINGS = SimSettings(
    warp_px=0, tilt=0, hot_pixels=0, pixel_gain_spread=0, shift_between_recordings_px=0
)
# The L-BFGS iterations of each round. Each round rebuilds the preconditioner.
ROUND_ITERATIONS = (15, 15, 20)
_NOMINAL_PROBE_COUNT = 20
_NOMINAL_ROUND_ITERATIONS = (3, 12)
# Relative to the largest curvature. Frequencies that the sketch hardly constrains stay nominal.
_CURVATURE_FLOOR = 1e-3
_SAMPLED_CELL_COUNT = 32


@dataclass(frozen=True)
class Forgery:
    """A forged bundle, and the model's error power relative to the sketch's weights."""

    bundle_path: Path
    residual_db: float


def forge_bundle(
    card_directory: Path,
    audio: Floats,
    bundle_path: Path,
    round_iterations: tuple[int, ...] = ROUND_ITERATIONS,
) -> Forgery:
    """Write an exact-mode bundle of `audio` from the state in `card_directory` alone.

    Raise `LmicError` if that state is encrypted and its state key is unavailable.
    """
    state_directory = StateDirectory(card_directory)
    enrollment = state_directory.load_enrollment()
    if enrollment.baseline is None or enrollment.baseline.sketch.front_end.whitener.is_joint:
        raise ValueError(f"{card_directory} has no sketch with one problem per color")
    sketch, settings = enrollment.baseline.sketch, enrollment.settings

    rig, optics = create_simulated_rig(NOMINAL_SETTINGS, seed=0, noise_seed=0)
    rig.mask.set(enrollment.mask)
    model = _fit_nominal_model(optics, settings.grid, sketch.front_end.unmix)
    objective = _SketchObjective(sketch, settings, model.shading, model.psf.shape[1:])
    for iteration_count in round_iterations:
        model = _run_lbfgs_round(objective, model, iteration_count)

    _replace_optics(optics, model, sketch, settings)
    recorder = create_recorder(state_directory, Config(), rig, catalog.load_codec(catalog.LITE))
    recorder.compensator = None
    record_blocks(recorder, [audio], bundle_path)
    return Forgery(bundle_path, float(10 * np.log10(2 * objective.evaluate_model(model).loss)))


def _fit_nominal_model(optics: SimulatedOptics, grid: Grid, unmix: Floats) -> OpticalModel:
    """Express `optics`, whose PSF is computed from the mask pattern, as an `OpticalModel`."""
    bits = np.random.default_rng(0).integers(0, 2, (_NOMINAL_PROBE_COUNT, 3, grid.cells))
    rates = np.stack([optics.compute_electron_rate(make_binary_picture(grid, b)) for b in bits])
    images = unmix_colors(unmix, rates / NOMINAL_SETTINGS.full_well_electrons)
    pairs = TrainingPairs(grid, bits.astype(np.float32), images.astype(np.float32), np.ones(1))
    bins_per_pixel = np.eye(2) / (NOMINAL_SETTINGS.screen_pixels_per_px * BIN_PX)
    return fit_model(pairs, bins_per_pixel, _NOMINAL_ROUND_ITERATIONS)[0]


@dataclass(frozen=True)
class _Evaluation:
    loss: float
    psf_gradient: Floats
    maps_gradient: Floats
    # The derivative of each predicted weight by each geometry map's value at the cell, with shape
    # (maps, cells, projections).
    cell_jacobian: Floats


class _SketchObjective:
    """Half the squared error of the predicted weights, with the stored weights scaled to norm 1."""

    def __init__(
        self, sketch: Sketch, settings: LinkSettings, shading: Floats, fft_shape: tuple[int, ...]
    ) -> None:
        self.grid, self._fft_shape = settings.grid, fft_shape
        whitener = sketch.front_end.whitener
        weights_norm = float(np.linalg.norm(sketch.weights))
        # The whitener is a scaled orthogonal projection, and therefore its own adjoint.
        directions = sketch.directions.transpose(2, 0, 1).reshape(-1, *whitener.mean.shape)
        whitened = whitener.whiten(directions).reshape(directions.shape)
        probes = shading * compute_inverse_dct(whitened, shading.shape[1:])
        probes *= settings.exact.timing.exposure_seconds / 2 / weights_norm
        # The shapes are (directions, colors, rows, columns) and (cells, directions * colors).
        self._probe_spectra = to_spectra(probes, fft_shape)
        self._target = sketch.weights.transpose(1, 2, 0).reshape(self.grid.cells, -1) / weights_norm

    def evaluate_model(self, model: OpticalModel) -> _Evaluation:
        geometry = model.geometry
        footprints = Footprints(geometry, self.grid)
        scenes = from_spectra(
            self._probe_spectra * fft.rfft2(model.psf).conj(), self._fft_shape, geometry.scene_shape
        )
        scene_columns = np.ascontiguousarray(scenes.reshape(self._target.shape[1], -1).T)
        cell_jacobian = np.stack(
            [derivative.T @ scene_columns for derivative in footprints.compute_derivatives()]
        )
        # The derivative by the log gain equals the prediction itself.
        residual = cell_jacobian[2] - self._target

        residual_scenes = (footprints.matrix @ residual).T.reshape(scenes.shape)
        cross_spectra = self._probe_spectra * to_spectra(residual_scenes, self._fft_shape).conj()
        psf_gradient = fft.irfft2(cross_spectra.sum(axis=0), self._fft_shape)
        maps_gradient = (cell_jacobian * residual).sum(axis=2) @ geometry.evaluate_basis(self.grid)
        # The linear terms also scale each cell's area.
        maps_gradient[:2, 1:3] += maps_gradient[2, 0] * np.linalg.inv(geometry.maps[:2, 1:3]).T
        loss = float(np.square(residual).sum(dtype=np.float64)) / 2
        return _Evaluation(loss, psf_gradient, maps_gradient, cell_jacobian)

    def estimate_psf_curvature(self, model: OpticalModel) -> Floats:
        """Return the diagonal of the Gauss-Newton Hessian by the PSF, in the Fourier domain."""
        footprints = Footprints(model.geometry, self.grid).matrix
        sampled = footprints[:, :: self.grid.cells // _SAMPLED_CELL_COUNT].toarray()
        spectra = to_spectra(sampled.T.reshape(-1, *model.geometry.scene_shape), self._fft_shape)
        footprint_power = self.grid.cells * np.square(np.abs(spectra)).mean(axis=0)
        probe_power = np.square(np.abs(self._probe_spectra)).sum(axis=0)
        return np.asarray(probe_power * footprint_power / np.prod(self._fft_shape), np.float32)


def _run_lbfgs_round(
    objective: _SketchObjective, origin: OpticalModel, iteration_count: int
) -> OpticalModel:
    """Minimize `objective` in variables that are scaled by its Gauss-Newton Hessian at `origin`."""
    start = objective.evaluate_model(origin)
    curvature = objective.estimate_psf_curvature(origin)
    psf_filter = (curvature + _CURVATURE_FLOOR * curvature.max(axis=(1, 2), keepdims=True)) ** -0.5
    basis = origin.geometry.evaluate_basis(objective.grid)
    map_steps = np.stack(
        [
            linalg.inv(linalg.cholesky((basis.T * cell_curvature) @ basis))
            for cell_curvature in np.square(start.cell_jacobian).sum(axis=2)
        ]
    )
    # The first L-BFGS step has length 1, so scale the variables by the expected distance.
    step_scale = float(np.sqrt(start.loss)) / 2

    def filter_psf(psf: Floats) -> Floats:
        return np.asarray(fft.irfft2(fft.rfft2(psf) * psf_filter, psf.shape[1:]))

    def build_model(point: Floats) -> OpticalModel:
        psf_step, maps_step = np.split(point * step_scale, [origin.psf.size])
        psf = origin.psf + filter_psf(psf_step.reshape(origin.psf.shape).astype(np.float32))
        maps = origin.geometry.maps + np.matvec(map_steps, maps_step.reshape(len(map_steps), -1))
        return replace(origin, psf=psf, geometry=replace(origin.geometry, maps=maps))

    def evaluate_scaled_loss(point: Floats) -> tuple[float, Floats]:
        evaluation = objective.evaluate_model(build_model(point))
        gradient = np.concatenate(
            [
                filter_psf(evaluation.psf_gradient).ravel(),
                np.vecmat(evaluation.maps_gradient, map_steps).ravel(),
            ]
        )
        return evaluation.loss / step_scale**2, gradient / step_scale

    result = optimize.minimize(
        evaluate_scaled_loss,
        np.zeros(origin.psf.size + origin.geometry.maps.size),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": iteration_count, "gtol": 0, "ftol": 0},
    )
    return build_model(result.x)


def _replace_optics(
    optics: SimulatedOptics, model: OpticalModel, sketch: Sketch, settings: LinkSettings
) -> None:
    """Make `optics` render exact-mode pictures with `model`. The sensor still adds its noise."""
    apply_forward = model.make_forward_operator(settings.grid)
    compute_nominal_rate = optics.compute_electron_rate
    # The sketch also holds the measurement of a half-lit grid, with the sensor's fixed pattern.
    half_lit_rate = compute_inverse_dct(sketch.front_end.whitener.mean, model.sensor_shape)
    half_lit_rate /= settings.exact.timing.exposure_seconds
    mixing = np.linalg.inv(sketch.front_end.unmix) * NOMINAL_SETTINGS.full_well_electrons

    def compute_electron_rate(picture: Picture) -> Floats:
        if picture.grid != settings.grid:
            return compute_nominal_rate(picture)
        intensity = np.asarray(settings.screen_response)[picture.levels].reshape(1, 3, -1)
        unmixed_rate = apply_forward(intensity - 0.5)[0] + half_lit_rate
        return np.asarray(np.tensordot(mixing, unmixed_rate, 1).clip(0))

    override_method(optics.compute_electron_rate, compute_electron_rate)
