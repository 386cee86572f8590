"""Tests of what a copy of the recorder's SD card allows a forger to do."""

import pytest

from benchmarks.authentication import copy_card
from benchmarks.sketch_forger import forge_bundle
from edge.device.state_key import StateKeyError
from tests.support.device import load_speech, run_cli, run_cli_json


@pytest.mark.slow
def test_unencrypted_card_allows_forgery_only_after_sketch_fit(device, tmp_path):
    card_directory, speech = tmp_path / "card", load_speech(1)
    copy_card(device.state_directory, card_directory, is_encrypted=False)

    forgery = forge_bundle(card_directory, speech, tmp_path / "fitted.lmic")
    report = run_cli_json("verify", forgery.bundle_path, "--psf", device.key_path)
    assert forgery.residual_db < -40
    assert report["attested_seconds"] == 1

    unfitted = forge_bundle(card_directory, speech, tmp_path / "nominal.lmic", round_iterations=())
    run_cli("verify", unfitted.bundle_path, "--psf", device.key_path, expected_exit_code=3)


def test_encrypted_card_gives_forger_no_sketch(device, tmp_path):
    card_directory, bundle_path = tmp_path / "card", tmp_path / "forged.lmic"
    copy_card(device.state_directory, card_directory, is_encrypted=True)

    with pytest.raises(StateKeyError):
        forge_bundle(card_directory, load_speech(1), bundle_path)
    assert not bundle_path.exists()
