"""Reading of a speech corpus, a directory of SPEAKER/clip audio files with transcripts."""

import csv
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge.audio.files import read_audio
from edge.audit.text_files import read_lines
from edge.errors import InputError
from edge.storage.files import translate_os_errors
from models_onnx.arrays import Floats
from models_onnx.audio_paths import find_audio_files

SAMPLE_RATE = 16000
MAX_CLIP_SECONDS = 30
MAX_SPEAKERS, MAX_CLIPS_PER_SPEAKER = 24, 20
_MAX_ATTACKER_CLIPS, _ATTACKER_CLIP_SECONDS = 100, 3


@dataclass(frozen=True, eq=False)
class Clip:
    speaker: str
    name: str
    samples: Floats
    # Empty if the clip has no transcript.
    transcript: str


def read_audio_prefix(path: Path, seconds: float) -> tuple[Floats, bool]:
    """Return at most the first `seconds` of `path`, and whether that is the whole file."""
    max_samples, blocks = round(seconds * SAMPLE_RATE), []
    for block in read_audio(path, SAMPLE_RATE):
        blocks.append(block)
        if sum(map(len, blocks)) > max_samples:
            return np.concatenate(blocks)[:max_samples], False
    return np.concatenate(blocks), True


def read_corpus(directory: Path) -> list[Clip]:
    """Read up to `MAX_CLIPS_PER_SPEAKER` clips of up to `MAX_SPEAKERS` speakers, in name order."""
    with translate_os_errors("read", directory):
        paths_by_speaker = [
            (entry.name, find_audio_files(entry))
            for entry in sorted(directory.iterdir())
            if entry.is_dir()
        ]
    speakers = [(name, paths[:MAX_CLIPS_PER_SPEAKER]) for name, paths in paths_by_speaker if paths][
        :MAX_SPEAKERS
    ]
    if sum(len(paths) > 1 for _, paths in speakers) < 2:
        raise InputError(
            f"{directory} does not hold two speakers with two clips each",
            hint="arrange the audio as SPEAKER/clip.wav, with a directory for each speaker",
        )
    manifest = read_manifest(directory)
    return [
        read_clip(path, directory, speaker, manifest)
        for speaker, paths in speakers
        for path in paths
    ]


def read_clip(path: Path, directory: Path, speaker: str, manifest: Mapping[Path, str]) -> Clip:
    """Read at most `MAX_CLIP_SECONDS` of `path`. A clip that is cut short has no transcript."""
    samples, is_complete = read_audio_prefix(path, MAX_CLIP_SECONDS)
    transcript = read_sidecar_transcript(path) or manifest.get(path.resolve(), "")
    name = _escape_filename(path.relative_to(directory).as_posix())
    return Clip(_escape_filename(speaker), name, samples, transcript if is_complete else "")


def select_trial_clips(clips: Sequence[Clip], seconds: float) -> list[Clip]:
    """Return each speaker's shortest clips that fit in `seconds`, and at least one."""
    selected: list[Clip] = []
    for speaker in dict.fromkeys(clip.speaker for clip in clips):
        speaker_clips = sorted(
            (clip for clip in clips if clip.speaker == speaker), key=lambda clip: len(clip.samples)
        )
        ends = np.cumsum([len(clip.samples) for clip in speaker_clips])
        selected += speaker_clips[: max(1, int((ends <= seconds * SAMPLE_RATE).sum()))]
    return selected


def read_attacker_speech(directory: Path | None) -> Floats | None:
    """Return the concatenated starts of evenly spaced clips under `directory`, if one is given."""
    if directory is None:
        return None
    paths = find_audio_files(directory)
    sampled_paths = paths[:: 1 + len(paths) // (_MAX_ATTACKER_CLIPS + 1)]
    prefixes = [read_audio_prefix(path, _ATTACKER_CLIP_SECONDS)[0] for path in sampled_paths]
    if sum(map(len, prefixes)) < 10 * _ATTACKER_CLIP_SECONDS * SAMPLE_RATE:
        raise InputError(
            f"{directory} holds too little speech for the attacker to learn from",
            hint=f"give it at least ten clips of {_ATTACKER_CLIP_SECONDS} s or more",
        )
    return np.concatenate(prefixes)


def _escape_filename(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def read_sidecar_transcript(path: Path) -> str:
    """Return the text of CLIP.txt, or the clip's line in a LibriSpeech `.trans.txt` file."""
    if (text_path := path.with_suffix(".txt")).is_file():
        return " ".join("".join(read_lines(text_path)).split())
    lines = (line.split() for file in path.parent.glob("*.trans.txt") for line in read_lines(file))
    return next((" ".join(words[1:]) for words in lines if words[:1] == [path.stem]), "")


def read_manifest(directory: Path, column: str = "transcript") -> dict[Path, str]:
    """Return `column` by audio path, from the manifest.tsv in `directory` or in its parent."""
    return {
        (parent / row["path"]).resolve(): row.get(column) or ""
        for parent in (directory.resolve().parent, directory)
        if (parent / "manifest.tsv").is_file()
        for row in csv.DictReader(
            read_lines(parent / "manifest.tsv"), delimiter="\t", quoting=csv.QUOTE_NONE
        )
        if row.get("path")
    }
