"""Exposure timing, and the callable through which calibration captures frames from any rig."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from calibration.signals.patterns import Picture
from models_onnx.arrays import Floats

MAX_EXPOSURE_SECONDS = 0.65


@dataclass(frozen=True)
class Timing:
    """The timing of one display and capture cycle. The field names are stored in keys."""

    exposure_seconds: float
    # The delay from a screen flip to the start of the first sensor row's exposure.
    settle_seconds: float
    # How early the next picture is sent, relative to the end of the last row's exposure. The
    # screen's latency hides this overlap.
    overlap_seconds: float = 0.0

    def get_cycle_seconds(self, overhead_seconds: float) -> float:
        """Return the cycle's duration, given the rig's readout and flip time `overhead_seconds`."""
        return self.exposure_seconds + self.settle_seconds + overhead_seconds - self.overlap_seconds


@dataclass(frozen=True)
class CapturedFrame:
    """A sensor image of one picture.

    `image` has shape (colors, rows, columns), and 1 is full scale.
    """

    image: Floats
    clipped_fraction: float
    # The time from the screen flip to the start of the first row's exposure.
    settled_seconds: float

    def is_valid(self, expected_shape: tuple[int, ...]) -> bool:
        """Check the image's shape and range: a failing camera can send short frames or NaN."""
        return self.image.shape == expected_shape and bool(np.abs(self.image).max() < 2)


# Shows each picture with the given timing, and yields one frame for each.
type ExposeFunction = Callable[[Sequence[Picture], Timing], Iterable[CapturedFrame]]


def capture_images(expose: ExposeFunction, pictures: Sequence[Picture], timing: Timing) -> Floats:
    """Expose `pictures` and return an array of shape (frames, colors, rows, columns)."""
    return np.stack([frame.image for frame in expose(pictures, timing)])
