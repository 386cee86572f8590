"""Reads a corpus directory, split into training audio and held-out audio.

The directory holds train/SPEAKER/clip, test/SPEAKER/clip, languages/, music/ and noise/.
"""

from pathlib import Path

import numpy as np
import soundfile
import soxr

from models_onnx.arrays import Floats
from models_onnx.audio_paths import SNDFILE_SUFFIXES, find_audio_files

SAMPLE_RATE = 16000


def read_clip(path: Path) -> Floats:
    """Return the mono samples of an audio file at `SAMPLE_RATE`."""
    samples, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
    return np.asarray(soxr.resample(samples.mean(axis=1), sample_rate, SAMPLE_RATE))


def read_speakers(
    corpus_directory: Path, *, held_out: bool, held_out_interval: int = 32
) -> list[list[Floats]]:
    """Return the clips of each speaker in train/. One in `held_out_interval` is held out."""
    directories = sorted((corpus_directory / "train").iterdir())
    selected = [
        directory
        for index, directory in enumerate(directories)
        if (index % held_out_interval == 0) == held_out
    ]
    return [
        [read_clip(path) for path in find_audio_files(directory, SNDFILE_SUFFIXES)]
        for directory in selected
    ]


def read_speech(corpus_directory: Path, *, held_out: bool) -> list[Floats]:
    return [clip for clips in read_speakers(corpus_directory, held_out=held_out) for clip in clips]


def read_alternate_clips(directory: Path, *, held_out: bool) -> list[Floats]:
    """Return every second clip in `directory`: the odd ones if `held_out`, else the even ones."""
    return [read_clip(path) for path in find_audio_files(directory, SNDFILE_SUFFIXES)[held_out::2]]


def read_noise(corpus_directory: Path, *, held_out: bool) -> list[Floats]:
    """Return half of each recording in noise/: the second if `held_out`, else the first."""
    return [
        np.array_split(read_clip(path), 2)[held_out]
        for path in find_audio_files(corpus_directory / "noise", SNDFILE_SUFFIXES)
    ]
