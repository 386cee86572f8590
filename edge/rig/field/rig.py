"""The devices of a field rig, on a virtual clock."""

import math

import numpy as np

from calibration.signals.patterns import Picture
from edge.rig.field.parameters import FieldRigParameters, sample_parameters
from edge.rig.field.sensor import FieldSensor
from edge.rig.field.simulation import FieldSimulation
from edge.rig.protocols import Rig
from edge.rig.sim.rig import MASK_SETTLE_SECONDS, SimulatedCamera, SimulatedScreen, VirtualClock
from edge.sim_config import SIM_MASK_SHAPE
from models_onnx.arrays import Bytes, Floats


class FieldScreen(SimulatedScreen):
    """A `Screen` that flips on the next refresh. The simulation models the panel's response."""

    def __init__(self, clock: VirtualClock, simulation: FieldSimulation) -> None:
        self.size = (simulation.parameters.monitor.height, simulation.parameters.monitor.width)
        self.flip_seconds = 1 / simulation.parameters.reference.refresh_hz
        self._clock = clock
        self._simulation = simulation

    def show(self, picture: Picture) -> float:
        refresh_count = math.floor(self._clock.now() / self.flip_seconds + 1e-9)
        self._clock.sleep_until((refresh_count + 1) * self.flip_seconds)
        self._simulation.record_flip(picture)
        return self._clock.now()

    def integrate_electrons(self, row_starts: Floats, exposure_seconds: float) -> Floats:
        return self._simulation.integrate_electrons(row_starts, exposure_seconds)


class FieldMask:
    """A `Mask`. On a rig with a diffuser, the pattern has no effect."""

    shape = SIM_MASK_SHAPE

    def __init__(self, clock: VirtualClock, simulation: FieldSimulation) -> None:
        self._clock = clock
        self._simulation = simulation

    def set(self, pattern: Bytes) -> None:
        self._simulation.optics.set_mask(pattern)
        self._clock.sleep_until(self._clock.now() + MASK_SETTLE_SECONDS)


def create_field_rig(
    seed: int, noise_seed: int | None = None, parameters: FieldRigParameters | None = None
) -> tuple[Rig, FieldSimulation]:
    """Return a field rig and its simulation. `parameters` defaults to those sampled from `seed`."""
    parameters = parameters or sample_parameters(seed)
    clock, noise_rng = VirtualClock(), np.random.default_rng(noise_seed)
    simulation = FieldSimulation(parameters, clock, noise_rng)
    screen = FieldScreen(clock, simulation)
    camera = SimulatedCamera(
        parameters.reference, clock, screen, FieldSensor(parameters, clock, noise_rng), noise_rng
    )
    return Rig(clock, screen, FieldMask(clock, simulation), camera, simulated=True), simulation
