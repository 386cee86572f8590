"""Runs `lmic-edge` with the bench's optics as the Pi's rig, on a virtual clock.

Calibrating under emulation would take most of an hour. The earlier release runs this too.
"""

import math
import runpy
from contextlib import nullcontext

import numpy as np
from bench import optics

from edge.rig.pi import rig as pi
from edge.rig.pi.mask import FixedMask
from edge.rig.protocols import Frame, Rig
from edge.rig.sim.rig import VirtualClock


class Screen:
    size, flip_seconds = optics.SCREEN_SIZE, 1 / 60

    def __init__(self, clock):
        self._clock, self.flips = clock, []

    def show(self, picture):
        grid, pixels = picture.grid, np.zeros((3, *self.size), np.uint8)
        cells = picture.levels.repeat(grid.cell_height, axis=1).repeat(grid.cell_width, axis=2)
        pixels[:, grid.top :, grid.left :][:, : cells.shape[1], : cells.shape[2]] = cells
        # With no vsync, the guest's picture can appear at any time during the call.
        self.flips = [*self.flips[-3:], (self._clock.now(), optics.compute_scene(pixels))]
        self._clock.sleep_until(self._clock.now() + self.flip_seconds)
        return self._clock.now()


class Camera:
    shape, readout_seconds = optics.SENSOR_SHAPE, 0.025

    def __init__(self, clock, screen):
        self._clock, self._screen = clock, screen

    def start(self, exposure_seconds, frame_seconds):
        self._exposure, self._period = exposure_seconds, frame_seconds
        self._next_start = self._clock.now()

    def next_frame(self, exposed_after):
        skipped_frame_count = max(0, math.ceil((exposed_after - self._next_start) / self._period))
        start = self._next_start + skipped_frame_count * self._period
        self._next_start = start + self._period
        self._clock.sleep_until(start + self._exposure + self.readout_seconds)
        fractions = optics.iter_exposure_fractions(
            self._screen.flips, start, start + self._exposure
        )
        scene = sum(fraction * scene for scene, fraction in fractions)
        image = (optics.simulate_exposure(scene, self._exposure).astype(np.float32) - 256) / 3839
        return Frame(image, float((image >= 1).mean()), start + self._exposure, self._exposure)


def open_rig(config):
    screen = Screen(clock := VirtualClock())
    return nullcontext(Rig(clock, screen, FixedMask(), Camera(clock, screen), simulated=False))


pi.open_pi_rig = open_rig
runpy.run_module("edge", run_name="__main__")
