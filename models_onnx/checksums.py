"""Size limits and SHA-256 checks for model files.

The hashes of the files in this package are pinned below. Any other model directory records its
hashes in a manifest, checksums.json. Both detect corruption; neither stops an attacker who can
write to the directory.
"""

import hashlib
import json
import os
import stat
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from models_onnx.errors import ModelError

PACKAGE_DIRECTORY = Path(__file__).parent
MANIFEST_FILENAME = "checksums.json"
# By file suffix. A protocol buffer, and so an ONNX file, cannot exceed 2 GiB.
MAX_FILE_BYTES = {".onnx": 2 << 30, ".npz": 64 << 20, ".toml": 16 << 10, ".json": 1 << 20}
# By directory, relative to PACKAGE_DIRECTORY, and then by filename.
PINNED_SHA256 = {
    "admm": {
        "first.onnx": "690e3f00637d82961dcc76e9329b2e491d9d85bb91266471e9008d953ff38098",
        "fit.onnx": "7857436e9b4bc82c7c7d0f4d9e103487d545dec3a3a4c2a0fada99755c7ad84e",
        "latent.onnx": "6351ca5ca5479372787ebbf0e290401f5bc95795508cc8782ba984fc2584f357",
        "levels.onnx": "770552caa4aae2938b344332a974da55634af95d2ac7bbde1adf57d48f9d3b9d",
    },
    "anonymizer/weights": {
        "synthesiser.onnx": "707b90a400d5b0eb4fc35bbf20a2e5f4773e1febde29958c11ecf6c4d9b5c265",
        "voices.npz": "75badc13ec7fdf53dd8d3d0a27e17c846cb517fff6e295e5dd7b0b759ff98344",
    },
    "codecs/lite": {
        "codec.toml": "4731ab3f635631fcb422b680a1171a59230d5b38d68ce344f1fb2b78b03f6459",
        "decoder.onnx": "9f287aee0c886fe6044cff044fecb22d602fa8d4d01bf55c4849f397aeb945a7",
        "encoder.onnx": "4f20be5f439a413de84a594f813d6edb7d3bdc6265ad807ff6b90046e5b72f42",
        "latents.npz": "b4dad4eceec4112a90c365bf5edc6c62851601f59807fae048512c0b0a6aa6dc",
        "quantizer.onnx": "3f6b58f91516ebd6686bf27a8a3c0a7207bdbe51499f2593a560164bde2e8f69",
    },
    "codecs/lite-2": {
        "codec.toml": "e71867399f5f7d747d15743662d07dcfa3c4d97b1b38465cd50fecc68512e1cf",
        "decoder.onnx": "9d4b3b02add1a2bc35608468a73be1790a5589daeb081871dc1a0fea72af17d6",
        "encoder.onnx": "dcbcf486e434fe8854153dd769a0010b34fd2927ca059cc5dc2b74923765d3fd",
        "latents.npz": "2db58519d7030018258bf7adef3dd5f0ede7f37007e9a035e37472b682759f46",
        "quantizer.onnx": "9f1cd7c154bb61e55876442c0915e6fb72a70547a815d2f3a23154b9b2112e27",
    },
}


def check_file_size(path: Path, hint: str) -> os.stat_result:
    """Return the status of `path`, which must be a regular file within `MAX_FILE_BYTES`."""
    try:
        status = path.stat()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}", hint=hint) from error
    if not stat.S_ISREG(status.st_mode):  # Reading a pipe or a device could block forever.
        raise ModelError(f"cannot read {path}: it is not a regular file", hint=hint)
    if status.st_size > (max_bytes := MAX_FILE_BYTES[path.suffix]):
        raise ModelError(
            f"{path} has {status.st_size:,} bytes, over the limit of {max_bytes:,}", hint=hint
        )
    return status


def compute_sha256(path: Path, hint: str) -> str:
    """Return the hex digest of `path`. A process reads an unchanged file only once."""
    status = check_file_size(path, hint)
    try:
        return _hash_file(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}", hint=hint) from error


@cache
def _hash_file(path: Path, file_version: tuple[int, ...]) -> str:
    """Hash `path`. `file_version` serves only as part of the cache key."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify_file(path: Path, expected_sha256: str | None, hint: str) -> None:
    """Raise ModelError unless `path` has that hash. With None, check only its type and size."""
    if expected_sha256 is None:
        check_file_size(path, hint)
    elif (actual_sha256 := compute_sha256(path, hint)) != expected_sha256:
        raise ModelError(
            f"{path} is damaged or was changed: its SHA-256 begins {actual_sha256[:12]}, "
            f"not {expected_sha256[:12]}",
            hint=hint,
        )


def get_pinned_hashes(directory: Path) -> dict[str, str]:
    """Return the pinned hashes by filename, or none if `directory` is not in this package."""
    by_directory = {PACKAGE_DIRECTORY / name: hashes for name, hashes in PINNED_SHA256.items()}
    return by_directory.get(directory, {})


def verify_packaged_file(path: Path, hint: str = "reinstall lmic-edge") -> None:
    """Check the size of `path` and, if it is a file of this package, its hash.

    The export commands may overwrite packaged models. They write a manifest, and its hashes are
    accepted in addition to the pinned ones.
    """
    expected_sha256 = get_pinned_hashes(path.parent).get(path.name)
    if expected_sha256 and compute_sha256(path, hint) != expected_sha256:
        expected_sha256 = read_manifest(path.parent).get(path.name, expected_sha256)
    verify_file(path, expected_sha256, hint)


def read_manifest(directory: Path) -> dict[str, str]:
    """Return the entries of the manifest. An unreadable manifest counts as an absent one."""
    path = directory / MANIFEST_FILENAME
    try:
        check_file_size(path, hint="delete it")
        return {key: str(value) for key, value in dict(json.loads(path.read_bytes())).items()}
    except (ModelError, OSError, ValueError, TypeError, RecursionError):
        return {}


def write_manifest(
    directory: Path, filenames: Iterable[str], metadata: Mapping[str, str] | None = None
) -> None:
    """Record `metadata`, and the hash of each of `filenames` that exists in `directory`."""
    hashes = {
        filename: compute_sha256(directory / filename, hint="replace that file")
        for filename in filenames
        if (directory / filename).exists()
    }
    entries = {**(metadata or {}), **hashes}
    (directory / MANIFEST_FILENAME).write_text(json.dumps(entries, indent=2) + "\n")
