"""Train the anonymizer.

python -m models_onnx.training.anonymizer.train EXAMPLES weights.safetensors
"""

from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor
from torch.nn import functional as F

from models_onnx.anonymizer import whisper
from models_onnx.training.anonymizer.examples import MEL_FILTERS, TrainingFrames, fit_pool
from models_onnx.training.anonymizer.network import (
    CLUSTER_COUNT,
    KNOT_INTERPOLATION,
    VoiceConverter,
)
from models_onnx.training.common.loop import TrainingLoop
from models_onnx.training.common.options import add_training_options

PEAK_LEARNING_RATE = 3e-3
CROP_FRAMES = 100
# Noise on the units limits their capacity, which removes residual speaker information.
UNIT_NOISE_STD, VOICE_NOISE_STD, DROPOUT = 0.45, 0.4, 0.1
CLUSTER_WEIGHT, CONSISTENCY_WEIGHT = 0.1, 4
# This is about 55 dB below the level of speech.
_POWER_FLOOR = 1e-8


def assign_clusters(speakers: list[TrainingFrames]) -> list[Tensor]:
    """Return each frame's discrete unit: its k-means cluster in the mean-normalized last layer."""
    states = [frames.content[:, 0, -whisper.HIDDEN_SIZE :].float() for frames in speakers]
    states = [
        F.normalize(speaker_states - speaker_states.mean(0), dim=-1) for speaker_states in states
    ]
    stride = 1 + sum(map(len, states)) // 40_000
    sample = np.concatenate([speaker_states[::stride] for speaker_states in states])
    centroids = torch.from_numpy(kmeans2(sample, CLUSTER_COUNT, 15, minit="points", seed=0)[0])
    return [torch.cdist(speaker_states, centroids).argmin(-1) for speaker_states in states]


class Trainer:
    """Holds the model, its examples and its training loop."""

    def __init__(self, data_directory: Path, batch_size: int) -> None:
        pool, self.batch_size = fit_pool(data_directory), batch_size
        held_out = [
            TrainingFrames.from_file(path, pool)
            for path in sorted((data_directory / "held-out").iterdir())
        ]
        training = [
            TrainingFrames.from_file(path, pool)
            for path in sorted((data_directory / "train").iterdir())
        ]
        examples = list(zip(held_out + training, assign_clusters(held_out + training), strict=True))
        self.validation_examples = examples[: len(held_out)]
        self.training_examples = examples[len(held_out) :]
        self.model = VoiceConverter()
        self.knot_interpolation = torch.from_numpy(KNOT_INTERPOLATION).float()
        sample = torch.cat([frames.content[::50].flatten(0, 1) for frames in training]).float()
        self.model.units.mean, self.model.units.deviation = sample.mean(0), sample.std(0)
        self.loop = TrainingLoop(self.model, torch.device("cpu"))
        self.rng = np.random.default_rng()

    def run_step(self) -> Tensor:
        return self.loop.update_parameters(
            self.compute_losses(*draw_crops(self.training_examples, self.batch_size, self.rng), 1)
        )

    @torch.no_grad()
    def compute_validation_losses(self) -> dict[str, Tensor]:
        return self.compute_losses(
            *draw_crops(self.validation_examples, 4 * self.batch_size, np.random.default_rng(0)), 0
        )

    def compute_losses(
        self, batch: TrainingFrames, clusters: Tensor, noise_scale: float
    ) -> dict[str, Tensor]:
        """Return the weighted loss terms. `noise_scale` multiplies the noise and dropout."""
        augmentations = (states.float() for states in batch.content.unbind(2))
        units, paired_units = (
            self.model.units(states, noise_scale * DROPOUT) for states in augmentations
        )
        knots, voicing = self.model.synthesiser(
            units + noise_scale * UNIT_NOISE_STD * torch.randn_like(units),
            batch.log_hertz,
            batch.voice + noise_scale * VOICE_NOISE_STD * torch.randn_like(batch.voice[:, :1]),
        )
        power = (2 * knots @ self.knot_interpolation).exp() * batch.source.flatten(1, 2)
        predicted, target = (
            (mel_power + _POWER_FLOOR).log()
            for mel_power in (power @ MEL_FILTERS, batch.target.flatten(1, 2))
        )
        # Power-law compression weights the bands by their approximate loudness.
        loudness = ((0.15 * predicted).exp() - (0.15 * target).exp()).abs()
        voiced = batch.voiced.repeat_interleave(2, dim=1)
        cluster_logits = self.model.units.compute_cluster_logits(units).flatten(0, 1)
        return {
            "level": 0.5 * (predicted - target).abs().mean(),
            "loudness": 20 * loudness.mean(),
            "voicing": 0.3 * F.binary_cross_entropy_with_logits(voicing, voiced),
            "consistency": CONSISTENCY_WEIGHT * F.mse_loss(units, paired_units),
            "clusters": CLUSTER_WEIGHT * F.cross_entropy(cluster_logits, clusters.flatten()),
        }


def draw_crops(
    examples: list[tuple[TrainingFrames, Tensor]], count: int, rng: np.random.Generator
) -> tuple[TrainingFrames, Tensor]:
    """Return `count` random crops, each with two of its augmentations, and their cluster labels."""
    start_counts = np.array([max(len(clusters) - CROP_FRAMES + 1, 0) for _, clusters in examples])
    rows = []
    for index in rng.choice(len(examples), count, p=start_counts / start_counts.sum()):
        start = rng.integers(start_counts[index])
        frames, clusters = examples[index]
        content, *rest = (part[start : start + CROP_FRAMES] for part in (*frames, clusters))
        rows.append([content[:, rng.permutation(content.shape[1])[:2].tolist()], *rest])
    *parts, clusters = map(torch.stack, zip(*rows, strict=True))
    return TrainingFrames(*parts), clusters


def train_anonymizer(
    data_directory: Path,
    output_path: Path,
    seconds: float,
    batch_size: int,
    peak_learning_rate: float = PEAK_LEARNING_RATE,
    checkpoint_path: Path | None = None,
) -> None:
    """Train for `seconds` on the examples in `data_directory`, and save the weights to
    `output_path`.
    """
    torch.manual_seed(0)
    trainer = Trainer(data_directory, batch_size)
    trainer.loop.run_schedule(
        trainer.run_step,
        trainer.compute_validation_losses,
        peak_learning_rate,
        seconds,
        output_path,
        checkpoint_path,
    )


@click.command(help=__doc__)
@add_training_options(PEAK_LEARNING_RATE)
def main(**options: Any) -> None:
    train_anonymizer(**options)


if __name__ == "__main__":
    main()
