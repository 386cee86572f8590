"""The stored vectors and the golden sidecar, read by the package and the independent reader."""

import json
import shutil
from pathlib import Path

import pytest

from edge.errors import LmicError
from edge.library.sidecar import Sidecar
from tests.independent_sidecar_reader import read_sidecar
from tests.sidecar_vectors.generate import BUNDLE_PATH, KEY_PATH, build_vectors, read_identity
from tests.support.device import run_cli_json
from tests.support.sidecars import describe_contents

DIRECTORY = Path(__file__).parent
MANIFEST = json.loads((DIRECTORY / "manifest.json").read_text("utf-8"))
VERDICT_BY_EXIT_CODE = {1: "newer", 4: "damaged"}


@pytest.fixture(scope="module")
def identity():
    return read_identity()


def test_generator_reproduces_stored_vectors(identity):
    stored = {path.name: path.read_bytes() for path in DIRECTORY.glob("*.sidecar")}
    assert stored.keys() == MANIFEST.keys()
    del stored["golden.sidecar"]
    assert build_vectors(*identity) == stored


@pytest.mark.parametrize("name", MANIFEST)
def test_both_readers_match_manifest(name, identity, tmp_path):
    owner_secret, bundle_id = identity
    expected = MANIFEST[name]["verdict"], MANIFEST[name].get("contents")
    assert read_sidecar((DIRECTORY / name).read_bytes(), owner_secret, bundle_id) == expected
    sidecar = Sidecar(tmp_path / "a.lmic", bundle_id, owner_secret)
    shutil.copy(DIRECTORY / name, sidecar.path)
    try:
        actual = "valid", describe_contents(sidecar.read_contents())
    except LmicError as error:
        actual = VERDICT_BY_EXIT_CODE[error.exit_code], None
    assert actual == expected


def test_search_reads_golden_sidecar(identity, tmp_path):
    shutil.copy(BUNDLE_PATH, tmp_path)
    shutil.copy(DIRECTORY / "golden.sidecar", tmp_path / f"{identity[1].hex()}.sidecar")
    (match,) = run_cli_json("search", "turned", tmp_path, "--psf", KEY_PATH)["matches"]
    words = MANIFEST["golden.sidecar"]["contents"]["transcript"]["segments"][0]
    assert [match["start_seconds"] * 1000, match["end_seconds"] * 1000, " turned"] in words
