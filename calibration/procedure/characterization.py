"""Characterization of a rig from uniform patches, before any model is fitted.

It measures light levels, settling time, color crosstalk, the screen's response and the usable
field.
"""

from dataclasses import dataclass

import numpy as np
from scipy.interpolate import PchipInterpolator

from calibration.errors import CalibrationError
from calibration.signals.exposure import (
    MAX_EXPOSURE_SECONDS,
    ExposeFunction,
    Timing,
    capture_images,
)
from calibration.signals.patterns import Grid, Picture, make_solid_picture
from models_onnx.arrays import Floats

MIN_EXPOSURE_SECONDS = 0.01
_MAX_SETTLE_SECONDS = 0.3
# This covers the faint tail of a transition, and a panel that is slower when cold.
_SETTLE_SAFETY_FACTOR = 1.25
_CANDIDATE_SETTLE_SECONDS = (0.05, 0.08, 0.12, 0.18, 0.26)
_GHOST_EXPOSURE_SECONDS = 0.1
_MAX_GHOST_FRACTION = 0.005
# A strip of the screen is usable if it gives this fraction of the brightest strip's signal.
_MIN_SIGNAL_FRACTION = 0.15
# The border around the field, as a fraction of the screen's shorter side. It leaves room to
# pre-warp pictures when the screen moves.
_BORDER_FRACTION = 0.04
_MAX_CROSSTALK = 12
_MAX_PEAK_LEVEL = 0.8
# The white peak rate, in full scales per second, from which calibration refuses a rig.
MAX_WHITE_RATE = _MAX_PEAK_LEVEL / MIN_EXPOSURE_SECONDS
# Most backlights dim by pulse-width modulation, which causes bands in short exposures.
TOO_BRIGHT_HINT = "add a layer of neutral-density filter, or turn the screen's brightness down"
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)
# The quantile of an image that counts as its peak.
_PEAK_QUANTILE = 0.995
# White must exceed black by this fraction of full scale.
_MIN_CONTRAST = 0.001
MAX_BLACK_TO_WHITE_RATIO = 0.6
# The screen response is interpolated in this gamma space, where it is nearly linear.
_NOMINAL_GAMMA = 2.2
# The target peaks, in full scales, of a white and of a half-lit screen.
_WHITE_PEAK_TARGET = 0.7
_HALF_LIT_PEAK_TARGET = 0.8


@dataclass(frozen=True)
class RigCharacteristics:
    """What uniform patches reveal about a rig's timing, colors and field of view."""

    settle_seconds: float
    # The longest exposure at which a half-lit screen does not clip.
    max_exposure_seconds: float
    # The matrix from screen colors (columns) to sensor colors (rows), with a unit diagonal.
    mixing: Floats
    screen_response: Floats
    # The part of the screen that the camera sees well, and its centroid (row, column) in pixels.
    field: Grid
    center: tuple[float, float]

    @property
    def unmix(self) -> Floats:
        """The inverse of `mixing`, or the identity if the inverse amplifies too much noise."""
        mixing = self.mixing if compute_crosstalk(self.mixing) < _MAX_CROSSTALK else np.eye(3)
        return np.asarray(np.linalg.inv(mixing), np.float32)


def characterize_rig(expose: ExposeFunction, screen_size: tuple[int, int]) -> RigCharacteristics:
    """Measure the rig, or raise `CalibrationError` if its light levels or screen are unusable."""
    screen = Grid(1, 1, 0, 0, *screen_size)
    white_rate, black_rate = check_light_levels(expose, screen)
    exposure_seconds = min(0.3, _WHITE_PEAK_TARGET / white_rate)
    settle_seconds = _measure_settling_time(expose, screen, exposure_seconds)
    timing = Timing(exposure_seconds, settle_seconds)

    def measure_signals(pictures: list[Picture]) -> Floats:
        """Return each picture's mean level per color, minus that of a black screen."""
        means = capture_images(
            expose, [make_solid_picture(screen, _BLACK), *pictures], timing
        ).mean((2, 3))
        return np.asarray(means[1:] - means[0])

    field, center = _find_usable_field(
        screen,
        measure_signals(_make_strip_pictures(screen, 12, 1)).sum(axis=1),
        measure_signals(_make_strip_pictures(screen, 1, 18)).sum(1),
    )
    half_lit_rate = 0.6 * white_rate + 0.4 * black_rate
    return RigCharacteristics(
        settle_seconds,
        min(MAX_EXPOSURE_SECONDS, _HALF_LIT_PEAK_TARGET / half_lit_rate),
        measure_color_mixing(expose, screen, timing),
        _measure_screen_response(expose, field, timing),
        field,
        center,
    )


def measure_peak_rates(expose: ExposeFunction, screen: Grid) -> tuple[float, float, float]:
    """Return the white and black peak rates, and the exposure in seconds that measured them.

    A peak rate is the 99.5th percentile of the image, in full scales per second.
    """
    pictures = [make_solid_picture(screen, _WHITE), make_solid_picture(screen, _BLACK)]
    for exposure_seconds in (0.3, 0.06, MIN_EXPOSURE_SECONDS):
        images = capture_images(expose, pictures, Timing(exposure_seconds, _MAX_SETTLE_SECONDS))
        white, black = np.quantile(images, _PEAK_QUANTILE, axis=(2, 3)).max(axis=1).tolist()
        if white < _MAX_PEAK_LEVEL:
            break
    return white / exposure_seconds, black / exposure_seconds, exposure_seconds


def check_light_levels(expose: ExposeFunction, screen: Grid) -> tuple[float, float]:
    """Return the white and black peak rates, or raise `CalibrationError` if they are unusable."""
    white, black, exposure_seconds = measure_peak_rates(expose, screen)
    if white >= MAX_WHITE_RATE:
        raise CalibrationError(
            f"the sensor clips even at {MIN_EXPOSURE_SECONDS} s: brightness must be under "
            f"{MAX_WHITE_RATE:g} full scales per second",
            hint=f"shield the camera from other light; then {TOO_BRIGHT_HINT}",
        )
    if (white - black) * exposure_seconds < _MIN_CONTRAST:
        raise CalibrationError(
            "the camera sees no difference between a white and a black screen",
            hint="check that the screen is on, that the camera faces it and that nothing covers "
            "it; an LCD mask and a monitor are both polarized, so try one turned by 90 degrees",
        )
    if black > MAX_BLACK_TO_WHITE_RATIO * white:
        raise CalibrationError(
            f"a black screen looks {black / white:.0%} as bright as a white one",
            hint="shield the camera from other light, or turn the screen's brightness up",
        )
    return white, black


def _measure_settling_time(expose: ExposeFunction, screen: Grid, exposure_seconds: float) -> float:
    """Return the delay in seconds after which the first rows hold no ghost of a white screen.

    Flicker is multiplicative, so the ghost is measured on black.
    """
    black, white = make_solid_picture(screen, _BLACK), make_solid_picture(screen, _WHITE)

    def measure_first_rows(pictures: list[Picture], settle_seconds: float) -> Floats:
        images = capture_images(
            expose, pictures, Timing(min(exposure_seconds, _GHOST_EXPOSURE_SECONDS), settle_seconds)
        )
        return np.asarray(images[:, :, : images.shape[2] // 8].mean(axis=(1, 2, 3)))

    _, first_dark, second_dark, bright = measure_first_rows(
        [black] * 3 + [white], _MAX_SETTLE_SECONDS
    )
    threshold = (
        (first_dark + second_dark) / 2
        + _MAX_GHOST_FRACTION * (bright - first_dark)
        + 2 * abs(first_dark - second_dark)
    )
    for settle_seconds in _CANDIDATE_SETTLE_SECONDS:
        if np.median(measure_first_rows([white, black] * 3, settle_seconds)[1::2]) <= threshold:
            return round(settle_seconds * _SETTLE_SAFETY_FACTOR, 4)
    raise CalibrationError(
        f"the screen has not settled {_MAX_SETTLE_SECONDS} s after a flip",
        hint="turn off its dynamic contrast and other picture processing",
    )


def _make_strip_pictures(screen: Grid, rows: int, columns: int) -> list[Picture]:
    """Return one picture per cell of a `rows` x `columns` grid, with only that cell white."""
    grid = screen.divide_area(rows, columns)
    strip_levels = np.eye(grid.cells, dtype=np.uint8).reshape(-1, 1, rows, columns) * 255
    return [Picture(grid, levels.repeat(3, axis=0)) for levels in strip_levels]


def _find_usable_field(
    screen: Grid, row_signals: Floats, column_signals: Floats
) -> tuple[Grid, tuple[float, float]]:
    extents, center, border = [], [], round(_BORDER_FRACTION * min(screen.height, screen.width))
    for signal, size in ((row_signals, screen.height), (column_signals, screen.width)):
        strip_size = size // len(signal)
        usable = np.flatnonzero(signal >= _MIN_SIGNAL_FRACTION * signal.max())
        first = max(int(usable[0]) * strip_size, border)
        last = min(int(usable[-1] + 1) * strip_size, size - border)
        extents.append((first, last - first))
        center.append(float(np.average(usable + 0.5, weights=signal[usable] ** 2)) * strip_size)
    (top, height), (left, width) = extents
    return Grid(1, 1, top, left, height, width), (center[0], center[1])


def measure_color_mixing(expose: ExposeFunction, screen: Grid, timing: Timing) -> Floats:
    """Return the matrix from screen colors to sensor colors, with a unit diagonal."""
    colors = (_BLACK, (255, 0, 0), (0, 255, 0), (0, 0, 255))
    means = capture_images(
        expose, [make_solid_picture(screen, color) for color in colors], timing
    ).mean(axis=(2, 3))
    responses = (means[1:] - means[0]).T
    return np.asarray(
        responses / np.maximum(np.diag(responses), 0.02 * np.abs(responses).max() + 1e-12)
    )


def compute_crosstalk(mixing: Floats) -> float:
    """Return the condition number of `mixing`: how much unmixing can amplify noise."""
    return float(min(np.linalg.cond(mixing), 1e3))


def _measure_screen_response(expose: ExposeFunction, field: Grid, timing: Timing) -> Floats:
    """Return the relative intensity of each of the 256 screen levels.

    Each gray level is shown next to white, so that flicker cancels in their ratio.
    """
    levels = np.linspace(0, 255, 9).round().astype(int)
    pairs = [(0, 0), (255, 0), (0, 255), *((level, 255) for level in levels[1:-1])]
    halves = field.divide_area(1, 2)
    pictures = [Picture(halves, np.full((3, 1, 2), pair, np.uint8)) for pair in pairs]
    black, *images = (
        capture_images(expose, pictures, timing).reshape(len(pairs), -1).astype(np.float64)
    )
    above_black = (np.array(images) - black).T
    gray, white = np.linalg.lstsq(above_black[:, :2], above_black[:, 2:], rcond=None)[0]
    intensity = np.maximum.accumulate(np.concatenate([[0], gray / white, [1]]).clip(0, 1))
    # Interpolate after removing a gamma of 2.2, where a typical screen's curve is nearly linear.
    interpolator = PchipInterpolator(levels, intensity ** (1 / _NOMINAL_GAMMA))
    return np.asarray(interpolator(np.arange(256)).clip(0, 1) ** _NOMINAL_GAMMA)
