"""Passphrases from files, the environment and the prompt."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from edge.cli.passphrases import open_key, read_passphrase
from edge.errors import LmicError
from edge.keys.keyfile import decrypt_key_file, read_plaintext_fingerprint
from tests.support import containers
from tests.support.device import CLI_COMMAND, PASSPHRASE, run_cli, run_cli_json

V1_KEY = Path(__file__).parents[2] / "golden" / "v1" / "key.npz"
NEW_PASSPHRASE = "grüne Wiese am Fluss"


@pytest.fixture
def key_path(tmp_path):
    return shutil.copy(V1_KEY, tmp_path / "key.npz")


@pytest.fixture
def passphrase_path(tmp_path):
    return tmp_path / "passphrase.txt"


def test_passwd_with_passphrase_files(key_path, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    old.write_text(PASSPHRASE + "\r\n", "utf-16")
    new.write_text("café au lait\n")
    run_cli("key", "passwd", key_path, "--passphrase-file", old, "--new-passphrase-file", new)
    run_cli("key", "info", key_path, expected_exit_code=5)
    metadata = run_cli_json("key", "info", key_path, env={"LMIC_PASSPHRASE": "cafe\u0301 au lait"})
    assert metadata["key"] == read_plaintext_fingerprint(key_path)


def test_passwd_out_preserves_original(key_path, tmp_path):
    passwd, env = ["key", "passwd", key_path, "--out"], {"LMIC_NEW_PASSPHRASE": NEW_PASSPHRASE}
    run_cli(*passwd, tmp_path / "copy.npz", env=env)
    assert "exists" in run_cli(*passwd, key_path, env=env, expected_exit_code=1).stderr
    assert key_path.read_bytes() == V1_KEY.read_bytes()
    assert "psf" in decrypt_key_file(tmp_path / "copy.npz", NEW_PASSPHRASE).arrays


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_bom_and_line_endings_are_stripped(passphrase_path, encoding):
    for ending in "", "\n", "\r\n", "\r", "\r\n\r\n":
        passphrase_path.write_bytes(f"\ufeff{NEW_PASSPHRASE}{ending}".encode(encoding))
        assert read_passphrase(passphrase_path, is_new=True) == NEW_PASSPHRASE


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("ending", ["", "\r\n"])
def test_nul_characters_are_rejected(passphrase_path, encoding, ending):
    passphrase_path.write_bytes((PASSPHRASE + ending).encode(encoding))
    with pytest.raises(LmicError, match="NUL characters"):
        read_passphrase(passphrase_path, is_new=True)
    with pytest.raises(LmicError, match="NUL characters"):
        open_key(V1_KEY, passphrase_path)


@pytest.mark.parametrize("old", ["a", "o\0l\0d\0"])
def test_legacy_passphrase_opens_its_key(passphrase_path, key_path, old):
    contents = containers.build_zip({"facts.npy": containers.build_npy("|u1", (2,), b"{}")})
    key_path.write_bytes(containers.build_key_file(contents, passphrase=old))
    passphrase_path.write_text(old)
    assert open_key(key_path, passphrase_path).facts == {}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"eleven long", "shorter than 12"),
        (("e\u0301" * 11).encode(), "shorter than 12"),
        (b"a" + b" " * 20, "shorter than 12"),
        (b"end of file in DOS\x1a", "cannot be typed"),
        (f"\ufeff\ufeff{NEW_PASSPHRASE}".encode(), "cannot be typed"),
        (NEW_PASSPHRASE.encode("cp1252"), "not UTF-8"),
        (NEW_PASSPHRASE.encode("utf-16")[:-1], "not UTF-8"),
        (b"first line here\nsecond", "more than one"),
        (b"x" * 100_000, "exceeds the limit"),
    ],
    ids=range(9),
)
def test_invalid_new_passphrase_reports_cause(passphrase_path, data, cause):
    passphrase_path.write_bytes(data)
    with pytest.raises(LmicError, match=cause):
        read_passphrase(passphrase_path, is_new=True)


def test_short_passphrase_fails_before_calibration(tmp_path):
    calibrate = ["calibrate-psf", "--rig", "sim", "--home", tmp_path / "home"]
    process = run_cli(*calibrate, expected_exit_code=1, env={"LMIC_PASSPHRASE": "a"}, cwd=tmp_path)
    assert "shorter than 12" in process.stderr
    assert list(tmp_path.iterdir()) == []


def test_prompt_retries_until_valid_and_confirmed(key_path):
    master_descriptor, slave_descriptor = os.openpty()
    with subprocess.Popen(
        [*CLI_COMMAND, "key", "passwd", key_path],
        env=os.environ | {"LMIC_PASSPHRASE": PASSPHRASE},
        stdin=slave_descriptor,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:

        def answer_prompt(prompt, text):
            output = ""
            while not output.endswith(prompt):
                output += (character := process.stderr.read(1).decode())
                assert character, output
            os.write(master_descriptor, text.encode() + b"\n")
            return output

        [suggested_passphrase] = re.findall(
            r"(?:\w{4}-){4}\w{4}", answer_prompt("New passphrase: ", "short")
        )
        assert "shorter than 12" in answer_prompt("New passphrase: ", suggested_passphrase)
        answer_prompt("Repeat it: ", "something else")
        assert "do not match" in answer_prompt("New passphrase: ", suggested_passphrase)
        answer_prompt("Repeat it: ", suggested_passphrase)
        process.communicate()
    os.close(master_descriptor)
    os.close(slave_descriptor)
    assert process.returncode == 0
    assert "psf" in decrypt_key_file(key_path, suggested_passphrase).arrays
