from dataclasses import replace

import numpy as np
import pytest

from edge.rig.field.parameters import EFFECTS, disable_effects, sample_parameters
from edge.rig.field.rig import create_field_rig
from edge.rig.sim import propagation
from edge.sim_config import SIM_MASK_SHAPE, SimSettings

_propagate, _propagated = propagation.compute_psf, {}


@pytest.fixture(autouse=True)
def _propagate_each_mask_once(monkeypatch):
    """Cache PSFs: most tests share a mask and a gap, and propagation dominates their time."""

    def compute_cached_psf(pattern, settings):
        key = pattern.tobytes(), settings
        if key not in _propagated:
            if len(_propagated) > 11:
                del _propagated[next(reversed(_propagated))]
            _propagated[key] = _propagate(pattern, settings)
        return _propagated[key]

    monkeypatch.setattr(propagation, _propagate.__name__, compute_cached_psf)


@pytest.fixture
def quarter_open_mask():
    return (np.random.default_rng(3).random(SIM_MASK_SHAPE) < 0.25).astype(np.uint8) * 255


@pytest.fixture
def make_ideal_rig(quarter_open_mask):
    """Return a factory for rigs that have only the given imperfections."""
    ideal_settings = SimSettings(
        tilt=0, warp_px=0, flicker=0, hot_pixels=0, shift_between_recordings_px=0
    )
    ideal_parameters = replace(
        disable_effects(sample_parameters(0), *EFFECTS),
        reference=ideal_settings,
        crosstalk_on_axis=0,
    )

    def create_rig(mask=quarter_open_mask, **faults):
        rig, simulation = create_field_rig(0, 1, replace(ideal_parameters, **faults))
        rig.mask.set(mask)
        return rig, simulation

    return create_rig
