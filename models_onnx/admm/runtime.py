"""Runs the packaged ADMM graphs, which solve y = A x + n for the screen's cells x.

The key's matrices are graph inputs, so no graph holds a secret. The iterations are defined in
`models_onnx.training.admm.network`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np
import onnxruntime

from models_onnx.arrays import Floats, Ints
from models_onnx.graphs.streaming import open_session

GRAPH_DIRECTORY = Path(__file__).parent
_PENALTY_ITERATIONS = 30


class DataTerm(Protocol):
    """The eigendecomposition A^T A = V diag(s) V^T of each problem's whitened forward operator.

    `basis` is V, shaped (problems, cells, rank). `eigenvalues` is s, shaped (problems, 1, rank).
    `response` is A V, shaped (problems, measurement size, rank).
    """

    @property
    def response(self) -> Floats: ...

    @property
    def basis(self) -> Floats: ...

    @property
    def eigenvalues(self) -> Floats: ...


@dataclass(frozen=True)
class LatentPrior:
    """A Gaussian prior on each exposure's latent frames, and their signed permutation to cells."""

    # Both are (exposures, cells): the index of the latent value in each cell, and its sign.
    value_indices: Ints
    signs: Floats
    # (exposures, frames, latent size)
    mean: Floats
    # Orthonormal principal axes (latent size, rank), and variances (exposures, frames, rank).
    directions: Floats
    variances: Floats

    def build_graph_inputs(self, eigenvalues: Floats) -> dict[str, Floats | Ints]:
        """Return the prior as the named inputs of latent.onnx."""
        return {
            "cell_of": np.argsort(self.value_indices, axis=1).astype(np.int64),
            "value_of": self.value_indices.astype(np.int64),
            "signs": self.signs.astype(np.float32),
            "mean": self.mean.astype(np.float32),
            "directions": self.directions.astype(np.float32),
            "variances": self.variances.astype(np.float32),
            "penalties": self._compute_balanced_penalties(eigenvalues.ravel().astype(np.float64)),
        }

    def _compute_balanced_penalties(self, eigenvalues: Floats) -> Floats:
        """Return the penalties (rho, tau) of the data step and the prior step.

        They are the fixed point of vector approximate message passing (VAMP), at which each step
        passes on only extrinsic information. With eigenvalues s and prior variances v, averaged
        over all cells:

            tau = 1 / mean(1 / (s + rho)) - rho
            rho = 1 / mean(v / (v tau + 1)) - tau
        """
        exposure_count, cell_count = self.value_indices.shape
        variances = self.variances.reshape(exposure_count, -1).astype(np.float64)
        nullity = cell_count - len(eigenvalues)
        rho = cell_count / variances.sum(axis=1).mean()
        for _ in range(_PENALTY_ITERATIONS):
            tau = cell_count / ((1 / (eigenvalues + rho)).sum() + nullity / rho) - rho
            rho = cell_count / np.median((variances / (variances * tau + 1)).sum(axis=1)) - tau
        return np.array([rho, tau], np.float32)


def solve_admm(
    data_term: DataTerm,
    measurements: Floats,
    prior: LatentPrior | None = None,
    thread_count: int = 0,
) -> tuple[Floats, Floats]:
    """Estimate the cells from `measurements`, shaped (problems, exposures, measurement size).

    Return the cells (problems, exposures, cells) and each exposure's signal-to-residual ratio in
    dB. If `prior` is None, a binary prior is used: each cell is -1 (dark) or 1 (lit). A
    `thread_count` of 0 uses every core.
    """
    inputs = {
        "measurements": measurements,
        "response": data_term.response,
        "basis": data_term.basis,
        "eigenvalues": data_term.eigenvalues,
    }
    if prior is None:
        cells, fit_db = _load_session("levels", thread_count).run(None, inputs)
    else:
        cells, fit_db = _load_session("latent", thread_count).run(
            None, inputs | prior.build_graph_inputs(data_term.eigenvalues)
        )
    return cells, fit_db


def solve_first_iteration(
    data_term: DataTerm, measurements: Floats
) -> tuple[Floats, Callable[[Floats], Floats]]:
    """Return the cells after the first iteration of `solve_admm` with the binary prior.

    Error correction usually recovers the true cells from these. The second result is a function
    from those cells to each exposure's signal-to-residual ratio in dB. Both use one thread.
    """
    inputs = {
        "measurements": measurements,
        "basis": data_term.basis,
        "eigenvalues": data_term.eigenvalues,
    }
    cells, projected = _load_session("first", 1).run(
        None, inputs | {"response": data_term.response}
    )

    def compute_fit_db(true_cells: Floats) -> Floats:
        [fit_db] = _load_session("fit", 1).run(
            None, inputs | {"projected": projected, "cells": true_cells}
        )
        return np.asarray(fit_db)

    return cells, compute_fit_db


@cache
def _load_session(name: str, thread_count: int) -> onnxruntime.InferenceSession:
    return open_session(GRAPH_DIRECTORY / f"{name}.onnx", thread_count)
