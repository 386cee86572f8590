"""Tests of unwritable standard streams, signals, and outputs that must not be replaced."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
import soundfile
from click.testing import CliRunner

from edge.cli.main import cli
from tests.support.device import CLI_COMMAND, PASSPHRASE, load_speech, run_cli

GOLDEN_V1_DIRECTORY = Path(__file__).parents[2] / "golden" / "v1"
BUNDLE_PATH, KEY_PATH = GOLDEN_V1_DIRECTORY / "exact.lmic", GOLDEN_V1_DIRECTORY / "key.npz"
PLAY_COMMAND = ["play", BUNDLE_PATH, "--psf", KEY_PATH]


def run_in_shell(arguments, redirection, **options):
    command_line = f"{shlex.join(map(str, [*CLI_COMMAND, *arguments]))} {redirection}"
    environment = os.environ | {"LMIC_PASSPHRASE": PASSPHRASE}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run(command_line, shell=True, env=environment, text=True, **options)


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["key", "info", "--help"],
        ["doctor"],
        ["verify", BUNDLE_PATH, "--json"],
        [*PLAY_COMMAND, "-o", "-"],
    ],
)
@pytest.mark.slow
def test_stdout_failure_is_reported(arguments, redirection):
    result = run_in_shell(arguments, redirection)
    error, hint = result.stderr.splitlines()
    assert error.startswith("error: cannot write standard output") and hint.startswith("hint:")
    assert result.returncode == 1


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&- <&-", ">/dev/full 2>&1"])
@pytest.mark.slow
def test_stderr_failure_preserves_exit_code(redirection):
    assert run_in_shell(["key", "info", BUNDLE_PATH, "--json"], redirection).returncode == 4
    assert run_in_shell(["verify", "--json"], redirection).returncode == 2


@pytest.mark.parametrize("arguments", [["--help"], [*PLAY_COMMAND, "-o", "-"]])
def test_broken_pipe_exits_quietly(arguments):
    read_end, write_end = os.pipe()
    os.close(read_end)
    result = run_in_shell(arguments, "", stdout=write_end)
    os.close(write_end)
    assert (result.returncode, result.stderr) == (1, "")


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        ("verify --json", "Missing argument"),
        ("verify --nothing a --json", "--nothing"),
        ("--json verify a", "--json"),
        ("nothing --json", "nothing"),
        ("key nothing --json", "nothing"),
        ("calibrate-psf --seed x --json", "--seed"),
        ("calibrate-psf --shown a --json", "--from-captures"),
    ],
)
def test_usage_error_is_reported_as_json(command_line, cause):
    result = CliRunner().invoke(cli, command_line)
    report = json.loads(result.stdout)
    assert cause in report["error"] and "--help" in report["hint"]
    assert result.exit_code == 2 and "Usage:" in result.stderr


def test_json_after_double_dash_is_an_argument():
    assert CliRunner().invoke(cli, "key info -- --json extra").stdout == ""


@pytest.mark.parametrize(
    "source", [KEY_PATH, BUNDLE_PATH, GOLDEN_V1_DIRECTORY / "device" / "signing.key"]
)
def test_force_preserves_protected_files(source, tmp_path):
    output_path = shutil.copy(source, tmp_path / "out.wav")
    for command in ["key", "signer", "--home", GOLDEN_V1_DIRECTORY / "device"], PLAY_COMMAND:
        result = run_cli(*command, "-o", output_path, "--force", expected_exit_code=1)
        assert "will not replace" in result.stderr
    assert output_path.read_bytes() == source.read_bytes()


def get_open_file_size(directory, process):
    """Return the size of the file that `process` has open in `directory`."""
    with suppress(OSError):
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            if link.readlink().parent == directory:
                return link.stat().st_size
    return 0


@pytest.mark.parametrize(("signal_number", "exit_code"), [(signal.SIGHUP, 1), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_signal_leaves_no_partial_output(tmp_path, signal_number, exit_code):
    soundfile.write(tmp_path / "long.wav", load_speech(300), 16000)
    (output_directory := tmp_path / "out").mkdir()
    process = subprocess.Popen(
        [
            *CLI_COMMAND,
            "models",
            "roundtrip",
            tmp_path / "long.wav",
            "-o",
            output_directory / "a.wav",
        ],
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    while process.poll() is None and get_open_file_size(output_directory, process) < 20_000:
        time.sleep(0.02)
    process.send_signal(signal_number)
    assert process.wait() == exit_code
    assert list(output_directory.iterdir()) == []
