"""Discovery and loading of the codecs on this machine."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from models_onnx import checksums
from models_onnx.codecs import description
from models_onnx.codecs.description import (
    DESCRIPTION_FILENAME,
    PUBLISHED_CODECS,
    CodecInfo,
    read_info,
)
from models_onnx.codecs.integrity import verify_codec_directory, write_codec_manifest
from models_onnx.errors import ModelError
from models_onnx.graphs.hub import get_models_directory

if TYPE_CHECKING:
    from models_onnx.codecs.runtime import Codec

DAC = description.DAC
LITE, LITE_2 = BUILT_IN_CODECS = "lite", "lite-2"


def get_codec_directories() -> dict[str, Path]:
    """Return the directory of every known codec by name, whether or not it is installed.

    Callers look a name up here, so an untrusted name never becomes part of a path.
    """
    directories = {name: checksums.PACKAGE_DIRECTORY / "codecs" / name for name in BUILT_IN_CODECS}
    directories |= {name: get_models_directory() / name for name in PUBLISHED_CODECS}
    with suppress(OSError):
        for directory in sorted(get_models_directory().iterdir()):
            if directory.is_dir() and directory.name.isprintable():
                directories.setdefault(directory.name, directory)
    return directories


def is_installed(name: str) -> bool:
    return (get_codec_directories()[name] / DESCRIPTION_FILENAME).exists()


def require_installed(name: str, revision: str = "") -> None:
    """Raise ModelError, with the command that gets `revision`, if a published codec is missing."""
    if name in PUBLISHED_CODECS and not is_installed(name):
        raise ModelError(
            f"the codec {name} is not installed", hint=format_install_hint(name, revision)
        )


def format_install_hint(name: str, revision: str) -> str:
    """Return how to get the weights of a recording. `revision` is empty if it is unknown."""
    if name in PUBLISHED_CODECS:
        command = f"lmic-edge models fetch {name}" + (f" --revision {revision}" if revision else "")
        if not is_installed(name):
            return f"run `{command}`"
        if revision:
            return (
                f"run `{command} --force`; to keep the installed weights for other bundles, "
                "first set LMIC_MODELS to another directory"
            )
    return "install the codec that the recorder had"


def list_installed_codecs() -> dict[str, CodecInfo | ModelError]:
    """Verify each installed codec's files, and return its description or its error by name."""
    codecs: dict[str, CodecInfo | ModelError] = {}
    for name, directory in get_codec_directories().items():
        try:
            if name in BUILT_IN_CODECS or (directory / DESCRIPTION_FILENAME).exists():
                info = read_info(directory)
                verify_codec_directory(directory, info)
                codecs[name] = info
        except ModelError as error:
            codecs[name] = error
    return codecs


def get_default_codec_name() -> str:
    return DAC if is_installed(DAC) else LITE_2


def load_codec(name: str, thread_count: int = 0) -> "Codec":
    """Return the codec `name` at its highest bit rate. Its files are verified when first used.

    With a `thread_count` of 0, a built-in codec uses one core, and other codecs use all cores.
    """
    from models_onnx.codecs.runtime import Codec

    directory = get_codec_directories().get(name)
    if directory is None:
        raise ModelError(
            f"there is no codec named {name[:40]!r}",
            hint=f"choose from {', '.join(list_installed_codecs())}, "
            f"or put its directory in {get_models_directory()}",
        )
    require_installed(name)
    return Codec(directory, thread_count or int(name in BUILT_IN_CODECS))


def load_verified_codec(name: str | None) -> "Codec":
    """Return the codec `name`, or the default codec, after checking that its output can be decoded.

    All its files, and the ADMM graphs, are verified against their known hashes. A custom codec, or
    one without known hashes, must also pass a self-test, after which its hashes are recorded.
    """
    from models_onnx.codecs.validation import check_roundtrip, validate_codec

    codec = load_codec(name or get_default_codec_name())
    directory = get_codec_directories()[codec.info.name]
    has_known_hashes = verify_codec_directory(directory, codec.info)
    if codec.info.name not in (*BUILT_IN_CODECS, *PUBLISHED_CODECS):
        validate_codec(codec)
    elif not has_known_hashes:
        check_roundtrip(codec)
    if not has_known_hashes:
        with suppress(OSError):  # A codec in a read-only directory is tested on every use.
            write_codec_manifest(directory, codec.info)
    admm_directory = checksums.PACKAGE_DIRECTORY / "admm"
    for filename in checksums.get_pinned_hashes(admm_directory):
        checksums.verify_packaged_file(admm_directory / filename)
    return codec
