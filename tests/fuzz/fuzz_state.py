"""Fuzz the device state's readers: python -m tests.fuzz.fuzz_state -max_total_time=600

An input edits one layer of a valid encrypted state. The checksum and the encryption around that
layer are rebuilt, so that the edit reaches its parser.
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["edge.device"]):
    from edge.device import state_format
    from edge.device.state import StateDirectory
    from edge.device.state_key import load_state_key
    from edge.errors import LmicError
    from tests.state_format.generate import ROOT_KEY, SALT, build_encrypted_fields

TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
HOME = Path(TEMPORARY_DIRECTORY.name)
KEY_PATH, KEY_FILE = HOME / "state.key", f"lmic-state-key-1 {ROOT_KEY.hex()}\n".encode()
KEY_PATH.write_bytes(KEY_FILE)
STATE_KEY = load_state_key(str(KEY_PATH), SALT)
FIELDS = build_encrypted_fields(str(KEY_PATH))
PLAINTEXT_FIELDS, SIGNING_KEY = state_format.decrypt_fields(FIELDS, STATE_KEY)
COUNTER = b'{"last_number": 41, "copy": 41}'
JSON_VALUES = [None, True, -1, 0, 2, 3, 2**70, 1.5, "", "none", "00", "\0", [], [1], {}, {"a": 1}]


def mutate_bytes(fuzz, data):
    for _ in range(fuzz.ConsumeIntInRange(1, 4)):
        start, size = fuzz.ConsumeIntInRange(0, len(data)), fuzz.ConsumeIntInRange(0, 8)
        data = data[:start] + fuzz.ConsumeBytes(size) + data[start + fuzz.ConsumeIntInRange(0, 8) :]
    return data


def mutate_fields(fuzz, fields):
    name = fuzz.PickValueInList(list(fields))
    # The key file's path gets only fixed values, so that no other file is ever opened.
    if name != "state_key" and fuzz.ConsumeBool():
        with suppress(ValueError):
            return fields | {
                name: json.loads(mutate_bytes(fuzz, json.dumps(fields[name]).encode()))
            }
    return fields | {name: fuzz.PickValueInList(JSON_VALUES)}


@atheris.instrument_func
def test_one_input(data):
    fuzz = atheris.FuzzedDataProvider(data)
    layer = fuzz.PickValueInList(["document", "header", "plaintext", "key file", "counter"])
    fields = mutate_fields(fuzz, FIELDS) if layer == "header" else FIELDS
    if layer == "plaintext":
        plaintext_fields = mutate_fields(fuzz, PLAINTEXT_FIELDS)
        with suppress(UnicodeEncodeError):
            fields = state_format.encrypt_fields(plaintext_fields, SIGNING_KEY, STATE_KEY)
    for name, path, contents in (
        ("document", HOME / "enrolment.json", state_format.encode_document(fields)),
        ("key file", KEY_PATH, KEY_FILE),
        ("counter", HOME / "sequence.json", COUNTER),
    ):
        path.write_bytes(mutate_bytes(fuzz, contents) if name == layer else contents)

    state = StateDirectory(HOME)
    try:
        signing_key = state.load_checked_signing_key()
    except LmicError:
        assert layer != "counter"
    else:
        assert signing_key.to_bytes() == SIGNING_KEY.to_bytes()
        if layer != "plaintext":
            assert state.load_enrollment().mask.tobytes().hex() == PLAINTEXT_FIELDS["mask"]
    if layer == "counter":
        assert 0 <= state.sequence_counter.allocate_number() < 2**32


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-timeout=10", "-len_control=0", *sys.argv[1:]], test_one_input)
    atheris.Fuzz()
