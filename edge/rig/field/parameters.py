"""The randomly sampled parameters of a field rig."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edge.rig.field.spectra import ColorFilters, Primaries, Spectra, Triple
from edge.sim_config import SimSettings

type Pair = tuple[float, float]
_REFERENCE = SimSettings()
# The angle of incidence at which the `*_at_edge` parameters apply.
EDGE_RADIANS = math.radians(40)


@dataclass(frozen=True)
class Monitor:
    inches: float
    height: int
    width: int
    distance_mm: float

    @property
    def pixel_mm(self) -> float:
        return 25.4 * self.inches / math.hypot(self.height, self.width)


REFERENCE_MONITOR = Monitor(24.1, 1200, 1920, 300)
MONITORS = (
    Monitor(7, 480, 800, 90),
    Monitor(10.1, 800, 1280, 130),
    Monitor(15.6, 1080, 1920, 200),
    Monitor(21.5, 1080, 1920, 280),
    REFERENCE_MONITOR,
    Monitor(27, 1440, 2560, 350),
)


@dataclass(frozen=True)
class FieldRigParameters:
    """Pairs are (down, right). A direction is an angle from the right toward down."""

    # Seeds the warp, tilt, sensor defects, ambient light profile and diffuser surface.
    seed: int

    spectra: Spectra | None

    glass_fraction: float

    monitor_dimming_degrees: float
    pixel_dimming_degrees: float
    slant_blur_px: float

    closed_on_axis: float
    # The maximum, toward `leak_direction_degrees`, and the minimum, opposite it.
    closed_at_edge: Pair
    leak_direction_degrees: float

    # The fraction of a pixel's light that its neighbors collect, and its increase at the edge.
    crosstalk_on_axis: float
    crosstalk_at_edge: float
    corner_shading: Triple
    # Each color's brightest point, as a fraction of the distance from the center to a corner.
    shading_centers: tuple[Pair, Pair, Pair]

    turn_degrees: float
    # The angles by which the monitor's bottom and right edges lean away.
    lean_degrees: Pair
    offset_mm: Pair

    lag_seconds: float
    response_seconds: float
    tail_fraction: float
    tail_seconds: float
    # The fraction of a refresh period between scanning out the top row and the bottom row.
    scanout_fraction: float

    mask_ripple: float
    mask_ripple_hz: float
    backlight_ripple: float
    backlight_ripple_hz: float

    nonlinearity: float
    row_noise_electrons: float
    black_drift_electrons: float

    ambient_share: float
    ambient_unevenness: float
    ambient_flicker: float
    ambient_flicker_hz: float

    monitor: Monitor
    # The reduced distance: glass counts as its thickness divided by its refractive index.
    gap_mm: float
    light: float
    diffuser: bool

    # Supplies the parameters that are not sampled: blur, stray light, tilt, warp and noise.
    reference: SimSettings = _REFERENCE


def sample_parameters(seed: int) -> FieldRigParameters:
    # This stream is independent of those that `seed` selects for the warp and other profiles.
    rng = np.random.default_rng([seed, 1])

    def sample_uniform(low: float, high: float) -> float:
        return float(rng.uniform(low, high))

    def sample_triple(low: float, high: float) -> Triple:
        return sample_uniform(low, high), sample_uniform(low, high), sample_uniform(low, high)

    def sample_offset(radius: float) -> Pair:
        length, direction = sample_uniform(0, radius), sample_uniform(0, 2 * math.pi)
        return length * math.sin(direction), length * math.cos(direction)

    def sample_filters(widths: Pair, floors: Pair) -> ColorFilters:
        green = (sample_uniform(530, 545), sample_uniform(*widths))
        blue = (sample_uniform(455, 470), sample_uniform(*widths))
        return ColorFilters(sample_uniform(580, 595), *green, *blue, sample_triple(*floors))

    primaries = Primaries(
        peaks=(sample_uniform(605, 630), sample_uniform(525, 545), sample_uniform(445, 460)),
        widths=(sample_uniform(35, 65), sample_uniform(55, 90), sample_uniform(20, 30)),
        blue_tail=sample_uniform(0.03, 0.1),
    )
    edge_transmissions = sample_uniform(0.05, 0.25), sample_uniform(0.05, 0.25)
    return FieldRigParameters(
        seed=seed,
        spectra=Spectra(
            primaries,
            sample_filters((70, 125), (0.005, 0.06)),
            sample_filters((80, 120), (0.03, 0.06)),
        ),
        glass_fraction=sample_uniform(0.3, 0.6),
        monitor_dimming_degrees=sample_uniform(40, 70),
        pixel_dimming_degrees=sample_uniform(40, 70),
        slant_blur_px=sample_uniform(0, 5),
        closed_on_axis=sample_uniform(0.005, 0.02),
        closed_at_edge=(max(edge_transmissions), min(edge_transmissions)),
        leak_direction_degrees=sample_uniform(0, 360),
        # On the axis, the overlap of the spectra takes the place of the reference rig's leak.
        crosstalk_on_axis=0.0,
        crosstalk_at_edge=sample_uniform(0.1, 0.3),
        corner_shading=sample_triple(0.65, 0.8),
        shading_centers=(sample_offset(0.15), sample_offset(0.15), sample_offset(0.15)),
        turn_degrees=sample_uniform(-3, 3),
        lean_degrees=sample_offset(5),
        offset_mm=sample_offset(20),
        lag_seconds=sample_uniform(0.01, 0.03),
        response_seconds=sample_uniform(0.003, 0.01),
        tail_fraction=sample_uniform(0.01, 0.04),
        tail_seconds=sample_uniform(0.03, 0.06),
        scanout_fraction=1.0,
        mask_ripple=sample_uniform(0.01, 0.04),
        mask_ripple_hz=sample_uniform(35, 90),
        backlight_ripple=sample_uniform(0, 0.2),
        backlight_ripple_hz=sample_uniform(200, 1000),
        nonlinearity=sample_uniform(0, 0.04),
        row_noise_electrons=sample_uniform(0.1, 0.3),
        black_drift_electrons=0.5,
        ambient_share=sample_uniform(0.01, 0.06),
        ambient_unevenness=sample_uniform(0.2, 0.6),
        ambient_flicker=sample_uniform(0.1, 0.6),
        ambient_flicker_hz=float(rng.choice([100, 120])),
        monitor=MONITORS[rng.integers(len(MONITORS))],
        gap_mm=sample_uniform(2.5, 4.5),
        light=2 ** sample_uniform(-1, 1),
        # Deterministic, so that any five consecutive seeds include one diffuser.
        diffuser=seed % 5 == 4,
    )


# For each effect, the values that match the reference rig as closely as possible.
_DISABLED_EFFECT_VALUES: dict[str, dict[str, Any]] = {
    "filters": {"spectra": None, "crosstalk_on_axis": _REFERENCE.colour_leak},
    "glass": {"glass_fraction": 0.0},
    "slant": {
        "monitor_dimming_degrees": math.inf,
        "pixel_dimming_degrees": math.inf,
        "slant_blur_px": 0.0,
    },
    "closed cells": {
        "closed_on_axis": _REFERENCE.closed_transmission,
        "closed_at_edge": (_REFERENCE.closed_transmission,) * 2,
    },
    "crosstalk": {
        "crosstalk_at_edge": 0.0,
        "corner_shading": (_REFERENCE.corner_shading,) * 3,
        "shading_centers": ((0.0, 0.0),) * 3,
    },
    "pose": {"turn_degrees": 0.0, "lean_degrees": (0.0, 0.0), "offset_mm": (0.0, 0.0)},
    # Settles in about the reference rig's 50 ms.
    "panel": {
        "lag_seconds": 0.03,
        "response_seconds": 0.003,
        "tail_fraction": 0.0,
        "scanout_fraction": 0.0,
    },
    "ripple": {"mask_ripple": 0.0, "backlight_ripple": 0.0},
    "sensor": {"nonlinearity": 0.0, "row_noise_electrons": 0.0, "black_drift_electrons": 0.0},
    "room": {
        "ambient_share": _REFERENCE.ambient_share,
        "ambient_unevenness": 0.0,
        "ambient_flicker": 0.0,
    },
    # The gap at which 928 screen pixels span 256 px.
    "parts": {"monitor": REFERENCE_MONITOR, "gap_mm": 3.8, "light": 1.0, "diffuser": False},
}
EFFECTS = tuple(_DISABLED_EFFECT_VALUES)


def disable_effects(parameters: FieldRigParameters, *effects: str) -> FieldRigParameters:
    """Return `parameters` with the named `EFFECTS` reset to the reference rig's values."""
    for effect in effects:
        parameters = replace(parameters, **_DISABLED_EFFECT_VALUES[effect])
    return parameters
