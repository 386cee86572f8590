"""The reconstruction methods that an evaluation compares."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edge.errors import InputError
from edge.evaluation.solvers import Solver, UserSolver, solve_classical_admm
from edge.evaluation.tasks import NotApplicableError
from models_onnx.learned.runtime import DecoderInfo, LearnedDecoder

ADMM_100, UNROLLED, NO_PRIOR, NO_PSF = DEFAULT_METHOD_NAMES = (
    "admm-100",
    "unrolled",
    "unrolled-no-prior",
    "nopsf",
)
LEARNED = "learned"


@dataclass(frozen=True)
class Method:
    """A method. One with a `solver` needs only the measurements and the forward operator."""

    name: str
    solver: Solver | None = None
    # The models of `learned`. Each serves one problem.
    decoders: Sequence[LearnedDecoder] = ()
    # A hash of the user's files that determine the results.
    fingerprint: str = ""

    def select_decoder(self, problem: DecoderInfo) -> LearnedDecoder:
        for decoder in self.decoders:
            if decoder.info == problem:
                return decoder
        raise NotApplicableError(
            f"no --model was trained for {problem.describe_problem()}",
            hint="create one with `lmic-edge train`",
        )


def load_methods(names: Sequence[str], model_paths: Sequence[Path]) -> list[Method]:
    """Return the methods in `names`, or the default ones. Any `model_paths` add `learned`."""
    names = [*(names or DEFAULT_METHOD_NAMES), *([LEARNED] if model_paths else [])]
    return [_load_method(name, model_paths) for name in dict.fromkeys(names)]


def _load_method(name: str, model_paths: Sequence[Path]) -> Method:
    if name == LEARNED:
        return _load_learned_method(model_paths)
    if ":" in name:
        solver = UserSolver.from_name(name)
        return Method(name, solver, fingerprint=solver.source_sha256)
    if name not in DEFAULT_METHOD_NAMES:
        raise InputError(
            f"there is no method named {name!r}",
            hint=f"use {', '.join(DEFAULT_METHOD_NAMES)}, {LEARNED} or module:function",
        )
    return Method(name, solve_classical_admm if name == ADMM_100 else None)


def _load_learned_method(model_paths: Sequence[Path]) -> Method:
    if not model_paths:
        raise InputError(
            f"the method {LEARNED} needs a model",
            hint="create one with `lmic-edge train`, and give it to --model",
        )
    decoders = [LearnedDecoder(path) for path in model_paths]
    if len({decoder.info for decoder in decoders}) < len(decoders):
        raise InputError(
            f"two of the models {', '.join(map(str, model_paths))} serve the same problem",
            hint="compare them in separate runs",
        )
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in model_paths))
    return Method(LEARNED, decoders=decoders, fingerprint=digest.hexdigest())
