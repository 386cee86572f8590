"""The simulated device of an evaluation: an enrolled one, or one calibrated on first use."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from edge.audit.attacks.testbed import load_or_calibrate_device
from edge.bundle.crypto import RecipientKey
from edge.config import load_config
from edge.device.state import StateDirectory
from edge.errors import InputError, WrongKeyError
from edge.keys.device_key import DeviceKey


@dataclass
class SimulatedDevice:
    rig_name: str
    seed: int
    # Identifies the rig and its calibration.
    fingerprint: str
    load_calibration: Callable[[], tuple[StateDirectory, DeviceKey]]

    @classmethod
    def from_seed(
        cls, rig_name: str, seed: int, config_directory: Path, cache_directory: Path
    ) -> Self:
        """Return a device that is calibrated under `cache_directory`. `seed` draws its mask."""
        settings = rig_name, seed, load_config(config_directory).sim
        fingerprint = hashlib.sha256(repr(settings).encode()).hexdigest()[:16]
        directory, rng = cache_directory / f"device-{fingerprint}", np.random.default_rng(seed)
        return cls(
            rig_name,
            seed,
            fingerprint,
            lambda: load_or_calibrate_device(directory, config_directory, seed, rig_name, rng),
        )

    @classmethod
    def from_enrollment(cls, state_directory: StateDirectory, key: DeviceKey) -> Self:
        """Return the device that is enrolled in `state_directory`, which is never modified."""
        if not key.facts["simulated"]:
            raise InputError(
                f"{key.name} belongs to a real rig, but a corpus is evaluated on a simulated one",
                hint="omit --psf, or calibrate with `lmic-edge calibrate-psf --rig sim`",
            )
        enrollment = state_directory.load_enrollment()
        if enrollment.recipient_public_key != RecipientKey.from_bytes(key.recipient).public_key:
            raise WrongKeyError(
                f"{key.name} is not the key of the rig that is enrolled in {state_directory.path}",
                hint="give --home the directory in which that key was calibrated",
            )
        settings = enrollment.recipient_public_key, load_config(state_directory.path).sim
        return cls(
            enrollment.rig_name, enrollment.seed, repr(settings), lambda: (state_directory, key)
        )

    @cached_property
    def calibration(self) -> tuple[StateDirectory, DeviceKey]:
        return self.load_calibration()

    @property
    def description(self) -> str:
        return f"rig {self.rig_name} --seed {self.seed}"
