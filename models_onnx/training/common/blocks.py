"""The STFT and the residual block of the networks. Tensors are (batch, time, channels)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

STEP_SAMPLES = 160
WINDOW_SAMPLES = 3 * STEP_SAMPLES
BIN_COUNT = WINDOW_SAMPLES // 2 + 1
CHANNEL_COUNT, HIDDEN_SIZE, KERNEL_SIZE = 256, 448, 7


def split_windows(audio: Tensor, hop_size: int, hops_per_window: int) -> Tensor:
    """Return windows of `hops_per_window` * `hop_size` samples, `hop_size` apart, on the last axis.

    `Tensor.unfold` gives the same result, but its backward pass is far slower.
    """
    rows = torch.unflatten(audio[..., : audio.shape[-1] // hop_size * hop_size], -1, (-1, hop_size))
    window_count = rows.shape[-2] - hops_per_window + 1
    return torch.cat([rows[..., n : n + window_count, :] for n in range(hops_per_window)], dim=-1)


def compute_stft(audio: Tensor) -> Tensor:
    """Return the complex Hann-windowed STFT (..., steps, bins), with one step for each hop."""
    frames = split_windows(F.pad(audio, (STEP_SAMPLES, STEP_SAMPLES)), STEP_SAMPLES, 3)
    spectrum: Tensor = torch.fft.rfft(
        frames * torch.hann_window(WINDOW_SAMPLES, device=audio.device)
    )
    return spectrum


class GatedConvBlock(nn.Module):
    """A residual block: a depthwise convolution in time, then a gated MLP (SwiGLU).

    The convolution sees `lookahead_steps` future steps. The names of parameters are checkpoint
    keys.
    """

    def __init__(self, lookahead_steps: int = KERNEL_SIZE // 2) -> None:
        super().__init__()
        self.lookahead_steps = lookahead_steps
        self.taps = nn.Parameter(0.2 * torch.randn(KERNEL_SIZE, CHANNEL_COUNT))
        self.taps.data[KERNEL_SIZE - 1 - lookahead_steps] += 1
        self.expand = nn.Linear(CHANNEL_COUNT, 2 * HIDDEN_SIZE)
        self.contract = nn.Linear(HIDDEN_SIZE, CHANNEL_COUNT)

    def forward(self, x: Tensor) -> Tensor:
        padded = F.pad(x, (0, 0, KERNEL_SIZE - 1 - self.lookahead_steps, self.lookahead_steps))
        convolved = padded[:, : x.shape[1]] * self.taps[0]
        for tap in range(1, KERNEL_SIZE):
            convolved = convolved + padded[:, tap : tap + x.shape[1]] * self.taps[tap]
        gate, value = self.expand(F.layer_norm(convolved, (CHANNEL_COUNT,))).chunk(2, dim=-1)
        update: Tensor = self.contract(F.silu(gate) * value)
        return x + update
