"""Downloads published models from Hugging Face, and installs their graphs."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from models_onnx.errors import ModelError


def get_models_directory() -> Path:
    """Return the directory of installed models: $LMIC_MODELS, or the user's data directory."""
    configured = os.environ.get("LMIC_MODELS")
    return Path(configured) if configured else platformdirs.user_data_path("lmic-edge") / "models"


def download_snapshot(
    repository: str, filenames: Sequence[str], hint: str, revision: str | None = None
) -> Path:
    """Download `filenames` from one commit, and return their directory in Hugging Face's cache.

    `revision` is a commit, tag or branch. By default it is the latest commit.
    """
    from huggingface_hub import hf_hub_download

    try:
        # The directory's name is the commit hash.
        snapshot = Path(hf_hub_download(repository, filenames[0], revision=revision)).parent
        for filename in filenames[1:]:
            hf_hub_download(repository, filename, revision=snapshot.name)
    except Exception as error:  # The exception types depend on the huggingface_hub release.
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"cannot download {repository}: {cause}", hint=hint) from error
    return snapshot


@contextmanager
def stage_installation(marker_path: Path, required_megabytes: int) -> Iterator[Path]:
    """Yield a staging directory, whose files move next to `marker_path` if the block succeeds.

    That file marks the model as installed, so it is removed first and moved last.
    """
    target_directory = marker_path.parent
    try:
        target_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".building-", dir=target_directory
        ) as staging_directory:
            yield Path(staging_directory)
            marker_path.unlink(missing_ok=True)
            for file in sorted(
                Path(staging_directory).iterdir(), key=lambda file: file.name == marker_path.name
            ):
                file.replace(target_directory / file.name)
    except OSError as error:
        raise ModelError(
            f"cannot install into {target_directory}: {error}",
            hint=f"it needs {required_megabytes} MB; set LMIC_MODELS to use another directory",
        ) from error
