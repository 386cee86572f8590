"""Generation of the secret mask pattern."""

import secrets

import numpy as np

from models_onnx.arrays import Bytes

# Binary cells give the PSF more contrast than gray ones. Opening fewer than this fraction gains
# nothing, because leakage and ambient light then dominate the noise.
OPEN_FRACTION = 0.25


def generate_mask(shape: tuple[int, ...], rng: np.random.Generator | None = None) -> Bytes:
    """Return levels of `shape` (rows, columns, colors), with equally many open in each color.

    The pattern comes from the operating system's secure random source, unless a simulation passes
    `rng`.
    """
    cell_count = shape[0] * shape[1]
    mask = np.zeros((cell_count, shape[2]), np.uint8)
    open_count = round(cell_count * OPEN_FRACTION)
    for color in range(shape[2]):
        if rng is None:
            mask[secrets.SystemRandom().sample(range(cell_count), open_count), color] = 255
        else:
            mask[rng.permutation(cell_count)[:open_count], color] = 255
    return mask.reshape(shape)
