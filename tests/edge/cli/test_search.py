"""The `search` command."""

import shutil

import pytest

from edge.library.sidecar import Sidecar
from tests.support.device import PASSPHRASE, run_cli, run_cli_json
from tests.support.sidecars import make_transcript


@pytest.fixture
def sidecar(recordings, device, tmp_path):
    """The sidecar of a.lmic, in a directory that also holds an untranscribed b.lmic."""
    shutil.copy(recordings.long_bundle, tmp_path / "a.lmic")
    shutil.copy(recordings.short_bundle, tmp_path / "b.lmic")
    sidecar = Sidecar.from_bundle(tmp_path / "a.lmic", device.key)
    sidecar.update_contents(
        "The mayor", "\x1b[2J the MAYOR lied", make_transcript("I met the", "Mayór, twice.")
    )
    return sidecar


def test_search_covers_all_fields_of_renamed_bundle(sidecar, device, tmp_path):
    bundle_path = (tmp_path / "a.lmic").rename(tmp_path / "renamed.lmic")
    command = ["search", "the mayor", tmp_path, "--psf", device.key_path]
    report = run_cli_json(*command)
    fields = "bundle", "field", "start_seconds", "end_seconds", "text"
    assert [[match[field] for field in fields] for match in report["matches"]] == [
        [str(bundle_path), "title", None, None, "The mayor"],
        [str(bundle_path), "notes", None, None, "\x1b[2J the MAYOR lied"],
        [str(bundle_path), "transcript", 2, 10.5, "I met the Mayór, twice."],
    ]
    assert report["untranscribed"] == [str(tmp_path / "b.lmic")]
    result = run_cli(*command)
    assert "0:02  I met the Mayór, twice." in result.stdout and "\x1b" not in result.stdout
    assert "no complete transcript for 1 of 2" in result.stderr


def test_moved_bundle_reports_detached_sidecar(sidecar, device, tmp_path):
    (tmp_path / "archive").mkdir()
    bundle_path = (tmp_path / "a.lmic").rename(tmp_path / "archive" / "a.lmic")
    command = ["search", "twice", tmp_path, "--psf", device.key_path]
    assert f"{sidecar.path} belongs to {bundle_path}" in run_cli(*command).stderr
    sidecar.path.rename(bundle_path.with_name(sidecar.path.name))
    assert len(run_cli_json(*command)["matches"]) == 1


def test_damaged_sidecar_affects_nothing_else(sidecar, recordings, device, tmp_path):
    bundle_path = tmp_path / "b.lmic"
    damaged_path = shutil.copy(sidecar.path, Sidecar.from_bundle(bundle_path, device.key).path)
    key_option = ["--psf", device.key_path]
    report = run_cli_json("search", "twice", tmp_path, *key_option, expected_exit_code=4)
    assert len(report["matches"]) == 1
    assert [row["bundle"] for row in report["errors"]] == [str(bundle_path)]
    result = run_cli("transcribe", bundle_path, *key_option, "--restart", expected_exit_code=4)
    assert "the audio is not affected" in result.stderr
    assert damaged_path.read_bytes() == sidecar.path.read_bytes()
    assert run_cli_json("verify", tmp_path, *key_option)["verdict"] == "complete"


def test_missing_key_fails_only_its_bundles(sidecar, recordings, device, tmp_path):
    shutil.copy(recordings.v1_bundle, tmp_path / "old.lmic")
    command = ["search", "twice", tmp_path, "--psf", device.key_path]
    report = run_cli_json(*command, expected_exit_code=5)
    assert (len(report["matches"]), report["searched_count"], len(report["errors"])) == (1, 2, 1)


def test_grant_opens_no_sidecar(sidecar, device, tmp_path):
    bundle_path, grant_path = tmp_path / "a.lmic", tmp_path / "grant.npz"
    environment = dict.fromkeys(["LMIC_NEW_PASSPHRASE", "LMIC_PASSPHRASE"], PASSPHRASE[::-1])
    grant_command = ["key", "grant", bundle_path, "--psf", device.key_path, "-o", grant_path]
    run_cli(*grant_command, env=environment | {"LMIC_PASSPHRASE": PASSPHRASE})
    for command in ["search", "mayor"], ["transcribe"]:
        result = run_cli(
            *command, bundle_path, "--psf", grant_path, env=environment, expected_exit_code=5
        )
        assert "is a grant" in result.stderr and "mayor" not in result.stdout
