"""Runs the tasks of a plan, caches each one's scores, and pools them into rows."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import numpy as np

from edge.audio.files import write_audio
from edge.audit.cache import Result, load_or_compute
from edge.audit.corpus import SAMPLE_RATE
from edge.audit.metrics.bootstrap import draw_bootstrap_counts, estimate_ratio
from edge.errors import InputError
from edge.evaluation.scoring import Scores
from edge.evaluation.tasks import NotApplicableError, Plan, RowLabel, Task
from edge.storage.files import translate_os_errors
from models_onnx.arrays import Floats

METRIC_NAMES = (
    *("psnr", "ssim", "mse", "si_sdr", "mel_distance", "stoi", "wer", "speaker_match"),
    *("qm1", "qm2", "accepted"),
)
_CACHE_DIRECTORY_NAME = "evaluation.state"
_MAX_FILENAME_LENGTH = 120


@dataclass(frozen=True)
class ClipResult:
    name: str
    scores: Scores
    # The decoded audio's path relative to the output directory, or "" if it was not written.
    audio_path: str
    audio_sha256: str


@dataclass(frozen=True)
class Row:
    """The scores of one method's clips, pooled."""

    label: RowLabel
    clips: Sequence[ClipResult]
    # The mean of each metric that was measured.
    values: dict[str, float]
    # The 95% interval of each metric that was measured on two or more clips.
    intervals: dict[str, tuple[float, float]]

    @classmethod
    def from_clips(cls, label: RowLabel, clips: Sequence[ClipResult]) -> Self:
        values, intervals = {}, {}
        for name in METRIC_NAMES:
            if terms := [clip.scores[name] for clip in clips if name in clip.scores]:
                sums, counts = np.array(terms, float).T
                estimate = estimate_ratio(draw_bootstrap_counts(len(terms)), sums, counts)
                values[name] = estimate.value
                if len(terms) > 1:
                    intervals[name] = estimate.low, estimate.high
        return cls(label, clips, values, intervals)

    def to_dict(self) -> dict[str, Any]:
        label = self.label
        return {
            "source": label.source,
            "method": label.method,
            "group": label.group,
            "clips": len(self.clips),
            **{name: self.values.get(name) for name in METRIC_NAMES},
            "intervals": self.intervals,
        }


@dataclass
class Results:
    is_simulated: bool
    notes: list[str]
    rows: list[Row] = field(default_factory=list)
    # The tasks that could not run, as their label and clip name, by (source, reason, hint).
    skipped: dict[tuple[str, str, str], list[tuple[RowLabel, str]]] = field(default_factory=dict)

    def describe_skipped(self) -> list[str]:
        """Return one sentence for each reason, which names the methods that it applies to."""
        sentences = []
        for (source, reason, hint), items in self.skipped.items():
            names = dict.fromkeys(f"{label.method} (G={label.group})" for label, _ in items)
            sentences.append(f"Skipped {', '.join(names)} on {source}: {reason}; {hint}.")
        return sentences


def prepare_output_directory(directory: Path) -> Path:
    """Create `directory`, or accept that of an earlier evaluation. Return its cache directory."""
    cache_directory = directory / _CACHE_DIRECTORY_NAME
    with translate_os_errors("create", directory):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not cache_directory.is_dir() and any(directory.iterdir()):
            raise InputError(
                f"{directory} is neither empty nor the output of an earlier evaluation",
                hint="give -o a new directory",
            )
        cache_directory.mkdir(mode=0o700, exist_ok=True)
    return cache_directory


def run_plan(
    plan: Plan,
    output_directory: Path,
    writes_audio: bool,
    on_task: Callable[[Task], object] = lambda _: None,
) -> Results:
    """Run and remove each of `plan.tasks`, so that its recordings and fits are freed after it."""
    cache_directory = prepare_output_directory(output_directory)
    results, version = Results(plan.is_simulated, plan.notes), metadata.version("lmic-edge")
    clips_by_label: dict[RowLabel, list[ClipResult]] = defaultdict(list)

    def has_current_audio(result: Result) -> bool:
        return all(
            _hash_file(output_directory / clip["audio_path"]) == clip["audio_sha256"]
            for clip in result["clips"]
            if clip["audio_path"]
        )

    plan.tasks.reverse()
    while plan.tasks:
        on_task(task := plan.tasks.pop())
        inputs = version, task.label, task.clip_name, task.fingerprint, task.scorer.fingerprint
        score_task = partial(_score_task, task, output_directory if writes_audio else None)
        try:
            result = load_or_compute(cache_directory, repr(inputs), score_task, has_current_audio)
        except NotApplicableError as error:
            reason = task.label.source, str(error), error.hint
            results.skipped.setdefault(reason, []).append((task.label, task.clip_name))
        else:
            clips_by_label[task.label] += [ClipResult(**clip) for clip in result["clips"]]
    results.rows = [Row.from_clips(label, clips) for label, clips in clips_by_label.items()]
    return results


def _score_task(task: Task, output_directory: Path | None) -> Result:
    reconstructions, clips = task.reconstruct_clips(), []
    for reconstruction, (scores, audio) in zip(
        reconstructions, task.scorer.score_clips(reconstructions), strict=True
    ):
        name, audio_path, audio_sha256 = reconstruction.reference.name, "", ""
        if output_directory and audio is not None:
            row_name = f"G{task.label.group}-{task.label.method}"
            parts = map(_make_filename, (task.label.source, row_name, name))
            audio_path = f"audio/{'/'.join(parts)}.wav"
            _write_wav(output_directory / audio_path, audio)
            audio_sha256 = _hash_file(output_directory / audio_path)
        clips.append(asdict(ClipResult(name, scores, audio_path, audio_sha256)))
    return {"clips": clips}


def _make_filename(name: str) -> str:
    """Return a portable file name. If `name` had to change, its hash keeps the result unique."""
    filename = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("._")[:_MAX_FILENAME_LENGTH]
    if filename == name:
        return filename
    return f"{filename}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


def _write_wav(path: Path, samples: Floats) -> None:
    with translate_os_errors("create", path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    with write_audio(path, SAMPLE_RATE, overwrite=True) as write_samples:
        write_samples(samples)


def _hash_file(path: Path) -> str:
    """Return the SHA-256 of the file, or "" if it does not exist."""
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""
