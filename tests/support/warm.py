"""Imported once by the process that commands are forked from."""

import numpy as np

import tests.support.forked  # noqa: F401
from calibration.procedure.mask import generate_mask
from calibration.signals.patterns import Grid, Picture
from edge.rig.sim.rig import create_simulated_rig
from edge.sim_config import SimSettings

# PSFs are cached: the one that every simulated rig begins with, and the shared device's.
rig, optics = create_simulated_rig(SimSettings(), 0)
rig.mask.set(generate_mask(rig.mask.shape, np.random.default_rng(1)))
optics.compute_electron_rate(Picture(Grid(1, 1, 0, 0, 1, 1), np.zeros((3, 1, 1), np.uint8)))
