"""Tests that a grant opens one bundle, and contains no secret that opens another."""

from types import SimpleNamespace

import numpy as np
import pytest

from edge import api
from edge.bundle.reader import BundleReader
from edge.keys.device_key import DeviceKey
from edge.keys.grant import Grant
from edge.playback.anonymize import derive_voice_seed
from tests.support.device import PASSPHRASE, run_cli, run_cli_json
from tests.support.faults import read_file_key
from tests.support.playback import decode_bundle

GRANT_PASSPHRASE = "for the editor alone"
GRANT_ENV = {"LMIC_PASSPHRASE": GRANT_PASSPHRASE, "LMIC_NEW_PASSPHRASE": GRANT_PASSPHRASE}


@pytest.fixture(scope="module", params=["version 2", "version 1"])
def grant_case(request, recordings, tmp_path_factory):
    """A grant and its bundle, with the key that issued it and another bundle of that key."""
    bundle, other_bundle = recordings.short_bundle, recordings.long_bundle
    key_path = recordings.key_directory / "new.key"
    if request.param == "version 1":
        bundle, key_path = recordings.v1_bundle, recordings.key_directory / "0-old.npz"
        other_bundle = request.config.rootpath / "tests" / "golden" / "v1" / "analog.lmic"
    grant_path = tmp_path_factory.mktemp("grants") / "grant.npz"
    grant_command = ["key", "grant", bundle, "--psf", recordings.key_directory, "-o", grant_path]
    run_cli(*grant_command, env={"LMIC_NEW_PASSPHRASE": GRANT_PASSPHRASE})
    assert "exists" in run_cli(*grant_command, expected_exit_code=1).stderr
    return SimpleNamespace(
        bundle=bundle,
        other_bundle=other_bundle,
        grant_path=grant_path,
        owner_key=api.open_key(key_path, PASSPHRASE),
        grant_key=api.open_key(grant_path, GRANT_PASSPHRASE),
    )


def test_grant_opens_only_its_bundle(grant_case):
    bundles = [grant_case.bundle, grant_case.other_bundle]
    verify_command = ["verify", *bundles, "--psf", grant_case.grant_path.parent]
    report = run_cli_json(*verify_command, env=GRANT_ENV, expected_exit_code=5)
    granted_row, other_row = report["bundles"]
    assert (granted_row["verdict"], granted_row["optics_match"]) == ("complete", True)
    assert "a grant for another bundle" in other_row["error"]
    granted_audio, original_audio = (
        decode_bundle(grant_case.bundle, key)[0]
        for key in (grant_case.grant_key, grant_case.owner_key)
    )
    np.testing.assert_array_equal(granted_audio, original_audio)
    with pytest.raises(api.WrongKeyError, match="another bundle"):
        api.verify(grant_case.other_bundle, grant_case.grant_key)
    with pytest.raises(api.WrongKeyError, match="wrong passphrase"):
        api.open_key(grant_case.grant_path, PASSPHRASE)


def test_grant_holds_only_optics_and_file_key(grant_case):
    owner_key, arrays = grant_case.owner_key, grant_case.grant_key.arrays
    assert set(arrays) ^ set(owner_key.arrays) == {
        "recipient",
        "file_key",
        "bundle_id",
        "recipient_hash",
    }
    all_bytes = b"".join(array.tobytes() for array in arrays.values())
    secrets = [owner_key.recipient[offset : offset + 16] for offset in range(0, 96, 16)]
    secrets += [
        read_file_key(grant_case.other_bundle, owner_key),
        derive_voice_seed(owner_key, "witness"),
    ]
    assert not any(secret in all_bytes or secret.hex().encode() in all_bytes for secret in secrets)
    grant = Grant.from_key(grant_case.grant_key)
    with (
        BundleReader(grant_case.bundle) as bundle,
        BundleReader(grant_case.other_bundle) as other_bundle,
    ):
        header = bundle.header
        assert grant == Grant(
            read_file_key(grant_case.bundle, owner_key), header.bundle_id, header.recipient_hash
        )
        with pytest.raises(api.WrongKeyError):
            other_bundle.create_decryptor(grant.file_key)


def test_grant_is_independent_of_recipient_key(grant_case):
    other_owner_key = DeviceKey(grant_case.owner_key.arrays | {"recipient": np.zeros(96, np.uint8)})
    rebuilt_arrays = Grant.from_key(grant_case.grant_key).to_key_arrays(other_owner_key)
    assert all(
        np.array_equal(rebuilt_arrays[name], array)
        for name, array in grant_case.grant_key.arrays.items()
    )
    assert derive_voice_seed(grant_case.grant_key, "witness") != derive_voice_seed(
        grant_case.owner_key, "witness"
    )


def test_key_commands_accept_grant(grant_case, tmp_path):
    metadata, copy_path = api.describe(grant_case.bundle), tmp_path / "copy.npz"
    key_id = {"key": metadata["key"], "grant_for": metadata["id"]}
    run_cli("key", "passwd", grant_case.grant_path, "--out", copy_path, env=GRANT_ENV)
    assert run_cli_json("key", "info", copy_path, env=GRANT_ENV).items() > key_id.items()
    no_passphrase_options = {"env": {"LMIC_PASSPHRASE": None}, "start_new_session": True}
    assert run_cli_json("key", "info", copy_path, **no_passphrase_options) == key_id
    regrant_command = ["key", "grant", grant_case.other_bundle, "--psf", copy_path]
    run_cli(*regrant_command, "-o", tmp_path / "more.npz", env=GRANT_ENV, expected_exit_code=5)
    assert not (tmp_path / "more.npz").exists()
