"""Checks a codec directory's files against their known hashes.

- A built-in codec has pinned hashes.
- A fetched codec has a manifest, written at installation.
- A custom codec, or one fetched by release 0.2, gets a manifest when it first passes its self-test.
  A custom codec's manifest applies only while `weights_sha256` is unchanged, which distinguishes
  new weights from corruption.
"""

import json
from dataclasses import asdict
from pathlib import Path

from models_onnx import checksums
from models_onnx.codecs.description import (
    DESCRIPTION_FILENAME,
    PUBLISHED_CODECS,
    REINSTALL_HINT,
    CodecInfo,
)
from models_onnx.errors import ModelError

DATA_FILENAMES = ("encoder.onnx", "quantizer.onnx", "decoder.onnx", "latents.npz")


def write_codec_manifest(directory: Path, info: CodecInfo) -> None:
    """Record the present files of `directory` as the correct ones for the codec `info`."""
    metadata = {"name": info.name, "identity": _format_identity(info)}
    checksums.write_manifest(directory, (DESCRIPTION_FILENAME, *DATA_FILENAMES), metadata)


def verify_codec_file(directory: Path, filename: str) -> None:
    """Check one file before it is loaded.

    A custom codec's manifest is not consulted, because each bundle stores the hashes of the files
    that play it, and those may be older than the manifest.
    """
    path = directory / filename
    checksums.verify_packaged_file(path, REINSTALL_HINT)
    if directory.name in PUBLISHED_CODECS:
        expected_sha256 = checksums.read_manifest(directory).get(filename)
        checksums.verify_file(path, expected_sha256, _format_hint(directory))


def verify_codec_directory(directory: Path, info: CodecInfo) -> bool:
    """Check every file that has a known hash. Return whether all the files have one."""
    if pinned_hashes := checksums.get_pinned_hashes(directory):
        for filename in pinned_hashes:
            verify_codec_file(directory, filename)
        return True
    manifest, hint = checksums.read_manifest(directory), _format_hint(directory)
    if manifest.get("name") != info.name:  # The manifest is absent, or was copied from elsewhere.
        manifest = {}
    elif manifest.get("identity") != _format_identity(info):
        if info.name in PUBLISHED_CODECS:
            raise ModelError(
                f"{directory / DESCRIPTION_FILENAME} is damaged or was changed", hint=hint
            )
        manifest = {}
    filenames = [name for name in DATA_FILENAMES if name in manifest or (directory / name).exists()]
    for filename in filenames:
        checksums.verify_file(directory / filename, manifest.get(filename), hint)
    return bool(manifest) and all(filename in manifest for filename in filenames)


def _format_identity(info: CodecInfo) -> str:
    """Return the part of codec.toml that a manifest is bound to: all of it for a fetched codec."""
    return json.dumps(asdict(info)) if info.name in PUBLISHED_CODECS else info.weights_sha256


def _format_hint(directory: Path) -> str:
    if directory.name in PUBLISHED_CODECS:
        return f"run `lmic-edge models fetch {directory.name} --force`"
    return (
        "restore the file from a good copy; if you changed it on purpose, change weights_sha256 "
        f"in {DESCRIPTION_FILENAME} or delete {directory / checksums.MANIFEST_FILENAME}"
    )
