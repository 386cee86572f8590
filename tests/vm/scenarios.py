"""Tests of the installed recorder in a virtual machine: `make test-vm`.

The file's name keeps pytest from collecting it unasked. `-k` picks a scenario.
"""

import itertools
import json
import os
import re
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import soundfile

from edge.bundle.crypto import SigningKey
from tests.support.board import COMMAND_DIRECTORY, create_board
from tests.support.device import PASSPHRASE, load_speech, run_cli_json
from tests.support.playback import correlate_spectrograms
from tests.vm import image
from tests.vm.bench_disk import build_bench_disk
from tests.vm.machine import Machine

INSTALL_COMMAND = "run_with_sudo 'make -C /srv/bench/source install HF_HUB_OFFLINE=1'"
# Spread over the time between two writes to the card.
CUTS_AFTER_SECONDS = (3.0, 3.3, 3.6, 3.9, 4.2)
TICK_SECONDS = 0.05


class Owner:
    """Calibrates the current source and the earlier release on the host, and holds their keys."""

    def __init__(self, directory):
        self.directory, self._numbers = directory, itertools.count()
        board = create_board(directory / "board", os.urandom(32))
        environment = os.environ | {
            "LMIC_PASSPHRASE": PASSPHRASE,
            "FAKE_BOARD": str(board),
            "PATH": f"{COMMAND_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
        }
        sources = {
            "current": image.PROJECT_ROOT,
            "release": image.export_release(directory / "source"),
        }
        for name, source in sources.items():
            command = [sys.executable, image.VM_DIRECTORY / "calibrate.py", "calibrate-psf"]
            options = ["--home", directory / name, "--out", directory / f"{name}.npz"]
            image.run_command(*command, *options, env=environment | {"PYTHONPATH": str(source)})
        copied = {name: directory / name for name in (*sources, "board")}
        self.bench_disk = build_bench_disk(directory, copied | {"fake_board": COMMAND_DIRECTORY})

    def play_newest_bundle(self, machine, key, partial=False):
        """Check that the newest bundle holds the speech, and return the JSON of `play`."""
        bundle = self.directory / f"{next(self._numbers)}.lmic"
        bundle.write_bytes(machine.read_file('"$(ls -t $state/recordings/* | head -n 1)"'))
        out = bundle.with_suffix(".wav")
        command = ["play", bundle, "--psf", self.directory / f"{key}.npz", "-o", out]
        report = run_cli_json(*command, *["--partial"] * partial, expected_exit_code=3 * partial)
        print(report)
        assert not report["simulated"] and report["lost_seconds"] == 0
        samples = soundfile.read(out, dtype="float32")[0]
        assert correlate_spectrograms(np.pad(samples, 8000), load_speech(1)[4000:])[1] > 0.7
        return report


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    assert os.geteuid() == 0, "debootstrap needs root"
    return Owner(tmp_path_factory.mktemp("owner"))


@contextmanager
def boot_machine(image_name, owner, directory):
    machine = Machine(image.build_system_disks(), image_name, owner.bench_disk, directory)
    try:
        machine.power_on()
        yield machine
    finally:
        machine.cut_power()
        (directory / "card.img").unlink()


def record_speech(machine):
    machine.run_script(
        "wait_for_status ready; press_button; play_speech; sleep 1.5"
        "; press_button; wait_for_status ready; pkill aplay"
    )


def assert_fully_attested(report):
    assert (
        report["optics_match"] and not report["unattested_spans"] and not report["recorder_faults"]
    )


@pytest.fixture(scope="class")
def machine(owner, tmp_path_factory):
    """A machine that was installed, enrolled and rebooted, with no microphone yet."""
    with boot_machine("fresh.img", owner, tmp_path_factory.mktemp("new")) as machine:
        output = machine.run_script(f"{INSTALL_COMMAND} 2>&1")
        assert "Installed." in output and "Traceback" not in output, output
        machine.run_script("install_board; install_state current; touch /etc/unsigned-ipa")
        machine.shut_down()
        machine.power_on()
        yield machine


class TestNewDevice:
    def test_service_starts_at_boot_in_sandbox(self, machine):
        machine.run_script("wait_for_status fault")
        assert "microphone" in machine.run_script("print_status")
        assert machine.run_script("systemctl show --value -p NRestarts lmic-edge") == "0"
        process = "/proc/$(systemctl show --value -p MainPID lmic-edge)"
        status = dict(re.findall(r"(\w+):\s+(\w+)", machine.run_script(f"cat {process}/status")))
        assert (status["Seccomp"], status["NoNewPrivs"], int(status["CapBnd"], 16)) == ("2", "1", 0)
        assert status["Uid"] == machine.run_script("id -u lmic-edge")
        assert machine.run_script(f"readlink {process}/ns/net") != machine.run_script(
            "readlink /proc/1/ns/net"
        )
        assert "openblas" in machine.run_script("readlink -f /usr/lib/*/libblas.so.3")

    def test_button_press_records_playable_bundle(self, machine, owner):
        machine.run_script("plug_in_microphone")
        record_speech(machine)
        report = owner.play_newest_bundle(machine, "current")
        assert_fully_attested(report)
        assert report["audio_seconds"] == pytest.approx(1.6, abs=0.3)

    def test_status_and_sync_need_no_password_or_restart(self, machine):
        machine.run_script("plug_in_microphone; authorize_ssh_key")
        record_speech(machine)
        process_id = machine.run_script("systemctl show --value -p MainPID lmic-edge")
        status = json.loads(machine.run_script("run_as_maker 'lmic-edge status --json'"))
        print(status)
        assert (status["state"], status["faults"]) == ("ready", []) and status["free_hours"] > 0
        bundle_path = status["last_recording"]["bundle"]
        bundle = machine.read_file(bundle_path)

        # The key is not on this machine, so `sync` warns on standard error.
        sync_command = "lmic-edge sync localhost copy --remove-source --json 2>/dev/null"
        report = json.loads(machine.run_script(f"run_as_maker '{sync_command}'"))
        assert bundle_path in report["removed"]
        assert machine.run_script("ls $state/recordings") == ""
        assert machine.read_file(f"~maker/copy/recordings/{Path(bundle_path).name}") == bundle
        assert machine.run_script("systemctl show --value -p MainPID lmic-edge") == process_id
        # The rule allows that one command, and no other.
        other_command = "sudo -n -u lmic-edge /opt/lmic-edge/bin/lmic-edge key signer"
        assert "password" in machine.run_script(f"run_as_maker '{other_command}' 2>&1 || true")

    def test_state_is_encrypted_under_board_key(self, machine):
        fields = read_enrollment(machine)
        assert fields["state_key"] == "board" and "mask" not in fields
        assert machine.run_script("find $state -name 'signing.key*'") == ""
        # The service started only because of its DeviceAllow line: without one, this is denied.
        output = machine.run_script(
            """udevadm verify /etc/udev/rules.d/70-lmic-edge.rules
            systemd-run --quiet --wait --collect -p DevicePolicy=closed \\
                -p StandardError=truncate:/run/denied \\
                /usr/bin/rpi-fw-crypto hmac --key-id 1 --in /dev/null || cat /run/denied"""
        )
        assert "Failed to open" in output

    def test_missing_state_key_is_fault_until_key_returns(self, machine):
        machine.run_script(
            """plug_in_microphone; mv /etc/fake-board/otp /run/otp
            systemctl restart lmic-edge; wait_for_status fault"""
        )
        try:
            assert "state key" in machine.run_script("print_status")
            process_id = machine.run_script("systemctl show --value -p MainPID lmic-edge")
            before = hash_state_files(machine)
            machine.run_script("press_button; sleep 0.5")
        finally:
            machine.run_script("mv /run/otp /etc/fake-board/otp; sync")
        machine.run_script("wait_for_status ready")
        assert machine.run_script("systemctl show --value -p MainPID lmic-edge") == process_id
        assert hash_state_files(machine) == before

    @pytest.mark.parametrize("seconds", CUTS_AFTER_SECONDS)
    def test_power_cut_loses_under_two_seconds(self, machine, owner, seconds):
        printed = machine.cut_power_during(
            f"""plug_in_microphone; sync; wait_for_status ready
            print_uptime; press_button; play_speech; (sleep {seconds}; echo @cut) &
            while sleep {TICK_SECONDS}; do print_uptime; done"""
        )
        press_time, *_, last_tick = map(float, re.findall(r"(?m)^\d+\.\d\d$", printed))
        recorded_seconds = last_tick + TICK_SECONDS - press_time
        machine.power_on()
        machine.run_script("wait_for_status ready")
        report = owner.play_newest_bundle(machine, "current", partial=True)
        lost_seconds = recorded_seconds - report["audio_seconds"]
        print(f"cut at {recorded_seconds:.2f} s, losing {lost_seconds:.2f} s")
        assert 0 < lost_seconds < 2
        assert_fully_attested(report)


def hash_state_files(machine):
    """Return the SHA-256 of each file in the state directory, by its relative path."""
    lines = machine.run_script("cd $state; find . -type f -exec sha256sum {} +").splitlines()
    return {path.removeprefix("./"): digest for digest, path in map(str.split, lines)}


def read_enrollment(machine):
    return json.loads(machine.read_file("$state/enrolment.json"))["enrolment"]


@pytest.fixture(scope="class")
def upgraded(owner, tmp_path_factory):
    """A machine that recorded with the release and was upgraded, and its earlier file hashes."""
    with boot_machine("release.img", owner, tmp_path_factory.mktemp("upgraded")) as machine:
        machine.run_script("plug_in_microphone; install_state release; systemctl restart lmic-edge")
        record_speech(machine)
        before = hash_state_files(machine)
        machine.run_script(f"{INSTALL_COMMAND}; wait_for_status ready")
        yield machine, before


class TestUpgradedDevice:
    def test_upgrade_keeps_state_and_recordings(self, upgraded, owner):
        machine, before = upgraded
        after = hash_state_files(machine)
        assert after.keys() == before.keys() and len(before) == 4
        # The only change is that the enrollment now pins the signer.
        assert {path for path in before if after[path] != before[path]} == {"enrolment.json"}
        released = json.loads((owner.directory / "release/enrolment.json").read_text())["enrolment"]
        signer = SigningKey((owner.directory / "release/signing.key").read_bytes()).public_key
        pin = {"signer": signer.hex(), "signer_assumed": True}
        assert read_enrollment(machine) == released | pin
        assert owner.play_newest_bundle(machine, "release")["optics_match"]
        assert "calibrate again" in machine.run_script("journalctl -b -u lmic-edge")
        record_speech(machine)
        added_paths = hash_state_files(machine).keys() - before.keys()
        assert sorted(path.split("/")[0] for path in added_paths) == ["recordings", "sequence.json"]
        assert owner.play_newest_bundle(machine, "release")["audio_seconds"] > 1.3

    def test_service_restarts_after_ssh_disconnect(self, upgraded):
        machine, _ = upgraded
        # sudo caches no password, and the connection is killed while a command runs.
        machine.run_script(
            """wait_for_status ready
            echo 'Defaults timestamp_timeout=0' >/etc/sudoers.d/no-cache
            authorize_ssh_key
            (wait_for_text password /run/session; echo maker) |
                setpriv --reuid maker --regid maker --init-groups ssh -tt localhost \\
                lmic-edge doctor --aim >/run/session 2>&1 &
            ssh=$!
            wait_for_text brightness /run/session
            test "$(stat -c %U $state/signing.key)" = maker
            test "$(systemctl is-active lmic-edge)" = inactive
            kill -KILL $ssh
            wait_for_status ready"""
        )
        assert machine.run_script("find $state ! -user lmic-edge") == ""

    def test_uninstall_keeps_state_and_recordings(self, upgraded):
        machine, _ = upgraded
        before = hash_state_files(machine)
        machine.run_script("run_with_sudo 'make -C /srv/bench/source uninstall'")
        assert hash_state_files(machine) == before and len(before) >= 4
        assert machine.run_script("pgrep -u lmic-edge || find /etc /opt /boot -name '*lmic*'") == ""
