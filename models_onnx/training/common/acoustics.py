"""Random room and microphone responses for data augmentation, one for each row of a batch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from models_onnx.training.common import corpus


def normalize_level(audio: Tensor) -> Tensor:
    """Scale each row to an RMS of about 1, without amplifying silence."""
    return audio / (audio.square().mean(-1, keepdim=True) + 1e-3).sqrt()


class RandomAcoustics:
    """Draws random responses and parameters. A scalar parameter has the shape (batch_size, 1).

    Filters take rows of `fft_size` samples, and return the last `sample_count` of each at unit RMS.
    """

    def __init__(
        self, batch_size: int, sample_count: int, fft_size: int, device: torch.device
    ) -> None:
        self.batch_size, self.sample_count, self.device = batch_size, sample_count, device
        self.sample_indices = torch.arange(fft_size, device=device)
        log_frequency = torch.log1p(
            torch.linspace(0, 80, fft_size // 2 + 1, device=device)
        ) / np.log(81)
        orders = torch.arange(1, 9, device=device)[:, None]
        self.cosine_basis = torch.cos(torch.pi * orders * log_frequency) / orders
        self.hertz = torch.linspace(1, corpus.SAMPLE_RATE / 2, len(log_frequency), device=device)

    def apply_room_and_microphone(self, audio: Tensor) -> Tensor:
        return self.apply_filter(
            audio, self.draw_microphone_response() * torch.fft.rfft(self.draw_room_response())
        )

    def apply_filter(self, audio: Tensor, response: Tensor) -> Tensor:
        """Convolve `audio` circularly with the frequency response `response`."""
        return normalize_level(
            torch.fft.irfft(torch.fft.rfft(audio) * response)[:, -self.sample_count :]
        )

    def draw_microphone_response(self) -> Tensor:
        """Draw a colored frequency response, sometimes with high-pass and low-pass filters."""
        low_cut = 1 / (1 - 1j * self.draw_bernoulli(0.3) * self.draw_uniform(20, 300) / self.hertz)
        high_cut = torch.sigmoid((self.draw_uniform(3400, 8000) - self.hertz) / 60)
        gain = self.draw_coloration(0.35) * torch.where(self.draw_bernoulli(0.1), high_cut, 1)
        # A random phase response gives a clip a different waveform each time that it is drawn.
        phase = (
            self.draw_bernoulli(0.7)
            * 2
            * self.draw_gaussian(len(self.cosine_basis))
            @ self.cosine_basis
        )
        return torch.polar(gain, phase) * low_cut**2

    def draw_room_response(self) -> Tensor:
        """Draw a unit impulse, in 25% of rows followed by a tail with an RT60 of 0.08 to 0.7 s."""
        decay_samples = self.draw_uniform(0.08, 0.7) * corpus.SAMPLE_RATE / np.log(1000)
        tail = self.draw_gaussian(len(self.sample_indices)) * torch.exp(
            -self.sample_indices / decay_samples
        )
        tail = F.normalize(tail, dim=-1) * self.draw_bernoulli(0.25) * self.draw_gain(-20, 2)
        return tail + (self.sample_indices == 0)

    def draw_coloration(self, strength: float) -> Tensor:
        """Draw a smooth magnitude response whose log is a random cosine series times `strength`."""
        return torch.exp(strength * self.draw_gaussian(len(self.cosine_basis)) @ self.cosine_basis)

    def draw_gaussian(self, length: int) -> Tensor:
        return torch.randn(self.batch_size, length, device=self.device)

    def draw_uniform(self, low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(self.batch_size, 1, device=self.device)

    def draw_bernoulli(self, probability: float) -> Tensor:
        return self.draw_uniform(0, 1) < probability

    def draw_gain(self, low: float, high: float) -> Tensor:
        """Draw an amplitude gain that is uniform in decibels from `low` to `high`."""
        return torch.exp(self.draw_uniform(low, high) * (np.log(10) / 20))
