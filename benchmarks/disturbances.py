"""Disturbances of a simulated rig after its calibration.

Each kind in `DISTURBANCE_KINDS` takes a strength, whose effect grows with it, and draws its other
parameters from a random generator.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from benchmarks.disturbed_rig import (
    SCREEN_GAMMA,
    Disturbance,
    Region,
    compute_coverage,
    render_picture,
)
from edge.errors import HardwareError
from edge.rig.protocols import Frame
from edge.rig.sim.propagation import MM_PER_PX
from edge.sim_config import SimSettings
from models_onnx.arrays import Bytes, Floats

_REFERENCE_SETTINGS = SimSettings()
_SPECK_COUNT = 12
# The areas of a reflection on the picture and of stray light on the sensor, as fractions.
_REFLECTION_AREA = 0.05
_STRAY_LIGHT_AREA = 0.1
# The rows of bins at which a torn frame switches to the previous one, and a short frame ends.
_TEAR_ROW = 60
_TRUNCATION_ROW = 40

type DisturbanceFactory = Callable[[float, Generator], Disturbance]


class DisturbanceKind(NamedTuple):
    """A disturbance factory, and the strength at which a search for its threshold starts."""

    initial_strength: float
    create_disturbance: DisturbanceFactory


def _make_square(area: float, y_position: float, x_position: float) -> Region:
    """Return a square that touches one edge at position 0, and the opposite edge at 1."""
    side = np.sqrt(min(area, 1))
    top, left = y_position * (1 - side), x_position * (1 - side)
    return lambda y, x: (y >= top) & (y < top + side) & (x >= left) & (x < left + side)


def _make_stripe(width: float, position: float, rng: Generator) -> Region:
    """Return a vertical or horizontal stripe, positioned like `_make_square`."""
    is_vertical = rng.random() < 0.5
    center = width / 2 + position * (1 - width)
    return lambda y, x: np.abs((x if is_vertical else y) - center) < width / 2


def _make_screen_disturbance(transform_intensity: Callable[[Floats], Floats]) -> Disturbance:
    return Disturbance(
        transform_picture=lambda picture: render_picture(
            picture.grid, transform_intensity((picture.levels / 255) ** SCREEN_GAMMA)
        )
    )


def _make_sensor_disturbance(transform_electrons: Callable[[Floats], Floats]) -> Disturbance:
    return Disturbance(transform_electrons=lambda electrons, _: transform_electrons(electrons))


def _occlude_region(region: Region) -> Callable[[Floats], Floats]:
    """Return a function that darkens `region` of an array of shape (colors, rows, columns)."""
    return lambda values: values * (1 - compute_coverage(region, *values.shape[1:]))


def _make_screen_occlusion(region: Region) -> Disturbance:
    return _make_screen_disturbance(_occlude_region(region))


def _make_sensor_occlusion(region: Region) -> Disturbance:
    return _make_sensor_disturbance(_occlude_region(region))


def _randomize_sign(create_disturbance: Callable[[float], Disturbance]) -> DisturbanceFactory:
    return lambda strength, rng: create_disturbance(float(rng.choice([-strength, strength])))


def translate_screen(down_mm: float, right_mm: float) -> Disturbance:
    magnification = _REFERENCE_SETTINGS.mask_distance_mm / _REFERENCE_SETTINGS.screen_distance_mm
    px_per_mm = magnification / MM_PER_PX
    offsets = {"screen_down_px": down_mm * px_per_mm, "screen_right_px": right_mm * px_per_mm}
    return Disturbance(offsets, {"monitor_mm": (down_mm, right_mm, 0)})


def change_screen_distance(mm: float) -> Disturbance:
    offset = _REFERENCE_SETTINGS.screen_pixels_per_px * mm / _REFERENCE_SETTINGS.screen_distance_mm
    return Disturbance({"screen_pixels_per_px": offset}, {"monitor_mm": (0, 0, mm)})


def rotate_screen(degrees: float) -> Disturbance:
    return Disturbance({"screen_turn_degrees": degrees}, {"monitor_turn_degrees": degrees})


def rotate_mask(degrees: float) -> Disturbance:
    return Disturbance({"mask_turn_degrees": degrees}, {"mask_turn_degrees": degrees})


def translate_mask(mm: float) -> Disturbance:
    return Disturbance({"screen_right_px": mm / MM_PER_PX}, {"mask_slide_mm": (0, mm)})


def scale_mask_gap(fraction: float) -> Disturbance:
    """Widen the gap between the mask and the sensor by `fraction` of it."""
    offsets = {
        "mask_distance_mm": fraction * _REFERENCE_SETTINGS.mask_distance_mm,
        "screen_pixels_per_px": _REFERENCE_SETTINGS.screen_pixels_per_px * (1 / (1 + fraction) - 1),
    }
    return Disturbance(offsets, {"gap_factor": 1 + fraction})


def scale_brightness(factor: float) -> Disturbance:
    return _make_sensor_disturbance(lambda electrons: electrons * factor)


def make_pwm_flicker(duty_cycle: float, frequency_hz: float) -> Disturbance:
    """Dim the backlight by pulse-width modulation, which the rolling shutter turns into bands."""

    def integrate_on_time(timestamps: Floats) -> Floats:
        cycles, phase = np.divmod(timestamps * frequency_hz, 1)
        return np.asarray((cycles * duty_cycle + np.minimum(phase, duty_cycle)) / frequency_hz)

    def add_bands(frame: Frame) -> Frame:
        row_delays = np.linspace(0, _REFERENCE_SETTINGS.readout_seconds, frame.image.shape[1])
        row_ends = frame.timestamp + row_delays
        row_starts = row_ends - frame.exposure_seconds
        on_seconds = integrate_on_time(row_ends) - integrate_on_time(row_starts)
        row_gains = on_seconds / frame.exposure_seconds
        return replace(frame, image=(frame.image * row_gains[:, None]).astype(np.float32))

    return Disturbance(transform_frame=add_bands)


def _make_setting_factory(setting_name: str) -> DisturbanceFactory:
    return lambda strength, _: Disturbance({setting_name: strength})


def _make_specks(area: float, rng: Generator) -> Disturbance:
    squares = [_make_square(area / _SPECK_COUNT, *rng.random(2)) for _ in range(_SPECK_COUNT)]
    return _make_screen_occlusion(lambda y, x: np.any([square(y, x) for square in squares], axis=0))


def _make_dead_color_stripe(area: float, rng: Generator) -> Disturbance:
    color = np.eye(3)[rng.integers(3), :, None, None]
    stripe = _make_stripe(area, rng.random(), rng)
    return _make_screen_disturbance(
        lambda intensity: intensity * (1 - color * compute_coverage(stripe, *intensity.shape[1:]))
    )


def _make_color_error(strength: float, _: Generator) -> Disturbance:
    """Raise the screen's gamma, and dim its blue, by a factor of 1 + `strength`."""
    divisors = np.array([1, 1, 1 + strength])[:, None, None]
    return _make_screen_disturbance(lambda intensity: intensity ** (1 + strength) / divisors)


def _make_reflection(fraction_of_white: float, rng: Generator) -> Disturbance:
    square = _make_square(_REFLECTION_AREA, *rng.random(2))
    return Disturbance(
        transform_electrons=lambda electrons, render_glare: (
            electrons + fraction_of_white * render_glare(square)
        )
    )


def _make_ghosting(fraction: float, _: Generator) -> Disturbance:
    last_two_exposures: deque[Floats] = deque(maxlen=2)

    def blend_previous_exposure(electrons: Floats) -> Floats:
        last_two_exposures.append(electrons)
        return electrons + min(fraction, 1) * (last_two_exposures[0] - electrons)

    return _make_sensor_disturbance(blend_previous_exposure)


def _make_ambient_light(fraction_of_mean: float, _: Generator) -> Disturbance:
    return _make_sensor_disturbance(
        lambda electrons: electrons + fraction_of_mean * electrons.mean()
    )


def _make_stray_light(fraction_of_mean: float, rng: Generator) -> Disturbance:
    corner = _make_square(_STRAY_LIGHT_AREA, *rng.integers(0, 2, 2))

    def add_stray_light(electrons: Floats) -> Floats:
        coverage = compute_coverage(corner, *electrons.shape[1:])
        return np.asarray(electrons + fraction_of_mean * electrons.mean() * coverage)

    return _make_sensor_disturbance(add_stray_light)


def _make_vibration(deviation_bins: float, rng: Generator) -> Disturbance:
    def add_motion_blur(electrons: Floats) -> Floats:
        """Average three shifts along a random line."""
        direction = [0, *rng.normal(0, deviation_bins, 2)]
        shifts = np.outer([-1, 0, 1], direction) + np.r_[0, rng.normal(0, deviation_bins, 2)]
        shifted = [ndimage.shift(electrons, shift, order=1, mode="nearest") for shift in shifts]
        return np.asarray(np.mean(shifted, axis=0))

    return _make_sensor_disturbance(add_motion_blur)


def _make_stuck_mask_cells(fraction: float, rng: Generator) -> Disturbance:
    seed = rng.integers(2**32)

    def invert_cells(pattern: Bytes) -> Bytes:
        is_inverted = np.random.default_rng(seed).random(pattern.shape) < fraction
        return np.asarray(np.where(is_inverted, 255 - pattern, pattern), np.uint8)

    return Disturbance(transform_mask=invert_cells)


def _make_frame_corruption(probability: float, rng: Generator) -> Disturbance:
    """Make frames stale, torn, black, NaN, color-swapped, short or missing."""
    last_two_frames: deque[Frame] = deque(maxlen=2)

    def corrupt_frame(frame: Frame) -> Frame:
        last_two_frames.append(frame)
        if rng.random() > probability:
            return frame
        image, stale = frame.image, last_two_frames[0].image
        torn = np.concatenate([image[:, :_TEAR_ROW], stale[:, _TEAR_ROW:]], axis=1)
        images = [stale, torn, 0 * image, image * np.nan, image[::-1], image[:, :_TRUNCATION_ROW]]
        if (choice := rng.integers(len(images) + 1)) == len(images):
            raise HardwareError("the camera delivered no frame", hint="check the cable")
        return replace(frame, image=images[choice])

    return Disturbance(transform_frame=corrupt_frame)


def _make_noise_factory(get_noise_shape: Callable[[Floats], tuple[int, ...]]) -> DisturbanceFactory:
    """Return a factory of Gaussian noise, whose strength is a fraction of the image's mean."""

    def create_disturbance(fraction_of_mean: float, rng: Generator) -> Disturbance:
        def add_noise(frame: Frame) -> Frame:
            image = frame.image
            noise = rng.normal(0, fraction_of_mean * image.mean(), get_noise_shape(image))
            return replace(frame, image=(image + noise).astype(np.float32))

        return Disturbance(transform_frame=add_noise)

    return create_disturbance


# The keys are the row labels of the benchmarks' tables.
DISTURBANCE_KINDS = {
    "picture's centre covered": DisturbanceKind(
        0.004, lambda area, _: _make_screen_occlusion(_make_square(area, 0.5, 0.5))
    ),
    "picture's corner covered": DisturbanceKind(
        0.005, lambda area, rng: _make_screen_occlusion(_make_square(area, *rng.integers(0, 2, 2)))
    ),
    "picture's edge covered": DisturbanceKind(
        0.01, lambda area, rng: _make_screen_occlusion(_make_stripe(area, round(rng.random()), rng))
    ),
    "a hand anywhere": DisturbanceKind(
        0.005, lambda area, rng: _make_screen_occlusion(_make_square(area, *rng.random(2)))
    ),
    "a cable across it": DisturbanceKind(
        0.006, lambda area, rng: _make_screen_occlusion(_make_stripe(area, rng.random(), rng))
    ),
    "specks on it": DisturbanceKind(0.005, _make_specks),
    "a stripe without one colour": DisturbanceKind(0.01, _make_dead_color_stripe),
    "a reflection": DisturbanceKind(0.08, _make_reflection),
    "screen's gamma or tint": DisturbanceKind(0.3, _make_color_error),
    "screen dimmed": DisturbanceKind(0.6, lambda strength, _: scale_brightness(1 / (1 + strength))),
    "screen brightened": DisturbanceKind(10, lambda strength, _: scale_brightness(1 + strength)),
    "screen dimmed by PWM": DisturbanceKind(
        0.5,
        lambda strength, rng: make_pwm_flicker(1 / (1 + strength), float(rng.choice([180, 240]))),
    ),
    "a ghost of the last picture": DisturbanceKind(0.08, _make_ghosting),
    "screen turned": DisturbanceKind(0.15, _randomize_sign(rotate_screen)),
    "screen slid": DisturbanceKind(
        3, _randomize_sign(lambda mm: translate_screen(0.6 * mm, -0.8 * mm))
    ),
    "screen nearer or farther": DisturbanceKind(0.8, _randomize_sign(change_screen_distance)),
    "room light": DisturbanceKind(0.1, _make_ambient_light),
    "a lamp on the sensor's corner": DisturbanceKind(0.01, _make_stray_light),
    "sensor's edge covered": DisturbanceKind(
        0.001,
        lambda area, rng: _make_sensor_occlusion(_make_stripe(area, round(rng.random()), rng)),
    ),
    "dust on the sensor": DisturbanceKind(
        0.00003, lambda area, rng: _make_sensor_occlusion(_make_square(area, *rng.random(2)))
    ),
    "closed cells leak": DisturbanceKind(0.02, _make_setting_factory("closed_transmission")),
    "colours leak": DisturbanceKind(0.02, _make_setting_factory("colour_leak")),
    "blur in the centre": DisturbanceKind(0.6, _make_setting_factory("blur_centre_px")),
    "blur at the edge": DisturbanceKind(0.6, _make_setting_factory("blur_at_180_px")),
    "mask turned": DisturbanceKind(0.1, _randomize_sign(rotate_mask)),
    "mask slid": DisturbanceKind(0.03, _randomize_sign(translate_mask)),
    "mask's gap changed": DisturbanceKind(0.003, _randomize_sign(scale_mask_gap)),
    "mask cells stuck": DisturbanceKind(0.002, _make_stuck_mask_cells),
    "shaken": DisturbanceKind(0.25, _make_vibration),
    "sensor noise": DisturbanceKind(0.005, _make_noise_factory(lambda image: image.shape)),
    "noise on whole rows": DisturbanceKind(
        0.002, _make_noise_factory(lambda image: (image.shape[1], 1))
    ),
    "stale, torn or missing frames": DisturbanceKind(0.1, _make_frame_corruption),
}
# These kinds change settings that a field rig does not have.
REFERENCE_ONLY_KINDS = (
    "closed cells leak",
    "colours leak",
    "blur in the centre",
    "blur at the edge",
)
