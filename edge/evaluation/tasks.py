"""The units of work of an evaluation. Each is cached once it is scored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from edge.errors import InputError
from edge.evaluation.scoring import Reconstruction, Scorer

# The experiments. `CODEC` is the control, which scores the codec alone.
METHODS, CODEC, PSF_SWEEP, AUTHENTICATION = "methods", "codec", "psf-sweep", "authentication"


class NotApplicableError(InputError):
    """A task cannot run on these inputs. The evaluation reports the reason, and continues."""


@dataclass(frozen=True)
class RowLabel:
    """Identifies a row of the results. Several tasks may contribute clips to one row."""

    experiment: str
    # A capture set of a dataset, or the simulated rig.
    source: str
    method: str
    # G, for G x G frames in each exposure. A grouping that is not square is "ROWSxCOLUMNS".
    group: int | str


@dataclass(frozen=True)
class Task:
    label: RowLabel
    # The utterance, if the task covers only one.
    clip_name: str
    # Identifies all inputs, apart from the label and the scorer, that determine the results.
    fingerprint: str
    scorer: Scorer
    reconstruct_clips: Callable[[], Sequence[Reconstruction]]


@dataclass
class Plan:
    """The tasks of an evaluation, and the sentences that qualify their results."""

    is_simulated: bool
    tasks: list[Task] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
