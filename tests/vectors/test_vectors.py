"""The committed test vectors, and freshly generated ones, against both readers."""

import json
from pathlib import Path

import numpy as np
import pytest

from edge.bundle import commitment
from edge.bundle.reader import BundleReader
from tests import independent_reader
from tests.support import containers
from tests.vectors.generate import write_vectors

VECTOR_DIRECTORY = Path(__file__).parent
MANIFEST = json.loads((VECTOR_DIRECTORY / "manifest.json").read_text())
COMMITMENTS = json.loads((VECTOR_DIRECTORY / "v3-commitments.json").read_text())


@pytest.fixture(scope="module")
def key():
    data = (VECTOR_DIRECTORY / "key-complete.npz").read_bytes()
    arrays = independent_reader.decrypt_key_file(data, MANIFEST["passphrases"]["key-*"])
    return {name: array.tobytes() for name, array in arrays.items()}


def check_bundle_vector(path, key):
    data = path.read_bytes()
    product_result = *containers.read_bundle(path), containers.is_intact_bundle(path)
    independent_result = independent_reader.read_bundle(data, key["signer"], key["recipient"])
    independent_result += independent_reader.verify_bundle(data, key["signer"])[2:]
    for verdict, records, has_all_records in product_result, independent_result:
        digest = containers.hash_authentic_records(records)
        actual = {"verdict": verdict, "whole": has_all_records, "released_sha256": digest}
        assert actual == MANIFEST["bundles"][path.name], path.name


def check_key_vector(path, key):
    passphrase = MANIFEST["passphrases"][path.name.partition("key-")[0] + "key-*"]
    verdict, arrays = containers.read_key(path, passphrase)
    assert verdict == MANIFEST["keys"][path.name], path.name
    if verdict in ("complete", "healed"):
        data = path.read_bytes()
        for decrypted in arrays, independent_reader.decrypt_key_file(data, passphrase):
            assert {name: array.tobytes() for name, array in decrypted.items()} == key
        assert independent_reader.has_valid_container(data) == (verdict == "complete")


@pytest.mark.parametrize("name", MANIFEST["bundles"])
def test_bundle_verdict_and_records_match_manifest(name, key):
    check_bundle_vector(VECTOR_DIRECTORY / name, key)


@pytest.mark.parametrize("name", MANIFEST["keys"])
def test_key_verdict_matches_manifest(name, key):
    check_key_vector(VECTOR_DIRECTORY / name, key)


@pytest.mark.parametrize(("name", "expected"), MANIFEST["origins"].items())
def test_source_and_sequence_number_match_manifest(name, expected):
    with BundleReader(VECTOR_DIRECTORY / name) as bundle:
        assert [bundle.header.source, bundle.header.sequence_number] == expected
    assert list(independent_reader.read_origin((VECTOR_DIRECTORY / name).read_bytes())) == expected


@pytest.mark.parametrize("vector", COMMITMENTS)
def test_commitment_known_answers(vector):
    salt_key, disclosed = bytes.fromhex(vector["salt_key"]), range(*vector["disclosed"])
    stream = commitment.Stream.from_bytes(bytes.fromhex(vector["stream"]))
    codes = np.array(vector["codes"])
    slot = commitment.Frames(vector["start_frame"], codes, vector["dropout_flags"])
    opening = commitment.create_opening(salt_key, slot, disclosed)
    assert opening.hex() == vector["opening"]
    for actual in (
        commitment.commit_slot(salt_key, stream, slot),
        commitment.recompute_commitment(
            stream, slot.indices, slot.select_range(disclosed), opening
        ),
    ):
        assert actual.hex() == vector["commitment"]


def test_manifest_lists_every_vector():
    names = {path.name for path in VECTOR_DIRECTORY.iterdir() if path.suffix in (".lmic", ".npz")}
    assert names == {*MANIFEST["bundles"], *MANIFEST["keys"]}


@pytest.mark.slow
def test_generator_reproduces_vectors_of_every_version(tmp_path, key):
    write_vectors(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text()) == MANIFEST
    assert json.loads((tmp_path / "v3-commitments.json").read_text()) == COMMITMENTS
    for name in MANIFEST["bundles"]:
        check_bundle_vector(tmp_path / name, key)
    for name in MANIFEST["keys"]:
        check_key_vector(tmp_path / name, key)
