"""The training set for the analog link of a simulated rig.

The scrambler permutes the cells and flips their signs at random, so the decoder's task depends on
the rig's eigenvalues and noise, and hardly on its eigenvectors. A batch is therefore measured in a
DCT basis, which is over ten times cheaper to apply. The noise of each mode is estimated from real
exposures of the rig, and so includes the errors of the calibration.

For the same reason, the post-processor's input is close to the frames plus white noise. Most steps
train it on that alone, at a fraction of the cost per frame. The rest train the whole unrolled
network with the paper's losses.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from calibration.signals.measurement import make_dct_matrix
from edge.audit.corpus import read_audio_prefix
from edge.device.state import StateDirectory
from edge.errors import InputError
from edge.evaluation.simulation import ExposureBatch, record_latents
from edge.keys.device_key import DeviceKey
from edge.link.scrambler import Scrambler
from models_onnx.arrays import Floats
from models_onnx.codecs.runtime import Codec
from models_onnx.learned.runtime import DecoderInfo
from models_onnx.training.learned.loop import TrainingPhase
from models_onnx.training.learned.losses import compute_loss
from models_onnx.training.learned.network import DataTensors, LearnedAdmm, PriorTensors

MAX_FRAME_COUNT = 150_000
_MAX_CLIP_SECONDS = 30
_DENOISING_BATCH_FRAMES, _DENOISING_LEARNING_RATE = 1024, 0.01
_UNROLLED_BATCH_FRAMES, _UNROLLED_LEARNING_RATE = 256, 0.0005
_UNROLLED_STEP_FRACTION = 0.04
# The weight of an error along a direction that has no correlation from frame to frame.
_MIN_ERROR_WEIGHT = 0.03
_PERMUTATION_COUNT = 256
_NOISE_EXPOSURE_COUNT = 32
_SPECTRUM_FRAME_COUNT = 32_768
_SCRAMBLER = Scrambler(bytes(32))


def encode_speech(
    paths: Iterable[Path], codec: Codec, on_progress: Callable[[int], object]
) -> Floats:
    """Return up to `MAX_FRAME_COUNT` latent frames. `on_progress` gets each file's frame count."""
    clips: list[Floats] = []
    for path in paths:
        clips.append(
            codec.create_encoder().process_all(read_audio_prefix(path, _MAX_CLIP_SECONDS)[0])
        )
        on_progress(len(clips[-1]))
        if sum(map(len, clips)) >= MAX_FRAME_COUNT:
            break
    return np.concatenate(clips)[:MAX_FRAME_COUNT]


def draw_random_frames(codec: Codec, step_count: int, rng: np.random.Generator) -> Floats:
    """Return enough Gaussian frames for `step_count` steps, with the codec's latent statistics."""
    frame_count = min(MAX_FRAME_COUNT, step_count * _DENOISING_BATCH_FRAMES)
    mean, covariance = codec.get_latent_prior()
    frames = rng.multivariate_normal(mean, covariance, frame_count, "ignore", method="eigh")
    return frames.astype(np.float32)


class RigTrainingSet:
    """Random runs of consecutive frames of `latents`, as `group`**2 of them share an exposure."""

    default_step_count = 2000
    frame_prior = ()

    def __init__(
        self,
        state_directory: StateDirectory,
        key: DeviceKey,
        codec: Codec,
        group: int,
        latents: Floats,
    ) -> None:
        self.info = DecoderInfo("rig", codec.info.name, group**2, codec.info.latent_size)
        self.frame_count = len(latents)
        if len(latents) < _NOISE_EXPOSURE_COUNT * group**2:
            raise InputError(
                f"the speech has {len(latents)} frames, and training at group {group} needs at "
                f"least {_NOISE_EXPOSURE_COUNT * group**2}",
                hint="give more speech; half an hour or more works best",
            )
        noise_latents = latents[: _NOISE_EXPOSURE_COUNT * group**2]
        [recorded] = record_latents(state_directory, key, codec, group, noise_latents)
        self._link, self._latent_mean = (
            recorded.link,
            torch.tensor(codec.get_latent_prior()[0]).float(),
        )
        self._cell_dct, self._latent_dct = (
            torch.from_numpy(make_dct_matrix(size, size))
            for size in (self._link.grid.rows, self.info.frame_size)
        )
        self._eigenvalues, self._noise_deviations = (
            F.pad(torch.tensor(values).float(), (0, self._link.grid.cells - len(values)))
            for values in (recorded.system.eigenvalues.ravel(), _measure_mode_noise(recorded))
        )
        self._frames, self._ranges = self._modulate_latents(latents, key.settings.screen_response)
        ranges = np.resize(recorded.ranges, (_PERMUTATION_COUNT, *recorded.ranges.shape[1:]))
        prior = self._link.make_prior(_SCRAMBLER, range(_PERMUTATION_COUNT), ranges)
        inputs = prior.build_graph_inputs(recorded.system.eigenvalues)
        self._prior = PriorTensors(**{name: torch.tensor(x) for name, x in inputs.items()})
        self._error_weights = self._compute_error_weights()

    def initialize_network(self, network: LearnedAdmm) -> None:
        frames, prior, _ = self._draw_exposures(min(self.frame_count, _SPECTRUM_FRAME_COUNT))
        network.initialize_temporal_gains(frames, prior)
        network.initialize_power_mean(prior.variances)

    def plan_phases(self, step_count: int) -> list[TrainingPhase]:
        unrolled_count = math.ceil(_UNROLLED_STEP_FRACTION * step_count)
        return [
            TrainingPhase(
                self._compute_denoising_loss, step_count - unrolled_count, _DENOISING_LEARNING_RATE
            ),
            TrainingPhase(self._compute_unrolled_loss, unrolled_count, _UNROLLED_LEARNING_RATE),
        ]

    def _compute_error_weights(self) -> Tensor:
        """Return a matrix that weights each direction of a frame by its correlation over time.

        The directions that change slowly hold the spectral envelope, which decides intelligibility.
        The others are nearly white, so their error would add mostly noise to the gradient.
        """
        directions = self._prior.directions
        coefficients = self._frames[:_SPECTRUM_FRAME_COUNT] @ directions
        coefficients = F.normalize(coefficients - coefficients.mean(dim=0), dim=0)
        correlation = coefficients[1:].T @ coefficients[:-1]
        values, vectors = torch.linalg.eigh((correlation + correlation.T) / 2)
        weights: Tensor = directions @ vectors * (values.abs() + _MIN_ERROR_WEIGHT).sqrt()
        return weights

    def _compute_denoising_loss(self, network: LearnedAdmm) -> Tensor:
        frames, prior, half_widths = self._draw_exposures(_DENOISING_BATCH_FRAMES)
        precision = prior.penalties[1].view(1, 1)
        with torch.no_grad():
            noisy = frames + torch.randn_like(frames) / precision.sqrt()
            filtered = network.filter_frames(noisy, prior, precision)
        errors = (network.postprocess_frames(filtered, prior) - frames) * half_widths
        return (errors @ self._error_weights).square().mean()

    def _compute_unrolled_loss(self, network: LearnedAdmm) -> Tensor:
        frames, prior, half_widths = self._draw_exposures(_UNROLLED_BATCH_FRAMES)
        cells = prior.scramble_frames(frames)
        projected = self._eigenvalues * _transform_cells(cells, self._cell_dct)
        data = DataTensors(
            projected + self._noise_deviations * torch.randn_like(cells),
            self._eigenvalues[None],
            lambda x: _transform_cells(x, self._cell_dct),
            lambda x: _transform_cells(x, self._cell_dct.T),
        )
        estimated = network.estimate_frames(data, prior, torch.zeros_like(cells))
        side = math.isqrt(self.info.frame_size)
        return compute_loss(
            *(
                (self._latent_mean + (x * half_widths) @ self._latent_dct).view(-1, side, side)
                for x in (estimated, frames)
            )
        )

    def _modulate_latents(
        self, latents: Floats, screen_response: Sequence[float]
    ) -> tuple[Tensor, Floats]:
        """Return the displayed values (frames, frame size), unscrambled, and their ranges."""
        value_indices, signs = _SCRAMBLER.generate_signed_permutation(0, self._link.grid.cells)
        intensities, step = 2 * np.asarray(screen_response) - 1, self.info.frames_per_exposure
        starts = range(0, len(latents), step)
        values, ranges = np.empty((len(starts), len(signs)), np.float32), []
        for row, start in zip(values, starts, strict=True):
            picture, slot_ranges = self._link.encode_latents(
                _SCRAMBLER, 0, latents[start : start + step]
            )
            row[value_indices] = signs * intensities[picture.levels[0].ravel()]
            ranges.append(slot_ranges)
        return torch.from_numpy(values).view(-1, self.info.frame_size), np.concatenate(ranges)

    def _draw_exposures(self, frame_count: int) -> tuple[Tensor, PriorTensors, Tensor]:
        """Return about `frame_count` frames, their prior, and the half-widths of their ranges."""
        length = self.info.frames_per_exposure
        starts = torch.randint(self.frame_count - length + 1, (frame_count // length, 1))
        indices = starts + torch.arange(length)
        ranges = self._ranges[indices.numpy()]
        rows = torch.randint(_PERMUTATION_COUNT, (len(starts),))
        prior = self._prior._replace(
            cell_of=self._prior.cell_of[rows],
            value_of=self._prior.value_of[rows],
            signs=self._prior.signs[rows],
            mean=self._prior.mean[rows],
            variances=torch.tensor(
                self._link.make_prior(_SCRAMBLER, [0], ranges).variances
            ).float(),
        )
        return self._frames[indices], prior, torch.from_numpy(ranges[..., 1:])


def _transform_cells(cells: Tensor, matrix: Tensor) -> Tensor:
    """Apply `matrix` along both axes of each square picture in `cells` (exposures, cells)."""
    return (matrix @ (cells.view(-1, *matrix.shape) @ matrix.T)).flatten(1)


def _measure_mode_noise(recorded: ExposureBatch) -> Floats:
    """Return the RMS of V^T A^T (y - A x) for each mode, where x is the displayed cells."""
    system, cells = recorded.system, recorded.displayed_cells
    # The front end divides each measurement by the brightness that these cells caused.
    cells = cells / (1 + cells @ system.brightness_weights.T)
    residuals = recorded.measurements @ system.response[0] - system.eigenvalues[0] * (
        cells @ system.basis[0]
    )
    return np.asarray(np.sqrt(np.square(residuals).mean(axis=0)))
