"""The LenslessMic paper's min-max normalization of latent frames to screen levels (0 to 255)."""

import math

import numpy as np

from models_onnx.arrays import Floats

MAX_LEVEL = 255


def compute_ranges(latents: Floats) -> Floats:
    """Return the (minimum, maximum) of each row of `latents`, with the shape (frames, 2)."""
    return np.stack([latents.min(axis=1), latents.max(axis=1)], axis=1)


def normalize_latents(latents: Floats, ranges: Floats) -> Floats:
    """Map `latents` (frames, side**2) to levels (frames, side, side), without clipping."""
    minimum, width = _split_ranges(ranges)
    side = math.isqrt(latents.shape[1])
    return np.asarray((latents - minimum) / width * MAX_LEVEL).reshape(-1, side, side)


def restore_latents(levels: Floats, ranges: Floats) -> Floats:
    """Invert `normalize_latents`."""
    minimum, width = _split_ranges(ranges)
    return np.asarray(levels.reshape(len(levels), -1) / MAX_LEVEL * width + minimum)


def _split_ranges(ranges: Floats) -> tuple[Floats, Floats]:
    """Return each frame's minimum and width. As in the dataset, a constant frame has width 1."""
    minimum, maximum = np.asarray(ranges, np.float32).T[..., None]
    return minimum, np.where(maximum == minimum, 1, maximum - minimum)
