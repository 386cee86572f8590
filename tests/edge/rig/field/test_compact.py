"""Tests of the simulated compact build."""

from dataclasses import asdict

import pytest

from edge.config import Config
from edge.rig.factory import COMPACT_RIG_NAME, open_rig
from edge.rig.field.compact import COMPACT_PANELS, sample_compact_parameters
from edge.rig.field.parameters import sample_parameters
from edge.sim_config import SimSettings


@pytest.mark.parametrize("seed", range(len(COMPACT_PANELS)))
def test_only_panel_and_mask_differ_from_field_rig(seed):
    compact, field = sample_compact_parameters(seed, SimSettings()), sample_parameters(seed)
    changed_names = {
        name for name, value in asdict(compact).items() if value != asdict(field)[name]
    }
    assert changed_names <= {"monitor", "diffuser", "turn_degrees"} and compact.diffuser
    panel = compact.monitor
    assert compact.turn_degrees - field.turn_degrees == pytest.approx(90 * (seed == 0))
    assert 3.5 <= panel.inches <= 7
    assert panel.distance_mm == pytest.approx(25.4 * panel.inches / 2, abs=1)


def test_factory_opens_compact_rig():
    with open_rig(COMPACT_RIG_NAME, 1, Config()) as rig:
        assert rig.simulated and rig.screen.size == (320, 480)
