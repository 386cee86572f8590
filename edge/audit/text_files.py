"""Parsing of user-supplied text files: trial lists and transcripts."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from edge.errors import InputError
from edge.storage.files import translate_os_errors
from models_onnx.arrays import Bools, Floats

_MAX_LINE_LENGTH = 100_000
_LABELS = {"target": 1.0, "nontarget": 0.0}
_FORMAT_HINT = "SCORES has lines `enrol trial score`, and KEY lines `enrol trial target|nontarget`"


def read_lines(path: Path) -> Iterator[str]:
    with translate_os_errors("read", path), path.open(encoding="utf-8-sig") as file:
        try:
            while line := file.readline(_MAX_LINE_LENGTH):
                if len(line) == _MAX_LINE_LENGTH or "\0" in line:
                    raise UnicodeError
                yield line
        except UnicodeError:
            raise InputError(
                f"{path} is not lines of UTF-8 text", hint="save it as UTF-8"
            ) from None


def read_trials(scores_path: Path, key_path: Path) -> tuple[Floats, Bools, int]:
    """Return the score and label of each trial in the key, and the count of unlabeled scores."""
    scores = _read_trial_values(scores_path, float, "a finite score")
    labels = _read_trial_values(
        key_path, lambda column: _LABELS[column.lower()], "target or nontarget"
    )
    if missing := [trial for trial in labels if trial not in scores]:
        raise InputError(
            f"{scores_path} has no score for {len(missing)} of the key's trials, "
            f"such as {missing[0][:80]!r}",
            hint="score every trial, and keep the columns in the same order in both files",
        )
    is_target = np.fromiter(labels.values(), bool, len(labels))
    if is_target.all() or not is_target.any():
        raise InputError(f"{key_path} needs both target and nontarget trials", hint=_FORMAT_HINT)
    return np.array([scores[trial] for trial in labels]), is_target, len(scores) - len(labels)


def _read_trial_values(
    path: Path, parse: Callable[[str], float], expected: str
) -> dict[str, float]:
    values: dict[str, float] = {}
    for line_number, line in enumerate(read_lines(path), 1):
        if line.isspace():
            continue
        columns = line.split()
        candidates = set(_parse_columns(columns[2:], parse))
        if len(candidates) > 1:
            raise InputError(
                f"line {line_number} of {path} has several columns that could be {expected}: "
                f"{line.strip()[:80]!r}",
                hint="keep only one of them",
            )
        value = candidates.pop() if candidates else math.nan
        if not abs(value) < 1e100:
            raise InputError(
                f"line {line_number} of {path} is not two names and {expected}: "
                f"{line.strip()[:80]!r}",
                hint=_FORMAT_HINT,
            )
        if values.setdefault(" ".join(columns[:2]), value) != value:
            raise InputError(
                f"line {line_number} of {path} contradicts an earlier line for the same trial",
                hint="keep one line for each trial",
            )
    return values


def _parse_columns(columns: list[str], parse: Callable[[str], float]) -> Iterator[float]:
    """Yield the columns that `parse` accepts. Others, such as a speaker's sex, are skipped."""
    for column in columns:
        with suppress(KeyError, ValueError):
            yield parse(column)
