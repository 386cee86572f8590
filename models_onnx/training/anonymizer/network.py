"""The soft-unit head and the synthesizer in PyTorch. Tensors are (batch, time, channels).

The synthesizer is a source-filter model. The network predicts the filter's envelope and the
source's voicing. It does not have to learn phase, so it can be trained on a CPU. The names of
submodules are checkpoint keys.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models_onnx.anonymizer import whisper
from models_onnx.anonymizer.frames import (
    SAMPLE_RATE,
    compute_mel_frequencies,
    make_triangular_filters,
)
from models_onnx.training.common.blocks import BIN_COUNT, CHANNEL_COUNT, GatedConvBlock

CONTENT_STATE_SIZE = len(whisper.CONTENT_LAYERS) * whisper.HIDDEN_SIZE
UNIT_SIZE, CLUSTER_COUNT, EMBEDDING_SIZE, KNOT_COUNT = 48, 200, 32, 64
REFERENCE_LOG_HERTZ = float(np.log(150))
# Linear interpolation from the filter's log gains at its knots to those of the STFT bins.
KNOT_INTERPOLATION = make_triangular_filters(compute_mel_frequencies(KNOT_COUNT), BIN_COUNT)
# The periodic fraction of a voiced sound's power in each bin. Above 5 kHz, noise dominates.
PERIODIC_FRACTION = 0.995 / (1 + np.exp((np.linspace(0, SAMPLE_RATE / 2, BIN_COUNT) - 5000) / 800))


class SoftUnits(nn.Module):
    """Maps content states to a continuous bottleneck that predicts each frame's k-means cluster."""

    mean: Tensor
    deviation: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(CONTENT_STATE_SIZE))
        self.register_buffer("deviation", torch.ones(CONTENT_STATE_SIZE))
        self.read = nn.Linear(CONTENT_STATE_SIZE, CHANNEL_COUNT)
        self.blocks = nn.Sequential(GatedConvBlock())
        self.write = nn.Linear(CHANNEL_COUNT, UNIT_SIZE)
        self.clusters = nn.Parameter(0.1 * torch.randn(CLUSTER_COUNT, UNIT_SIZE))

    def forward(self, states: Tensor, dropout: float = 0) -> Tensor:
        x = self.blocks(F.dropout(self.read((states - self.mean) / self.deviation), dropout))
        return F.layer_norm(self.write(F.layer_norm(x, (CHANNEL_COUNT,))), (UNIT_SIZE,))

    def compute_cluster_logits(self, units: Tensor) -> Tensor:
        """Return the cosine similarity to each cluster's embedding, at a temperature of 0.1."""
        return F.normalize(units, dim=-1) @ F.normalize(self.clusters, dim=-1).T / 0.1


class Synthesizer(nn.Module):
    """Predicts the filter and the voicing from soft units, log F0 and a speaker embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.read = nn.Linear(UNIT_SIZE, CHANNEL_COUNT)
        self.condition = nn.Linear(1 + EMBEDDING_SIZE, CHANNEL_COUNT)
        self.slow = nn.Sequential(GatedConvBlock(), GatedConvBlock(), GatedConvBlock())
        self.split = nn.Linear(CHANNEL_COUNT, 2 * CHANNEL_COUNT)
        self.fast = nn.Sequential(GatedConvBlock(), GatedConvBlock())
        self.envelope = nn.Linear(CHANNEL_COUNT, KNOT_COUNT)
        self.voicing = nn.Linear(CHANNEL_COUNT, 1)
        self.envelope.bias.data.fill_(-4.5)  # This is about the mean log gain of speech.

    def forward(self, units: Tensor, log_hertz: Tensor, voice: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log gain at each knot and the voicing logit, at two steps per frame."""
        pitch = log_hertz[..., None] - REFERENCE_LOG_HERTZ
        x = self.slow(self.read(units) + self.condition(torch.cat([pitch, voice], dim=-1)))
        x = F.layer_norm(
            self.fast(self.split(x).reshape(len(x), -1, CHANNEL_COUNT)), (CHANNEL_COUNT,)
        )
        return self.envelope(x), self.voicing(x)[..., 0]


class VoiceConverter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.units = SoftUnits()
        self.synthesiser = Synthesizer()
