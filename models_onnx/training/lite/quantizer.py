"""A residual vector quantizer like DAC's, in which each stage reads one group of a latent frame."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

GROUP_SIZE, ENVELOPE_GROUP_COUNT, WAVEFORM_GROUP_COUNT = 16, 3, 10
CODEBOOK_SIZE = 1024
# The group that each stage quantizes. The rows bring the bit rate to 6, 12 and 16 kbit/s.
STAGE_GROUPS = (
    *(0, 0, 3, 4, 1, 5, 0, 3, 1, 4, 6, 1),
    *(7, 2, 8, 2, 3, 5, 0, 9, 6, 4, 2, 1),
    *(7, 10, 8, 2, 3, 9, 12, 11),
)
MIN_CODEBOOK_COUNT, CODEBOOK_COUNT = 12, len(STAGE_GROUPS)


class QuantizerOutput(NamedTuple):
    """The quantized latents, and each stage's input residuals and codes."""

    latents: Tensor
    residuals: Tensor
    codes: Tensor


class Quantizer(nn.Module):
    """Each codeword is an exponential moving average of the residuals that selected it."""

    codebooks: Tensor
    usage: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer(
            "codebooks", 0.5 * torch.randn(CODEBOOK_COUNT, CODEBOOK_SIZE, GROUP_SIZE)
        )
        self.register_buffer("usage", torch.ones(CODEBOOK_COUNT, CODEBOOK_SIZE))

    def forward(self, latents: Tensor, stage_counts: Tensor) -> QuantizerOutput:
        """Quantize `latents`, using only the first `stage_counts` stages for each example."""
        residual = latents.detach().movedim(-2, 0).contiguous().clone()
        total = torch.zeros_like(residual)
        used_stage_counts = torch.zeros_like(residual[..., :1, :1])
        residuals, codes = [], []
        for stage, (group, codebook) in enumerate(zip(STAGE_GROUPS, self.codebooks, strict=True)):
            residuals.append(residual[group].flatten(0, 1).clone())
            codes.append(find_nearest_codewords(residuals[-1], F.normalize(codebook, dim=-1)))
            codewords = codebook[codes[-1]].view_as(residual[group])
            is_used = (stage < stage_counts)[:, None, None]
            residual[group] -= codewords
            total[group] += codewords * is_used
            used_stage_counts[group] += is_used
        # Straight-through estimator, scaled because each stage captures about half of the residual.
        gradient_path = (latents - latents.detach()) * (1 - 0.5**used_stage_counts).movedim(0, -2)
        return QuantizerOutput(
            total.movedim(0, -2) + gradient_path, torch.stack(residuals), torch.stack(codes)
        )

    @torch.no_grad()
    def update_codebooks(self, output: QuantizerOutput, update_rate: float) -> None:
        """Move each codeword towards its residuals in `output`, and reinitialize unused ones."""
        frame_count = output.codes.shape[1]
        weight = update_rate * CODEBOOK_SIZE / frame_count
        index = output.codes[..., None].expand_as(output.residuals)
        sums = (1 - update_rate) * self.codebooks * self.usage[..., None]
        sums.scatter_add_(1, index, weight * output.residuals)
        self.usage.mul_(1 - update_rate)
        self.usage.scatter_add_(1, output.codes, torch.full_like(output.residuals[..., 0], weight))
        is_unused = self.usage < 0.03
        replacements = output.residuals[
            :, torch.randint(frame_count, (CODEBOOK_SIZE,), device=is_unused.device)
        ]
        means = sums / self.usage[..., None]
        self.codebooks.copy_(torch.where(is_unused[..., None], 0.7 * replacements, means))
        self.usage.masked_fill_(is_unused, 0.3)


def find_nearest_codewords(vectors: Tensor, directions: Tensor) -> Tensor:
    """Return each vector's index of the row of `directions` with the largest inner product."""
    if vectors.is_cuda:
        return (vectors @ directions.T).argmax(-1)
    # NumPy's argmax is several times faster, and small batches stay in the CPU cache.
    parts = [(part @ directions.T).numpy().argmax(-1) for part in torch.split(vectors, 128)]
    return torch.cat([torch.from_numpy(part) for part in parts])
