"""Tests of `doctor --aim` and `doctor --snapshot`."""

import itertools
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from calibration.procedure.characterization import MAX_BLACK_TO_WHITE_RATIO, MAX_WHITE_RATE
from calibration.procedure.diagnosis import GAP_RANGE_MM, MAX_ROOM_LIGHT_PERCENT
from edge.cli.doctor import doctor
from edge.doctor.aim import GOOD_BRIGHTNESS_RANGE, iter_aim_measurements
from edge.rig.sim.rig import create_simulated_rig
from edge.sim_config import SimSettings
from tests.support.device import run_cli, run_cli_json
from tests.support.faults import wrap_camera_frames


@pytest.mark.parametrize(
    ("turn", "down", "right", "expected_directions"),
    [
        (0, -30, -150, ["up", "left"]),
        # An upside-down camera must be told the opposite of what its image shows.
        (180, -40, -50, ["down", "right"]),
    ],
)
def test_advice_centers_camera(turn, down, right, expected_directions):
    settings = SimSettings(screen_turn_degrees=turn, screen_down_px=down, screen_right_px=right)
    rig, optics = create_simulated_rig(settings, seed=3, noise_seed=0)
    height_px = settings.screen_height / settings.screen_pixels_per_px
    advice_history = []
    for measurement in itertools.islice(iter_aim_measurements(rig), 6):
        advice_history.append(measurement.advice)
        if measurement.good:
            break
        optics.shift_px -= (
            np.array([measurement.down, measurement.right]) * height_px * (-1 if turn else 1)
        )
    assert [
        w for w in advice_history[0].split() if w in ("up", "down", "left", "right")
    ] == expected_directions
    assert advice_history[-1] == "well aimed"
    assert np.abs(optics.shift_px).max() < 16


def test_exposure_tracks_light_and_reports_bad_light():
    rig, optics = create_simulated_rig(SimSettings(), seed=3, noise_seed=0)
    measurements = iter_aim_measurements(rig)
    baseline = next(measurements)
    assert baseline.good and baseline.clipped_share < 1e-4 and baseline.room_light_share < 0.05
    optics.brightness = 4
    assert next(measurements).clipped_share > 0.1
    assert next(measurements).brightness == pytest.approx(4 * baseline.brightness, rel=0.05)
    optics.brightness = 0
    assert "cannot tell where it points" in next(measurements).advice
    assert "the screen is on" in next(measurements).advice
    optics.brightness = 1000
    assert "clips" in next(measurements).advice


def test_aim_uses_enrolled_simulator(device, tmp_path):
    home = device.copy_state(tmp_path, "[sim]\nscreen_right_px = 60\n").state_directory
    measurement = run_cli_json("doctor", "--aim", "--home", home, expected_exit_code=1)
    assert measurement["advice"].startswith("aim right") and measurement["right"] > 0.1


def test_aim_before_calibration_runs_until_interrupt(tmp_path, monkeypatch):
    def interrupt_at_frame_20(number, frame):
        if number == 20:
            raise KeyboardInterrupt
        return frame

    rig = replace(
        wrap_camera_frames(create_simulated_rig(SimSettings(), 3)[0], interrupt_at_frame_20),
        simulated=False,
    )
    monkeypatch.setattr("edge.rig.pi.rig.open_pi_rig", lambda config: nullcontext(rig))
    result = CliRunner().invoke(doctor, ["--aim", "--home", str(tmp_path)])
    assert result.exit_code == 0 and result.stdout.count("well aimed") == 2


@pytest.mark.parametrize("light", [9000, 0, 9e6])
def test_snapshot_shows_shadow_at_any_light_level(device, tmp_path, light):
    config = f"[sim]\nscreen_right_px = 100\ngreen_electrons_per_second = {light}\n"
    command = [
        "doctor",
        "--snapshot",
        "--home",
        device.copy_state(tmp_path, config).state_directory,
    ]
    peaks = run_cli_json(*command, cwd=tmp_path)["peaks"]
    assert "exists" in run_cli(*command, expected_exit_code=1, cwd=tmp_path).stderr
    spot = np.array(Image.open(tmp_path / "snapshot.png"))[30:, 512:1016].mean(axis=2)
    assert spot.shape == (380, 504)
    if light == 9000:
        assert peaks["white"] > 20 * peaks["black"]
        # If centered, the shadow's left edge would be at 50.
        assert np.argmax(spot.max(axis=0) > 60) == pytest.approx(150, abs=10)


@pytest.mark.slow
def test_light_advice_and_refusal_start_at_documented_limits():
    rig, optics = create_simulated_rig(SimSettings(), seed=3, noise_seed=0)
    baseline = next(iter_aim_measurements(rig))
    assert baseline.light_advice is None

    def get_message(brightness):
        optics.brightness = brightness / baseline.brightness
        return str(next(iter_aim_measurements(rig)))

    assert "under 2/s: remove a layer" in get_message(0.9 * GOOD_BRIGHTNESS_RANGE[0])
    assert "over 30/s: add a layer of neutral-density" in get_message(0.95 * MAX_WHITE_RATE)
    assert "must be under 80 full scales" in get_message(1.05 * MAX_WHITE_RATE)


def test_light_leak_gives_advice_and_no_sharpness():
    rig, _ = create_simulated_rig(SimSettings(ambient_share=2), seed=3, noise_seed=0)
    measurement = next(iter_aim_measurements(rig))
    assert "room light is over 40%" in measurement.light_advice
    assert measurement.sharpness is measurement.best_sharpness is None


def test_guide_states_limits_of_calibration():
    guide = (Path(__file__).parents[3] / "docs/hardware.md").read_text()
    rows = {line.split(" | ")[0]: line for line in guide.splitlines() if line.startswith("| ")}
    assert rows["| brightness"].endswith(
        "| {} to {} | {:g} and over |".format(*GOOD_BRIGHTNESS_RANGE, MAX_WHITE_RATE)
    )
    assert rows["| room light"].endswith(
        f"| at most {MAX_ROOM_LIGHT_PERCENT}% | over {MAX_BLACK_TO_WHITE_RATIO:.0%} |"
    )
    assert "{} to {} mm".format(*GAP_RANGE_MM) in guide
