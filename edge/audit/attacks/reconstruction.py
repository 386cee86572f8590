"""Reconstruction attacks. None receives the scrambler key or the range of an analog frame."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calibration.optics.fit import TrainingPairs, fit_model
from calibration.optics.model import OpticalModel
from calibration.optics.system import Whitener
from calibration.signals.measurement import compute_dct, compute_inverse_dct
from edge.audit.attacks.layouts import Layout
from edge.audit.attacks.regression import train_regression
from edge.audit.attacks.testbed import AttackTestbed
from edge.link.modes import EncodedSlot
from edge.link.scrambler import Scrambler
from models_onnx.arrays import Bytes, Floats, Ints

KNOWN_EXPOSURE_COUNT = 32
TRAINING_MASK_COUNT = 32
_TRAINING_FRAME_COUNT = 6000
_FIT_ROUNDS = (3, 10, 8)
_BATCH_SIZE = 32
# The noise variance is estimated from at most this many exposures.
_NOISE_EXPOSURE_COUNT = 500


def encode_with_random_key(
    layout: Layout, latents: Floats, is_scrambled: bool
) -> list[EncodedSlot]:
    """Return the screen patterns for `latents`, scrambled with a new key if `is_scrambled`."""
    return layout.encode_slots(
        latents, Scrambler(secrets.token_bytes(32)) if is_scrambled else None
    )


def guess_mask(mask: Bytes, known_fraction: float, rng: np.random.Generator) -> Bytes:
    """Return `mask` with `known_fraction` of its cells kept and the others shuffled."""
    guess = mask.reshape(-1, mask.shape[2]).copy()
    for color in guess.T:
        unknown = rng.permutation(len(color))[round(known_fraction * len(color)) :]
        color[unknown] = rng.permutation(color[unknown])
    return guess.reshape(mask.shape)


def predict_measurements(model: OpticalModel, layout: Layout, cells: Floats) -> Floats:
    """Return the change in the DCT measurements that `model` predicts for `cells`."""
    forward_operator = model.make_forward_operator(layout.grid)
    scale = layout.capture.timing.exposure_seconds / 2
    batches = (cells[start : start + _BATCH_SIZE] for start in range(0, len(cells), _BATCH_SIZE))
    return np.concatenate(
        [compute_dct(forward_operator(batch * scale), layout.capture.window) for batch in batches]
    )


class InterceptedMeasurements:
    """Measurements with mean and flicker removed, and each coefficient scaled to unit variance."""

    def __init__(self, layout: Layout, measurements: Floats) -> None:
        self.layout = layout
        self._whitener = Whitener(measurements.mean(axis=0), np.ones(3, np.float32))
        self._weights: Floats = np.ones(1, np.float32)
        self.values = self.normalize_measurements(measurements)
        deviations = self.values.std(axis=0)
        self._weights = np.asarray(1 / np.maximum(deviations, 0.01 * np.median(deviations)))
        self.values *= self._weights

    def normalize_measurements(self, measurements: Floats) -> Floats:
        whitened = self._whitener.whiten(measurements)
        return whitened.reshape(len(whitened), self.layout.channel_count, -1) * self._weights


class LinearEstimator:
    """The linear minimum mean square error (LMMSE) estimator of the cells under `model`.

    With y = z @ R + noise for the prior weights z, the estimate is y @ R.T @ inv(R @ R.T + s * I).
    The noise variance s is the power per dimension that R does not explain.
    """

    def __init__(self, intercepted: InterceptedMeasurements, model: OpticalModel) -> None:
        self._mean, self._patterns = intercepted.layout.compute_prior()
        responses = intercepted.normalize_measurements(
            predict_measurements(model, intercepted.layout, self._patterns[:, None])
        )
        self._filters = []
        for response, observed in zip(
            responses.swapaxes(0, 1),
            intercepted.values[:_NOISE_EXPOSURE_COUNT].swapaxes(0, 1),
            strict=True,
        ):
            powers, axes = np.linalg.eigh(response @ response.T)
            powers, response = np.maximum(powers, 1e-5 * powers.max()), axes.T @ response
            explained_power = np.square(observed @ response.T).mean(axis=0) @ (1 / powers)
            residual_power = np.square(observed).sum(axis=1).mean() - explained_power
            noise = max(residual_power / max(1, observed.shape[1] - len(powers)), 1e-3)
            self._filters.append((response.T / (powers + noise)) @ axes.T)

    def estimate_cells(self, values: Floats) -> Floats:
        weights = np.stack([values[:, i] @ taps for i, taps in enumerate(self._filters)], axis=1)
        deviations = (weights.reshape(-1, len(self._patterns)) @ self._patterns).reshape(
            *weights.shape[:2], -1
        )
        # The estimate shrinks toward the mean, but the codec needs the variance of speech.
        prior_std = np.sqrt(np.square(self._patterns).sum(axis=0).mean())
        return np.asarray(self._mean + deviations * (prior_std / (deviations.std() + 1e-20)))


def reconstruct_with_model(intercepted: InterceptedMeasurements, model: OpticalModel) -> Ints:
    """Return the codes of the LMMSE estimate under `model`."""
    return intercepted.layout.decode_cells(
        LinearEstimator(intercepted, model).estimate_cells(intercepted.values)
    )


def reconstruct_from_known_plaintext(
    intercepted: InterceptedMeasurements, testbed: AttackTestbed, is_scrambled: bool
) -> Ints:
    """Fit a model to recordings of known audio, assumed unscrambled, and return the codes."""
    layout = intercepted.layout
    frame_indices = np.linspace(
        0, len(layout.attacker_latents) - 1, KNOWN_EXPOSURE_COUNT * layout.frames_per_slot
    ).astype(int)
    latents = layout.attacker_latents[frame_indices]
    counts = testbed.capture_counts(
        [picture for picture, _ in encode_with_random_key(layout, latents, is_scrambled)],
        layout.capture,
    )
    images = compute_inverse_dct(
        testbed.dequantize_counts(counts, layout.capture), testbed.key.model.sensor_shape
    )
    assumed_levels = np.stack([picture.levels for picture, _ in layout.encode_slots(latents, None)])
    levels = assumed_levels.reshape(len(images), 3, -1).astype(np.float32) / 255
    pairs = TrainingPairs(
        layout.grid, levels, images / layout.capture.timing.exposure_seconds, np.ones(1)
    )
    fitted_model = fit_model(pairs, testbed.key.model.geometry.bins_per_pixel, _FIT_ROUNDS)[0]
    return reconstruct_with_model(intercepted, fitted_model)


def estimate_latents_without_psf(
    intercepted: InterceptedMeasurements,
    other_models: Sequence[OpticalModel],
    is_scrambled: bool,
    training_frame_count: int = _TRAINING_FRAME_COUNT,
) -> Floats:
    """Return the latents predicted by a network that is trained on `other_models` (NoPSF).

    The network's input is the LMMSE estimate under the mean PSF of those models.
    """
    layout = intercepted.layout
    mean_estimator = LinearEstimator(
        intercepted,
        replace(other_models[0], psf=np.mean([model.psf for model in other_models], axis=0)),
    )
    exposures_per_model = max(
        16, training_frame_count // layout.frames_per_slot // len(other_models)
    )
    frame_indices = np.arange(
        len(other_models) * exposures_per_model * layout.frames_per_slot
    ) % len(layout.attacker_latents)
    cells = layout.extract_cells(
        encode_with_random_key(layout, layout.attacker_latents[frame_indices], is_scrambled)
    )
    rng, examples = np.random.default_rng(0), []
    # The quantizer step approximates the standard deviation of the sensor noise.
    noise = np.array(layout.capture.steps, np.float32)[:, None, None]
    for model, model_cells in zip(other_models, np.split(cells, len(other_models)), strict=True):
        measured = predict_measurements(model, layout, model_cells - model_cells.mean(axis=0))
        measured += noise * rng.standard_normal(measured.shape, np.float32)
        examples.append(
            layout.group_cells_by_frame(
                mean_estimator.estimate_cells(intercepted.normalize_measurements(measured))
            )
        )
    queries = layout.group_cells_by_frame(mean_estimator.estimate_cells(intercepted.values))
    targets = layout.attacker_latents[frame_indices]
    return train_regression(np.concatenate(examples), targets)(queries)


def match_magnitudes(
    layout: Layout, filmed_cells: Floats, candidates: Floats, is_scrambled: bool
) -> Ints:
    """Return, for each exposure, the codes of the candidate with the nearest sorted magnitudes.

    This attack is invariant to permutations and sign changes of the cells.
    """
    order = np.random.default_rng(0).permutation(len(filmed_cells))
    candidate_cells = layout.extract_cells(
        encode_with_random_key(layout, candidates, is_scrambled)
    )[order]
    filmed, candidate_cells = (
        np.sort(np.abs(cells[:, 0]), axis=1) for cells in (filmed_cells, candidate_cells)
    )
    filmed = filmed - candidate_cells.mean(axis=0)
    candidate_cells = candidate_cells - candidate_cells.mean(axis=0)
    bias = np.square(candidate_cells).sum(axis=1) / 2
    batches = np.array_split(filmed, 1 + len(filmed) // 512)
    nearest = order[
        np.concatenate([(batch @ candidate_cells.T - bias).argmax(axis=1) for batch in batches])
    ]
    frame_indices = (
        nearest[:, None] * layout.frames_per_slot + np.arange(layout.frames_per_slot)
    ).ravel()
    return layout.codec.quantize_latents(candidates[np.minimum(frame_indices, len(candidates) - 1)])
