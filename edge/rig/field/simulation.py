"""The state of a field rig: its parameters, scheduled disturbances and displayed pictures."""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibration.signals.patterns import Picture
from edge.rig.field.disturbance import Disturbance
from edge.rig.field.optics import FieldOptics
from edge.rig.field.parameters import FieldRigParameters
from edge.rig.field.projection import PointSources, ScreenProjection
from edge.rig.field.shutter import RollingShutter
from edge.rig.protocols import Clock
from models_onnx.arrays import Floats

# Older pictures are dropped once they contribute less than this fraction of an exposure.
_MIN_GHOST_FRACTION = 2e-5
# Exceeds the flips, at one per refresh, within the longest exposure plus the panel's tail.
_MAX_FLIP_HISTORY = 128


@dataclass
class _Flip:
    time: float
    picture: Picture
    cached_sources: tuple[ScreenProjection, PointSources] | None = None

    def get_sources(self, projection: ScreenProjection) -> PointSources:
        if self.cached_sources is None or self.cached_sources[0] is not projection:
            self.cached_sources = projection, projection.sample_sources(self.picture)
        return self.cached_sources[1]


class FieldSimulation:
    """Computes the light that reaches a field rig's sensor over time."""

    def __init__(
        self, parameters: FieldRigParameters, clock: Clock, noise_rng: np.random.Generator
    ) -> None:
        self.parameters = parameters
        self.optics = FieldOptics(parameters, noise_rng)
        self._clock = clock
        self._phases = noise_rng.uniform(0, 1, 6)
        self._flips: deque[_Flip] = deque(maxlen=_MAX_FLIP_HISTORY)
        self._change_times: list[float] = []
        self._changes: list[dict[str, Any]] = []

    def schedule_disturbance(self, at: float | None = None, **changes: Any) -> None:
        """Set fields of `Disturbance` from the time `at` on the rig's clock, by default now.

        Each value replaces the field's previous one, and is relative to the undisturbed rig. An
        exposure uses the values at its midpoint.
        """
        Disturbance(**changes)  # Validates the names and values.
        start_time = self._clock.now() if at is None else at
        index = bisect_right(self._change_times, start_time)
        self._change_times.insert(index, start_time)
        self._changes.insert(index, changes)

    def get_disturbance(self, at: float | None = None) -> Disturbance:
        """Return the disturbance in effect at the time `at`, by default now."""
        change_count = bisect_right(self._change_times, self._clock.now() if at is None else at)
        latest = {
            name: value for change in self._changes[:change_count] for name, value in change.items()
        }
        return Disturbance(**latest)

    def compute_electron_rate(self, picture: Picture) -> Floats:
        """Return the steady-state electrons per second in each bin's mean raw pixel.

        This is the ground truth for calibration, without noise, ripple or vibration.
        """
        disturbance = self.get_disturbance()
        self.optics.set_placement(disturbance.placement)
        screen_rate = (
            disturbance.brightness * disturbance.pwm_duty * self.optics.compute_steady_rate(picture)
        )
        return np.asarray(screen_rate + self.optics.ambient_rate)

    def record_flip(self, picture: Picture) -> None:
        self._flips.append(_Flip(self._clock.now(), picture))

    def integrate_electrons(self, row_starts: Floats, exposure_seconds: float) -> Floats:
        """Return the electrons per raw pixel from ambient light and all visible pictures.

        `row_starts` holds each bin row's start time. The result has shape `SIM_SENSOR_SHAPE`.
        """
        parameters, optics = self.parameters, self.optics
        disturbance = self.get_disturbance((row_starts[0] + row_starts[-1] + exposure_seconds) / 2)
        optics.set_placement(disturbance.placement)
        shutter = RollingShutter(
            parameters, disturbance, self._phases, row_starts, exposure_seconds
        )
        scanout_seconds = parameters.scanout_fraction / parameters.reference.refresh_hz
        delays = parameters.lag_seconds + scanout_seconds * optics.projection.row_positions

        pictures = []
        newer_cumulative: Floats = np.zeros((row_starts.size, delays.size))
        for age, flip in enumerate(reversed(self._flips)):
            if flip.time + parameters.lag_seconds > row_starts[-1] + exposure_seconds:
                continue
            cumulative = shutter.integrate_step_response(flip.time + delays)
            sources = flip.get_sources(optics.projection)
            pictures.append(
                (sources, (cumulative - newer_cumulative)[:, slice(*sources.window[:2])])
            )
            newer_cumulative = cumulative
            if (
                shutter.backlight_seconds[:, None] - newer_cumulative
            ).max() < _MIN_GHOST_FRACTION * shutter.backlight_seconds.max():
                # Later exposures will see still less of the older pictures.
                while len(self._flips) > age + 1:
                    self._flips.popleft()
                break
        background = (
            shutter.backlight_seconds[:, None] * optics.black_rate
            + shutter.ambient_seconds[:, None] * optics.ambient_rate
        )
        return np.asarray(
            background + optics.integrate_pictures(pictures, shutter.sample_vibration())
        )
