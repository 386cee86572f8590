"""The public functions that create and verify excerpts. docs/excerpts.md describes them."""

import warnings
from pathlib import Path

from edge.api.arguments import StrPath, check_argument_types
from edge.bundle.crypto import read_signer
from edge.excerpt import create, verify
from edge.excerpt.result import Excerpt
from edge.keys.device_key import DeviceKey
from edge.keys.key import Key


@check_argument_types
def create_excerpt(
    bundle: StrPath,
    key: Key,
    out: StrPath,
    *,
    start: float,
    end: float,
    partial: bool = False,
    overwrite: bool = False,
) -> Excerpt:
    """Write the audio from `start` to `end` seconds to the WAV file `out`, with its proof.

    Without `partial`, a dropout in the span raises `IncompleteError` once the file is written.
    """
    excerpt, messages = create.create_excerpt(
        Path(bundle), DeviceKey.from_key(key), Path(out), float(start), float(end), overwrite
    )
    for message in messages:
        warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent),))
    if not partial:
        excerpt.raise_for_dropouts()
    return excerpt


@check_argument_types
def verify_excerpt(
    path: StrPath, *, signer: StrPath | None = None, partial: bool = False
) -> Excerpt:
    """Return what the excerpt at `path` proves, or raise if it is not authentic.

    `signer` is the path of the device.pub that must have signed it. Without `partial`, a dropout
    raises `IncompleteError`.
    """
    public_key = None if signer is None else read_signer(Path(signer))
    excerpt = verify.verify_excerpt(Path(path), public_key)
    if not partial:
        excerpt.raise_for_dropouts()
    return excerpt
