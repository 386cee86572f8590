"""Rigs that plug in through an entry point."""

import json
import os
import tomllib
from pathlib import Path

import pytest
import soundfile

from edge.device.state import StateDirectory
from edge.rig.pi.binning import RawLayout
from tests.support.device import SPEECH_PATH, apply_codec_round_trip, run_cli, run_cli_json

EXAMPLE = Path(__file__).parents[3] / "examples" / "diffuser_rig"


@pytest.fixture
def plugin_options(tmp_path):
    """Return CLI options that expose the example plug-in and a broken one as installed."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    [(group, rigs)] = project["entry-points"].items()
    lines = [f"{name} = {target}" for name, target in (rigs | {"broken": "absent:rig"}).items()]
    (tmp_path / "example-1.0.dist-info").mkdir()
    (tmp_path / "example-1.0.dist-info/METADATA").write_text("Name: example\nVersion: 1.0\n")
    (tmp_path / "example-1.0.dist-info/entry_points.txt").write_text(
        "\n".join([f"[{group}]", *lines])
    )
    path = os.pathsep.join([str(tmp_path), str(EXAMPLE), os.environ.get("PYTHONPATH", "")])
    return {"cwd": tmp_path, "env": {"PYTHONPATH": path, "LMIC_HOME": str(tmp_path / "home")}}


@pytest.mark.slow
def test_example_plugin_calibrates_records_and_plays(plugin_options, tmp_path):
    report = run_cli_json(
        "calibrate-psf", "--rig", "diffuser", "--seed", 1, "--report", **plugin_options
    )
    assert report["simulated"] and report["times_real_time"] > 1
    text = (tmp_path / report["reports"][0]).read_text()
    assert len(text) < 2000
    assert json.loads(text)["figures"][-1]["cause"] == "model error"
    camera_module_2 = RawLayout.from_format("SBGGR10", 10, (1640, 1232))
    assert (
        StateDirectory(tmp_path / "home").load_enrollment().sensor_shape
        == camera_module_2.binned_shape
    )
    run_cli("record", "--input", SPEECH_PATH, "-o", "b.lmic", "--codec", "lite", **plugin_options)
    assert run_cli_json("verify", "b.lmic", "--psf", "key.npz", **plugin_options)["optics_match"]
    run_cli("play", "b.lmic", "--psf", "key.npz", "-o", "heard.wav", **plugin_options)
    expected = apply_codec_round_trip(soundfile.read(SPEECH_PATH, dtype="float32")[0])
    assert soundfile.read(tmp_path / "heard.wav")[0] == pytest.approx(expected, abs=2**-15)
    checks = run_cli_json("doctor", **plugin_options)["checks"]
    assert {"part": "camera", "verdict": "ok", "detail": "simulated", "fix": ""} in checks
    missing_plugin_result = run_cli(
        "record", "--input", SPEECH_PATH, "--home", tmp_path / "home", expected_exit_code=1
    )
    assert "no rig named 'diffuser'" in missing_plugin_result.stderr


def test_missing_or_broken_plugin_error_names_rig(plugin_options):
    assert (
        "broken, diffuser"
        in run_cli("calibrate-psf", "--rig", "other", expected_exit_code=1, **plugin_options).stderr
    )
    assert (
        "absent"
        in run_cli(
            "calibrate-psf", "--rig", "broken", expected_exit_code=1, **plugin_options
        ).stderr
    )
