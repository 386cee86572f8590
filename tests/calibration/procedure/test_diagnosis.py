"""A failed calibration names the measured cause, and writes a report that holds no secret."""

import json

import numpy as np
import pytest
from PIL import Image

from benchmarks.disturbances import make_pwm_flicker
from calibration.procedure.diagnosis import diagnose_rig
from calibration.procedure.mask import generate_mask
from edge.rig.field.rig import create_field_rig
from edge.rig.scheduler import ExposureScheduler
from edge.rig.sim.rig import create_simulated_rig
from edge.sim_config import SIM_MASK_SHAPE, SimSettings
from tests.support.device import run_cli
from tests.support.faults import wrap_camera_frames


def diagnose_with_mask(rig, model_error=0.001):
    rig.mask.set(generate_mask(SIM_MASK_SHAPE, np.random.default_rng(0)))
    return diagnose_rig(ExposureScheduler(rig).capture_frames, rig.screen.size, model_error)


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("light", {"green_electrons_per_second": 30}),
        ("room light", {"ambient_share": 5}),
        ("colour overlap", {"colour_leak": 0.33}),
        ("flicker", {"flicker": 0.2}),
    ],
)
@pytest.mark.slow
def test_bad_setting_is_diagnosed(cause, settings):
    metric = diagnose_with_mask(
        create_simulated_rig(SimSettings(**settings), 3, 0)[0]
    ).primary_metric
    assert (metric.cause, metric.severity > 1) == (cause, True)


@pytest.mark.slow
def test_banding_vibration_and_model_error_are_diagnosed():
    rig, optics = create_simulated_rig(SimSettings(), 3, 0)
    banded = wrap_camera_frames(
        rig, lambda _, frame: make_pwm_flicker(0.3, 60).transform_frame(frame)
    )
    assert diagnose_with_mask(banded).primary_metric.cause == "flicker"
    assert diagnose_with_mask(rig, model_error=0.2).primary_metric.cause == "model error"

    def shift_optics(frame_index, frame):
        optics.shift_px = np.random.default_rng(frame_index).normal(0, 2, 2)
        return frame

    metric = diagnose_with_mask(wrap_camera_frames(rig, shift_optics)).primary_metric
    assert (metric.cause, metric.value) == ("shake", pytest.approx(2 * 2**0.5 / 4, rel=0.4))


@pytest.mark.slow
def test_working_field_rig_is_within_limits():
    assert diagnose_with_mask(create_field_rig(3, 0)[0]).primary_metric.severity < 1


@pytest.mark.slow
def test_failure_writes_report_without_overwriting(tmp_path):
    (tmp_path / "lmic.toml").write_text("[sim]\nambient_share = 5\n")
    (tmp_path / "calibration-report.png").write_text("mine")
    stderr = run_cli(
        "calibrate-psf", "--rig", "sim", "--home", tmp_path, cwd=tmp_path, expected_exit_code=1
    ).stderr
    report = json.loads((tmp_path / "calibration-report-2.json").read_text())
    [metric] = [metric for metric in report["figures"] if metric["cause"] == "room light"]
    assert (
        f"room light is {metric['value']:g} % of a white screen's, and should be at most 40"
        in stderr
    )
    assert "calibration-report-2.png" in stderr
    assert np.asarray(Image.open(tmp_path / "calibration-report-2.png")).std() > 20
    assert (tmp_path / "calibration-report.png").read_text() == "mine"
    assert not (tmp_path / "key.npz").exists()
