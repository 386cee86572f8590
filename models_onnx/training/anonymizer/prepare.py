"""Extract training features: python -m models_onnx.training.anonymizer.prepare CORPUS EXAMPLES

Each speaker's audio is augmented several times, with other speeds, rooms and noise, and each
version is paired with the clean speech. Whatever differs between versions cannot help the
synthesizer, so the soft units learn to discard it.
"""

from pathlib import Path

import click
import numpy as np
import soxr
import torch
from safetensors.numpy import save_file
from scipy.interpolate import make_interp_spline
from tqdm import tqdm

from models_onnx.anonymizer.backbone import Backbone, normalize_level
from models_onnx.anonymizer.frames import HOP_SAMPLES, SAMPLE_RATE, iter_windows
from models_onnx.anonymizer.pitch import PitchTracker
from models_onnx.arrays import Floats
from models_onnx.codecs import catalog
from models_onnx.training.common import corpus
from models_onnx.training.common.acoustics import RandomAcoustics
from models_onnx.training.common.options import INPUT_DIRECTORY, OUTPUT_DIRECTORY

HELD_OUT_INTERVAL = 10
_REVERB_TAIL_SAMPLES = 8192
# Speaker states are averaged over this many voiced frames.
_SPEAKER_FRAMES = 50
_SPEAKERS_PER_SILENCE = 20


class FeatureExtractor:
    """Computes the backbone's states for `augmentation_count` versions of each recording."""

    def __init__(self, corpus_directory: Path, augmentation_count: int) -> None:
        self.augmentation_count, self.rng = augmentation_count, np.random.default_rng(0)
        self.backbone, self.codec = Backbone(0), catalog.load_codec(catalog.LITE)
        self.tracker = PitchTracker(0)
        music = corpus.read_alternate_clips(corpus_directory / "music", held_out=False)
        self.backgrounds = [
            np.concatenate(clips)
            for clips in (corpus.read_noise(corpus_directory, held_out=False), music)
        ]

    def extract_example(self, clean: Floats) -> dict[str, Floats]:
        """Return the arrays of one example file, for the samples `clean`."""
        clean = clean[: len(clean) // HOP_SAMPLES * HOP_SAMPLES]
        pitch = self.tracker.track_pitch(clean)
        # The first version keeps the voice unchanged, for the speaker encoder and the clusters.
        speaker, content = self.compute_states(
            self.apply_codec(clean if clean.any() else self.add_reverb_and_noise(clean))
        )
        voiced = speaker[pitch.voiced].astype(np.float32)
        parts = np.array_split(voiced, max(len(voiced) // _SPEAKER_FRAMES, 1))
        augmented = [self.extract_speed_perturbed(clean) for _ in range(1, self.augmentation_count)]
        return {
            "samples": clean,
            "log_hertz": pitch.log_hertz,
            "voiced": pitch.voiced.astype(np.float32),
            "speaker": np.stack([part.sum(0) / max(len(part), 1) for part in parts]),
            "content": np.stack([content, *augmented]).astype(np.float16),
        }

    def extract_speed_perturbed(self, clean: Floats) -> Floats:
        """Return content states at a random speed, interpolated to the original frame times.

        A change of speed shifts both the formants and the pitch.
        """
        speed = np.exp(self.rng.uniform(-0.2, 0.2))
        resampled = soxr.resample(clean, SAMPLE_RATE * speed, SAMPLE_RATE)
        _, content = self.compute_states(self.apply_codec(self.add_reverb_and_noise(resampled)))
        interpolator = make_interp_spline(np.arange(len(content)), content, k=1)
        return np.asarray(
            interpolator(np.minimum(np.arange(len(clean) // HOP_SAMPLES) / speed, len(content) - 1))
        )

    def add_reverb_and_noise(self, clean: Floats) -> Floats:
        """Return `clean` with a random room, microphone, level drift and background noise."""
        fft_size = (
            -(-len(clean) // _REVERB_TAIL_SAMPLES) * _REVERB_TAIL_SAMPLES + _REVERB_TAIL_SAMPLES
        )
        acoustics = RandomAcoustics(1, len(clean), fft_size, torch.device("cpu"))
        speech = acoustics.apply_room_and_microphone(
            torch.from_numpy(np.pad(clean, (fft_size - len(clean), 0)))[None] * 20
        )
        background_index = self.rng.choice([0, 1, 2], p=[0.3, 0.2, 0.5])
        noise = acoustics.draw_gaussian(fft_size)
        if background_index < len(self.backgrounds):
            track = self.backgrounds[background_index]
            looped = np.resize(np.roll(track, self.rng.integers(len(track))), fft_size)
            noise = torch.from_numpy(looped / track.std())[None]
        # A drifting level simulates talkers who move or are at different distances.
        knots = self.rng.normal(0, 0.4, 2 + len(clean) // (3 * SAMPLE_RATE))
        drift = np.interp(np.linspace(0, len(knots) - 1, len(clean)), range(len(knots)), knots)
        noise = acoustics.apply_filter(noise, acoustics.draw_coloration(1.2)) * acoustics.draw_gain(
            -50, -8
        )
        return np.asarray(0.05 * (speech.numpy() * np.exp(drift) + noise.numpy())[0], np.float32)

    def apply_codec(self, samples: Floats) -> Floats:
        """Pass `samples` through the `lite` codec with a probability of 0.65.

        Unchanged samples approximate DAC, whose output is closer to the original.
        """
        if self.rng.random() < 0.35:
            return samples
        return np.concatenate(list(self.codec.roundtrip_audio([samples.clip(-1, 1)])))

    def compute_states(self, samples: Floats) -> list[Floats]:
        """Return the speaker states and the content states of a whole recording."""
        parts = [
            [
                states[window.core_frames]
                for states in self.backbone.compute_states(normalize_level(window.samples))
            ]
            for window in iter_windows([samples])
        ]
        return [np.concatenate(window_states) for window_states in zip(*parts, strict=True)]


def prepare_examples(
    corpus_directory: Path,
    output_directory: Path,
    augmentation_count: int,
    silence_seconds: int = 16,
) -> None:
    """Write an example file for each speaker of the corpus. Existing files are kept."""
    torch.manual_seed(0)
    extractor, samples_by_name = FeatureExtractor(corpus_directory, augmentation_count), {}
    for split, held_out in (("held-out", True), ("train", False)):
        speakers = corpus.read_speakers(
            corpus_directory, held_out=held_out, held_out_interval=HELD_OUT_INTERVAL
        )
        for index, clips in enumerate(speakers):
            samples_by_name[f"{split}/speaker-{index}"] = np.concatenate(
                list(map(normalize_level, clips))
            )
            # These examples teach the network to give silence, not speech, for noise and music.
            if index % _SPEAKERS_PER_SILENCE == 0 and not held_out:
                samples_by_name[f"{split}/silence-{index}"] = np.zeros(
                    silence_seconds * SAMPLE_RATE, "f4"
                )
    for name, samples in tqdm(samples_by_name.items(), disable=None):
        if not (path := output_directory / f"{name}.safetensors").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(extractor.extract_example(samples), path)


@click.command(help=__doc__)
@click.argument("corpus_directory", type=INPUT_DIRECTORY)
@click.argument("output_directory", type=OUTPUT_DIRECTORY)
@click.option("--hearings", "augmentation_count", default=3, help="Versions of each recording.")
def main(corpus_directory: Path, output_directory: Path, augmentation_count: int) -> None:
    prepare_examples(corpus_directory, output_directory, augmentation_count)


if __name__ == "__main__":
    main()
