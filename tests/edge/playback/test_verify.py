"""Tests of optical attestation, for genuine bundles and for forgeries with the signing key."""

from dataclasses import replace

import numpy as np
import pytest

from calibration.procedure.mask import generate_mask
from edge import api
from edge.bundle.records import AUDIO_SLOTS_PER_BLOCK, Exposure, FallbackRecord
from edge.keys.key import serialize_metadata
from edge.keys.keyfile import KdfParameters, encrypt_key_file
from edge.link.payload import CodePacking
from edge.sim_config import SIM_MASK_SHAPE
from models_onnx.codecs import catalog
from tests.support.device import PASSPHRASE, load_speech, run_cli, run_cli_json
from tests.support.faults import disable_validation, record_samples, rewrite_bundle

AUDIO = load_speech(7)
# A frame of the `lite` codec has 12 codes of 10 bits.
FRAME_BYTES = 15
FRAMES_PER_SECOND = 50


@pytest.fixture(scope="module")
def genuine_bundle(device, tmp_path_factory):
    path = tmp_path_factory.mktemp("genuine") / "b.lmic"
    return record_samples(device.create_recorder()[0], AUDIO, path).path


def write_with_fallbacks(
    device, genuine_bundle, directory, fallback_positions=(), omitted_positions=()
):
    """Write a copy in which some exposures are replaced by fallback records, and some are omitted.

    Return its path and the duration of one slot in seconds.
    """
    codec = catalog.load_codec("lite")
    frames_per_slot = device.metadata["payload_bytes"] // FRAME_BYTES
    codes = codec.quantize_latents(codec.create_encoder().process_all(AUDIO))

    def transform_payloads(payloads):
        for payload in payloads:
            position = payload.slot.position if isinstance(payload, Exposure) else None
            if position in fallback_positions:
                packed_codes = CodePacking(12, 10).pack_codes(
                    codes[position * frames_per_slot :][:frames_per_slot]
                )
                yield FallbackRecord(payload.slot, packed_codes)
            elif position not in omitted_positions:
                yield payload

    return rewrite_bundle(
        device, genuine_bundle, transform_payloads, directory
    ), frames_per_slot / FRAMES_PER_SECOND


def test_genuine_bundle_reports_mode_and_attested_seconds(device, genuine_bundle):
    report = run_cli_json("verify", genuine_bundle, "--psf", device.key_path)
    assert (report["mode"], report["attested_seconds"], report["optics_match"]) == (
        "exact",
        7,
        True,
    )
    text = run_cli("verify", genuine_bundle, "--psf", device.key_path).stdout
    assert "exact mode" in text
    assert "7.0 of 7.0 s attested" in text


@pytest.mark.parametrize(
    ("fallback_positions", "exit_code"), [([3], 0), ([3, 4], 3), (range(1, 16), 3)]
)
def test_verify_requires_90_percent_attested(
    device, genuine_bundle, tmp_path, fallback_positions, exit_code
):
    path, slot_seconds = write_with_fallbacks(device, genuine_bundle, tmp_path, fallback_positions)
    report = run_cli_json("verify", path, "--psf", device.key_path, expected_exit_code=exit_code)
    assert report["optics_match"] is (None if exit_code else True)
    expected_seconds = max(7 - len(fallback_positions) * slot_seconds, slot_seconds)
    assert report["attested_seconds"] == pytest.approx(expected_seconds)
    assert api.play(path, device.key, tmp_path / "decoded.wav").lost == []


@pytest.mark.parametrize(("fallback_positions", "unattested_positions"), [([], []), ([1], [1, 5])])
def test_recovered_erasure_requires_attested_sources(
    device, genuine_bundle, tmp_path, fallback_positions, unattested_positions
):
    path, slot_seconds = write_with_fallbacks(
        device, genuine_bundle, tmp_path, fallback_positions, omitted_positions=[5]
    )
    findings = api.play(path, device.key, tmp_path / "decoded.wav")
    assert [round(start / slot_seconds) for start, _ in findings.unattested] == unattested_positions


def test_parity_slot_with_poor_fit_attests_nothing(device, genuine_bundle, tmp_path):
    # Noise orthogonal to the range of the forward operator worsens the fit, but changes no bit.
    system, capture = device.key.system, device.key.settings.exact
    noise = np.random.default_rng(0).normal(0, 6, (*system.response.shape[:2], 1))
    noise -= system.response / system.eigenvalues @ (system.response.swapaxes(1, 2) @ noise)
    noise = np.linalg.solve(system.unmix, noise[..., 0] * system.whitener.noise[:, None])
    counts = np.rint(noise / np.array(capture.steps)[:, None]).reshape(3, *capture.window)

    def transform_payloads(payloads):
        for payload in payloads:
            position = payload.slot.position if isinstance(payload, Exposure) else None
            if position in (AUDIO_SLOTS_PER_BLOCK, AUDIO_SLOTS_PER_BLOCK + 1):
                payload.counts[:] += counts.astype(np.int32)
            if position != 5:
                yield payload

    path = rewrite_bundle(device, genuine_bundle, transform_payloads, tmp_path)
    findings = api.play(path, device.key, tmp_path / "decoded.wav")
    assert (findings.lost, len(findings.unattested)) == ([], 1)


def test_exposure_does_not_attest_different_fallback_codes(device, genuine_bundle, tmp_path):
    def transform_payloads(payloads):
        for payload in payloads:
            if isinstance(payload, Exposure) and payload.slot.position < AUDIO_SLOTS_PER_BLOCK:
                yield FallbackRecord(payload.slot, bytes(FRAME_BYTES * payload.slot.frame_count))
            yield payload

    path = rewrite_bundle(device, genuine_bundle, transform_payloads, tmp_path)
    assert api.play(path, device.key, tmp_path / "decoded.wav").attested_seconds == 0


def test_analog_attestation_requires_mode_option(device, tmp_path):
    path = record_samples(
        device.create_recorder("analog")[0], AUDIO[:3200], tmp_path / "b.lmic"
    ).path
    report = run_cli_json("verify", path, "--psf", device.key_path, expected_exit_code=3)
    assert (report["mode"], report["optics_match"], report["attested_seconds"]) == (
        "analog",
        None,
        0,
    )
    process = run_cli("verify", path, "--psf", device.key_path, expected_exit_code=3)
    assert "--mode analog" in process.stderr
    report = run_cli_json("verify", path, "--psf", device.key_path, "--mode", "analog")
    assert (report["optics_match"], report["attested_seconds"]) == (True, 0.2)
    assert api.verify(path, device.key, mode="analog").optics_match


@pytest.mark.parametrize("mode", ["exact", "analog"])
@pytest.mark.parametrize("validates_exposures", [True, False])
def test_signing_key_with_other_mask_attests_nothing(device, tmp_path, mode, validates_exposures):
    recorder, optics = device.create_recorder(mode)
    optics.set_mask(generate_mask(SIM_MASK_SHAPE, np.random.default_rng(5)))
    audio, path = AUDIO[: 16000 if mode == "exact" else 3200], tmp_path / "b.lmic"
    record_samples(recorder if validates_exposures else disable_validation(recorder), audio, path)
    run_cli("verify", path)
    with pytest.raises(api.IncompleteError if validates_exposures else api.DamagedError):
        api.verify(path, device.key, mode=mode)
    if validates_exposures:
        assert api.play(path, device.key, tmp_path / "decoded.wav").attested_seconds == 0
    else:
        with pytest.raises(api.DamagedError, match="did not pass through"):
            api.play(path, device.key, tmp_path / "decoded.wav")
        assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("is_simulated", "state_protection", "expects_note"),
    [(False, "none", True), (False, None, True), (False, "board", False), (True, "none", False)],
)
def test_unprotected_real_state_adds_note(
    device, genuine_bundle, tmp_path, is_simulated, state_protection, expects_note
):
    metadata = device.key.facts | {"simulated": is_simulated, "state_protection": state_protection}
    if state_protection is None:
        del metadata["state_protection"]  # Keys from earlier releases lack this entry.
    arrays, key_path = device.key.arrays | serialize_metadata(metadata), tmp_path / "key.npz"
    key_path.write_bytes(
        encrypt_key_file(arrays, PASSPHRASE, kdf_parameters=KdfParameters(64, 1, 1))
    )
    verify_command = ["verify", genuine_bundle, "--psf", key_path]
    assert ("state is not encrypted" in run_cli(*verify_command).stdout) == expects_note
    assert run_cli_json(*verify_command)["state_protection"] == (state_protection or "none")


def test_conflicting_stream_info_is_damage(device, genuine_bundle, tmp_path):
    def transform_payloads(payloads):
        *leading_payloads, stream_info, trailer = payloads
        return [
            *leading_payloads,
            replace(stream_info, started="2001-01-01T00:00:00+00:00"),
            trailer,
        ]

    with pytest.raises(api.DamagedError, match="descriptions disagree"):
        api.verify(rewrite_bundle(device, genuine_bundle, transform_payloads, tmp_path), device.key)


def test_unknown_record_type_is_skipped_only_if_optional(device, genuine_bundle, tmp_path):
    skippable_bundle = rewrite_bundle(
        device, genuine_bundle, lambda payloads: [b"\x80new", *payloads], tmp_path
    )
    assert api.verify(skippable_bundle, device.key).attested_seconds == 7
    skippable_bundle.unlink()
    with pytest.raises(api.InputError, match="newer lmic-edge"):
        api.verify(
            rewrite_bundle(
                device, genuine_bundle, lambda payloads: [*payloads, b"\x7fnew"], tmp_path
            ),
            device.key,
        )


def test_blurred_recording_is_incomplete_not_forged(device, tmp_path):
    recorder = disable_validation(device.create_recorder(blur_centre_px=5.5, blur_at_180_px=6)[0])
    with pytest.raises(api.IncompleteError, match="cannot recover"):
        api.verify(record_samples(recorder, AUDIO[:16000], tmp_path / "b.lmic").path, device.key)
