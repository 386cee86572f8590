"""Analog mode: normalized latent frames are shown as gray cells, `group`**2 per exposure.

Each frame is centered, transformed by a DCT and scaled to a fixed RMS. Histogram matching then
gives every exposure the same magnitudes (permutation modulation), and the scrambler makes their
order and signs uniformly random. The displayed picture is therefore independent of the audio.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from calibration.signals.measurement import make_dct_matrix
from calibration.signals.patterns import Picture, make_gray_picture
from calibration.signals.settings import ANALOG_SIDES, LinkSettings
from edge.errors import InputError
from edge.link.scrambler import Scrambler
from models_onnx.admm.runtime import LatentPrior
from models_onnx.arrays import Floats
from models_onnx.codecs.runtime import Codec

_MIN_RANGE_WIDTH = 1e-6
# A dark or fully lit cell stands for this many standard deviations.
_FULL_SCALE_DEVIATIONS = 2.8
_ERROR_SHAPING_ITERATIONS = 2
# The approximate variance that histogram matching adds to a cell.
_EQUALIZATION_VARIANCE = 2e-4


class AnalogLink:
    """Maps `group` x `group` latent frames to gray cells, and back."""

    def __init__(self, settings: LinkSettings, codec: Codec, group: int) -> None:
        latent_size = codec.info.latent_size
        side = group * math.isqrt(latent_size)
        if side not in ANALOG_SIDES or side**2 != group**2 * latent_size:
            raise InputError(
                f"codec {codec.info.name} has no analog layout at group {group}",
                hint="use a group from 1 to 4, and a codec with 256 or 1024 latent values",
            )
        self.grid, self._screen_response = settings.make_analog_grid(side), settings.screen_response
        self.frames_per_exposure = group**2
        self._magnitudes = _compute_half_normal_quantiles(self.grid.cells)
        # A frame's DCT is close to normally distributed, even if a few of its values dominate.
        self._dct = make_dct_matrix(latent_size, latent_size)
        self._latent_mean, covariance = codec.get_latent_prior()
        # Whatever lies outside the directions that the quantizer reads would only add noise.
        quantizer_directions = codec.get_quantizer_directions()
        used_basis, unused_basis = np.split(
            np.linalg.qr(quantizer_directions.T, mode="complete")[0],
            [len(quantizer_directions)],
            axis=1,
        )
        variances, rotation = np.linalg.eigh(used_basis.T @ covariance @ used_basis)
        self._quantizer_basis = self._dct @ used_basis @ rotation
        self._prior_directions = np.hstack([self._quantizer_basis, self._dct @ unused_basis])
        self._prior_variances = np.pad(np.maximum(variances, 0), (0, unused_basis.shape[1]))

    def encode_latents(
        self, scrambler: Scrambler, exposure_number: int, latents: Floats
    ) -> tuple[Picture, Floats]:
        """Modulate `latents` (frames, latent size), and return the picture and the ranges.

        The ranges, shaped (frames, 2), are the values of a dark and of a fully lit cell in each
        frame. A short group is padded by repeating its last frame.
        """
        latents = np.pad(
            latents, ((0, self.frames_per_exposure - len(latents)), (0, 0)), mode="edge"
        )
        frames = self._project_onto_quantizer_basis((latents - self._latent_mean) @ self._dct.T)
        full_scale = np.sqrt(np.square(frames).mean(axis=1) / np.square(self._magnitudes).mean())
        ranges = np.stack([-full_scale, full_scale], axis=1).astype(np.float32)
        target_values = frames / _compute_center_and_half_width(ranges)[1]
        values = self._equalize_magnitudes(target_values)
        for _ in range(_ERROR_SHAPING_ITERATIONS):
            # Noise shaping: move the error into directions that the quantizer does not read.
            values = self._equalize_magnitudes(
                values + 2 * self._project_onto_quantizer_basis(target_values - values)
            )
        value_indices, signs = scrambler.generate_signed_permutation(
            exposure_number, self.grid.cells
        )
        cells = signs * values.ravel()[value_indices]
        return make_gray_picture(self.grid, (cells + 1) / 2, self._screen_response), ranges

    def make_prior(
        self, scrambler: Scrambler, exposure_numbers: Sequence[int], ranges: Floats
    ) -> LatentPrior:
        """Return the Gaussian prior of the cells, for `ranges` shaped (exposures, frames, 2)."""
        permutations = [
            scrambler.generate_signed_permutation(exposure_number, self.grid.cells)
            for exposure_number in exposure_numbers
        ]
        value_indices, signs = (np.stack(part) for part in zip(*permutations, strict=True))
        center, half_width = _compute_center_and_half_width(ranges)
        mean = np.repeat(-center / half_width, len(self._latent_mean), axis=-1)
        variances = self._prior_variances / half_width**2 + _EQUALIZATION_VARIANCE
        return LatentPrior(value_indices, signs, mean, self._prior_directions, variances)

    def decode_latents(self, cells: Floats, prior: LatentPrior, ranges: Floats) -> Floats:
        """Convert `cells` (exposures, cells) to latents (exposures, frames, latent size)."""
        values = np.empty_like(cells)
        np.put_along_axis(values, prior.value_indices, cells * prior.signs, axis=1)
        center, half_width = _compute_center_and_half_width(ranges)
        frames = values.reshape(prior.mean.shape) * half_width + center
        return np.asarray(self._latent_mean + frames @ self._dct)

    def _project_onto_quantizer_basis(self, frames: Floats) -> Floats:
        return np.asarray(frames @ self._quantizer_basis @ self._quantizer_basis.T)

    def _equalize_magnitudes(self, values: Floats) -> Floats:
        """Replace each magnitude with the half-normal quantile of its rank, keeping the sign."""
        magnitudes = np.empty(values.size)
        magnitudes[np.argsort(np.abs(values), axis=None)] = self._magnitudes
        return np.copysign(magnitudes.reshape(values.shape), values)


def _compute_half_normal_quantiles(cell_count: int) -> Floats:
    quantiles = [
        NormalDist().inv_cdf(0.5 + (rank + 0.5) / (2 * cell_count)) for rank in range(cell_count)
    ]
    return np.asarray(np.minimum(np.array(quantiles) / _FULL_SCALE_DEVIATIONS, 1))


def _compute_center_and_half_width(ranges: Floats) -> tuple[Floats, Floats]:
    minimum, maximum = ranges[..., :1], ranges[..., 1:]
    return (maximum + minimum) / 2, np.maximum(maximum - minimum, _MIN_RANGE_WIDTH) / 2
