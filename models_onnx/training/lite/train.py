"""Train `lite-2`: python -m models_onnx.training.lite.train CORPUS weights.safetensors"""

from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch import Tensor

from models_onnx.training.common import corpus
from models_onnx.training.common.loop import TrainingLoop
from models_onnx.training.common.options import add_training_options
from models_onnx.training.lite.augment import EXAMPLE_SAMPLES, BatchGenerator
from models_onnx.training.lite.losses import ReconstructionLosses, compute_gross_level_error
from models_onnx.training.lite.network import LiteModel
from models_onnx.training.lite.quantizer import CODEBOOK_COUNT, MIN_CODEBOOK_COUNT, QuantizerOutput

PEAK_LEARNING_RATE = 2e-3


class Trainer:
    """Holds the model, its losses and its training loop."""

    def __init__(self, batches: BatchGenerator) -> None:
        self.batches, self.device = batches, batches.device
        self.model = LiteModel().to(self.device)
        self.losses = ReconstructionLosses().to(self.device)
        self.loop = TrainingLoop(self.model, self.device)

    def compute_losses(
        self, audio: Tensor, level: Tensor, stage_counts: Tensor
    ) -> tuple[dict[str, Tensor], QuantizerOutput]:
        """Return the loss terms and the quantizer's output. `level` is each row's nominal RMS."""
        quantized = self.model.quantizer(self.model.encoder(audio), stage_counts)
        decoded, coarse_bands = self.model.decoder(quantized.latents)
        terms = self.losses(decoded / level, audio / level)
        terms["draft"] = 0.03 * compute_gross_level_error(
            coarse_bands, self.model.encoder.compute_mdct_bands(audio)
        )
        return terms, quantized

    def run_step(self) -> Tensor:
        """Train on one batch with a random number of codebooks for each example."""
        draw_bernoulli = self.batches.draw_bernoulli
        stage_counts = torch.where(draw_bernoulli(0.6), MIN_CODEBOOK_COUNT, 2 * MIN_CODEBOOK_COUNT)
        stage_counts = torch.where(
            draw_bernoulli(0.3), self.batches.draw_uniform(10, CODEBOOK_COUNT + 5), stage_counts
        )
        terms, quantized = self.compute_losses(*self.batches.draw_batch(), stage_counts[:, 0])
        loss = self.loop.update_parameters(terms)
        # The codewords average over more steps as the learning rate decays.
        self.model.quantizer.update_codebooks(quantized, 0.003 + 8 * float(self.loop.learning_rate))
        return loss

    def compile_methods(self) -> None:
        """Fuse the elementwise operations with torch.compile, which halves the time of a step."""
        methods: list[Any] = [
            self.model.encoder.encode_bands,
            self.model.decoder.decode_coarse_bands,
            self.model.decoder.refine_spectrum,
            self.losses.compute_spectral_losses,
            self.losses.compute_band_losses,
        ]
        for method in methods:
            setattr(method.__self__, method.__name__, torch.compile(method, dynamic=False))

    @torch.no_grad()
    def compute_validation_losses(self, audio: Tensor) -> dict[str, Tensor]:
        level, totals = audio.std(-1, keepdim=True).clamp(min=0.01), {}
        for stage_counts in (MIN_CODEBOOK_COUNT, 2 * MIN_CODEBOOK_COUNT):
            with torch.compiler.set_stance("force_eager"):
                terms = self.compute_losses(
                    audio, level, torch.full_like(level[:, 0], stage_counts)
                )[0]
            totals[f"{stage_counts} codebooks"] = torch.stack(list(terms.values())).sum()
        return totals


def train_codec(
    data_directory: Path,
    output_path: Path,
    seconds: float,
    batch_size: int,
    peak_learning_rate: float = PEAK_LEARNING_RATE,
    checkpoint_path: Path | None = None,
    compiled: bool = False,
) -> None:
    """Train for `seconds` on a corpus, and save the weights to `output_path`."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    trainer = Trainer(BatchGenerator(data_directory, batch_size, device))
    held_out = torch.from_numpy(np.concatenate(corpus.read_speech(data_directory, held_out=True)))
    held_out = held_out.unfold(0, EXAMPLE_SAMPLES, 2 * EXAMPLE_SAMPLES).to(device)
    if compiled:
        trainer.compile_methods()
    trainer.loop.run_schedule(
        trainer.run_step,
        lambda: trainer.compute_validation_losses(held_out),
        peak_learning_rate,
        seconds,
        output_path,
        checkpoint_path,
    )


@click.command(help=__doc__)
@add_training_options(PEAK_LEARNING_RATE)
@click.option("--compiled/--eager", default=True, help="Compiling needs a C++ compiler.")
def main(**options: Any) -> None:
    train_codec(**options)


if __name__ == "__main__":
    main()
