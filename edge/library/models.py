"""Resolves a speech model's name or directory. An installed model needs no network access."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from edge.errors import ModelError
from edge.storage.paths import is_directory
from models_onnx.graphs.hub import download_snapshot, get_models_directory, stage_installation

DEFAULT_MODEL = "large-v3-turbo"
_MODEL_FILENAME = "model.bin"
# Without tokenizer.json, faster-whisper would download another model's tokenizer.
_REQUIRED_FILENAMES = (_MODEL_FILENAME, "config.json", "tokenizer.json")
# The size of the largest Whisper model with 8-bit weights.
_MAX_MODEL_MEGABYTES = 1600
MODEL_HINT = (
    "check the network, or give --model a name such as small or openai/whisper-base, or the "
    "directory of a Whisper model in the CTranslate2 or Transformers format"
)


def resolve_model_directory(model: str, report_status: Callable[[str], None]) -> Path:
    """Return a CTranslate2 model directory, downloading and converting `model` on first use.

    `model` is a directory, a faster-whisper model name or a Hugging Face repository.
    """
    if is_directory(Path(model)):
        return _resolve_local_model(Path(model), report_status)
    if model.startswith((".", "/", "~")):
        raise ModelError(f"the model directory {model} does not exist", hint="check --model")

    from faster_whisper import download_model

    converted_directory = _get_converted_directory(model)
    if _has_model_files(converted_directory):
        return converted_directory
    with suppress(OSError, ValueError):
        if _has_model_files(directory := Path(download_model(model, local_files_only=True))):
            return directory
    report_status(f"Downloading the model {model}. This happens once.")
    try:
        directory = Path(download_model(model))
    except Exception as error:  # The exception types depend on the huggingface_hub release.
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"cannot download the model {model}: {cause}", hint=MODEL_HINT) from error
    if _has_model_files(directory):
        return directory

    from edge.library.conversion import CHECKPOINT_FILENAMES

    checkpoint_directory = download_snapshot(model, CHECKPOINT_FILENAMES, MODEL_HINT)
    return _install_checkpoint(checkpoint_directory, converted_directory, report_status)


def _resolve_local_model(directory: Path, report_status: Callable[[str], None]) -> Path:
    if _has_model_files(directory):
        return directory

    from edge.library.conversion import CHECKPOINT_FILENAMES, WEIGHTS_FILENAME

    if not all((directory / filename).is_file() for filename in CHECKPOINT_FILENAMES):
        raise ModelError(
            f"{directory} is not a Whisper model: it needs either {', '.join(_REQUIRED_FILENAMES)}"
            f"; or {', '.join(CHECKPOINT_FILENAMES)}",
            hint="check --model",
        )
    # Replacing the weights invalidates the earlier conversion.
    status = (directory / WEIGHTS_FILENAME).stat()
    target = _get_converted_directory(
        f"{status.st_size}:{status.st_mtime_ns}:{directory.resolve()}"
    )
    if _has_model_files(target):
        return target
    return _install_checkpoint(directory, target, report_status)


def _install_checkpoint(source: Path, target: Path, report_status: Callable[[str], None]) -> Path:
    from safetensors import SafetensorError

    from edge.library.conversion import convert_checkpoint

    report_status(f"Converting the model into {target}. This happens once.")
    with stage_installation(target / _MODEL_FILENAME, _MAX_MODEL_MEGABYTES) as staging_directory:
        try:
            convert_checkpoint(source, staging_directory)
        except (KeyError, TypeError, ValueError, SafetensorError) as error:
            raise ModelError(
                f"cannot convert the model in {source}: {error!r}",
                hint="convert it with ct2-transformers-converter, and give --model the result",
            ) from error
    return target


def _get_converted_directory(source_id: str) -> Path:
    digest = hashlib.sha256(source_id.encode(errors="replace")).hexdigest()[:16]
    return get_models_directory() / "whisper" / digest


def _has_model_files(directory: Path) -> bool:
    return all((directory / filename).is_file() for filename in _REQUIRED_FILENAMES)
