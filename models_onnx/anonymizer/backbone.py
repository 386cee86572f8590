"""Installs and runs Whisper's encoder, whose states give the soft units and speaker embedding."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from models_onnx import checksums
from models_onnx.anonymizer import whisper
from models_onnx.arrays import Floats
from models_onnx.errors import ModelError
from models_onnx.graphs import hub
from models_onnx.graphs.streaming import open_session

MODEL_NAME = "whisper-base"
REPOSITORY = "openai/whisper-base"
WEIGHTS_FILENAME = "model.safetensors"
# The hash of the encoder's float16 tensors, sorted by name. The packaged networks were trained on
# these weights and work with no others.
_ENCODER_SHA256 = "063d1ede86ffd383258859e1c8500a0bac1267d74db1080beb1f00a53801f0f1"
_SOURCE_HINT = (
    f"put {WEIGHTS_FILENAME} from https://huggingface.co/{REPOSITORY} in a directory, "
    f"then run `lmic-edge models fetch {MODEL_NAME} --from DIRECTORY`"
)
_TARGET_RMS, _MAX_GAIN = 0.05, 100


def get_graph_path() -> Path:
    return hub.get_models_directory() / MODEL_NAME / "encoder.onnx"


def install_if_missing(notify: Callable[[str], None] = lambda _: None) -> None:
    """Download and install the model if it is absent, passing a progress message to `notify`."""
    if not get_graph_path().exists():
        notify(f"fetching {REPOSITORY} from Hugging Face (290 MB, only this once)")
        install_backbone()


def install_backbone(source: Path | None = None) -> None:
    """Build the graph from the weights in the directory `source`, or else from Hugging Face."""
    weights = _read_weights(
        (source or hub.download_snapshot(REPOSITORY, [WEIGHTS_FILENAME], _SOURCE_HINT))
        / WEIGHTS_FILENAME
    )
    with hub.stage_installation(get_graph_path(), required_megabytes=45) as staging_directory:
        whisper.save_encoder(staging_directory / get_graph_path().name, weights.__getitem__)
        checksums.write_manifest(staging_directory, [get_graph_path().name])


def _read_weights(weights_path: Path) -> dict[str, Floats]:
    """Read the encoder's tensors from a safetensors file as float16, and verify their hash."""
    prefix = "model.encoder."
    try:
        tensors: Any = safe_open(weights_path, "numpy")
        names = sorted(name for name in tensors.offset_keys() if name.startswith(prefix))
        weights = {n.removeprefix(prefix): tensors.get_tensor(n).astype("<f2") for n in names}
    except (OSError, SafetensorError, TypeError) as error:
        raise ModelError(f"cannot read {weights_path}: {error}", hint=_SOURCE_HINT) from error
    if hashlib.sha256(b"".join(weights.values())).hexdigest() != _ENCODER_SHA256:
        raise ModelError(f"{weights_path} is not the weights of {REPOSITORY}", hint=_SOURCE_HINT)
    return weights


def normalize_level(samples: Floats) -> Floats:
    """Scale `samples` to the RMS level of the training data. Zero samples are not counted."""
    nonzero_count = int(np.count_nonzero(samples))
    rms = float(np.sqrt(np.square(samples).sum() / max(nonzero_count, 1)))
    return np.asarray(samples * (_TARGET_RMS / max(rms, _TARGET_RMS / _MAX_GAIN)), np.float32)


class Backbone:
    """Whisper's encoder. A `thread_count` of 0 uses every core."""

    def __init__(self, thread_count: int) -> None:
        graph_path, hint = get_graph_path(), f"run `lmic-edge models fetch {MODEL_NAME} --force`"
        expected_sha256 = checksums.read_manifest(graph_path.parent).get(graph_path.name)
        checksums.verify_file(graph_path, expected_sha256, hint)
        self._session = open_session(graph_path, thread_count, hint)

    def compute_states(self, window: Floats) -> tuple[Floats, Floats]:
        """Return the speaker states and the content states, each shaped (frames, features)."""
        [states] = self._session.run(None, {"input": window})
        speaker_size = len(whisper.SPEAKER_LAYERS) * whisper.HIDDEN_SIZE
        return states[:, :speaker_size], states[:, speaker_size:]
