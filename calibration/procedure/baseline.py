"""The reference for exposure validation: a sketch, and its residuals on the undisturbed rig."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from calibration.optics.sketch import Sketch
from calibration.signals.patterns import Picture
from calibration.signals.settings import LinkSettings
from models_onnx.arrays import Floats
from models_onnx.npz import Arrays

# Pictures on one grid, and their measurements.
type MeasuredPatterns = tuple[Sequence[Picture], Floats]
# The floor on an analog residual variance, as a fraction of exact mode's.
_MIN_ANALOG_VARIANCE_FRACTION = 0.25
# Analog residuals are correlated, so their sum varies more than exact mode's.
_ANALOG_VARIANCE_SAFETY_FACTOR = 2.0


@dataclass(frozen=True)
class Baseline:
    """The recorder's sketch, and its residual statistics on the undisturbed rig."""

    sketch: Sketch
    # The mean and the variance of each residual, with shape (2, colors, regions). The analog ones
    # are keyed by the side length of the grid.
    exact_residual_stats: Floats
    analog_residual_stats: dict[int, Floats]
    # Per sensor color, the mean of a half-lit picture's image, in full scales per second.
    brightness: Floats

    @classmethod
    def from_measurements(
        cls,
        sketch: Sketch,
        settings: LinkSettings,
        exact: MeasuredPatterns,
        analog: dict[int, MeasuredPatterns],
        brightness: Floats,
    ) -> Self:
        def compute_residuals(pictures: Sequence[Picture], measurements: Floats) -> Floats:
            return np.concatenate(
                [
                    sketch.compute_residuals(
                        measurement, sketch.predict_projections(picture, settings), np.zeros((1, 2))
                    )
                    for picture, measurement in zip(pictures, measurements, strict=True)
                ]
            )

        # The front end was centered on the exact trial. Longer exposures leave an offset.
        exact_power, analog_stats = np.square(compute_residuals(*exact)).mean(axis=0), {}
        for side, trial in analog.items():
            residuals = compute_residuals(*trial)
            variance = residuals.var(axis=0, ddof=1) * (1 + 1 / len(residuals))
            # A variance that is estimated from few exposures can be too small by chance.
            min_variance = exact_power * max(
                _MIN_ANALOG_VARIANCE_FRACTION, float((variance / exact_power).mean())
            )
            analog_stats[side] = np.stack(
                [
                    residuals.mean(axis=0),
                    _ANALOG_VARIANCE_SAFETY_FACTOR * np.maximum(variance, min_variance),
                ]
            )
        exact_stats = np.stack([np.zeros_like(exact_power), exact_power])
        return cls(sketch, exact_stats, analog_stats, brightness)

    def to_arrays(self) -> Arrays:
        return self.sketch.to_arrays() | {
            "exact": self.exact_residual_stats,
            "sides": np.array(list(self.analog_residual_stats), np.int64),
            "analog": np.stack(list(self.analog_residual_stats.values())),
            "brightness": self.brightness,
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        analog = dict(zip(arrays["sides"].tolist(), arrays["analog"], strict=True))
        return cls(Sketch.from_arrays(arrays), arrays["exact"], analog, arrays["brightness"])
