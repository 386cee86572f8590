"""Validation and binning of the pairs of shown and captured frames that a key is fitted to."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from calibration.errors import CalibrationError
from calibration.signals.measurement import bin_pixels
from calibration.signals.patterns import Grid
from models_onnx.arrays import Floats

MIN_PAIR_COUNT = 20
MAX_PAIR_COUNT = 500
CELLS_PER_SIDE_RANGE = (4, 64)
_MIN_SENSOR_SIDE = 32
# Bins along the sensor's longer side, about as many as on the recorder.
_TARGET_BIN_COUNT = 126


@dataclass(frozen=True)
class CapturedPairs:
    # Screen levels from 0 to 1, with shape (frames, cell rows, cell columns).
    levels: Floats
    # The height and width of a cell, in pixels of a shown frame.
    cell_pixels: tuple[int, int]
    # Binned captures, with shape (frames, rows, columns).
    images: Floats
    captured_shape: tuple[int, ...]

    @property
    def grid(self) -> Grid:
        return Grid(self.levels.shape[1], self.levels.shape[2], 0, 0, 1, 1)


def bin_frame(frame: Floats) -> Floats:
    """Average `frame` over square bins, to about `_TARGET_BIN_COUNT` along its longer side."""
    bin_size = max(1, int(max(frame.shape) / _TARGET_BIN_COUNT + 0.25))
    return bin_pixels(frame.astype(np.float32, copy=False), bin_size)[:, 0, :, 0]


def load_pairs(shown: Iterable[Floats], captured: Iterable[Floats]) -> CapturedPairs:
    """Validate and return the first `MAX_PAIR_COUNT` pairs. Later frames are only counted."""
    shown, captured = iter(shown), iter(captured)
    shown_frames = list(islice(shown, MAX_PAIR_COUNT))
    shapes_and_images = [
        (frame.shape, bin_frame(frame)) for frame in islice(captured, MAX_PAIR_COUNT)
    ]
    counts = (
        len(shown_frames) + sum(1 for _ in shown),
        len(shapes_and_images) + sum(1 for _ in captured),
    )
    if counts[0] != counts[1]:
        raise CalibrationError(
            f"there are {counts[0]} shown frames but {counts[1]} captured ones",
            hint="give one capture for each shown frame, in the same order",
        )
    if len(shown_frames) < MIN_PAIR_COUNT:
        raise CalibrationError(
            f"{len(shown_frames)} pairs are too few: the fit needs at least {MIN_PAIR_COUNT}",
            hint="give more pairs; a hundred or more work best",
        )
    shape, first_image = shapes_and_images[0]
    for shapes in {size for size, _ in shapes_and_images}, {frame.shape for frame in shown_frames}:
        if len(shapes) > 1:
            raise CalibrationError(
                f"the frames change size: {sorted(shapes)}", hint="give frames of one size"
            )
    if min(first_image.shape) < _MIN_SENSOR_SIDE:
        raise CalibrationError(
            f"captures of {shape[0]}x{shape[1]} pixels are too small or too narrow to fit",
            hint=f"give at least {_MIN_SENSOR_SIDE} pixels a side, with frames on the first axis",
        )
    levels, cell_pixels = _extract_cells(np.array(shown_frames, np.float32))
    return CapturedPairs(
        levels, cell_pixels, np.stack([image for _, image in shapes_and_images]), shape
    )


def _extract_cells(shown: Floats) -> tuple[Floats, tuple[int, int]]:
    """Return one level (0 to 1) per cell of the frames `shown`, and the cell size in pixels."""
    if shown.min() < 0 or shown.max() > 255:
        raise CalibrationError(
            f"the shown frames run from {shown.min():g} to {shown.max():g}",
            hint="give screen levels from 0 to 255, or from 0 to 1",
        )
    if (shown == shown[0]).all():
        raise CalibrationError("every shown frame is the same", hint="show varied frames")
    height, width = _detect_row_repetition(shown), _detect_row_repetition(shown.swapaxes(1, 2))
    cells = shown[:, ::height, ::width]
    min_side, max_side = CELLS_PER_SIDE_RANGE
    if min(cells.shape[1:]) < min_side or cells[0].size > max_side**2:
        raise CalibrationError(
            f"the shown frames have {cells.shape[1]}x{cells.shape[2]} cells, outside the limits "
            f"of {min_side} a side and {max_side}x{max_side} in all",
            hint="give one value for each cell, and check that the two arrays are not swapped",
        )
    return cells / np.float32(255 if cells.max() > 1 else 1), (height, width)


def _detect_row_repetition(frames: Floats) -> int:
    """Return how many times each row is repeated in frames that were enlarged for the screen."""
    changes = np.flatnonzero((frames[:, 1:] != frames[:, :-1]).any(axis=(0, 2))) + 1
    return int(np.gcd.reduce([*changes, frames.shape[1]]))
