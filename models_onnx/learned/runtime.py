"""Runs a learned decoder: an unrolled ADMM with a trained pre-processor and post-processor.

A model is one ONNX file. Its graph takes the inputs of the packaged latent.onnx, and so holds no
key. The iterations are defined in `models_onnx.training.learned.network`.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from onnx import numpy_helper

from models_onnx.admm.runtime import DataTerm, LatentPrior
from models_onnx.arrays import Floats, Ints
from models_onnx.errors import ModelError
from models_onnx.graphs.streaming import open_session

# The metadata entry that holds a `DecoderInfo` as JSON.
INFO_METADATA_KEY = "lmic_edge.learned.1"
# The initializers that hold the mean and the covariance factor of a model for captures.
PRIOR_INITIALIZER_NAMES = ("frame_prior.mean", "frame_prior.covariance_factor")
_TRAIN_HINT = "create a model with `lmic-edge train`"


@dataclass(frozen=True)
class DecoderInfo:
    """The problem that a model was trained for. The field names are stored in the model."""

    # "rig" is the scrambled analog link of a recorder, and "captures" is any other camera.
    target: Literal["rig", "captures"]
    # The name of the codec of a rig's frames. It is empty for captures.
    codec: str
    frames_per_exposure: int
    frame_size: int

    def describe_problem(self) -> str:
        if self.target == "captures":
            return f"captures of {self.frame_size} cells"
        return f"analog exposures of {self.frames_per_exposure} {self.codec} frames"


class LearnedDecoder:
    """The model at `path`. `initializers` holds its parameters by name."""

    def __init__(self, path: Path) -> None:
        if path.suffix != ".onnx":
            raise ModelError(f"{path} is not an .onnx file", hint=_TRAIN_HINT)
        self.path = path
        self._session = open_session(path, 0, _TRAIN_HINT)
        try:
            metadata = self._session.get_modelmeta().custom_metadata_map
            self.info = DecoderInfo(**json.loads(metadata[INFO_METADATA_KEY]))
        except (KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"{path} is not a learned decoder: it has no valid `{INFO_METADATA_KEY}` metadata",
                hint=_TRAIN_HINT,
            ) from error
        graph = onnx.load(path, "protobuf", load_external_data=False).graph
        self.initializers: dict[str, Floats] = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer
        }

    def require_problem(self, expected: DecoderInfo) -> None:
        """Raise `ModelError` unless the model was trained for the problem `expected`."""
        if self.info != expected:
            raise ModelError(
                f"{self.path} was trained for {self.info.describe_problem()}, not for "
                f"{expected.describe_problem()}",
                hint=_TRAIN_HINT,
            )

    def get_frame_prior(self, cell_count: int) -> tuple[Floats, Floats]:
        """Return the training frames' mean (cells) and covariance factor (cells, rank)."""
        self.require_problem(DecoderInfo("captures", "", 1, cell_count))
        mean, covariance_factor = (self.initializers[name] for name in PRIOR_INITIALIZER_NAMES)
        return mean, covariance_factor

    def solve(
        self,
        data_term: DataTerm,
        measurements: Floats,
        prior: LatentPrior,
        initial_cells: Floats | None = None,
    ) -> tuple[Floats, Floats]:
        """Estimate the cells of one problem, with the arguments and results of `solve_admm`.

        The iterations start at `initial_cells` (exposures, cells), or else at the prior's mean.
        """
        _, frame_count, frame_size = prior.mean.shape
        if (frame_count, frame_size) != (self.info.frames_per_exposure, self.info.frame_size):
            raise ModelError(
                f"{self.path} was trained for {self.info.describe_problem()}, but each exposure "
                f"has {frame_count} frames of {frame_size} values",
                hint=_TRAIN_HINT,
            )
        inputs = build_graph_inputs(data_term, measurements, prior, initial_cells)
        cells, fit_db = self._session.run(None, inputs)
        return cells, fit_db


def build_graph_inputs(
    data_term: DataTerm, measurements: Floats, prior: LatentPrior, initial_cells: Floats | None
) -> dict[str, Floats | Ints]:
    """Return the graph's named inputs, for the arguments of `LearnedDecoder.solve`."""
    if initial_cells is None:
        mean = prior.mean.reshape(prior.signs.shape)
        initial_cells = prior.signs * np.take_along_axis(mean, prior.value_indices, axis=1)
    return {
        "measurements": measurements,
        "response": data_term.response,
        "basis": data_term.basis,
        "eigenvalues": data_term.eigenvalues,
        **prior.build_graph_inputs(data_term.eigenvalues),
        "initial_cells": initial_cells.astype(np.float32),
    }
