"""The reference rig's sensor, with nonlinearity, row noise and black-level drift."""

import math

import numpy as np

from edge.rig.field.parameters import FieldRigParameters
from edge.rig.protocols import Clock
from edge.rig.sim.sensor import SimulatedSensor
from edge.sim_config import SIM_SENSOR_SHAPE
from models_onnx.arrays import Floats

_DRIFT_TIME_CONSTANT_SECONDS = 2.0
# Red and blue pixels lie on alternate raw rows, and green ones on both.
_ROW_NOISE_WEIGHTS = np.array([[1, 0], [0.5**0.5, 0.5**0.5], [0, 1]])


class FieldSensor(SimulatedSensor):
    """The simulated sensor with a field rig's additional imperfections."""

    def __init__(
        self, parameters: FieldRigParameters, clock: Clock, noise_rng: np.random.Generator
    ) -> None:
        super().__init__(
            parameters.reference, np.random.default_rng([parameters.seed, 6]), noise_rng
        )
        self._parameters = parameters
        self._clock = clock
        self._drift, self._drift_time = 0.0, -math.inf

    def read_image(self, electrons: Floats) -> tuple[Floats, float]:
        parameters, full_well = self._parameters, self._parameters.reference.full_well_electrons
        compressed = electrons * (
            1 - parameters.nonlinearity * np.minimum(electrons / full_well, 1)
        )
        image, clipped_fraction = super().read_image(compressed)

        # The drift is an Ornstein-Uhlenbeck process with unit variance.
        correlation = math.exp(
            (self._drift_time - self._clock.now()) / _DRIFT_TIME_CONSTANT_SECONDS
        )
        self._drift = (
            correlation * self._drift
            + math.sqrt(1 - correlation**2) * self._noise_rng.standard_normal()
        )
        self._drift_time = self._clock.now()
        row_noise = _ROW_NOISE_WEIGHTS @ self._noise_rng.standard_normal((2, SIM_SENSOR_SHAPE[1]))
        offset = (
            parameters.row_noise_electrons * row_noise
            + parameters.black_drift_electrons * self._drift
        )
        return np.minimum(image + offset[..., None] / full_well, 1).astype(
            np.float32
        ), clipped_fraction
