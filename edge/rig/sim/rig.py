"""The simulated devices, on a virtual clock."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from calibration.signals.patterns import Grid, Picture
from edge.rig.protocols import Frame, Rig
from edge.rig.sim.optics import SimulatedOptics
from edge.rig.sim.sensor import SimulatedSensor
from edge.sim_config import SIM_MASK_SHAPE, SIM_SENSOR_SHAPE, SimSettings
from models_onnx.arrays import Bytes, Floats

MASK_SETTLE_SECONDS = 3.0
_STREAM_START_SECONDS = 0.3


class VirtualClock:
    """A `Clock` that advances only in `sleep_until`, and never blocks."""

    def __init__(self) -> None:
        self._now = 0.0

    def now(self) -> float:
        return self._now

    def sleep_until(self, moment: float) -> None:
        self._now = max(self._now, moment)


@dataclass
class _Flip:
    time: float
    picture: Picture
    electron_rate: Floats | None = None


class SimulatedScreen:
    """A `Screen` that flips on the next refresh, then cross-fades linearly to the new picture."""

    def __init__(self, settings: SimSettings, clock: VirtualClock, optics: SimulatedOptics) -> None:
        self.size = (settings.screen_height, settings.screen_width)
        self.flip_seconds = 1 / settings.refresh_hz
        self._settle_seconds = max(settings.settle_seconds, 1e-6)
        self._clock = clock
        self._optics = optics
        black = Picture(Grid(1, 1, 0, 0, 1, 1), np.zeros((3, 1, 1), np.uint8))
        self._flips = deque([_Flip(-1.0, black)], maxlen=8)

    def show(self, picture: Picture) -> float:
        refresh_index = math.floor(self._clock.now() / self.flip_seconds + 1e-9) + 1
        self._clock.sleep_until(refresh_index * self.flip_seconds)
        self._flips.append(_Flip(self._clock.now(), picture))
        return self._clock.now()

    def integrate_electrons(self, row_starts: Floats, exposure_seconds: float) -> Floats:
        """Return the electrons per raw pixel from all pictures that overlap an exposure.

        `row_starts` holds each bin row's start time. The result has shape `SIM_SENSOR_SHAPE`.
        """
        total = np.zeros(SIM_SENSOR_SHAPE)
        newer_cumulative: Floats = np.zeros_like(row_starts)
        for flip in reversed(self._flips):
            elapsed = row_starts - flip.time
            cumulative = self._integrate_fade_in(
                elapsed + exposure_seconds
            ) - self._integrate_fade_in(elapsed)
            weight = cumulative - newer_cumulative
            if weight.max() > 1e-9:
                if flip.electron_rate is None:
                    flip.electron_rate = self._optics.compute_electron_rate(flip.picture)
                total += weight[:, None] * flip.electron_rate
            newer_cumulative = cumulative
        return total

    def _integrate_fade_in(self, elapsed_seconds: Floats) -> Floats:
        """Return the integral of min(t / settle_seconds, 1) from 0 to `elapsed_seconds`."""
        fading = np.clip(elapsed_seconds, 0, self._settle_seconds)
        settled = np.maximum(elapsed_seconds - self._settle_seconds, 0)
        return np.asarray(fading**2 / (2 * self._settle_seconds) + settled)


@dataclass
class SimulatedMask:
    clock: VirtualClock
    optics: SimulatedOptics
    shape = SIM_MASK_SHAPE

    def set(self, pattern: Bytes) -> None:
        self.optics.set_mask(pattern)
        self.clock.sleep_until(self.clock.now() + MASK_SETTLE_SECONDS)


class SimulatedCamera:
    """A free-running stream with a rolling shutter."""

    shape = SIM_SENSOR_SHAPE

    def __init__(
        self,
        settings: SimSettings,
        clock: VirtualClock,
        screen: SimulatedScreen,
        sensor: SimulatedSensor,
        noise_rng: np.random.Generator,
    ) -> None:
        self.readout_seconds = settings.readout_seconds
        self._flicker = settings.flicker
        self._clock = clock
        self._screen = screen
        self._sensor = sensor
        self._noise_rng = noise_rng

    def start(self, exposure_seconds: float, frame_seconds: float) -> None:
        self._period_seconds = max(frame_seconds, self.readout_seconds)
        # As in libcamera, the frame duration takes precedence over the exposure time.
        self._exposure_seconds = min(exposure_seconds, self._period_seconds)
        # The camera's phase is independent of the screen's.
        self._first_start = (
            self._clock.now() + _STREAM_START_SECONDS + self._noise_rng.uniform(0, 0.02)
        )
        self._next_index = 0

    def next_frame(self, exposed_after: float) -> Frame:
        first_completion_time = self._first_start + self._exposure_seconds + self.readout_seconds
        newest_index = math.floor(
            (self._clock.now() - first_completion_time) / self._period_seconds
        )
        earliest_index = math.ceil((exposed_after - self._first_start) / self._period_seconds)
        index = max(self._next_index, newest_index, earliest_index)
        self._next_index = index + 1
        self._clock.sleep_until(first_completion_time + index * self._period_seconds)

        start = self._first_start + index * self._period_seconds
        row_starts = start + np.linspace(0, self.readout_seconds, SIM_SENSOR_SHAPE[1])
        electrons = self._screen.integrate_electrons(row_starts, self._exposure_seconds)
        image, clipped_fraction = self._sensor.read_image(
            electrons * self._noise_rng.normal(1, self._flicker)
        )
        return Frame(
            image, clipped_fraction, start + self._exposure_seconds, self._exposure_seconds
        )


def create_simulated_rig(
    settings: SimSettings, seed: int, noise_seed: int | None = None
) -> tuple[Rig, SimulatedOptics]:
    """Return the reference rig of device `seed`, and its optics, which callers may disturb.

    `noise_seed` defaults to `settings.noise_seed`, where 0 means unseeded noise.
    """
    if noise_seed is None:
        noise_seed = settings.noise_seed or None
    device_rng, noise_rng = np.random.default_rng(seed), np.random.default_rng(noise_seed)
    clock = VirtualClock()
    optics = SimulatedOptics(settings, device_rng, noise_rng)
    screen = SimulatedScreen(settings, clock, optics)
    camera = SimulatedCamera(
        settings, clock, screen, SimulatedSensor(settings, device_rng, noise_rng), noise_rng
    )
    return Rig(clock, screen, SimulatedMask(clock, optics), camera, simulated=True), optics
