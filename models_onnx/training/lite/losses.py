"""Reconstruction losses between decoded and original audio, both at a nominal RMS of 1."""

import torch
from torch import Tensor, nn

from models_onnx.training.common.blocks import split_windows
from models_onnx.training.common.corpus import SAMPLE_RATE

WINDOW_SIZES = (128, 512, 1024)
BAND_WINDOW_SIZE = 512


def compute_stft(audio: Tensor, window_size: int) -> Tensor:
    """Return the STFT (..., steps, bins, 2) at 50% overlap, scaled to preserve noise power."""
    window = torch.hann_window(window_size, device=audio.device) * (8 / 3 / window_size) ** 0.5
    return torch.view_as_real(torch.fft.rfft(split_windows(audio, window_size // 2, 2) * window))


def make_band_matrix(position: Tensor, band_count: int) -> Tensor:
    """Return the matrix (bins, bands) that sums each bin into the band floor(`position`)."""
    return (position.floor()[:, None] == torch.arange(band_count)).float()


def compute_relative_error(predicted: Tensor, target: Tensor) -> Tensor:
    """Return the mean relative RMS error of whole examples, which their loudest parts dominate."""
    error_power, target_power = (
        (x.flatten(1).square().mean(-1) + 1e-4) for x in (predicted - target, target)
    )
    return (error_power / (target_power + 0.01)).sqrt().mean()


def compute_gross_level_error(coarse_bands: Tensor, bands: Tensor) -> Tensor:
    """Return the mean log error of the MDCT bands' power, beyond a tolerance of 2.

    The bands are at their true level. This loss teaches the level of tones, and keeps silence
    silent.
    """
    predicted, target = (x.square().mean(-1) for x in (coarse_bands, bands))
    mean_power = target.mean(-1, keepdim=True)
    floor = 1e-4 * mean_power + 1e-12
    error = ((predicted + floor) / (target + floor)).log().abs()
    return ((error - 2).relu() * (1 + 2 * target / (mean_power + 1e-12))).mean()


class ReconstructionLosses(nn.Module):
    """Computes the weighted loss terms by name."""

    bark_bands: Tensor
    third_octaves: Tensor

    def __init__(self) -> None:
        super().__init__()
        hertz = torch.fft.rfftfreq(BAND_WINDOW_SIZE, 1 / SAMPLE_RATE)
        bark = 6 * torch.asinh(hertz / 600)
        self.register_buffer("bark_bands", make_band_matrix(2.44 * bark - 1, 48))
        self.register_buffer(
            "third_octaves", make_band_matrix(3 * torch.log2(hertz / 150) + 0.5, 16)
        )

    def forward(self, decoded: Tensor, original: Tensor) -> dict[str, Tensor]:
        pairs = {n: (compute_stft(decoded, n), compute_stft(original, n)) for n in WINDOW_SIZES}
        magnitude, phase = torch.stack(
            [self.compute_spectral_losses(*pair) for pair in pairs.values()]
        ).mean(0)
        loudness, envelope, level = self.compute_band_losses(*pairs[BAND_WINDOW_SIZE])
        return {
            "magnitude": 4 * magnitude,
            "complex": 0.8 * phase,
            "waveform": 0.05 * compute_relative_error(decoded, original),
            "level": 0.25 * level,
            "loudness": 1.5 * loudness,
            "envelope": 2 * envelope,
        }

    def compute_spectral_losses(self, decoded: Tensor, original: Tensor) -> Tensor:
        """Return the squared errors of magnitudes and complex values, compressed by power 0.3."""
        (a, b), (c, d) = decoded.unbind(-1), original.unbind(-1)
        predicted, target = a * a + b * b + 1e-8, c * c + d * d + 1e-8
        predicted_magnitude = (0.15 * predicted.log()).exp()
        target_magnitude = (0.15 * target.log()).exp()
        magnitude = (predicted_magnitude - target_magnitude).square()
        cosine = (a * c + b * d) * (predicted * target).rsqrt()
        phase = magnitude + 2 * predicted_magnitude * target_magnitude * (1 - cosine)
        return torch.stack([magnitude.mean(), phase.mean()])

    def compute_band_losses(
        self, decoded: Tensor, original: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        predicted, target = (s[..., 0] ** 2 + s[..., 1] ** 2 for s in (decoded, original))
        barks = predicted @ self.bark_bands, target @ self.bark_bands
        return (
            self.compute_loudness_loss(*barks),
            self.compute_envelope_loss(predicted, target),
            self.compute_level_loss(predicted, target),
        )

    def compute_level_loss(self, predicted: Tensor, target: Tensor) -> Tensor:
        """Return the log error weighted by magnitude. No other loss penalizes a lost tone much."""
        weights = target.sqrt() / (target.sqrt().mean((1, 2), keepdim=True) + 0.01)
        return (weights * ((predicted + 1e-6) / (target + 1e-6)).log().abs()).mean()

    def compute_loudness_loss(self, predicted: Tensor, target: Tensor) -> Tensor:
        """Return the unmasked loudness error by Bark band, as in PESQ.

        Added energy and the frames with the largest errors have more weight.
        """
        widths = self.bark_bands.sum(0).clamp(min=1)
        predicted, target = ((power / widths + 1e-4) ** 0.23 for power in (predicted, target))
        error = ((predicted - target).abs() - 0.08 * torch.minimum(predicted, target)).relu()
        error = error * (predicted / target).detach().square().clamp(1, 3)
        per_frame = error.square().mean(-1)
        return ((per_frame.square().mean(-1) + 1e-12) ** 0.25).mean()

    def compute_envelope_loss(self, predicted: Tensor, target: Tensor) -> Tensor:
        """Return 1 minus the correlation of third-octave envelopes over 384 ms, as in STOI."""
        shapes = []
        for power in (predicted, target):
            spans = split_windows((power @ self.third_octaves + 1e-6).sqrt().mT, 8, 3)
            spans = spans - spans.mean(-1, keepdim=True)
            shapes.append(spans / (spans.square().sum(-1, keepdim=True) + 1e-3).sqrt())
        return (shapes[0] - shapes[1]).square().sum(-1).mean() / 2
