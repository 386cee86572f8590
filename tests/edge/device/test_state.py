"""The recorder never signs with a key that the owner's key file would refuse."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from edge import api
from edge.bundle.crypto import SigningKey, format_signer
from edge.device import enrollment as enrollment_module
from edge.device.state import StateDirectory
from tests.support.device import (
    PASSPHRASE,
    SPEECH_PATH,
    CalibratedDevice,
    load_speech,
    run_cli,
    run_cli_json,
)

GOLDEN = Path(__file__).parents[2] / "golden"


def flip_bit(path, bit_index=0):
    data = bytearray(path.read_bytes())
    data[bit_index // 8] ^= 1 << bit_index % 8
    path.write_bytes(data)


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path)


CORRUPTIONS = {
    "flipped": flip_bit,
    "replaced": lambda path: path.write_bytes(random.Random(0).randbytes(32)),
    "zeroed": lambda path: path.write_bytes(bytes(32)),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:31]),
    "extended": lambda path: path.write_bytes(path.read_bytes() + b"\n"),
    "missing": Path.unlink,
    "pipe": replace_with_pipe,
}


@pytest.fixture
def home(device, tmp_path):
    return device.copy_state(tmp_path).state_directory


@pytest.fixture(params=["v1", "v2"])
def released_home(request, tmp_path):
    return shutil.copytree(GOLDEN / request.param / "device", tmp_path / request.param)


@pytest.fixture
def calibrate(calibration, monkeypatch):
    """Run a calibration that reuses the reference rig's measurements."""
    monkeypatch.setattr(enrollment_module, "calibrate_rig", lambda *_: calibration[1])

    def run_calibration(home, key_path):
        rng = np.random.default_rng(1)  # It draws the mask that the measurements saw.
        enrollment_module.calibrate_device(
            StateDirectory(home), key_path, PASSPHRASE, "sim", CalibratedDevice.seed, rng=rng
        )

    return run_calibration


def record_clip(home, path):
    return api.record_array(load_speech(0.2), 16000, path, home=home)


def get_doctor_checks(home, **options):
    return {row["part"]: row for row in run_cli_json("doctor", "--home", home, **options)["checks"]}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_signing_key_is_refused_before_recording(home, tmp_path, corruption):
    CORRUPTIONS[corruption](home / "signing.key")
    with pytest.raises(api.DamagedError, match=r"signing\.key is") as caught:
        record_clip(home, tmp_path / "clip.lmic")
    assert "calibrate-psf" in caught.value.hint
    assert not (tmp_path / "clip.lmic").exists()


def test_every_flipped_bit_is_detected(home):
    state = StateDirectory(home)
    enrollment = state.load_enrollment()
    for bit_index in range(256):
        flip_bit(home / "signing.key", bit_index)
        with pytest.raises(api.DamagedError, match="pins device"):
            state.load_checked_signing_key(enrollment)
        flip_bit(home / "signing.key", bit_index)
    assert state.load_checked_signing_key().public_key == enrollment.signer


def test_commands_refuse_mismatched_key_but_export_it(home):
    flip_bit(home / "signing.key")
    for command in ["record", "--input", SPEECH_PATH], ["run"]:
        assert "pins device" in run_cli(*command, "--home", home, expected_exit_code=4).stderr
    assert not list(home.rglob("*.lmic"))
    checks = get_doctor_checks(home, expected_exit_code=1)
    verdicts = [checks[part]["verdict"] for part in ("enrolment", "exposures", "speed")]
    assert verdicts == ["failed", "skipped", "skipped"]
    exported = run_cli("key", "signer", "--home", home)
    assert exported.stdout == format_signer(
        SigningKey((home / "signing.key").read_bytes()).public_key
    )
    assert "pins device" in exported.stderr


def test_released_state_is_pinned_at_first_use(released_home, tmp_path):
    path = released_home / "enrolment.json"
    original_fields = json.loads(path.read_text())["enrolment"]
    record_clip(released_home, tmp_path / "first.lmic")
    assert json.loads(path.read_text())["enrolment"].items() > original_fields.items()
    flip_bit(released_home / "signing.key")
    with pytest.raises(api.DamagedError, match="pins device"):
        record_clip(released_home, tmp_path / "second.lmic")


def test_read_only_released_state_records_unpinned(released_home, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, _: Path(path) != released_home)
    assert record_clip(released_home, tmp_path / "clip.lmic").path.exists()
    assert StateDirectory(released_home).load_enrollment().signer is None


@pytest.mark.parametrize("directory_name", ["recordings", "configured"])
def test_released_state_is_checked_against_its_bundles(released_home, directory_name):
    (released_home / "lmic.toml").write_text("recording.folder = 'configured'")
    (directory := released_home / directory_name).mkdir()
    (directory / "empty.lmic").touch()
    for version in "v1", "v2":
        shutil.copy(GOLDEN / version / "exact.lmic", directory / f"{version}.lmic")
    flip_bit(released_home / "signing.key")
    with pytest.raises(api.DamagedError, match=rf"signed .*{released_home.name}\.lmic"):
        StateDirectory(released_home).load_checked_signing_key()
    flip_bit(released_home / "signing.key")
    assert (
        StateDirectory(released_home).load_checked_signing_key().public_key
        == StateDirectory(released_home).load_enrollment().signer
    )


def test_doctor_reports_assumed_signer(tmp_path):
    home = shutil.copytree(GOLDEN / "v2" / "device", tmp_path / "home")
    StateDirectory(home).load_checked_signing_key()
    check = get_doctor_checks(home)["enrolment"]
    assert check["verdict"] == "warning"
    assert "unverified" in check["detail"]


def test_pinning_does_not_undo_concurrent_calibration(released_home, calibrate, tmp_path):
    stale_enrollment = StateDirectory(released_home).load_enrollment()
    calibrate(released_home, tmp_path / "key.npz")
    expected = (released_home / "enrolment.json").read_bytes()
    StateDirectory(released_home).load_checked_signing_key(stale_enrollment)
    assert (released_home / "enrolment.json").read_bytes() == expected


@pytest.mark.parametrize(
    ("is_pinned", "corruption"), [(True, "flipped"), (False, "missing"), (False, "truncated")]
)
def test_crash_during_calibration_never_leaves_wrong_signer(
    calibrate, tmp_path, monkeypatch, is_pinned, corruption
):
    """Copy the state after each change of a file name, as a power cut would leave it."""
    home = shutil.copytree(GOLDEN / "v2" / "device", tmp_path / "home")
    if is_pinned:
        StateDirectory(home).load_checked_signing_key()
    CORRUPTIONS[corruption](home / "signing.key")
    old_contents = [path.read_bytes() for path in home.glob("signing.key")]
    snapshots = []

    def snapshot_after(function):
        def call(*arguments, **options):
            function(*arguments, **options)
            snapshots.append(shutil.copytree(home, tmp_path / f"snapshot-{len(snapshots)}"))

        return call

    with monkeypatch.context() as patch:
        for name in "link", "rename", "replace":
            patch.setattr(os, name, snapshot_after(getattr(os, name)))
        calibrate(home, tmp_path / "key.npz")
    assert len(snapshots) >= 3
    for snapshot in snapshots[:-1]:
        with pytest.raises(api.DamagedError, match=r"signing\.key is"):
            StateDirectory(snapshot).load_checked_signing_key()
    record_clip(snapshots[-1], tmp_path / "clip.lmic")
    key = api.open_key(tmp_path / "key.npz", PASSPHRASE)
    assert api.verify(tmp_path / "clip.lmic", key).verdict == "complete"
    assert [path.read_bytes() for path in home.glob("signing.key.replaced-*")] == old_contents


def test_interrupt_before_signing_key_is_stored_is_not_success(
    home, calibrate, tmp_path, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    flip_bit(home / "signing.key")
    monkeypatch.setattr(Path, "rename", interrupt)
    with pytest.raises(KeyboardInterrupt):
        calibrate(home, tmp_path / "key.npz")
    assert not (tmp_path / "key.npz").exists()
    with pytest.raises(api.DamagedError, match="pins device"):
        StateDirectory(home).load_checked_signing_key()
