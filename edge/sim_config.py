"""The `[sim]` settings, which define the reference rig. See docs/simulator.md for sources."""

import math
from dataclasses import dataclass

from edge.config_fields import make_range_field

# The simulated image: (RGB, rows, columns), in bins of 32x32 raw pixels.
SIM_SENSOR_SHAPE = (3, 95, 126)
# The simulated LCD's pixels in front of the sensor: (rows, columns, RGB).
SIM_MASK_SHAPE = (18, 24, 3)


@dataclass(frozen=True)
class SimSettings:
    """Parameters of the reference rig. Each field name is a configuration key.

    One px is 12.4 um (8x8 raw pixels), so the sensor is 507x380 px. A setting without a range
    accepts any non-negative value.
    """

    mask_turn_degrees: float = make_range_field(-360, 360, default=0.8)
    mask_distance_mm: float = make_range_field(0.1, 10_000, default=4.0)
    closed_transmission: float = make_range_field(0, 1, default=0.01)

    screen_width: int = make_range_field(64, 8192, default=1920)
    screen_height: int = make_range_field(64, 8192, default=1200)
    screen_distance_mm: float = make_range_field(0.1, 10_000, default=300.0)
    screen_pixels_per_px: float = make_range_field(0.1, 100, default=928 / 256)
    screen_gamma: float = make_range_field(0.1, 100, default=2.2)
    screen_black: float = make_range_field(0, 1, default=0.001)

    blur_centre_px: float = 3.0
    blur_at_180_px: float = 4.0
    stray_share: float = make_range_field(0, 1, default=0.2)
    stray_sigma_px: float = 40.0
    tilt: float = make_range_field(-1, 1, default=0.25)
    warp_px: float = 5.0

    corner_shading: float = make_range_field(0, 1, default=0.75)
    pixel_gain_spread: float = make_range_field(0, 1, default=0.01)
    hot_pixels: int = make_range_field(0, 100_000, default=20)
    colour_leak: float = make_range_field(0, 1, default=0.15)

    green_electrons_per_second: float = 9000.0
    red_blue_share: float = 0.6
    read_noise_electrons: float = 3.0
    full_well_electrons: float = make_range_field(1, math.inf, default=8000.0)

    flicker: float = make_range_field(0, 1, default=0.005)
    ambient_share: float = 0.02
    shift_between_recordings_px: float = 0.1

    settle_seconds: float = make_range_field(0, 10, default=0.05)
    readout_seconds: float = make_range_field(0, 10, default=0.023)
    refresh_hz: float = make_range_field(0.1, 10_000, default=60.0)

    # The screen's pose relative to the camera. Zeros mean upright and centered.
    screen_turn_degrees: float = make_range_field(-360, 360, default=0.0)
    screen_down_px: float = make_range_field(-1000, 1000, default=0.0)
    screen_right_px: float = make_range_field(-1000, 1000, default=0.0)
    # A nonzero seed gives the same noise each time that the rig is opened.
    noise_seed: int = 0
