"""Generates augmented training batches that simulate a low-cost microphone in a room."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from models_onnx.arrays import Floats
from models_onnx.training.common import corpus
from models_onnx.training.common.acoustics import RandomAcoustics, normalize_level

EXAMPLE_SAMPLES = 24000
# This leaves space for a reverberant tail to wrap around before the part that is kept.
FFT_SIZE = 32768
SPEEDS = (0.84, 0.93, 1, 1.07, 1.2)


def concatenate_speed_variants(clips: list[Floats], device: torch.device) -> Tensor:
    """Normalize and concatenate `clips`, and repeat the result resampled to each of `SPEEDS`."""
    joined = torch.from_numpy(np.concatenate([clip / clip.std() for clip in clips])).to(device)
    block_size = 2**18
    spectra = torch.fft.rfft(
        F.pad(joined, (0, -len(joined) % block_size), "constant").reshape(-1, block_size)
    )
    sizes = [512 * round(block_size / speed / 512) for speed in SPEEDS]
    output_lengths = [len(joined) * size // block_size for size in sizes]
    repeated = torch.empty(sum(output_lengths), dtype=torch.half, device=device)
    for size, part in zip(sizes, torch.split(repeated, output_lengths), strict=True):
        part.copy_(torch.fft.irfft(spectra, size).flatten()[: len(part)])
    return repeated


class BatchGenerator(RandomAcoustics):
    """Draws random mixtures of speech, music, noise and tones from the corpus in `directory`."""

    def __init__(self, directory: Path, batch_size: int, device: torch.device) -> None:
        super().__init__(batch_size, EXAMPLE_SAMPLES, FFT_SIZE, device)
        self.speech, self.languages, self.music, self.noise = (
            concatenate_speed_variants(clips, device)
            for clips in (
                corpus.read_speech(directory, held_out=False),
                corpus.read_alternate_clips(directory / "languages", held_out=False),
                corpus.read_alternate_clips(directory / "music", held_out=False),
                corpus.read_noise(directory, held_out=False),
            )
        )

    def draw_batch(self) -> tuple[Tensor, Tensor]:
        """Return audio, and the nominal RMS level of each example."""
        audio = self.draw_crops(self.speech)
        audio = torch.where(self.draw_bernoulli(0.02), self.draw_crops(self.languages), audio)
        audio = torch.where(self.draw_bernoulli(0.04), self.draw_crops(self.music), audio)
        audio = audio + self.draw_bernoulli(0.08) * self.draw_gain(-15, 0) * audio.roll(1, 0)
        audio = self.apply_room_and_microphone(audio)
        background = torch.where(
            self.draw_bernoulli(0.4), self.draw_crops(self.noise), self.draw_gaussian(FFT_SIZE)
        )
        background = torch.where(self.draw_bernoulli(0.15), self.draw_crops(self.music), background)
        background = self.apply_filter(background, self.draw_coloration(1.2))
        audio = audio + self.draw_bernoulli(0.3) * self.draw_gain(-40, -3) * background
        audio = torch.where(self.draw_bernoulli(0.2), self.add_tone(audio), audio)
        level = torch.where(
            self.draw_bernoulli(0.7), self.draw_gain(-32, -17), self.draw_gain(-58, -8)
        )
        audio = (audio * level * (1 - 2 * self.draw_bernoulli(0.5).float())).clamp(-1, 1)
        gap = (
            self.sample_indices[:EXAMPLE_SAMPLES] - self.draw_uniform(0, EXAMPLE_SAMPLES)
        ).abs() < self.draw_uniform(0, EXAMPLE_SAMPLES * 0.7)
        audio = audio * ~(gap & self.draw_bernoulli(0.04))
        return (audio * 32768).round() / 32768, level

    def add_tone(self, audio: Tensor) -> Tensor:
        """Add a steady, gliding or pulsed sinusoid to `audio`, or replace `audio` with it."""
        seconds = self.sample_indices[:EXAMPLE_SAMPLES] / corpus.SAMPLE_RATE
        hertz = 100 + 7400 * self.draw_uniform(0, 1) ** 1.5
        # A multiple of 100 Hz has the same phase in every frame, which is a special case to learn.
        hertz = torch.where(self.draw_bernoulli(0.3), (hertz / 100).round() * 100, hertz)
        glide = self.draw_bernoulli(0.2) * self.draw_uniform(-0.1, 0.1)
        tone = torch.sin(
            2 * torch.pi * hertz * seconds * (1 + glide * seconds) + self.draw_uniform(0, 7)
        )
        is_gated = (seconds * self.draw_uniform(1, 5) + self.draw_uniform(0, 1)) % 1 < 0.5
        tone = tone + self.draw_gain(-75, -35) * self.draw_gaussian(EXAMPLE_SAMPLES)
        tone = tone * ~(is_gated & self.draw_bernoulli(0.3))
        return normalize_level(tone * self.draw_gain(-18, 12) + audio * self.draw_bernoulli(0.45))

    def draw_crops(self, source: Tensor) -> Tensor:
        starts = torch.randint(2**62, (self.batch_size,), device=self.device) % (
            len(source) - FFT_SIZE
        )
        return source.unfold(0, FFT_SIZE, 1)[starts].float()
