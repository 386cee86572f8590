"""Measures the camera's aim, light level and sharpness, with no calibration.

A lit patch of the screen casts the mask's shadow on the sensor. The camera points at the position
on the screen whose shadow would be centered. Adjacent patches show how the shadow moves, so the
advice holds for a camera that is turned or mirrored.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from scipy import ndimage

from calibration.procedure.characterization import (
    MIN_EXPOSURE_SECONDS,
    TOO_BRIGHT_HINT,
    check_light_levels,
)
from calibration.procedure.diagnosis import MAX_ROOM_LIGHT_PERCENT, ROOM_LIGHT_HINT
from calibration.signals.exposure import Timing
from calibration.signals.patterns import Grid, make_solid_picture
from edge.doctor.sharpness import make_spot_picture, measure_sharpness
from edge.errors import CalibrationError
from edge.rig.preview import measure_peak_level
from edge.rig.protocols import Rig
from edge.rig.scheduler import ExposureScheduler
from models_onnx.arrays import Bytes, Floats

# In full scales per second. Less light slows the link. With more, the sensor would clip in the
# 40 ms that the link's planner needs to average out a backlight's flicker.
GOOD_BRIGHTNESS_RANGE = (2, 30)
_SETTLE_SECONDS = 0.1
_PATCHES_PER_HEIGHT = 6
_PATCH_OFFSETS = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))
# The tolerance is a fraction of the screen's height.
_AIM_TOLERANCE = 0.04
_MIN_SHADOW_SHIFT_BINS = 1.0


@dataclass(frozen=True)
class AimMeasurement:
    """Where the camera points relative to the screen, with advice for correcting it."""

    good: bool
    advice: str
    # The offset of the screen's center from where the camera points, in screen heights.
    down: float | None = None
    right: float | None = None
    # The peak of a white screen, in full scales per second.
    brightness: float | None = None
    room_light_share: float | None = None
    clipped_share: float | None = None
    light_advice: str | None = None
    # See `measure_sharpness`. The best value is the maximum since the first measurement.
    sharpness: float | None = None
    best_sharpness: float | None = None
    # The image of a small spot, shaped (3, rows, columns), without the room light.
    spot_image: Floats | None = field(default=None, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return every field except `spot_image`, which would reveal a diffuser's PSF."""
        return {item.name: getattr(self, item.name) for item in fields(self) if item.repr}

    def format_readings(self) -> str:
        current, best = map(_format_sharpness, (self.sharpness, self.best_sharpness))
        readings = [f"sharpness {current} (best {best})"]
        if self.brightness is not None:
            readings += [
                f"brightness {self.brightness:.2f}/s",
                f"room light {self.room_light_share:.0%}",
                f"clipped {self.clipped_share:.1%}",
            ]
        return ", ".join(readings)

    def format_advice(self) -> str:
        return "; ".join(filter(None, [self.advice, self.light_advice]))

    def __str__(self) -> str:
        return f"{self.format_readings()}: {self.format_advice()}"


def _format_sharpness(sharpness: float | None) -> str:
    return "unknown" if sharpness is None else f"{sharpness:.1f}"


def get_light_advice(brightness: float, room_light_fraction: float) -> str | None:
    """Return a correction for light that calibration accepts but that limits the link, or None."""
    if 100 * room_light_fraction > MAX_ROOM_LIGHT_PERCENT:
        return f"room light is over {MAX_ROOM_LIGHT_PERCENT}%: {ROOM_LIGHT_HINT}"
    min_brightness, max_brightness = GOOD_BRIGHTNESS_RANGE
    if brightness > max_brightness:
        return f"brightness is over {max_brightness}/s: {TOO_BRIGHT_HINT}"
    if brightness < min_brightness:
        return (
            f"brightness is under {min_brightness}/s: remove a layer of neutral-density filter, "
            "or turn the screen's brightness up"
        )
    return None


def make_symmetric_mask(shape: tuple[int, int, int]) -> Bytes:
    """Return a fixed pattern with a secret mask's open fraction, and a centered shadow."""
    down, right = (np.minimum(np.arange(n), np.arange(n)[::-1]) % 2 for n in shape[:2])
    return np.repeat(255 * np.outer(down, right)[..., None], shape[2], axis=2).astype(np.uint8)


def measure_exposure(rig: Rig, scheduler: ExposureScheduler) -> tuple[Timing, float, float]:
    """Return a timing that does not clip, and the levels of white and black per second.

    Unusable light raises the same `CalibrationError` as calibration.
    """
    white, black = check_light_levels(scheduler.capture_frames, Grid(1, 1, 0, 0, *rig.screen.size))
    return Timing(max(MIN_EXPOSURE_SECONDS, min(0.2, 0.7 / white)), _SETTLE_SECONDS), white, black


def iter_aim_measurements(rig: Rig) -> Iterator[AimMeasurement]:
    """Yield measurements without end, each with the best sharpness so far."""
    best_sharpness = None
    for measurement in _iter_auto_exposed_measurements(rig):
        if measurement.sharpness is not None:
            best_sharpness = max(best_sharpness or 0.0, measurement.sharpness)
        yield replace(measurement, best_sharpness=best_sharpness)


def _iter_auto_exposed_measurements(rig: Rig) -> Iterator[AimMeasurement]:
    rig.mask.set(make_symmetric_mask(rig.mask.shape))
    scheduler = ExposureScheduler(rig)
    while True:
        try:
            timing, white_level, _ = measure_exposure(rig, scheduler)
        except CalibrationError as error:
            yield AimMeasurement(False, f"{error}; {error.hint}")
            continue
        # A new exposure restarts the camera, so it is kept until the light changes.
        while True:
            yield (measurement := _measure_aim(rig, scheduler, timing))
            if not 0.7 < (measurement.brightness or 0) / white_level < 1.25:
                break


def _measure_aim(rig: Rig, scheduler: ExposureScheduler, timing: Timing) -> AimMeasurement:
    """Solve jacobian @ offset = centroid, with central differences from four adjacent patches."""
    screen = Grid(1, 1, 0, 0, *rig.screen.size)
    side = min(rig.screen.size) // _PATCHES_PER_HEIGHT
    center = screen.make_centered_grid(1, 1, side, side)
    patches = [
        Grid(1, 1, center.top + y * side, center.left + x * side, side, side)
        for y, x in _PATCH_OFFSETS
    ]
    pictures = [make_solid_picture(area, (255, 255, 255)) for area in (screen, *patches)]
    # The spot is faint, so it must not follow a picture that could leave a ghost.
    black_picture = make_solid_picture(screen, (0, 0, 0))
    spot_picture = make_spot_picture(rig.screen.size)
    black, spot, white, *patch_frames = scheduler.capture_frames(
        [black_picture, spot_picture, *pictures], timing
    )
    black_peak, white_peak = measure_peak_level(black.image), measure_peak_level(white.image)
    brightness = white_peak / timing.exposure_seconds
    room_light_fraction = black_peak / max(white_peak, 1e-6)
    spot_image = spot.image - black.image
    center_patch_level = float((patch_frames[0].image - black.image).mean())
    spot_level = center_patch_level * (spot_picture.grid.height / side) ** 2
    # Strong room light swamps the spot, and a false reading would persist as the best value.
    is_spot_visible = 100 * room_light_fraction <= MAX_ROOM_LIGHT_PERCENT
    measurement = AimMeasurement(
        good=False,
        advice="cannot tell where it points; face it at the screen, and make it brightest",
        brightness=brightness,
        room_light_share=room_light_fraction,
        clipped_share=white.clipped_fraction,
        light_advice=get_light_advice(brightness, room_light_fraction),
        sharpness=measure_sharpness(spot_image, spot_level) if is_spot_visible else None,
        spot_image=spot_image,
    )

    centroids = np.array(
        [_compute_shadow_centroid(frame.image - black.image) for frame in patch_frames]
    )
    jacobian = np.stack([centroids[1] - centroids[2], centroids[3] - centroids[4]], axis=1) / 2
    if np.isnan(centroids).any() or np.linalg.norm(jacobian, -2) < _MIN_SHADOW_SHIFT_BINS:
        return measurement
    down, right = (np.linalg.solve(jacobian, centroids[0]) * side / screen.height).tolist()
    corrections = [
        f"{directions[offset > 0]} by about {abs(offset):.0%}"
        for offset, directions in ((down, ("up", "down")), (right, ("left", "right")))
        if abs(offset) > _AIM_TOLERANCE
    ]
    advice = (
        f"aim {' and '.join(corrections)} of the screen's height" if corrections else "well aimed"
    )
    return replace(measurement, good=not corrections, advice=advice, down=down, right=right)


def _compute_shadow_centroid(image: Floats) -> Floats:
    """Return the (row, column) offset from the sensor's center in bins, or NaN if below noise."""
    gray = image.mean(axis=0)
    smoothed = ndimage.gaussian_filter(gray, 3)
    if smoothed.max() < np.median(np.abs(np.diff(gray))):
        return np.full(2, np.nan)
    # The lower threshold removes stray light, and the upper one flattens the lit area.
    shadow = (smoothed / smoothed.max() - 0.3).clip(0, 0.3)
    return np.asarray(ndimage.center_of_mass(shadow) - (np.array(gray.shape) - 1) / 2)
