"""The learned decoder in PyTorch, for training and export only.

It is `GaussianPriorAdmm` of `models_onnx.training.admm.network`, with trained processors around
its two steps. The pre-processor weights each measured mode by its eigenvalue. The post-processor
follows each prior step: the last one gives the result, and the earlier ones feed the next data
step. The parameters' names are stored in the exported graph.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models_onnx.training.admm.network import compute_fit_db

ITERATION_COUNT = 4
_CHANNEL_COUNT = 128
_BLOCK_COUNT = 2
_TEMPORAL_KERNEL_SIZE = 5
_OUTPUT_SCALE = 0.3
_INITIAL_DUAL_STEP = 0.9
_MIN_TEMPORAL_GAIN = 0.01


class DataTensors(NamedTuple):
    """The data term |y - A x|^2, where A^T A = V diag(s) V^T, for cells x (exposures, cells)."""

    # V^T A^T y (exposures, rank), and s (1 or exposures, rank).
    projected: Tensor
    eigenvalues: Tensor
    # The products with V^T and with V.
    to_modes: Callable[[Tensor], Tensor]
    to_cells: Callable[[Tensor], Tensor]


class PriorTensors(NamedTuple):
    """The tensors of `LatentPrior.build_graph_inputs`. `penalties` may have a row per exposure."""

    cell_of: Tensor
    value_of: Tensor
    signs: Tensor
    mean: Tensor
    directions: Tensor
    variances: Tensor
    penalties: Tensor

    @property
    def power(self) -> Tensor:
        """Each frame's mean variance, with shape (exposures, frames, 1)."""
        return self.variances.mean(dim=2, keepdim=True)

    def scramble_frames(self, frames: Tensor) -> Tensor:
        return self.signs * frames.flatten(1).gather(1, self.value_of)

    def unscramble_cells(self, cells: Tensor) -> Tensor:
        return (self.signs * cells).gather(1, self.cell_of).view_as(self.mean)


class LogGainCurve(nn.Module):
    """A trained gain whose logarithm is piecewise linear in log(x), with a knot at each integer."""

    knots: Tensor

    def __init__(self, first_knot: int, last_knot: int) -> None:
        super().__init__()
        self.limits = float(first_knot), float(last_knot)
        self.register_buffer("knots", torch.arange(first_knot, last_knot + 1.0), persistent=False)
        self.log_gains = nn.Parameter(torch.zeros(len(self.knots)))

    def forward(self, x: Tensor) -> Tensor:
        distances = (x.log().clamp(*self.limits)[..., None] - self.knots).abs()
        return ((1 - distances).relu() @ self.log_gains).exp()


class TemporalBlock(nn.Module):
    """A residual block: a depthwise convolution over an exposure's frames, then a gated MLP."""

    def __init__(self) -> None:
        super().__init__()
        taps = 0.2 * torch.randn(_TEMPORAL_KERNEL_SIZE, _CHANNEL_COUNT)
        taps[_TEMPORAL_KERNEL_SIZE // 2] += 1
        self.taps = nn.Parameter(taps)
        self.expand = nn.Linear(_CHANNEL_COUNT, 4 * _CHANNEL_COUNT)
        self.contract = nn.Linear(2 * _CHANNEL_COUNT, _CHANNEL_COUNT)

    def forward(self, x: Tensor) -> Tensor:
        margin = _TEMPORAL_KERNEL_SIZE // 2
        windows = F.conv1d(
            x.transpose(1, 2), self.taps.T[:, None], None, 1, margin, 1, _CHANNEL_COUNT
        )
        hidden = self.expand(F.layer_norm(windows.transpose(1, 2), (_CHANNEL_COUNT,)))
        gate, value = hidden.split(2 * _CHANNEL_COUNT, dim=-1)
        output: Tensor = x + self.contract(F.silu(gate) * value)
        return output


class Denoiser(nn.Module):
    """Predicts a correction to frames (exposures, frames, frame size) of unit prior variance.

    It also gets each frame's prior power. In analog mode that is derived from the frame's stored
    range, and so gives the frame's norm without any noise.
    """

    mean_log_power: Tensor

    def __init__(self, frame_size: int) -> None:
        super().__init__()
        self.register_buffer("mean_log_power", torch.zeros(1))
        self.power_embedding = nn.Parameter(torch.randn(_CHANNEL_COUNT))
        self.input_projection = nn.Linear(frame_size, _CHANNEL_COUNT)
        self.iteration_biases = nn.Parameter(torch.zeros(ITERATION_COUNT, _CHANNEL_COUNT))
        self.blocks = nn.Sequential(*(TemporalBlock() for _ in range(_BLOCK_COUNT)))
        self.output_projection = nn.Linear(_CHANNEL_COUNT, frame_size)
        nn.init.zeros_(self.output_projection.weight)
        nn.init.zeros_(self.output_projection.bias)

    def forward(self, frames: Tensor, power: Tensor, iteration: int | None) -> Tensor:
        condition = (power.log() - self.mean_log_power) * self.power_embedding
        if iteration is not None:
            condition = condition + self.iteration_biases[iteration]
        hidden = self.blocks(self.input_projection(frames) + condition)
        correction: Tensor = _OUTPUT_SCALE * self.output_projection(hidden)
        return correction


class LearnedAdmm(nn.Module):
    """Estimates the cells of exposures that hold `frame_count` frames of `frame_size` values.

    With the prior's mean m and covariance C, it starts from a given z and u = inv(C) (z - m). Each
    iteration has penalties rho and tau and dual step sizes a and b:

        x = argmin |W (y - A x)|^2 + rho |x - (z - u / rho)|^2
        u = u + a rho (x - z)
        z = m + post(wiener(x + u / tau - m))
        u = u + b tau (x - z)

    W is the pre-processor. The Wiener filter acts on the prior's principal axes and on a DCT over
    the frames, with trained corrections to the variances.
    """

    temporal_dct: Tensor

    def __init__(self, frame_count: int, frame_size: int) -> None:
        super().__init__()
        angles = torch.outer(torch.arange(frame_count), torch.arange(frame_count) + 0.5)
        temporal_dct = F.normalize(torch.cos(torch.pi / frame_count * angles), dim=1)
        self.register_buffer("temporal_dct", temporal_dct, persistent=False)
        self.mode_weights = LogGainCurve(0, 12)
        self.variance_gains = LogGainCurve(-8, 7)
        self.log_temporal_gains = nn.Parameter(torch.zeros(frame_count, frame_size))
        self.log_penalties = nn.Parameter(torch.zeros(ITERATION_COUNT, 2))
        self.dual_steps = nn.Parameter(torch.full((ITERATION_COUNT, 2), _INITIAL_DUAL_STEP))
        self.denoiser = Denoiser(frame_size)

    def get_solver_parameters(self) -> list[Tensor]:
        """Return the few parameters that even a small training set determines."""
        curves = self.mode_weights, self.variance_gains
        return [self.log_penalties, self.dual_steps, *(curve.log_gains for curve in curves)]

    def initialize_power_mean(self, variances: Tensor) -> None:
        """Center the denoiser's power input, for prior `variances` (exposures, frames, axes)."""
        self.denoiser.mean_log_power.copy_(variances.mean(dim=2).log().mean())

    @torch.no_grad()
    def initialize_temporal_gains(self, frames: Tensor, prior: PriorTensors) -> None:
        """Set the gains to the temporal spectrum of `frames` along each axis of `prior`."""
        whitened = (frames - prior.mean) @ prior.directions / prior.variances.sqrt()
        spectrum = (self.temporal_dct @ whitened).square().mean(dim=0)
        self.log_temporal_gains.copy_(spectrum.clamp(min=_MIN_TEMPORAL_GAIN).log())

    def filter_frames(self, noisy: Tensor, prior: PriorTensors, precision: Tensor) -> Tensor:
        """Wiener-filter frames that have white noise of `precision` (1 or exposures, 1).

        The result is the deviation from the prior's mean, at unit prior variance, so that it does
        not depend on a frame's range on the screen.
        """
        power = prior.power
        variances = (prior.variances / power).mean(dim=1, keepdim=True)
        variances = variances * self.variance_gains(variances) * self.log_temporal_gains.exp()
        noise_variance = (1 / power).mean(dim=1, keepdim=True) / precision[:, :, None]
        spectrum = self.temporal_dct @ ((noisy - prior.mean) / power.sqrt() @ prior.directions)
        spectrum = spectrum * (variances / (variances + noise_variance))
        filtered: Tensor = (self.temporal_dct.T @ spectrum) @ prior.directions.T
        return filtered

    def postprocess_frames(
        self, filtered: Tensor, prior: PriorTensors, iteration: int | None = None
    ) -> Tensor:
        """Return the estimated frames, from the result of `filter_frames`."""
        correction: Tensor = self.denoiser(filtered, prior.power, iteration)
        return prior.mean + prior.power.sqrt() * (filtered + correction)

    def estimate_frames(self, data: DataTensors, prior: PriorTensors, cells: Tensor) -> Tensor:
        """Return frames (exposures, frames, frame size), starting from the estimate `cells`."""
        weights = self.mode_weights(data.eigenvalues + 1)
        projected, eigenvalues = weights * data.projected, weights * data.eigenvalues
        deviation = prior.unscramble_cells(cells) - prior.mean
        dual = prior.scramble_frames(
            (deviation @ prior.directions / prior.variances) @ prior.directions.T
        )
        for index in range(ITERATION_COUNT):
            penalties = (self.log_penalties[index].exp() * prior.penalties).reshape(-1, 2)
            rho, tau = penalties[:, :1], penalties[:, 1:]
            center = cells - dual / rho
            residual = projected - eigenvalues * data.to_modes(center)
            data_estimate = center + data.to_cells(residual / (eigenvalues + rho))
            dual = dual + self.dual_steps[index, 0] * rho * (data_estimate - cells)

            noisy = prior.unscramble_cells(data_estimate + dual / tau)
            frames = self.postprocess_frames(self.filter_frames(noisy, prior, tau), prior, index)
            cells = prior.scramble_frames(frames)
            dual = dual + self.dual_steps[index, 1] * tau * (data_estimate - cells)
        return frames

    def forward(
        self,
        measurements: Tensor,
        response: Tensor,
        basis: Tensor,
        eigenvalues: Tensor,
        *prior_and_initial_cells: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the cells and the fits, for the inputs of `build_graph_inputs`."""
        prior, projected = PriorTensors(*prior_and_initial_cells[:-1]), measurements @ response
        vectors = basis[0]
        data = DataTensors(
            projected[0], eigenvalues[0], lambda x: x @ vectors, lambda x: x @ vectors.T
        )
        frames = self.estimate_frames(data, prior, prior_and_initial_cells[-1])
        cells = prior.scramble_frames(frames)[None]
        return cells, compute_fit_db(measurements, projected, basis, eigenvalues, cells)
