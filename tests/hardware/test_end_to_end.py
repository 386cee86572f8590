"""The whole recorder on a real Pi. It calibrates into a temporary state directory."""

import shutil
import subprocess
from contextlib import suppress

import numpy as np
import pytest

from tests.support.device import (
    CLI_COMMAND,
    SPEECH_PATH,
    CalibratedDevice,
    apply_codec_round_trip,
    load_speech,
    run_cli,
    run_cli_json,
)
from tests.support.hardware import REQUIRES_RASPBERRY_PI, STATE_DIRECTORY
from tests.support.playback import decode_bundle

pytestmark = REQUIRES_RASPBERRY_PI


@pytest.fixture(scope="module")
def pi(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with suppress(FileNotFoundError):
        shutil.copy(STATE_DIRECTORY / "lmic.toml", home)
    # Only the built-in codecs are installed in a test session.
    config = (home / "lmic.toml").read_text("utf-8") if (home / "lmic.toml").exists() else ""
    (home / "lmic.toml").write_text(config.replace('"dac-16khz"', '"lite-2"'), "utf-8")
    print("\nCalibrating. Keep the rig still and shaded for a few minutes.")
    key = home / "key.npz"
    return CalibratedDevice(
        home, key, run_cli_json("calibrate-psf", "--home", home, "--out", key, timeout=1800)
    )


def play_and_verify_optics(pi, bundle):
    decoded, verification = decode_bundle(bundle, pi.key)
    assert (verification.verdict, verification.optics_match, verification.simulated) == (
        "complete",
        True,
        False,
    )
    assert not verification.unattested and not verification.faults
    return decoded


def test_doctor_passes_after_calibration(pi):
    print("\n" + run_cli("doctor", "--home", pi.state_directory).stdout)


def test_file_round_trip_is_sample_exact(pi, tmp_path):
    report = run_cli_json(
        "record", "--home", pi.state_directory, "--input", SPEECH_PATH, "-o", tmp_path / "a.lmic"
    )
    expected = apply_codec_round_trip(
        load_speech(report["audio_seconds"]), "lite-2", report["kbps"]
    )
    np.testing.assert_array_equal(play_and_verify_optics(pi, tmp_path / "a.lmic"), expected)
    print(f"\n{report['audio_seconds']:.1f} s took {report['optical_seconds']:.1f} s to expose.")


def test_button_recording_plays_back(pi):
    command = [*CLI_COMMAND, "run", "--home", pi.state_directory]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as service:
        try:
            print("\nWhen the LED flashes, use the button to record a sentence.")
            for line in service.stderr:
                print(line, end="")
                assert not line.startswith(("fault", "error"))
                if line.startswith("stored "):
                    break
        finally:
            service.terminate()
        assert service.wait(60) == 0
    bundle = line.removeprefix("stored ").rpartition(": ")[0]
    assert np.abs(play_and_verify_optics(pi, bundle)).max() > 0.02, "raise the gain in alsamixer"
    checks = run_cli_json("doctor", "--home", pi.state_directory)["checks"]
    if any(check["part"] == "loudspeaker" and check["verdict"] == "ok" for check in checks):
        print("You should now hear your sentence.")
        run_cli("play", bundle, "--psf", pi.key_path, "--home", pi.state_directory)
