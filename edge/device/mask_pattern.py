"""Mask patterns that a researcher supplies for a simulated rig, in place of a random one."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.errors import InputError
from edge.storage.files import read_small_file
from edge.storage.npz import translate_array_errors
from models_onnx.arrays import Bytes
from models_onnx.npz import read_header, read_values

_MAX_FILE_BYTES = 1 << 20
_LEVELS_HINT = "give integer levels from 0 to 255, or booleans or floats from 0 to 1"


def read_mask_pattern(path: Path) -> NDArray[Any]:
    """Return the array in the .npy file at `path`."""
    stream = io.BytesIO(read_small_file(path, _MAX_FILE_BYTES))
    with translate_array_errors(str(path), ".npy"):
        header = read_header(stream, str(path))
        if header.data_bytes > _MAX_FILE_BYTES:
            raise EOFError("it ends early")
        return read_values(stream, header)


def convert_mask_pattern(pattern: NDArray[Any], mask_shape: tuple[int, ...]) -> Bytes:
    """Return `pattern` as levels from 0 to 255 with `mask_shape` (rows, columns, colors).

    `pattern` has that shape, or the LenslessMic dataset's shape (rows * colors, columns), in which
    consecutive rows are the colors of one cell.
    """
    rows, columns, colors = mask_shape
    if pattern.shape == (rows * colors, columns):
        pattern = pattern.reshape(rows, colors, columns).swapaxes(1, 2)
    if pattern.shape != (rows, columns, colors):
        raise InputError(
            f"the mask pattern has the shape {pattern.shape}",
            hint=f"give the shape {(rows, columns, colors)} or {(rows * colors, columns)}",
        )
    if pattern.dtype.kind not in "biuf":
        raise InputError(f"the mask pattern has the type {pattern.dtype}", hint=_LEVELS_HINT)
    levels = pattern.astype(float) * (1 if pattern.dtype.kind in "iu" else 255)
    # A maximum of 1 is an integer pattern of 0 and 1, which would pass almost no light.
    if not (levels.min() >= 0 and 1 < levels.max() <= 255):
        raise InputError(
            f"the mask pattern of type {pattern.dtype} runs from {pattern.min()} to "
            f"{pattern.max()}, which is out of range or opaque",
            hint=_LEVELS_HINT,
        )
    return np.ascontiguousarray(np.rint(levels), np.uint8)
