"""`lmic-edge status`, beside a service in this process."""

import shutil

import pytest

from edge.service.report import build_status_report
from edge.service.status_file import StatusFile
from tests.support.device import run_cli, run_cli_json
from tests.support.playback import wait_until

# The header's copies and the last parity block, which the estimate for long recordings omits.
BUNDLE_OVERHEAD_BYTES = 15_000


def wait_for_state(state_path, state):
    wait_until(lambda: build_status_report(state_path)["state"] == state)
    return build_status_report(state_path)


def test_status_follows_service(service, tmp_path):
    with StatusFile(tmp_path) as status_file:
        service.start_service(status_file=status_file)
        report = wait_for_state(tmp_path, "ready")
        assert (report["faults"], report["last_recording"]) == ([], None)
        assert report["free_mb"] == pytest.approx(shutil.disk_usage(tmp_path).free / 1e6, rel=0.05)

        start = service.set_button(True)
        wait_for_state(tmp_path, "recording")
        assert run_cli_json("status", "--home", tmp_path)["recording"]
        service.advance_clock(12)
        stop = service.set_button(False)
        report = wait_for_state(tmp_path, "ready")
        [path] = service.output_directory.iterdir()
        last_recording, audio_seconds = report["last_recording"], (stop - start) / 16000
        assert (last_recording["bundle"], last_recording["bytes"]) == (
            str(path),
            path.stat().st_size,
        )
        assert last_recording["audio_seconds"] == pytest.approx(audio_seconds)
        bytes_per_second = (path.stat().st_size - BUNDLE_OVERHEAD_BYTES) / audio_seconds
        actual_hours = (report["free_mb"] - 200) * 1e6 / bytes_per_second / 3600
        assert report["free_hours"] == pytest.approx(actual_hours, rel=0.1)

        service.is_microphone_connected = False
        wait_for_state(tmp_path, "fault")
        text = run_cli("status", "--home", tmp_path).stdout
        assert "no microphone is connected; plug one in" in text
        assert " hours (" in text and path.name in text
        service.stop_service()
    report = build_status_report(tmp_path)
    assert (report["state"], report["last_recording"]) == ("stopped", last_recording)
    assert (tmp_path / "run/status.json").stat().st_mode & 0o777 == 0o644


def test_device_that_never_ran_reports_files_and_config_error(tmp_path):
    (tmp_path / "recordings").mkdir()
    (tmp_path / "recordings/a\x1b[2J.lmic").write_bytes(b"data")
    (tmp_path / "lmic.toml").write_text("[")
    report = run_cli_json("status", "--home", tmp_path)
    assert (report["state"], report["free_hours"]) == ("stopped", None)
    assert "TOML" in report["faults"][0] and report["last_recording"]["bytes"] == 4
    assert "a\\x1b[2J.lmic" in run_cli("status", "--home", tmp_path).stdout


def test_unlocked_status_means_killed_service(tmp_path):
    with StatusFile(tmp_path) as status_file:
        status_file.update_status(state="recording", is_recording=True)
        wait_for_state(tmp_path, "recording")
        data = (tmp_path / "run/status.json").read_bytes()
    (tmp_path / "run/status.json").write_bytes(data)
    report = build_status_report(tmp_path)
    assert (report["state"], report["recording"]) == ("stopped", False)
    assert "killed" in report["faults"][0]


def test_unwritable_status_is_retried(tmp_path):
    (tmp_path / "run").symlink_to(tmp_path / "memory")
    with StatusFile(tmp_path) as status_file:
        assert build_status_report(tmp_path)["state"] == "stopped"
        (tmp_path / "memory").mkdir()
        status_file.update_status(state="ready")
        wait_for_state(tmp_path, "ready")


def test_missing_directory_and_invalid_file_are_errors(tmp_path):
    result = run_cli("status", "--home", tmp_path / "absent", expected_exit_code=1)
    assert "no device state" in result.stderr
    (tmp_path / "run").mkdir()
    (tmp_path / "run/status.json").write_text("[]")
    assert "not a valid" in run_cli("status", "--home", tmp_path, expected_exit_code=1).stderr
