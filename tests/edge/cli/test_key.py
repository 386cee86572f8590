"""The `key` commands: passphrase reuse, concurrency and key directories."""

import os
import shutil
import subprocess
import unicodedata
from pathlib import Path

import pytest

from edge.bundle.crypto import format_signer
from edge.cli.passphrases import read_passphrase
from edge.errors import LmicError
from edge.keys.keyfile import is_passphrase_of
from edge.keys.passphrase import is_same_passphrase
from tests.support.device import CLI_COMMAND, PASSPHRASE, run_cli

GOLDEN = Path(__file__).parents[2] / "golden"
OTHER_PASSPHRASE = "grüne Wiese am Fluß"


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_passphrase_comparison_ignores_form_case_and_whitespace(form):
    variant = unicodedata.normalize(form, f" {OTHER_PASSPHRASE.upper()}\N{NO-BREAK SPACE}")
    assert is_same_passphrase(variant, OTHER_PASSPHRASE)
    assert not is_same_passphrase(variant + "x", OTHER_PASSPHRASE)


@pytest.mark.slow
def test_grant_refuses_own_passphrase_from_any_source(tmp_path):
    key_path, passphrase_path = tmp_path / "key.npz", tmp_path / "passphrase"
    env = {"LMIC_NEW_PASSPHRASE": OTHER_PASSPHRASE}
    run_cli("key", "passwd", GOLDEN / "v2" / "key.npz", "--out", key_path, env=env)
    passphrase_path.write_text(unicodedata.normalize("NFD", OTHER_PASSPHRASE), "utf-16")
    grant = ["key", "grant", GOLDEN / "v2" / "exact.lmic", "--psf", key_path, "-o", tmp_path / "g"]
    env["LMIC_PASSPHRASE"] = OTHER_PASSPHRASE
    for options in [], ["--new-passphrase-file", passphrase_path]:
        assert (
            "your own key's passphrase"
            in run_cli(*grant, *options, env=env, expected_exit_code=1).stderr
        )
    assert not (tmp_path / "g").exists()


@pytest.mark.slow
def test_grant_refuses_passphrase_of_another_named_key(tmp_path):
    env = {"LMIC_NEW_PASSPHRASE": OTHER_PASSPHRASE}
    run_cli("key", "passwd", GOLDEN / "v1" / "key.npz", "--out", tmp_path / "other.npz", env=env)
    keys = ["--psf", GOLDEN / "v2" / "key.npz", "--psf", tmp_path]
    grant = ["key", "grant", GOLDEN / "v2" / "exact.lmic", *keys, "-o", tmp_path / "g"]
    assert "your own key's passphrase" in run_cli(*grant, env=env, expected_exit_code=1).stderr
    assert not (tmp_path / "g").exists()


def test_copy_with_same_passphrase_warns(tmp_path):
    arguments = ["key", "passwd", GOLDEN / "v2" / "key.npz", "--out", tmp_path / "copy.npz"]
    assert "whole key" in run_cli(*arguments, env={"LMIC_NEW_PASSPHRASE": PASSPHRASE}).stderr
    assert is_passphrase_of(tmp_path / "copy.npz", PASSPHRASE)


@pytest.mark.slow
def test_only_one_concurrent_passwd_succeeds(tmp_path):
    key_path = shutil.copy(GOLDEN / "v2" / "key.npz", tmp_path / "key.npz")
    (tmp_path / "link.npz").symlink_to(key_path)
    processes = {
        passphrase: subprocess.Popen(
            [*CLI_COMMAND, "key", "passwd", tmp_path / name],
            env=os.environ | {"LMIC_PASSPHRASE": PASSPHRASE},
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        for name, passphrase in [("key.npz", "the first passphrase"), ("link.npz", "a second one!")]
    }
    # A command that offers a new passphrase has already opened the key.
    for process in processes.values():
        assert process.stderr.readline().startswith("Choose")
    for passphrase, process in processes.items():
        process.stdin.write(f"{passphrase}\n" * 2)
        process.stdin.flush()
    for passphrase, process in processes.items():
        was_refused = "another command changed" in process.communicate()[1]
        assert process.returncode == was_refused
        assert is_passphrase_of(key_path, passphrase) != was_refused
    assert sorted(process.returncode for process in processes.values()) == [0, 1]


def test_signer_accepts_directory_of_one_device(device, tmp_path):
    for name in "a.npz", "b.npz":
        shutil.copy(device.key_path, tmp_path / name)
    arguments = ["key", "signer", "--psf", tmp_path]
    assert run_cli(*arguments).stdout == format_signer(device.key.signer)
    run_cli(*arguments, env={"LMIC_PASSPHRASE": OTHER_PASSPHRASE}, expected_exit_code=5)
    shutil.copy(GOLDEN / "v1" / "key.npz", tmp_path / "c.npz")
    assert "different devices" in run_cli(*arguments, expected_exit_code=1).stderr


@pytest.mark.parametrize("command", ["play", "export", "reconstruct", "key grant"])
def test_missing_psf_option_is_explained(command):
    stderr = run_cli(*command.split(), "input", "-o", "output", expected_exit_code=2).stderr
    assert "Missing option '--psf'. This is the key" in stderr


def test_passphrase_pipe_is_read_with_limit(tmp_path):
    reader, writer = os.pipe()
    with os.fdopen(reader), os.fdopen(writer, "w") as pipe:
        pipe.write(PASSPHRASE)
        pipe.close()
        assert read_passphrase(Path(f"/dev/fd/{reader}")) == PASSPHRASE
    os.mkfifo(tmp_path / "no-writer")
    with pytest.raises(LmicError, match="empty"):
        read_passphrase(tmp_path / "no-writer")
    with pytest.raises(LmicError, match="limit of 32,768 bytes"):
        read_passphrase(Path("/dev/zero"))
