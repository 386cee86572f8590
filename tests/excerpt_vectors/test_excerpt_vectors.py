"""The stored vectors and the golden excerpt, read by the command and the independent verifier."""

import json
from pathlib import Path

import pytest

from edge.bundle.crypto import read_signer
from tests import independent_excerpt_reader
from tests.excerpt_vectors.generate import write_vectors
from tests.support.device import run_cli_json

DIRECTORY = Path(__file__).parent


@pytest.fixture(params=["stored", "regenerated"])
def vector_directory(request, tmp_path):
    if request.param == "stored":
        return DIRECTORY
    write_vectors(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_both_verifiers_give_manifest_verdicts(vector_directory):
    manifest = json.loads((DIRECTORY / "manifest.json").read_text())
    paths, signer_path = sorted(vector_directory.glob("*.wav")), vector_directory / "device.pub"
    report = run_cli_json("verify", *paths, "--signer", signer_path, expected_exit_code=5)
    assert {Path(row["excerpt"]).name: row["verdict"] for row in report["excerpts"]} == manifest
    signer = read_signer(signer_path)
    verdicts = {
        path.name: independent_excerpt_reader.get_verdict(path.read_bytes(), signer)
        for path in paths
    }
    assert verdicts == manifest


def test_golden_excerpt_verifies():
    path, signer_path = DIRECTORY / "golden" / "v1.wav", DIRECTORY / "golden" / "device.pub"
    report = run_cli_json("verify", path, "--signer", signer_path)
    assert (report["source"], report["start_seconds"], report["end_seconds"]) == ("array", 0.3, 0.9)
    verdict = independent_excerpt_reader.get_verdict(path.read_bytes(), read_signer(signer_path))
    assert verdict == "complete"


def test_golden_bundle_reproduces_golden_proof(tmp_path):
    golden, path = DIRECTORY.parent / "golden" / "v3", tmp_path / "quote.wav"
    arguments = [golden / "exact.lmic", "--psf", golden / "key.npz", "--start", 0.3, "--end", 0.9]
    run_cli_json("excerpt", *arguments, "-o", path)
    # The last 32 bytes hash the samples, whose rounding depends on the processor.
    actual, expected = (
        independent_excerpt_reader.split_container(file.read_bytes())[2][:-32]
        for file in (path, DIRECTORY / "golden" / "v1.wav")
    )
    assert actual == expected
