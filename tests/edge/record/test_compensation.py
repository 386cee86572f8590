"""Drift compensation keeps recordings attested after the rig's surroundings change."""

import numpy as np
import pytest

from benchmarks import rigs
from benchmarks.disturbances import DISTURBANCE_KINDS
from benchmarks.disturbed_rig import DisturbedRig
from benchmarks.field import DESK_DISTURBANCES
from edge import api
from edge.sim_config import SimSettings
from tests.support.device import load_speech
from tests.support.faults import make_frame_corrupter, record_samples

DISTURBANCES = {
    name: disturbance for name, disturbance in DESK_DISTURBANCES.items() if "covered" not in name
} | {
    "a reflection": DISTURBANCE_KINDS["a reflection"][1](0.25, np.random.default_rng(0)),
    "a lamp": DISTURBANCE_KINDS["a lamp on the sensor's corner"][1](0.1, np.random.default_rng(0)),
}


@pytest.mark.parametrize("name", DISTURBANCES)
def test_disturbance_needs_no_fallback(device, tmp_path, name):
    benchmark_device = rigs.Device(
        device.state_directory, device.seed, SimSettings(), device.key, device.metadata
    )
    recorder = benchmark_device.create_recorder(
        rig=DisturbedRig(benchmark_device, [DISTURBANCES[name]], 1).rig
    )
    assert record_samples(recorder, load_speech(3), tmp_path / "b.lmic").faults == []
    assert api.verify(tmp_path / "b.lmic", device.key).attested_seconds == 3


def test_corrupt_exposure_is_retried(device, tmp_path):
    recorder, _ = device.create_recorder(wrap_rig=make_frame_corrupter({1, 2, 3}))
    assert record_samples(recorder, load_speech(3), tmp_path / "b.lmic").rescued_seconds == 0


def test_failed_pose_search_is_not_repeated(device, tmp_path):
    undisturbed, rotated = (
        record_samples(
            device.create_recorder(screen_turn_degrees=rotation_degrees)[0],
            load_speech(16),
            tmp_path / f"{rotation_degrees}.lmic",
        )
        for rotation_degrees in (0, 40)
    )
    assert rotated.rescued_seconds == pytest.approx(16)
    assert rotated.optical_seconds < undisturbed.optical_seconds + 6
