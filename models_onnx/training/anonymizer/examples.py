"""Reads the examples that prepare.py writes, giving the voice pool and the training frames."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.linalg
import torch
from safetensors import safe_open
from torch import Tensor

from models_onnx.anonymizer.frames import HOP_SAMPLES, make_mel_filters
from models_onnx.anonymizer.pitch import synthesize_pulses
from models_onnx.anonymizer.voices import VoicePool
from models_onnx.arrays import Floats
from models_onnx.training.anonymizer.network import EMBEDDING_SIZE, PERIODIC_FRACTION
from models_onnx.training.common.blocks import BIN_COUNT, WINDOW_SAMPLES, compute_stft

MEL_FILTERS = torch.from_numpy(make_mel_filters(80, BIN_COUNT)).float()
MEL_FILTERS /= MEL_FILTERS.sum(0)
_SHRINKAGE = 0.3


def read_tensor(path: Path, name: str) -> Floats:
    with safe_open(path, "numpy") as tensors:
        return np.asarray(tensors.get_tensor(name))


def fit_lda(speakers: Sequence[Floats], direction_count: int) -> Floats:
    """Return the leading `direction_count` directions of linear discriminant analysis (LDA).

    `speakers` holds one array (examples, features) for each speaker. The directions maximize the
    ratio of between-speaker to within-speaker variance, with shrinkage of the latter.
    """
    between = np.cov(np.stack([values.mean(0) for values in speakers]).T)
    within = np.cov(np.concatenate([values - values.mean(0) for values in speakers]).T)
    within += _SHRINKAGE * np.mean(within.diagonal()) * np.eye(len(within))
    directions = scipy.linalg.eigh(between, within)[1][:, -direction_count:]
    # An eigenvector's sign is arbitrary, and training and export must agree.
    return np.asarray(directions * np.sign(directions.sum(0)))


def fit_pool(directory: Path) -> VoicePool:
    """Fit the speaker encoder to the training speakers in `directory`, and return their pool."""
    paths = sorted((directory / "train").glob("speaker-*"))
    states = [read_tensor(path, "speaker").astype(np.float64) for path in paths]
    means = np.stack([values.mean(0) for values in states])
    directions = fit_lda(states, EMBEDDING_SIZE)
    pitches = [read_tensor(path, "log_hertz")[read_tensor(path, "voiced") > 0] for path in paths]
    ranges = np.array([[np.median(values), values.std()] for values in pitches])
    # An embedding also captures its recording's noise, so the noisiest third is excluded.
    kept_indices = np.sort(
        np.argsort([_estimate_noise_ratio(read_tensor(p, "samples")) for p in paths])[
            : len(paths) - len(paths) // 3
        ]
    )
    return VoicePool(
        means.mean(0),
        directions,
        (means - means.mean(0))[kept_indices] @ directions,
        ranges[kept_indices],
    )


def _estimate_noise_ratio(samples: Floats) -> float:
    """Return the ratio of the 5th to the 90th percentile of the frames' pre-emphasized power."""
    noise_power, speech_power = np.percentile(
        np.diff(samples.reshape(-1, HOP_SAMPLES)).var(axis=1), [5, 90]
    )
    return float(noise_power / speech_power)


def compute_power_spectrogram(samples: Floats) -> Tensor:
    """Return the power (frames, 2, bins), scaled so that unit white noise gives 1 in each bin."""
    steps = compute_stft(torch.from_numpy(samples).float()).abs().square()
    return steps.reshape(-1, 2, BIN_COUNT) / (3 / 8 * WINDOW_SAMPLES)


class TrainingFrames(NamedTuple):
    """Training inputs and targets, with one row for each frame of two spectrogram steps."""

    # (frames, augmentations, states)
    content: Tensor
    log_hertz: Tensor
    voice: Tensor
    voiced: Tensor
    # The excitation's power spectrum, and the mel spectrum that filtering it should give.
    source: Tensor
    target: Tensor

    @classmethod
    def from_file(cls, path: Path, pool: VoicePool) -> "TrainingFrames":
        log_hertz, voiced = read_tensor(path, "log_hertz"), read_tensor(path, "voiced")
        periodic = torch.from_numpy(voiced[:, None, None] * PERIODIC_FRACTION)
        source = (
            periodic * compute_power_spectrogram(synthesize_pulses(log_hertz)[0]) + 1 - periodic
        )
        voice = pool.compute_embedding(read_tensor(path, "speaker"))
        rng = np.random.default_rng(len(voiced))
        if not voiced.any():
            # Random voices teach the network that silence depends on the units alone.
            voice_indices = rng.integers(len(pool.ranges), size=len(voiced) // 50 + 1)
            voice_indices = voice_indices.repeat(50)[: len(voiced)]
            voice = pool.average_embeddings(voice_indices[:, None])
            log_hertz = pool.ranges[voice_indices, 0]
        return cls(
            torch.from_numpy(read_tensor(path, "content")).transpose(0, 1),
            torch.from_numpy(log_hertz).float(),
            torch.from_numpy(voice).float().expand(len(voiced), -1),
            torch.from_numpy(voiced),
            source.half(),
            compute_power_spectrogram(read_tensor(path, "samples")) @ MEL_FILTERS,
        )
