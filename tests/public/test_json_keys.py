"""Every command keeps its released JSON keys. The audit's own tests check its two slow commands."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.captures import FITTED_COUNT, simulate_pairs
from tests.support.device import SPEECH_PATH, run_cli_json
from tests.support.public import assert_released_keys

GOLDEN = Path(__file__).parents[1] / "golden/v2"
ENVIRONMENT = {"LMIC_NEW_PASSPHRASE": "a different long passphrase"}
# Each command line, with its expected exit code.
QUICK_COMMANDS = {
    "record --input speech.flac --seconds 0.5 --home home": 0,
    "play bundles/exact.lmic --psf key.npz -o out.wav": 0,
    "play bundles/faults.lmic --psf key.npz -o out.wav": 3,
    "play bundles --psf key.npz -o out/": 3,
    "play missing.lmic --psf key.npz": 1,
    "play": 2,
    "verify bundles/exact.lmic": 0,
    "verify bundles/exact.lmic --psf key.npz": 0,
    "verify bundles --psf key.npz": 3,
    "info bundles/exact.lmic": 0,
    "info bundles/faults.lmic --psf key.npz": 0,
    "info bundles": 0,
    "info bundles --psf key.npz": 0,
    "export bundles/exact.lmic --psf key.npz -o out.npz": 0,
    "key info key.npz": 0,
    "key passwd key.npz --out copy.npz": 0,
    "key grant bundles/exact.lmic --psf key.npz -o grant.npz": 0,
    "key grant bundles --psf key.npz -o grants/": 0,
    "key signer --psf key.npz": 0,
    "key signer --home home -o device.pub": 0,
    "models list": 0,
    "models roundtrip speech.flac -o out.wav": 0,
    "doctor --aim --home home": 0,
    "doctor --snapshot --home home": 0,
    "audit zebra scores.txt trials.txt": 0,
}


@pytest.fixture
def run_command(device, tmp_path):
    """Return a function that runs a command line in a directory with every input that it needs."""
    (tmp_path / "bundles").mkdir()
    for name in ("exact.lmic", "faults.lmic"):
        shutil.copy(GOLDEN / name, tmp_path / "bundles")
    shutil.copy(GOLDEN / "key.npz", tmp_path)
    shutil.copy(SPEECH_PATH, tmp_path)
    device.copy_state(tmp_path)
    (tmp_path / "scores.txt").write_text("a b 2\na c 1\nb c 0\nb d -1\n")
    (tmp_path / "trials.txt").write_text("a b target\na c nontarget\nb c target\nb d nontarget\n")

    def run_and_check(command, exit_code=0):
        output = run_cli_json(
            *shlex.split(command), expected_exit_code=exit_code, cwd=tmp_path, env=ENVIRONMENT
        )
        assert_released_keys(command, output)

    return run_and_check


@pytest.mark.parametrize("command", QUICK_COMMANDS)
def test_command_keeps_json_keys(run_command, command):
    run_command(command, QUICK_COMMANDS[command])


def test_calibration_keeps_json_keys(run_command):
    run_command("calibrate-psf --rig sim --home new --out new.npz")


def test_demo_keeps_json_keys(demo):
    assert_released_keys("demo", demo[1])


def test_doctor_keeps_json_keys(run_command, tmp_path):
    (tmp_path / "home/lmic.toml").write_text('[recording]\ncodec = "absent"\n')
    run_command("doctor --home home", 1)


@pytest.mark.slow
def test_capture_commands_keep_json_keys(run_command, tmp_path):
    shown, captured = simulate_pairs()
    np.savez(
        tmp_path / "pairs.npz", shown=shown[:FITTED_COUNT], captured=captured[:FITTED_COUNT, ..., 1]
    )
    np.save(tmp_path / "captures.npy", captured[FITTED_COUNT : FITTED_COUNT + 1, ..., 1])
    run_command("calibrate-psf --from-captures pairs.npz --out captures-key.npz")
    run_command("key info captures-key.npz")
    run_command("reconstruct captures.npy --psf captures-key.npz")
