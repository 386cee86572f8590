"""`lite-2` in PyTorch: a transform codec with learned band mixing and spectral refinement.

A latent frame is 13 groups of 16 values, each of unit power. Three groups describe the spectral
envelope. Ten hold the waveform: the encoder mixes the 20 bands of an MDCT into them, and the
decoder mixes them back into bands and scales each band. A final network refines the STFT.

The names of submodules are checkpoint keys. Comments describe them where they are created.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models_onnx.training.common.blocks import (
    BIN_COUNT,
    CHANNEL_COUNT,
    STEP_SAMPLES,
    WINDOW_SAMPLES,
    GatedConvBlock,
    compute_stft,
    split_windows,
)
from models_onnx.training.lite.quantizer import (
    ENVELOPE_GROUP_COUNT,
    GROUP_SIZE,
    WAVEFORM_GROUP_COUNT,
    Quantizer,
)

HOP_SAMPLES = 2 * STEP_SAMPLES
BAND_COUNT = HOP_SAMPLES // GROUP_SIZE
MIXING_WEIGHT_COUNT = WAVEFORM_GROUP_COUNT * BAND_COUNT
MEL_BAND_COUNT = 40
FEATURE_COUNT = BIN_COUNT + MEL_BAND_COUNT + 1
POWER_FLOOR = 1e-9  # A bin of 16-bit rounding noise has 14 times this power.
NORMALIZATION_EPSILON, MIN_POWER_FRACTION = 1e-4, 1e-12
# Features ignore power below this fraction of a step's mean, so all pure tones look alike.
MASKING_RATIO = 1e-5
BIN_GAIN = math.sqrt(
    3 * WINDOW_SAMPLES / 8
)  # The amplitude ratio of an STFT bin to an MDCT coefficient.
FINE_STRUCTURE_EXPONENT = 0.15
MIN_PROMINENCE, CONTRAST_SCALE, MAX_LOG_GAIN = 0.03, 0.25, 3.0
LOG_SCALE, LOG_OFFSET = 0.2, 1.5


def make_mdct_basis() -> Tensor:
    """Return the orthonormal MDCT matrix with a sine window, shaped (2 * hop, hop)."""
    time = torch.arange(2 * HOP_SAMPLES, dtype=torch.float64)[:, None] + 0.5
    cosines = torch.cos(
        torch.pi / HOP_SAMPLES * (time + HOP_SAMPLES / 2) * (torch.arange(HOP_SAMPLES) + 0.5)
    )
    return (
        cosines * torch.sin(torch.pi * time / (2 * HOP_SAMPLES)) * math.sqrt(2 / HOP_SAMPLES)
    ).float()


def make_mel_filters() -> Tensor:
    """Return triangular filters (bins, bands) on a mel-like scale, each with a sum of 1."""
    position = torch.asinh(torch.arange(BIN_COUNT) / 24)
    position = position * (MEL_BAND_COUNT - 1) / position[-1]
    return F.normalize(
        (1 - (position[:, None] - torch.arange(MEL_BAND_COUNT)).abs()).relu(), p=1, dim=0
    )


def make_smoothing_matrix() -> Tensor:
    """Return the matrix (bins, bins) of a triangular moving average over frequency."""
    distance = (torch.arange(BIN_COUNT)[:, None] - torch.arange(BIN_COUNT)).abs()
    return F.normalize((1 - distance / 8).relu(), p=1, dim=0)


def normalize_groups(groups: Tensor, epsilon: float = NORMALIZATION_EPSILON) -> Tensor:
    """Scale each group, on the last axis, to a mean square of 1."""
    return groups * (groups.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def compute_power(spectrum: Tensor) -> Tensor:
    return spectrum[..., 0] ** 2 + spectrum[..., 1] ** 2 + POWER_FLOOR


def compute_features(power: Tensor, mels: Tensor) -> Tensor:
    """Return the level-independent fine structure, the log mel levels and the overall log level."""
    mean = power.mean(-1, keepdim=True)
    fine = (power / mean + MASKING_RATIO) ** FINE_STRUCTURE_EXPONENT
    levels = torch.cat([power @ mels + MASKING_RATIO * mean, mean], dim=-1).log()
    return torch.cat([2 * fine - 1, levels * LOG_SCALE + LOG_OFFSET], dim=-1)


def make_bias_dominated_linear(output_size: int, bias: Tensor) -> nn.Linear:
    """Return a linear layer with small initial weights, so that its output starts near `bias`."""
    layer = nn.Linear(CHANNEL_COUNT, output_size)
    layer.weight.data *= 0.05
    layer.bias.data = bias.expand(output_size).clone()
    return layer


class SpectralModule(nn.Module):
    """The base class of the encoder and decoder, which holds their constant matrices."""

    basis: Tensor
    mels: Tensor
    neighbours: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("basis", make_mdct_basis(), persistent=False)
        self.register_buffer("mels", make_mel_filters(), persistent=False)
        self.register_buffer("neighbours", make_smoothing_matrix(), persistent=False)

    def compute_mdct_bands(self, audio: Tensor) -> Tensor:
        """Return the MDCT of `audio`, shaped (batch, frames, bands, group size)."""
        windows = split_windows(F.pad(audio, (STEP_SAMPLES, STEP_SAMPLES)), HOP_SAMPLES, 2)
        return torch.unflatten(windows @ self.basis, -1, (BAND_COUNT, GROUP_SIZE))


def make_autocast_context(module: SpectralModule) -> torch.autocast:
    """Return a context that uses bfloat16 while `module` is in training mode."""
    device = module.basis.device.type
    return torch.autocast(device, torch.bfloat16, module.training, cache_enabled=False)


class Encoder(SpectralModule):
    """Maps a waveform to latent frames."""

    def __init__(self) -> None:
        super().__init__()
        self.read = nn.Linear(2 * FEATURE_COUNT, CHANNEL_COUNT)  # The input projection.
        self.blocks = nn.Sequential(GatedConvBlock(2), GatedConvBlock(1), GatedConvBlock(1))
        self.outline = nn.Linear(
            CHANNEL_COUNT, ENVELOPE_GROUP_COUNT * GROUP_SIZE
        )  # The envelope groups.
        # Initially, each group carries one band, and a little of the bands that have no group.
        group, band = torch.arange(WAVEFORM_GROUP_COUNT)[:, None], torch.arange(BAND_COUNT)
        off_diagonal = torch.where((band >= 4) & (band % 4 == group), -2.0, -5.0)
        self.routes = make_bias_dominated_linear(
            MIXING_WEIGHT_COUNT, torch.where(band == group, 0, off_diagonal).flatten()
        )
        self.gains = make_bias_dominated_linear(HOP_SAMPLES, torch.zeros(()))

    def forward(self, audio: Tensor) -> Tensor:
        """Return latent frames, shaped (batch, frames, groups, group size)."""
        return self.encode_bands(
            torch.view_as_real(compute_stft(audio)), self.compute_mdct_bands(audio)
        )

    def encode_bands(self, spectrum: Tensor, bands: Tensor) -> Tensor:
        """Predict the envelope groups from `spectrum`, and mix the MDCT `bands` into waveform
        groups.
        """
        x = compute_features(compute_power(spectrum), self.mels).reshape(
            len(bands), -1, 2 * FEATURE_COUNT
        )
        with make_autocast_context(self):
            x = self.blocks(self.read(x).float())
            normalized = F.layer_norm(x, (CHANNEL_COUNT,))
            mixing_weights, gains = self.routes(normalized).float(), self.gains(normalized).float()
        envelope = normalize_groups(
            self.outline(x).unflatten(-1, (ENVELOPE_GROUP_COUNT, GROUP_SIZE))
        )
        bands = bands * gains.exp().unflatten(-1, (BAND_COUNT, GROUP_SIZE))
        waveform_groups = (
            mixing_weights.exp().unflatten(-1, (WAVEFORM_GROUP_COUNT, BAND_COUNT)) @ bands
        )
        return torch.cat([envelope, normalize_groups(waveform_groups, POWER_FLOOR / 100)], dim=-2)


class Decoder(SpectralModule):
    """Maps latent frames to a waveform."""

    def __init__(self) -> None:
        super().__init__()
        # Coarse stage, once per frame: input projections, blocks, and heads that predict the
        # mixing weights, the band levels and the loudness.
        self.read = nn.Linear(ENVELOPE_GROUP_COUNT * GROUP_SIZE, CHANNEL_COUNT)
        self.read_waves = nn.Linear(WAVEFORM_GROUP_COUNT * GROUP_SIZE, CHANNEL_COUNT)
        self.read_waves.weight.data *= 0.3
        self.slow = nn.Sequential(GatedConvBlock(), GatedConvBlock(), GatedConvBlock(2))
        band, group = torch.arange(BAND_COUNT)[:, None], torch.arange(WAVEFORM_GROUP_COUNT)
        off_diagonal = torch.where(band % 4 == group, -2.0, -4.0)
        self.routes = make_bias_dominated_linear(
            MIXING_WEIGHT_COUNT, torch.where(band == group, 0, off_diagonal).flatten()
        )
        self.levels = make_bias_dominated_linear(HOP_SAMPLES, -torch.linspace(0, 2.5, HOP_SAMPLES))
        self.loudness = make_bias_dominated_linear(2, torch.tensor(-2.5))
        # Refinement stage, twice per frame: upsampling of the state, input projection, blocks,
        # and heads that predict per-bin gains and a level correction.
        self.split = nn.Linear(CHANNEL_COUNT, 2 * CHANNEL_COUNT)
        self.listen = nn.Linear(FEATURE_COUNT, CHANNEL_COUNT)
        self.fast = nn.Sequential(GatedConvBlock(), GatedConvBlock(), GatedConvBlock())
        self.write = make_bias_dominated_linear(
            3 * BIN_COUNT, torch.tensor([0, 0, -2.0]).repeat_interleave(BIN_COUNT)
        )
        self.trim = make_bias_dominated_linear(1, torch.zeros(()))

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Return the audio, and the MDCT bands of the coarse stage."""
        bands, state, loudness = self.decode_coarse_bands(latents)
        early, late = (bands.flatten(-2) @ self.basis.T).chunk(2, dim=-1)
        audio = (F.pad(early, (0, 0, 0, 1)) + F.pad(late, (0, 0, 1, 0))).flatten(1)[
            :, STEP_SAMPLES:-STEP_SAMPLES
        ]
        # Rectification creates harmonics of the pitch, which fill bands that received no bits.
        harmonics = torch.view_as_real(compute_stft(audio.detach().abs()))
        spectrum = self.refine_spectrum(
            torch.view_as_real(compute_stft(audio)), harmonics, state, loudness
        )
        frames = torch.fft.irfft(torch.view_as_complex(spectrum))
        thirds = (frames * torch.hann_window(WINDOW_SAMPLES, device=audio.device)).split(
            STEP_SAMPLES, dim=-1
        )
        early, late = F.pad(thirds[0], (0, 0, -1, 1)), F.pad(thirds[2], (0, 0, 1, -1))
        return (early + thirds[1] + late).flatten(1), bands

    def decode_coarse_bands(self, latents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the MDCT bands, and the hidden state and loudness of each STFT step.

        One value sets a step's loudness independently of its spectrum, so what is learned on speech
        transfers to tones.
        """
        envelope = latents[..., :ENVELOPE_GROUP_COUNT, :]
        waveform_groups = latents[..., ENVELOPE_GROUP_COUNT:, :]
        with make_autocast_context(self):
            x = self.read(envelope.flatten(-2)) + self.read_waves(waveform_groups.abs().flatten(-2))
            x = self.slow(x.float())
            normalized = F.layer_norm(x, (CHANNEL_COUNT,))
            mixing_weights, state = self.routes(normalized).float(), self.split(normalized).float()
        loudness = self.loudness(x).clamp(max=MAX_LOG_GAIN).exp()
        power_fractions = (2 * self.levels(normalized)).softmax(-1) + MIN_POWER_FRACTION
        levels = (power_fractions * HOP_SAMPLES).sqrt() * loudness.mean(-1, keepdim=True) / BIN_GAIN
        bands = normalize_groups(
            mixing_weights.exp().unflatten(-1, (BAND_COUNT, WAVEFORM_GROUP_COUNT)) @ waveform_groups
        )
        return (
            bands * levels.unflatten(-1, (BAND_COUNT, GROUP_SIZE)),
            state.reshape(len(x), -1, CHANNEL_COUNT),
            loudness.reshape(len(x), -1, 1),
        )

    def refine_spectrum(
        self, spectrum: Tensor, harmonics: Tensor, state: Tensor, loudness: Tensor
    ) -> Tensor:
        """Return the STFT `spectrum` with predicted gains, added `harmonics`, and the level
        `loudness`.
        """
        power = compute_power(spectrum)
        smoothed_power = power @ self.neighbours
        harmonic_power = compute_power(harmonics) @ self.neighbours
        input_features = compute_features(power, self.mels)
        with make_autocast_context(self):
            x = F.layer_norm(self.fast(self.listen(input_features) + state), (CHANNEL_COUNT,))
            gain, contrast, fill = self.write(x).float().chunk(3, dim=-1)
        prominence = (power / smoothed_power + MIN_PROMINENCE).log()
        coarse_gain = (gain + CONTRAST_SCALE * contrast * prominence).clamp(max=MAX_LOG_GAIN).exp()
        harmonic_gain = (
            fill.clamp(max=MAX_LOG_GAIN).exp() * (smoothed_power / harmonic_power).sqrt()
        )
        spectrum = spectrum * coarse_gain[..., None] + harmonics * harmonic_gain[..., None]
        scale = loudness * self.trim(x).tanh().exp() / compute_power(spectrum).mean(-1, True).sqrt()
        return torch.mul(spectrum, scale[..., None])


class LiteModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = Encoder()
        self.quantizer = Quantizer()
        self.decoder = Decoder()
