"""Direct measurement of each common cause of a poor link, without a model or any secret."""

from dataclasses import dataclass, field

import numpy as np

from calibration.optics.alignment import find_best_shift
from calibration.procedure.characterization import (
    MIN_EXPOSURE_SECONDS,
    compute_crosstalk,
    measure_color_mixing,
    measure_peak_rates,
)
from calibration.signals.exposure import ExposeFunction, Timing, capture_images
from calibration.signals.measurement import compute_dct, undo_shift
from calibration.signals.patterns import Grid, make_binary_picture, make_solid_picture
from models_onnx.arrays import Floats

# The limits of the metrics "light", in full scales per second, and "room light".
MIN_SIGNAL_RATE = 0.05
MAX_ROOM_LIGHT_PERCENT = 40
# The range of distances from the mask to the sensor that the field rigs cover.
GAP_RANGE_MM = (2.5, 4.5)
ROOM_LIGHT_HINT = "shield the camera from other light, or turn the screen's brightness up"
_SETTLE_SECONDS = 0.3
_STILL_FRAME_COUNT = 12
_FLICKER_EXPOSURE_SECONDS = 0.04


@dataclass(frozen=True)
class DiagnosticMetric:
    """A measured value, its limit, and the advice to give when the limit is violated."""

    cause: str
    value: float
    # An upper bound, except for the cause "light", where it is a lower bound.
    limit: float
    unit: str
    hint: str = field(repr=False)

    @property
    def severity(self) -> float:
        """The ratio to the limit, above 1 when the limit is violated."""
        ratio = max(self.value, 1e-9) / self.limit
        return 1 / ratio if self.cause == "light" else ratio

    def __str__(self) -> str:
        bound = "least" if self.cause == "light" else "most"
        return (
            f"{self.cause} is {self.value:.3g} {self.unit}, and should be at {bound} {self.limit:g}"
        )


@dataclass(frozen=True)
class Diagnosis:
    # In order of precedence: a fault distorts the metrics that follow it.
    metrics: list[DiagnosticMetric]
    # For each still frame: the gain of each sensor row, and the shift (down, right) in bins.
    row_gains: Floats
    shifts: Floats

    @property
    def primary_metric(self) -> DiagnosticMetric:
        """The first metric that violates its limit, or else the one closest to its limit."""
        nearest = max(self.metrics, key=lambda metric: metric.severity)
        return next((metric for metric in self.metrics if metric.severity > 1), nearest)


def diagnose_rig(
    expose: ExposeFunction, screen_size: tuple[int, int], model_error: float | None
) -> Diagnosis:
    """Measure light level, ambient light, flicker, vibration and color crosstalk.

    `model_error` is the model's residual as a fraction of picture power, or None if no model was
    fitted.
    """
    screen = Grid(1, 1, 0, 0, *screen_size)
    white_rate, black_rate, _ = measure_peak_rates(expose, screen)
    timing = Timing(
        float(np.clip(0.7 / max(white_rate, 1e-6), MIN_EXPOSURE_SECONDS, 0.3)), _SETTLE_SECONDS
    )
    gains = _measure_row_gains(
        expose, screen, min(timing.exposure_seconds, _FLICKER_EXPOSURE_SECONDS)
    )
    shifts = _measure_shifts(expose, screen, timing)
    metrics = [
        DiagnosticMetric(
            "light",
            max(white_rate - black_rate, 0),
            MIN_SIGNAL_RATE,
            "full scales a second",
            "turn the screen's brightness up, and check that nothing covers the camera; an LCD "
            "mask and a monitor are both polarized, so try one turned by 90 degrees",
        ),
        DiagnosticMetric(
            "room light",
            100 * max(black_rate, 0) / max(white_rate, 1e-6),
            MAX_ROOM_LIGHT_PERCENT,
            "% of a white screen's",
            ROOM_LIGHT_HINT,
        ),
        DiagnosticMetric(
            "flicker",
            100 * float(gains.std()),
            5,
            "% from row to row",
            "set the screen to full brightness, which stops most from flickering, and dim it with "
            "a neutral-density filter instead; shield the camera from lamps",
        ),
        DiagnosticMetric(
            "shake",
            float(np.sqrt(shifts.var(axis=0).sum())),
            0.25,
            "sensor bins",
            "fix the camera and the screen to one firm base, away from fans and loudspeakers",
        ),
        DiagnosticMetric(
            "colour overlap",
            compute_crosstalk(measure_color_mixing(expose, screen, timing)),
            8,
            "times the noise, once unmixed",
            "use a color screen and camera, turn off night mode, and keep daylight out",
        ),
    ]
    if model_error is not None:
        hint = (
            f"check that the mask is flat, firm and {GAP_RANGE_MM[0]} to {GAP_RANGE_MM[1]} mm from "
            "the sensor, and that nothing shiny lies beside the screen; if so, attach the report "
            "to a bug report"
        )
        metrics.append(
            DiagnosticMetric("model error", 100 * model_error, 5, "% of a picture's power", hint)
        )
    return Diagnosis(metrics, gains, shifts)


def _measure_row_gains(expose: ExposeFunction, screen: Grid, exposure_seconds: float) -> Floats:
    """Return each row's gain in repeated images of a white screen, with shape (frames, rows)."""
    white = make_solid_picture(screen, (255, 255, 255))
    row_means = capture_images(
        expose, [white] * _STILL_FRAME_COUNT, Timing(exposure_seconds, _SETTLE_SECONDS)
    ).mean(axis=(1, 3))
    return np.asarray(row_means / np.maximum(row_means.mean(axis=0), 1e-9))


def _measure_shifts(expose: ExposeFunction, screen: Grid, timing: Timing) -> Floats:
    """Return the shift in bins of repeated images of one pattern, with shape (frames, 2)."""
    grid = screen.divide_area(18, 24)
    pattern = make_binary_picture(grid, np.random.default_rng(0).integers(0, 2, (3, grid.cells)))
    images = capture_images(expose, [pattern] * _STILL_FRAME_COUNT, timing)
    sensor_shape = images.shape[2:]
    reference, *others = compute_dct(images, tuple(n // 4 for n in sensor_shape))

    def normalize_detail(measurement: Floats) -> Floats:
        # Flicker and uneven lighting affect the lowest frequencies.
        high_frequencies = measurement[:, 3:, 3:]
        return np.asarray(high_frequencies / (np.linalg.norm(high_frequencies) + 1e-20))

    def estimate_shift(other: Floats) -> Floats:
        def compute_correlations(shifts: Floats) -> Floats:
            return np.array(
                [
                    np.vdot(
                        normalize_detail(reference),
                        normalize_detail(undo_shift(other, sensor_shape, shift)),
                    )
                    for shift in shifts
                ]
            )

        return find_best_shift(compute_correlations, np.zeros(2))

    return np.array([np.zeros(2), *map(estimate_shift, others)])
