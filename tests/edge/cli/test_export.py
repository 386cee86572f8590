"""Tests that the arrays from `export` equal what the rig displayed and stored."""

import json
from dataclasses import replace

import numpy as np

from edge.bundle.records import Exposure, FallbackRecord
from models_onnx.codecs import catalog
from tests.support.device import load_speech, run_cli
from tests.support.faults import make_frame_corrupter, read_payloads, record_samples, rewrite_bundle


def test_arrays_match_recording_and_mark_faults(device, tmp_path):
    recorder, pictures = device.create_recorder(wrap_rig=make_frame_corrupter({1}))[0], []
    expose_pictures, recorder.compensator = recorder.expose_pictures, None
    recorder.expose_pictures = lambda current, upcoming: (
        pictures.extend(current) or expose_pictures(current, upcoming)
    )
    bundle = record_samples(recorder, load_speech(3), tmp_path / "b.lmic").path
    output_path = tmp_path / "a.npz"
    run_cli("export", bundle, "--psf", device.key_path, "-o", output_path)
    arrays, codec = np.load(output_path), catalog.load_codec("lite")
    latents = codec.create_encoder().process_all(load_speech(3))
    np.testing.assert_array_equal(arrays["codes"], codec.quantize_latents(latents))
    assert np.linalg.norm(arrays["latents"] - latents) < 0.25 * np.linalg.norm(latents)
    np.testing.assert_array_equal(arrays["shown"], [picture.levels for picture in pictures])
    payloads = read_payloads(bundle, device.key)
    counts = np.array([payload.counts for payload in payloads if isinstance(payload, Exposure)])
    np.testing.assert_array_equal(arrays["measurements"], recorder.mode.capture.dequantize(counts))
    np.testing.assert_allclose(arrays["psf"], device.key.model.get_centered_psf())
    assert np.flatnonzero(arrays["rescued"]).tolist() == list(range(*arrays["exposure_frames"][1]))
    assert (arrays["attested"] != arrays["rescued"]).all() and arrays["shown_exact"].all()
    assert json.loads(arrays["facts"].item())["codec"] == "lite"
    assert output_path.stat().st_mode & 0o777 == 0o600

    def destroy_first_slots(payloads):
        for payload in payloads:
            if isinstance(payload, Exposure) and payload.slot.position < 4:
                yield replace(payload, counts=np.ones_like(payload.counts))
            elif not isinstance(payload, FallbackRecord):
                yield payload

    lossy_bundle = rewrite_bundle(device, bundle, destroy_first_slots, tmp_path)
    export_command = ["export", lossy_bundle, "--psf", device.key_path, "-o", output_path]
    assert "exists" in run_cli(*export_command, expected_exit_code=1).stderr
    run_cli(*export_command, "--force", expected_exit_code=3)
    arrays = np.load(output_path)
    is_lost = arrays["lost"]
    assert np.flatnonzero(is_lost).tolist() == list(range(4 * recorder.mode.frames_per_slot))
    assert (arrays["codes"][is_lost] == -1).all() and np.isnan(arrays["latents"][is_lost]).all()
    is_exact = arrays["shown_exact"]
    assert (is_exact == (np.arange(len(is_exact)) >= 4) & ~arrays["spare"]).all()
    assert not arrays["shown"][~is_exact].any()


def test_version_1_bundles_export_to_directory(recordings, request, tmp_path):
    golden_directory = request.config.rootpath / "tests" / "golden" / "v1"
    run_cli(
        "export",
        golden_directory,
        "--psf",
        recordings.key_directory,
        "-o",
        tmp_path,
        expected_exit_code=3,
    )
    exact, analog, faults = (
        np.load(tmp_path / f"{name}.npz") for name in ("exact", "analog", "faults")
    )
    assert exact["codes"].shape == (50, 12) and exact["shown_exact"].all()
    assert analog["shown"].any(axis=(1, 2, 3)).all() and not analog["shown_exact"].any()
    assert faults["gaps"].tolist() == [[0.25, 0.3]] and faults["rescued"].any()


def test_force_does_not_replace_key(recordings):
    key_path = recordings.key_directory / "0-old.npz"
    process = run_cli(
        "export",
        recordings.v1_bundle,
        "--psf",
        key_path,
        "-o",
        key_path,
        "--force",
        expected_exit_code=1,
    )
    assert "will not replace the key" in process.stderr


def test_truncated_bundle_requires_partial(recordings, tmp_path):
    bundle, output_path = tmp_path / "a.lmic", tmp_path / "a.npz"
    bundle.write_bytes(recordings.long_bundle.read_bytes()[:-9000])
    run_cli(
        "export", bundle, "--psf", recordings.key_directory, "-o", output_path, expected_exit_code=3
    )
    assert not output_path.exists()
