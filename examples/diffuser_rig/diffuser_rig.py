"""A small simulated rig of another shape, written against `edge.api` alone.

pip install ./examples/diffuser_rig
lmic-edge calibrate-psf --rig diffuser --seed 1
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, signal

from edge.api import Frame, Picture, Rig

# The sensor has the bins of a Camera Module 2.
SCREEN_SHAPE, SENSOR_SHAPE, PIXELS_PER_BIN = (720, 960), (102, 136), 8
FULL_SCALES_PER_SECOND, ELECTRONS_PER_BIN = 1.5, 2e6


@dataclass
class Clock:
    time: float = 0.0

    def now(self) -> float:
        return self.time

    def sleep_until(self, moment: float) -> None:
        self.time = max(self.time, moment)


class Screen:
    size, flip_seconds = SCREEN_SHAPE, 1 / 60

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._flips = [(-1.0, np.zeros((3, *(n // PIXELS_PER_BIN for n in SCREEN_SHAPE))))]

    def show(self, picture: Picture) -> float:
        grid, light = picture.grid, np.zeros((3, *SCREEN_SHAPE))
        cells = (picture.levels / 255) ** 2.2
        area = light[:, grid.top :, grid.left :][:, : grid.height, : grid.width]
        area[:] = cells.repeat(grid.cell_height, axis=1).repeat(grid.cell_width, axis=2)
        rows = light.reshape(3, -1, PIXELS_PER_BIN, SCREEN_SHAPE[1]).mean(axis=2)
        scene = rows.reshape(*rows.shape[:2], -1, PIXELS_PER_BIN).mean(axis=3)
        self._clock.sleep_until(self._clock.now() + self.flip_seconds)
        self._flips = [*self._flips[-3:], (self._clock.now(), scene)]
        return self._clock.now()

    def get_scene_at(self, moment: float) -> NDArray[np.float64]:
        """Return the scene displayed at `moment`, which a newer picture may have replaced."""
        return next(scene for time, scene in reversed(self._flips) if time <= moment)


class Diffuser:
    shape = (1, 1, 3)

    def set(self, pattern: NDArray[np.uint8]) -> None:
        """Ignore `pattern`: a diffuser cannot change."""


class Camera:
    shape, readout_seconds = (3, *SENSOR_SHAPE), 0.01

    def __init__(self, clock: Clock, screen: Screen, seed: int) -> None:
        self._clock, self._screen, self._noise = clock, screen, np.random.default_rng()
        spots = np.random.default_rng(seed).random((3, 41, 41)) < 0.03
        psf = ndimage.gaussian_filter(np.pad(spots * 1.0, ((0, 0), (4, 4), (4, 4))), (0, 0.9, 0.9))
        self._psf = psf / psf.sum(axis=(1, 2), keepdims=True)

    def start(self, exposure_seconds: float, frame_seconds: float) -> None:
        self._exposure, self._period = exposure_seconds, frame_seconds
        self._next_start = self._clock.now()

    def next_frame(self, exposed_after: float) -> Frame:
        skipped_frames = max(0, math.ceil((exposed_after - self._next_start) / self._period))
        start = self._next_start + skipped_frames * self._period
        self._next_start = start + self._period
        self._clock.sleep_until(start + self._exposure + self.readout_seconds)
        scene = np.pad(self._screen.get_scene_at(start), ((0, 0), (6, 6), (8, 8)))
        light = signal.fftconvolve(scene, self._psf, "same", axes=(1, 2)).clip(0) + 0.01
        electrons = light * FULL_SCALES_PER_SECOND * self._exposure * ELECTRONS_PER_BIN
        image = (self._noise.poisson(electrons) / ELECTRONS_PER_BIN).astype(np.float32)
        return Frame(
            image.clip(0, 1), float((image >= 1).mean()), start + self._exposure, self._exposure
        )


@contextmanager
def open_rig(seed: int) -> Iterator[Rig]:
    """Yield the rig. A real driver opens its devices here, and releases them afterward."""
    clock = Clock()
    screen = Screen(clock)
    yield Rig(clock, screen, Diffuser(), Camera(clock, screen, seed), simulated=True)
