"""Files of each format version, which every later release must continue to open."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from edge import api
from edge.bundle.reader import BundleReader
from edge.playback.anonymize import derive_voice_seed
from tests import independent_reader
from tests.golden.generate import compute_codes_digest, write_golden_files
from tests.support.device import PASSPHRASE, SPEECH_PATH, load_speech, run_cli

V1, V2, V3 = (Path(__file__).parent / name for name in ("v1", "v2", "v3"))


@pytest.fixture(scope="module")
def key(golden_directory):
    return api.open_key(golden_directory / "key.npz", PASSPHRASE)


@pytest.fixture(scope="module", params=[V1, V2, V3], ids=["v1", "v2", "v3"])
def golden_directory(request):
    return request.param


@pytest.mark.parametrize("name", ["exact", "faults"])
def test_exact_bundle_codes_are_unchanged(golden_directory, key, name):
    digests = json.loads((golden_directory / "codes.json").read_text())
    assert compute_codes_digest(golden_directory / f"{name}.lmic", key) == digests[name]


# Another processor may round the last bit of a sample, or a near tie between analog codes.
@pytest.mark.parametrize(
    ("name", "tolerance"), [("exact", 0.001), ("faults", 0.001), ("analog", 0.1)]
)
def test_decoded_audio_is_unchanged(golden_directory, key, tmp_path, name, tolerance):
    result = api.play(
        golden_directory / f"{name}.lmic", key, tmp_path / "decoded.wav", partial=True
    )
    decoded, expected = (
        soundfile.read(p)[0] for p in (tmp_path / "decoded.wav", golden_directory / f"{name}.flac")
    )
    # In `faults` two slots depend on fallback records.
    actual = result.optics_match, result.lost, len(result.gaps), len(result.unattested)
    assert actual == ((None, [], 1, 2) if name == "faults" else (True, [], 0, 0))
    assert np.linalg.norm(decoded - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.slow
def test_device_state_records_for_its_key(golden_directory, key, tmp_path):
    state_directory = shutil.copytree(golden_directory / "device", tmp_path / "home")
    # The seed fixes the camera's phase against the screen's refresh. At some phases, the settling
    # time in v3 leaves a ghost that its coarse grid detects, which causes a rescue and a warning.
    (state_directory / "lmic.toml").write_text("[sim]\nnoise_seed = 1\n")
    soundfile.write(tmp_path / "clip.wav", load_speech(0.3), 16000)
    arguments = [
        "--input",
        tmp_path / "clip.wav",
        "-o",
        tmp_path / "b.lmic",
        "--home",
        state_directory,
    ]
    assert ("calibrate again" in run_cli("record", *arguments).stderr) == (golden_directory == V1)
    assert api.verify(tmp_path / "b.lmic", key).optics_match


@pytest.mark.slow
def test_device_state_loses_no_audio_on_changed_rig(golden_directory, key, tmp_path):
    state_directory = shutil.copytree(golden_directory / "device", tmp_path / "home")
    (state_directory / "lmic.toml").write_text(
        "[sim]\nclosed_transmission = 0.9\ncolour_leak = 0.33\n"
    )
    soundfile.write(tmp_path / "clip.wav", load_speech(0.3), 16000)
    api.record_file(tmp_path / "clip.wav", tmp_path / "b.lmic", home=state_directory)
    result = api.play(tmp_path / "b.lmic", key, tmp_path / "decoded.wav")
    assert (result.lost, result.unattested) == ([], [(0, 0.3)])


def test_named_voice_seed_is_unchanged(golden_directory, key):
    assert (
        derive_voice_seed(key, "Witness 1").hex()[:16]
        == {V1: "afd76a08e248944e", V2: "74d069e2cf76e0ab", V3: "ae1b7a36849bd7fe"}[
            golden_directory
        ]
    )


def test_independent_reader_recovers_codes(golden_directory):
    arrays = independent_reader.decrypt_key_file(
        (golden_directory / "key.npz").read_bytes(), PASSPHRASE
    )
    digest = independent_reader.compute_exact_codes_digest(
        (golden_directory / "exact.lmic").read_bytes(), arrays
    )
    assert digest == json.loads((golden_directory / "codes.json").read_text())["exact"]


def test_dac_mean_latent_clip_is_unchanged():
    """Analog bundles made with DAC decode only against that mean."""
    digest = hashlib.sha256(SPEECH_PATH.read_bytes()).hexdigest()
    assert digest == "5bb8bcc94060263c1315ea8a25dae381b4fae8782fae2ad63229e34fc5f8112e"


def test_source_and_sequence_number_are_unchanged(golden_directory):
    for sequence_number, name in enumerate(["exact", "faults", "analog"], 1):
        path = golden_directory / f"{name}.lmic"
        expected = ("array", sequence_number) if golden_directory == V3 else ("unknown", 0)
        with BundleReader(path) as bundle:
            assert (bundle.header.source, bundle.header.sequence_number) == expected
        assert independent_reader.read_origin(path.read_bytes()) == expected


def assert_commitments_match_specification(directory):
    arrays = independent_reader.decrypt_key_file((directory / "key.npz").read_bytes(), PASSPHRASE)
    for name in "exact", "faults", "analog", "normalized":
        data = (directory / f"{name}.lmic").read_bytes()
        commitments = independent_reader.read_commitments(data, arrays["signer"].tobytes())
        if name == "analog":
            assert set(commitments) == {bytes(32)}
        else:
            assert len(set(commitments)) > 2
            assert commitments == independent_reader.compute_expected_commitments(data, arrays)


def test_normalized_audio_is_unchanged(tmp_path):
    key = api.open_key(V3 / "key.npz", PASSPHRASE)
    assert api.play(V3 / "normalized.lmic", key, tmp_path / "decoded.wav").optics_match
    decoded, expected = (
        soundfile.read(path)[0] for path in (tmp_path / "decoded.wav", V3 / "normalized.flac")
    )
    np.testing.assert_allclose(decoded, expected, atol=1.5 * 2**-15)


def test_commitments_match_specification():
    assert_commitments_match_specification(V3)


@pytest.mark.slow
def test_generator_writes_a_valid_set(tmp_path):
    directory = tmp_path / "golden"
    write_golden_files(directory)
    assert {path.name for path in directory.iterdir()} == {path.name for path in V3.iterdir()}
    arrays = independent_reader.decrypt_key_file((directory / "key.npz").read_bytes(), PASSPHRASE)
    digests = json.loads((directory / "codes.json").read_text())
    for name in "exact", "faults":
        data = (directory / f"{name}.lmic").read_bytes()
        assert independent_reader.compute_exact_codes_digest(data, arrays) == digests[name]
    assert_commitments_match_specification(directory)
