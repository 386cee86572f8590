"""Creation of a key, with its metadata, from existing pairs of shown and captured frames."""

import math
from collections.abc import Callable

import numpy as np

from calibration.captures.fit import ITERATION_COUNT, fit_camera
from calibration.captures.pairs import CapturedPairs
from edge.keys.captures import CaptureKey

# The maximum number of times that the fit reports progress.
PROGRESS_STEP_COUNT = ITERATION_COUNT


def fit_capture_key(
    pairs: CapturedPairs, on_step: Callable[[], object] = lambda: None
) -> CaptureKey:
    """Fit a camera to `pairs` and return its key. Call `on_step` after each iteration."""
    camera, explained_fraction = fit_camera(pairs, on_step)
    linear_map = camera.model.geometry.bins_per_pixel
    pixels_per_bin = pairs.captured_shape[0] // pairs.images.shape[1]
    determinant = float(np.linalg.det(linear_map))
    rotation_radians = math.atan2(linear_map[1, 0], linear_map[0, 0])
    # These keyword names are stored in the key and printed by `--json`.
    return CaptureKey.from_camera(
        camera,
        pairs=len(pairs.images),
        grid=f"{pairs.grid.rows}x{pairs.grid.columns}",
        captured="x".join(map(str, pairs.captured_shape)),
        cell_pixels=round(math.sqrt(abs(determinant)) * pixels_per_bin, 2),
        turn_degrees=round(math.degrees(rotation_radians), 1),
        mirrored=determinant < 0,
        unused_share=round(float((camera.sensor.compute_weights(pairs.images) == 0).mean()), 3),
        explained_share=round(explained_fraction, 3),
    )
