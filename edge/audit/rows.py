"""The rows of an audit report: the conditions to score, and their results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from models_onnx.arrays import Floats

# A scored condition, with the keys that `audit run --json` prints.
type Row = dict[str, Any]

ORIGINAL, PLAYBACK, FILM = "original", "authorised playback", "film of the screen"


@dataclass(frozen=True)
class Condition:
    """One way of processing the corpus, such as an attack. Its audio is computed on demand."""

    # "exact", "analog G=1" and so on; empty for a row that belongs to no mode.
    mode: str
    name: str
    # "control", "anonymised", or the configuration under attack: "default" or "unscrambled".
    role: str
    # Returns the processed audio of each trial clip.
    render_trials: Callable[[], Sequence[Floats]]
    # Returns the processed audio of each corpus clip, or None to enroll the originals.
    render_enrollment: Callable[[], Sequence[Floats] | None] = lambda: None
