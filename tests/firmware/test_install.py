"""Tests of the installer and launcher under DESTDIR. A stub replaces Python and pip."""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import tomli
from packaging.requirements import Requirement

from edge.config import Config, load_config

PROJECT_ROOT = Path(__file__).parents[2]
BOOT_CONFIG = "dtoverlay=vc4-kms-v3d\n[cm4]\notg_mode=1\n"
CMDLINE = "console=tty1 rootwait\n"
PYTHON = """#!/bin/sh
case "$1 $2" in
"-c import sys"*) exit "${PYTHON_TOO_OLD:-0}" ;;
"-c "*) echo numpy==2.2.4 ;;
"-m venv") install -D "$0" "$4/bin/python"; echo "$3" >"$4/options" ;;
"-m pip") cp "$5" "$(dirname "$0")/constraints" ;;
*) shift; echo "program $* in $PWD on $LMIC_HOME" >>"$CALLS"; eval "${THEN:-}" ;;
esac
"""
PRIVILEGED_COMMAND_STUBS = {
    # This sudo succeeds only once, like one whose password has expired.
    "sudo": 'mkdir "$CALLS.password" && exec "$@" 9<&-',
    # The unit keeps standard output open, so that a test can wait for it.
    "systemd-run": """shift 3; setsid sh -c '"$@" &' unit "$@" """,
    "runuser": 'shift 3; exec "$@"',
}


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def read_tree(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A Pi's file system. Commands that would change the real system are only logged."""
    root = tmp_path / "staged root"
    (root / "boot/firmware").mkdir(parents=True)
    (root / "boot/firmware/config.txt").write_text(BOOT_CONFIG)
    (root / "boot/firmware/cmdline.txt").write_text(CMDLINE)
    write_script(tmp_path / "bin/stand-in", PYTHON)
    write_script(tmp_path / "bin/id", "#!/bin/sh\necho 1000")
    for name in ("chown", "systemctl", "apt-get"):
        write_script(tmp_path / "bin" / name, f'#!/bin/sh\necho "{name} $*" >>"$CALLS"')
    for name, text in PRIVILEGED_COMMAND_STUBS.items():
        write_script(tmp_path / "bin" / name, f"#!/bin/sh\n{text}")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    monkeypatch.setenv("PYTHON", "stand-in")
    monkeypatch.setenv("DESTDIR", str(root))
    monkeypatch.delenv("LMIC_HOME", raising=False)
    monkeypatch.delenv("LMIC_MODELS", raising=False)
    return root


def run_installer(target):
    subprocess.run([PROJECT_ROOT / "firmware/install.sh", target], check=True, capture_output=True)


def run_launcher(root, *arguments, after_start=""):
    """Run the launcher, and return its exit code and the logged calls."""
    # Under nohup the test runner ignores SIGHUP, and the launcher would inherit that.
    command = ["env", "--default-signal=HUP", root / "usr/local/bin/lmic-edge", *arguments]
    options = {"cwd": root.parent, "stdout": subprocess.PIPE, "start_new_session": True}
    result = subprocess.run(command, env={**os.environ, "THEN": after_start}, **options)
    calls = root.parent / "calls"
    return result.returncode, calls.read_text().splitlines() if calls.exists() else []


def test_install_is_idempotent_and_confined_to_destdir(root):
    run_installer("install")
    first_tree = read_tree(root)
    run_installer("install")
    assert read_tree(root) == first_tree
    assert not (root.parent / "calls").exists()
    assert load_config(root / "var/lib/lmic-edge") == Config()
    boot = root / "boot/firmware"
    assert (boot / "config.txt").read_text() == BOOT_CONFIG + "[all]\ninclude lmic-edge.txt\n"
    # This file is included last, so any other setting in it would override the owner's.
    assert re.findall("(?m)^[^#\n].*", (boot / "lmic-edge.txt").read_text()) == ["dtparam=spi=on"]
    assert (boot / "cmdline.txt").read_text() == "console=tty1 rootwait cgroup_enable=memory\n"


@pytest.mark.parametrize("cmdline", [CMDLINE, "rootwait\r\n", "a cgroup_enable=memory b"])
def test_uninstall_restores_system_and_keeps_state(root, cmdline):
    (root / "boot/firmware/cmdline.txt").write_bytes(cmdline.encode())
    for name in ("lmic.toml", "key.npz", "recordings/talk.lmic"):
        write_script(root / "var/lib/lmic-edge" / name, "the owner's")
    before = read_tree(root)
    for target in ("install", "uninstall", "uninstall"):
        run_installer(target)
    assert read_tree(root) == before


def test_install_on_old_python_changes_nothing(root, monkeypatch):
    monkeypatch.setenv("PYTHON_TOO_OLD", "1")
    before = read_tree(root)
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run_installer("install")
    assert b"Trixie" in failure.value.stderr
    assert read_tree(root) == before


def test_uninstall_preserves_boot_config_sections(root):
    config = root / "boot/firmware/config.txt"
    config.write_text("[cm4]\notg_mode=1")
    run_installer("install")
    config.write_text(config.read_text() + "arm_boost=1\n")
    run_installer("uninstall")
    assert config.read_text() == "[cm4]\notg_mode=1\n[all]\narm_boost=1\n"


def test_pip_is_constrained_to_system_numpy(root):
    """https://github.com/raspberrypi/picamera2/issues/1088"""
    run_installer("install")
    assert (root / "opt/lmic-edge/options").read_text() == "--system-site-packages\n"
    assert (root / "opt/lmic-edge/bin/constraints").read_text() == "numpy==2.2.4\n"
    assert "2.2.4" in get_requirement("numpy").specifier


def test_broken_onnxruntime_version_is_excluded():
    """https://github.com/microsoft/onnxruntime/issues/24112"""
    assert "1.21.0" not in get_requirement("onnxruntime").specifier


def get_requirement(name):
    lines = tomli.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return next(item for item in map(Requirement, lines) if item.name == name)


@pytest.mark.parametrize(
    ("arguments", "after_start", "code"),
    [
        ("calibrate-psf --out key.npz", "", 0),
        ("--json doctor", "exit 4", 4),
        ("models fetch", "", 0),
        ("record", "kill -HUP 0", -signal.SIGHUP),
        ("run", "kill -KILL 0", -signal.SIGKILL),
    ],
)
def test_launcher_always_restores_state_ownership(root, arguments, after_start, code):
    run_installer("install")
    state = root / "var/lib/lmic-edge"
    write_script(state / "models/dac/encoder.onnx", "")
    (state / "models/dac/encoder.onnx").chmod(0o600)
    assert run_launcher(root, *arguments.split(), after_start=after_start) == (
        code,
        [
            "systemctl stop lmic-edge",
            f"chown -hR 1000:1000 {state}",
            f"program {arguments} in {root.parent} on {state}",
            f"chown -hR lmic-edge:lmic-edge {state}",
            "systemctl --quiet is-enabled lmic-edge",
            "systemctl --no-block start lmic-edge",
        ],
    )
    assert (state / "models/dac/encoder.onnx").stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize(
    "arguments",
    ["", "play record", "record --help", "--home elsewhere record", "record --home=x", "key info"],
)
def test_other_commands_do_not_stop_service(root, arguments):
    run_installer("install")
    code, calls = run_launcher(root, *arguments.split())
    assert (code, [call.split()[0] for call in calls]) == (0, ["program"])


@pytest.mark.slow
def test_concurrent_device_command_is_refused(root):
    run_installer("install")
    with (root / "usr/local/bin/lmic-edge").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert run_launcher(root, "doctor") == (1, [])


def test_systemd_accepts_unit_and_user(root):
    run_installer("install")
    shutil.copytree("/lib/systemd/system", root / "usr/lib/systemd/system", symlinks=True)
    check = ["systemd-analyze", "verify", f"--root={root}", "--recursive-errors=no", "--man=no"]
    result = subprocess.run([*check, "lmic-edge.service"], capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
    users = ["systemd-sysusers", f"--root={root}", "--dry-run"]
    assert b"Creating user 'lmic-edge'" in subprocess.check_output(users, stderr=subprocess.STDOUT)


def test_service_is_confined():
    unit = PROJECT_ROOT / "systemd/lmic-edge.service"
    # The threshold is ten times the exposure score.
    check = ["systemd-analyze", "security", "--offline=true", "--threshold=30", "--json=short"]
    report = json.loads(subprocess.check_output([*check, unit]))
    passed = {item["json_field"] for item in report if item["set"]}
    assert {"UserOrDynamicUser", "PrivateNetwork", "NoNewPrivileges", "ProtectHome"} <= passed
    assert {"LimitCORE=0", "MemorySwapMax=0"} <= set(unit.read_text().splitlines())
    assert re.findall("(?m)^DeviceAllow=(/.*)", unit.read_text()) == [
        "/dev/vcio_crypto r",
        "/dev/vcio r",
    ]


def test_wiring_diagram_shows_default_pins():
    labels = re.findall(r">([^<]+)</text>", (PROJECT_ROOT / "firmware/wiring.svg").read_text())
    config = Config()
    pins = {
        "Button": config.controls.button_pin,
        "LED +": config.controls.led_pin,
        "Mask D/C": config.mask.dc_pin,
        "Mask RESET": config.mask.reset_pin,
    }
    for part, pin in pins.items():
        assert any(part in label and f"GPIO{pin})" in label for label in labels), part
