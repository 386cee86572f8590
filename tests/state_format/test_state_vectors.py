"""The product and the independent reader must agree on the stored encrypted states."""

import json
import shutil
from pathlib import Path

import pytest

from edge import api
from edge.device import state_format
from edge.device.state import StateDirectory
from edge.device.state_key import StateKeyError, load_state_key
from tests.state_format.generate import PLAINTEXT_STATE, write_vectors
from tests.state_format.independent_reader import parse_key_file, read_state
from tests.support.device import PASSPHRASE, load_speech

DATA = Path(__file__).with_name("data")
MANIFEST = json.loads((DATA / "manifest.json").read_text())
ROOT_KEY = bytes.fromhex(MANIFEST["root_key"])
SIGNING_KEY = (PLAINTEXT_STATE / "signing.key").read_bytes()
ERROR_TYPES = {"wrong key": StateKeyError, "damaged": api.DamagedError, "newer": api.InputError}


@pytest.mark.parametrize(("name", "expected"), MANIFEST["outcomes"].items())
def test_readers_agree_on_vector(board, tmp_path, name, expected):
    (board / "otp").write_bytes(ROOT_KEY)
    path = Path(shutil.copy(DATA / f"{name}.json", tmp_path / "enrolment.json"))
    outcome, signing_key, fields = read_state(path.read_bytes(), ROOT_KEY)
    assert outcome == expected
    state = StateDirectory(tmp_path)
    if expected == "ok":
        assert state.load_checked_signing_key().to_bytes() == signing_key == SIGNING_KEY
        assert state.load_enrollment().mask.tobytes().hex() == fields["mask"]
    else:
        with pytest.raises(ERROR_TYPES[expected]):
            state.load_enrollment()


def test_readers_agree_on_key_file():
    data = (DATA / "key-file.json").read_bytes()
    fields = state_format.decode_document(data)
    state_key = load_state_key(str(DATA / "state.key"), bytes.fromhex(fields["key_salt"]))
    plaintext_fields, signing_key = state_format.decrypt_fields(fields, state_key)
    root_key = parse_key_file((DATA / "state.key").read_bytes())
    assert read_state(data, root_key) == ("ok", signing_key.to_bytes(), plaintext_fields)


def test_golden_state_records_for_its_key(board, tmp_path):
    (board / "otp").write_bytes(ROOT_KEY)
    shutil.copy(DATA / "golden.json", tmp_path / "enrolment.json")
    api.record_array(load_speech(0.3), 16000, tmp_path / "clip.lmic", home=tmp_path)
    key = api.open_key(PLAINTEXT_STATE.with_name("key.npz"), PASSPHRASE)
    assert api.verify(tmp_path / "clip.lmic", key).optics_match


def test_generator_writes_same_outcomes(tmp_path):
    write_vectors(tmp_path / "data")
    outcomes = {
        name: read_state((tmp_path / f"data/{name}.json").read_bytes(), ROOT_KEY)[0]
        for name in MANIFEST["outcomes"]
    }
    assert outcomes == MANIFEST["outcomes"]
