"""A key exists only if the device was enrolled for it, and secrets never come from a seed."""

import os
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from edge import api
from edge.bundle.crypto import RecipientKey
from edge.device import enrollment
from edge.device.state import StateDirectory
from edge.keys.device_key import DeviceKey
from edge.rig.factory import open_rig
from tests.support.device import PASSPHRASE, SPEECH_PATH, run_cli


@pytest.fixture
def calibrate(calibration, tmp_path, monkeypatch):
    """A function that calibrates without measuring, and returns the enrollment and key."""
    monkeypatch.setattr(enrollment, "calibrate_rig", lambda *_: calibration[1])

    def run_calibration(name="key.npz"):
        state, key = StateDirectory(tmp_path / "home"), tmp_path / name
        enrollment.calibrate_device(state, key, PASSPHRASE, "sim", rng=np.random.default_rng(0))
        return state.load_enrollment(), DeviceKey.from_file(key, PASSPHRASE)

    return run_calibration


@pytest.mark.parametrize("simulated", [True, False])
def test_seed_determines_only_simulated_mask(calibrate, board, monkeypatch, simulated):
    def open_patched_rig(*arguments):
        with open_rig(*arguments) as rig:
            return nullcontext(replace(rig, simulated=simulated))

    monkeypatch.setattr(enrollment, "open_rig", open_patched_rig)
    (first, first_key), (second, second_key) = calibrate("a.npz"), calibrate("b.npz")
    assert np.array_equal(first.mask, second.mask) == simulated
    assert first_key.recipient != second_key.recipient


@pytest.mark.parametrize("failure", [KeyboardInterrupt, api.LmicError("read-only", hint="")])
def test_unenrolled_key_is_deleted(calibrate, tmp_path, monkeypatch, failure):
    before, _ = calibrate("old.npz")

    def raise_failure(*_):
        raise failure

    monkeypatch.setattr(StateDirectory, "save_enrollment", raise_failure)
    with pytest.raises((KeyboardInterrupt, api.LmicError)):
        calibrate()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "old.npz"]
    assert (
        StateDirectory(tmp_path / "home").load_enrollment().recipient_public_key
        == before.recipient_public_key
    )


def test_interrupt_after_enrollment_keeps_key(calibrate, monkeypatch):
    def save_then_interrupt(*arguments, save=StateDirectory.save_enrollment):
        save(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(StateDirectory, "save_enrollment", save_then_interrupt)
    enrolled, key = calibrate()
    assert enrolled.recipient_public_key == RecipientKey.from_bytes(key.recipient).public_key


def test_read_only_state_is_refused_before_measuring(calibrate, tmp_path, monkeypatch):
    calibrate("old.npz")
    monkeypatch.setattr(enrollment, "calibrate_rig", None)
    monkeypatch.setattr(os, "access", lambda directory, _: directory.name != "home")
    with pytest.raises(api.LmicError, match="not writable"):
        calibrate()


def test_calibration_refuses_link_smaller_than_frame(calibrate, calibration, tmp_path, monkeypatch):
    result, baseline = calibration[1]
    tiny_settings = replace(
        result.settings, grid=replace(result.settings.grid, rows=8, columns=11), checks=200
    )
    monkeypatch.setattr(
        enrollment, "calibrate_rig", lambda *_: (replace(result, settings=tiny_settings), baseline)
    )
    with pytest.raises(api.LmicError, match="cannot carry one frame"):
        calibrate()
    assert not (tmp_path / "key.npz").exists()


def test_record_refuses_link_smaller_than_frame(device, tmp_path):
    state = StateDirectory(device.copy_state(tmp_path).state_directory)
    enrolled = state.load_enrollment()
    grid = replace(enrolled.settings.grid, rows=6, columns=6)
    state.save_enrollment(replace(enrolled, settings=replace(enrolled.settings, grid=grid)))
    result = run_cli("record", "--input", SPEECH_PATH, "--home", state.path, expected_exit_code=1)
    assert "cannot carry one frame" in result.stderr


def test_doctor_explains_slow_link(device, tmp_path):
    state = StateDirectory(device.copy_state(tmp_path).state_directory)
    enrolled = state.load_enrollment()
    exact = enrolled.settings.exact
    slow = replace(exact, timing=replace(exact.timing, settle_seconds=2))
    state.save_enrollment(replace(enrolled, settings=replace(enrolled.settings, exact=slow)))
    result = run_cli("doctor", "--home", state.path)
    assert "slower than real time: each minute of sound takes" in result.stdout
