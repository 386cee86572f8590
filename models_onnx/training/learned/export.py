"""Conversion between a `LearnedAdmm` and its ONNX file."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import onnx
import torch
from onnx import numpy_helper

from models_onnx.arrays import Floats
from models_onnx.errors import ModelError
from models_onnx.learned.runtime import (
    INFO_METADATA_KEY,
    PRIOR_INITIALIZER_NAMES,
    DecoderInfo,
    LearnedDecoder,
)
from models_onnx.training.admm.train import export_graph
from models_onnx.training.learned.network import LearnedAdmm, PriorTensors


def export_decoder(
    network: LearnedAdmm, info: DecoderInfo, frame_prior: Sequence[Floats] = ()
) -> bytes:
    """Return the ONNX file. For captures, `frame_prior` is the mean and the covariance factor."""
    frame_shape = info.frames_per_exposure, info.frame_size
    cell_count = info.frames_per_exposure * info.frame_size
    indices, cells = torch.arange(cell_count)[None], torch.ones(1, cell_count)
    frames = cells.view(1, *frame_shape)
    prior = PriorTensors(
        indices, indices, cells, frames, torch.eye(info.frame_size), frames, torch.ones(2)
    )
    example = {
        "measurements": torch.ones(1, 1, 3),
        "response": torch.ones(1, 3, 2),
        "basis": torch.ones(1, cell_count, 2),
        "eigenvalues": torch.ones(1, 1, 2),
        **prior._asdict(),
        "initial_cells": cells,
    }
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "decoder.onnx"
        # Cloning keeps the tracer from merging inputs that are the same tensor.
        inputs = {name: tensor.clone() for name, tensor in example.items()}
        export_graph(network, inputs, ["cells", "fit_db"], path)
        model = onnx.load(path)
    model.graph.initializer.extend(
        map(numpy_helper.from_array, frame_prior, PRIOR_INITIALIZER_NAMES)
    )
    onnx.helper.set_model_props(model, {INFO_METADATA_KEY: json.dumps(asdict(info))})
    return bytes(model.SerializeToString())


def load_parameters(network: LearnedAdmm, decoder: LearnedDecoder) -> None:
    """Copy the parameters of `decoder` into `network`."""
    try:
        network.load_state_dict(
            {name: torch.tensor(decoder.initializers[name]) for name in network.state_dict()}
        )
    except (KeyError, RuntimeError) as error:
        raise ModelError(
            f"the parameters in {decoder.path} do not fit this version's network",
            hint="train a new model, without --init",
        ) from error
