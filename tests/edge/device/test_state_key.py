"""Tests of encrypted device state. Calibration reuses the reference rig's measurements."""

import os
import shutil
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from edge import api
from edge.bundle.crypto import format_signer
from edge.cli.calibrate import calibrate_psf
from edge.device import enrollment
from edge.device.disks import is_on_same_disk
from edge.device.state import StateDirectory
from edge.device.state_key import StateKeyError, create_state_key
from edge.doctor.results import CheckWarning
from edge.doctor.state import check_state_key
from edge.keys import key as key_module
from edge.keys.keyfile import KdfParameters
from edge.rig.factory import open_rig
from tests.support.device import PASSPHRASE, SPEECH_PATH, load_speech, run_cli, run_cli_json

RELEASED_STATE = Path(__file__).parents[2] / "golden/v2/device"


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def calibrate(calibration, home, tmp_path_factory, monkeypatch):
    """A function that calibrates `home` with a `state_key` setting, and returns the metadata."""

    def open_real_rig(*arguments):
        with open_rig(*arguments) as rig:
            return nullcontext(replace(rig, simulated=False))

    monkeypatch.setattr(enrollment, "calibrate_rig", lambda *_: calibration[1])
    monkeypatch.setattr(enrollment, "open_rig", open_real_rig)
    encrypt_quickly = partial(key_module.encrypt_key_file, kdf_parameters=KdfParameters(64, 1, 1))
    monkeypatch.setattr(key_module, "encrypt_key_file", encrypt_quickly)

    def run_calibration(setting=""):
        (home / "lmic.toml").write_text(f'[device]\nstate_key = "{setting}"\n')
        key_path = tmp_path_factory.mktemp("key") / "key.npz"
        return api.calibrate(key_path, PASSPHRASE, home=home, rig="sim")

    return run_calibration


def load_signer(home):
    return StateDirectory(home).load_checked_signing_key().public_key


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def snapshot_after_each_rename(patch, home, destination):
    """Copy `home` after each change of a file name, as a power cut would leave it."""
    snapshots = []

    def call_and_snapshot(function, *arguments, **options):
        function(*arguments, **options)
        snapshots.append(shutil.copytree(home, destination / f"snapshot-{len(snapshots)}"))

    for name in ("link", "rename", "replace", "unlink"):
        patch.setattr(os, name, partial(call_and_snapshot, getattr(os, name)))
    return snapshots


def test_real_optics_default_to_board_and_store_no_plaintext(calibrate, board, home, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        snapshots = snapshot_after_each_rename(patch, home, tmp_path)
        assert calibrate()["state_protection"] == "board"
    state = StateDirectory(home)
    enrolled = state.load_enrollment()
    secrets = [state.read_signing_key().to_bytes(), enrolled.state_key.secret]
    secrets += [enrolled.mask.tobytes()[:64]]
    needles = [*secrets, *(secret.hex().encode() for secret in secrets), b'"baseline"']
    contents = [path.read_bytes() for snapshot in snapshots for path in snapshot.iterdir()]
    assert any(b'"ciphertext"' in data for data in contents)
    assert not any(needle in data for data in contents for needle in needles)
    assert list_names(home) == ["enrolment.json", "lmic.toml"]
    assert str(enrolled.state_key.secret) not in repr(enrolled)


def test_simulated_rig_defaults_to_none(calibrate, home, monkeypatch):
    monkeypatch.setattr(enrollment, "open_rig", open_rig)
    assert calibrate()["state_protection"] == "none"
    assert not StateDirectory(home).read_header().is_encrypted


def test_explicit_none_is_recorded_in_key(calibrate, home):
    key = api.open_key(calibrate("none")["out"], PASSPHRASE)
    assert key.facts["state_protection"] == "none"
    state = StateDirectory(home)
    with pytest.raises(CheckWarning, match="not encrypted") as caught:
        check_state_key(state, state.read_header(), is_simulated=False)
    assert "calibrate-psf" in caught.value.hint


@pytest.mark.parametrize(
    ("break_board", "cause"),
    [
        (lambda board: (board / "otp").unlink(), "is blank"),
        (lambda board: (board / "otp").write_bytes(bytes(32)), "is blank"),
        (lambda board: (board / "locked").touch(), "exit code 252"),
        (lambda board: shutil.rmtree(board / "dev"), "Failed to open"),
        (lambda board: os.environ.update(PATH=""), "cannot run rpi-fw-crypto"),
    ],
)
def test_calibration_without_state_key_lists_choices(calibrate, board, home, break_board, cause):
    break_board(board)
    board_files = list_names(board)
    with pytest.raises(StateKeyError, match=cause) as caught:
        calibrate()
    assert all(choice in caught.value.hint for choice in ('"board"', "key file", '"none"'))
    assert (list_names(home), list_names(board)) == (["lmic.toml"], board_files)


@pytest.mark.parametrize(
    ("is_terminal", "answer", "is_written"),
    [
        (True, "write otp", True),
        (True, "yes", False),
        (True, "", False),
        (False, "write otp", False),
    ],
)
def test_otp_write_needs_confirmation_at_terminal(
    calibrate, board, home, tmp_path, monkeypatch, is_terminal, answer, is_written
):
    (board / "otp").unlink()
    monkeypatch.setenv("LMIC_PASSPHRASE", PASSPHRASE)
    controller, terminal = os.openpty() if is_terminal else os.pipe()[::-1]
    arguments = ["--rig", "sim", "--home", str(home), "--out", str(tmp_path / "key.npz")]
    with os.fdopen(controller, "w") as keyboard, os.fdopen(terminal) as stdin:
        print(answer, file=keyboard, flush=True)
        monkeypatch.setattr("sys.stdin", stdin)
        monkeypatch.setattr("sys.stderr.isatty", lambda: True)
        with suppress(StateKeyError):
            calibrate_psf.main(arguments, standalone_mode=False)
    paths = board / "otp", home / "enrolment.json", tmp_path / "key.npz"
    assert [path.exists() for path in paths] == [is_written] * 3


def test_card_in_another_board_needs_only_calibration(calibrate, board, home):
    first_device = calibrate()["device"]
    assert calibrate()["device"] == first_device
    (home / "recordings").mkdir()
    (home / "recordings/old.lmic").write_bytes(b"bundle")
    StateDirectory(home).sequence_counter.allocate_number()
    (board / "otp").write_bytes(bytes(range(1, 33)))
    with pytest.raises(StateKeyError, match="does not decrypt") as caught:
        load_signer(home)
    assert "calibrate-psf" in caught.value.hint
    key = api.open_key(calibrate()["out"], PASSPHRASE)
    assert key.signer == load_signer(home)
    assert (home / "recordings/old.lmic").read_bytes() == b"bundle"
    assert StateDirectory(home).sequence_counter.allocate_number() == 2


def test_key_file_is_created_once(calibrate, home, state_key_path):
    metadata = calibrate(state_key_path)
    contents = state_key_path.read_bytes()
    assert metadata["state_protection"] == "file"
    assert calibrate(state_key_path)["device"] == metadata["device"]
    assert state_key_path.read_bytes() == contents
    assert state_key_path.stat().st_mode & 0o777 == 0o644


def test_foreign_file_is_not_used_or_overwritten(home, state_key_path):
    state_key_path.write_text("notes")
    with pytest.raises(StateKeyError, match="not a state key file"):
        create_state_key(str(state_key_path), home)
    assert state_key_path.read_text() == "notes"


def test_key_file_on_state_volume_is_refused(home, tmp_path, state_key_path):
    (tmp_path / "real.key").touch()
    state_key_path.symlink_to(tmp_path / "real.key")
    for path in (tmp_path / "state.key", state_key_path):
        with pytest.raises(StateKeyError, match="same disk"):
            create_state_key(str(path), home)
    assert not (tmp_path / "state.key").exists()


@pytest.mark.parametrize("setting", ["state.key", "Board"])
def test_invalid_setting_is_refused(calibrate, setting):
    with pytest.raises(api.InputError, match=setting):
        calibrate(setting)


@pytest.mark.parametrize(
    ("device_name", "expected"), [("mmc/p1", True), ("dm", True), ("loop", True), ("usb/p1", False)]
)
def test_same_disk_is_detected_through_sysfs(tmp_path, state_key_path, device_name, expected):
    for name in ("mmc/p1", "mmc/p2", "usb/p1", "dm/slaves", "loop/loop"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "partition").touch()
    (tmp_path / "dm/slaves/partition").unlink()
    (tmp_path / "dm/slaves/p1").symlink_to(tmp_path / "mmc/p1")
    (tmp_path / "loop/loop/backing_file").write_text(f"{tmp_path}\n")
    for path, name in ((tmp_path, "mmc/p2"), (state_key_path.parent, device_name)):
        number = path.stat().st_dev
        (tmp_path / f"{os.major(number)}:{os.minor(number)}").symlink_to(tmp_path / name)
    assert is_on_same_disk(state_key_path.parent, tmp_path, tmp_path) == expected


@pytest.mark.parametrize(
    ("old", "new"), [("released", "board"), ("file", "board"), ("board", "none")]
)
def test_changing_protection_replaces_signing_key_atomically(
    calibrate, board, home, tmp_path, state_key_path, old, new
):
    if old == "released":
        shutil.copytree(RELEASED_STATE, home, dirs_exist_ok=True)
        (home / "signing.key.replaced-00000000").write_bytes(bytes(range(32)))
    else:
        calibrate(state_key_path if old == "file" else old)
    old_signer = load_signer(home)
    with pytest.MonkeyPatch.context() as patch:
        snapshots = snapshot_after_each_rename(patch, home, tmp_path)
        calibrate(new)
    new_signer = load_signer(home)
    assert new_signer != old_signer
    assert {load_signer(snapshot) for snapshot in snapshots} == {old_signer, new_signer}
    assert list_names(home) == ["enrolment.json", "lmic.toml", *["signing.key"] * (new == "none")]


def test_doctor_reports_leftover_plaintext(calibrate, board, home):
    calibrate()
    state = StateDirectory(home)
    assert "OTP" in check_state_key(state, state.read_header(), is_simulated=False)
    (home / "signing.key").write_bytes(bytes(range(32)))
    with pytest.raises(CheckWarning, match=r"signing\.key is left"):
        check_state_key(state, state.read_header(), is_simulated=False)


def test_commands_with_and_without_key_file(device, tmp_path, state_key_path):
    home = device.copy_state(tmp_path).encrypt_state(state_key_path).state_directory
    api.record_array(load_speech(0.3), 16000, tmp_path / "old.lmic", home=home)
    opened_state = StateDirectory(home)
    opened_state.load_enrollment()
    state_key_path.unlink()
    assert opened_state.load_checked_signing_key().public_key == device.key.signer
    assert api.verify(tmp_path / "old.lmic", device.key).optics_match

    options = {"cwd": tmp_path, "env": {"LMIC_HOME": str(home)}}
    result = run_cli("record", "--input", SPEECH_PATH, expected_exit_code=1, **options)
    assert "state key is unavailable" in result.stderr and str(state_key_path) in result.stderr
    assert [path.name for path in tmp_path.rglob("*.lmic")] == ["old.lmic"]
    assert run_cli("key", "signer", **options).stdout == format_signer(device.key.signer)
    assert run_cli_json("doctor", "--aim", **options)["good"]
    checks = run_cli_json("doctor", expected_exit_code=1, **options)["checks"]
    failed_parts = {check["part"] for check in checks if check["verdict"] == "failed"}
    # The codec check is timed, so it depends on the machine's load.
    assert failed_parts - {"codec"} == {"state_key"}
