"""End-to-end tests of analog mode and of codecs other than the default."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pystoi
import pytest
import soundfile

from benchmarks.rigs import encode_codes, recover_codes
from edge import api
from edge.bundle.reader import BundleReader
from edge.playback.accumulator import analyze_bundle
from edge.playback.decrypted_bundle import DecryptedBundle
from models_onnx.codecs import catalog
from models_onnx.codecs.description import read_info, write_info
from models_onnx.codecs.loudness import normalize_clip
from tests.models_onnx.seeded_codecs import install_seeded_codec, write_seeded_dac
from tests.models_onnx.streams import SPEECH
from tests.support.device import SPEECH_PATH, load_speech, run_cli, run_cli_json
from tests.support.faults import disable_validation, make_frame_corrupter, record_samples

pytestmark = pytest.mark.slow


def recover_codes_and_findings(device, path):
    with BundleReader(path) as bundle:
        decrypted = DecryptedBundle(bundle, device.key)
        return recover_codes(decrypted), analyze_bundle(decrypted)


@pytest.mark.parametrize(
    ("group", "min_first_code_fraction"), [(1, 0.85), (2, 0.8), (3, 0.65), (4, 0.5)]
)
def test_analog_groups_preserve_first_codes(device, tmp_path, group, min_first_code_fraction):
    bundle_path = tmp_path / "b.lmic"
    arguments = ["--input", SPEECH_PATH, "--seconds", 2.01, "--home", device.state_directory]
    report = run_cli_json(
        "record",
        "--codec",
        "lite",
        "--mode",
        "analog",
        "--group",
        group,
        *arguments,
        "-o",
        bundle_path,
    )
    assert (report["exposures"], report["faults"]) == (math.ceil(101 / group**2), [])
    codes, findings = recover_codes_and_findings(device, bundle_path)
    assert (findings.optics_match, findings.lost, findings.audio_seconds) == (True, [], 2.01)
    expected = encode_codes(catalog.load_codec("lite"), load_speech(2.01))
    assert (codes == expected)[:, 0].mean() > min_first_code_fraction


@pytest.mark.parametrize(("group", "min_stoi"), [(1, 0.9), (2, 0.9), (3, 0.8), (4, 0.6)])
def test_analog_groups_preserve_intelligibility(device, tmp_path, group, min_stoi):
    arguments = ["--input", SPEECH_PATH, "--seconds", 1.01, "--home", device.state_directory]
    report = run_cli_json(
        "record", "--mode", "analog", "--group", group, *arguments, "-o", tmp_path / "b.lmic"
    )
    assert (report["exposures"], report["faults"]) == (math.ceil(51 / group**2), [])
    codes, findings = recover_codes_and_findings(device, tmp_path / "b.lmic")
    assert (findings.optics_match, findings.lost, findings.audio_seconds) == (True, [], 1.01)
    decoded = catalog.load_codec("lite-2").create_decoder().process_all(codes)[:16160]
    assert pystoi.stoi(load_speech(1.01), decoded, 16000) > min_stoi


def test_analog_playback_tracks_drift_and_reports_corrupt_exposure(device, tmp_path):
    recorder, optics = device.create_recorder(
        "analog", 2, make_frame_corrupter({22}), screen_down_px=2, screen_right_px=-2
    )
    optics.brightness = 0.7
    recording = record_samples(disable_validation(recorder), load_speech(4), tmp_path / "b.lmic")
    assert recording.faults == []
    play_command = ["play", tmp_path / "b.lmic", "--psf", device.key_path, "-o", tmp_path / "b.wav"]
    [(start, end)] = run_cli_json(*play_command, expected_exit_code=3)["lost_spans"]
    assert start < 1.8 < end
    assert soundfile.info(tmp_path / "b.wav").duration == 4


def test_analog_mode_records_digital_silence(device, tmp_path):
    record_samples(
        device.create_recorder("analog")[0], np.zeros(3200, np.float32), tmp_path / "b.lmic"
    )
    run_cli("play", tmp_path / "b.lmic", "--psf", device.key_path, "-o", tmp_path / "b.wav")
    assert np.abs(soundfile.read(tmp_path / "b.wav")[0]).max() < 0.001


def test_dac_records_and_plays_in_both_modes(device, tmp_path, monkeypatch):
    write_seeded_dac(tmp_path / "hub", latent_size=1024)
    env_without_dac = {"LMIC_MODELS": str(tmp_path / "none")}
    monkeypatch.setenv("LMIC_MODELS", str(tmp_path / "models"))
    install_seeded_codec("dac-16khz", tmp_path / "hub", SPEECH)
    clip_path = tmp_path / "clip.wav"
    soundfile.write(clip_path, load_speech(0.3), 16000)

    record_command = ["record", "--input", clip_path, "--home", device.state_directory, "-o"]
    assert run_cli_json(*record_command, tmp_path / "exact.lmic")["codec"] == "dac-16khz"
    # The first release installed codec.toml without `reach_frames`.
    description_path = catalog.get_codec_directories()["dac-16khz"] / "codec.toml"
    description_path.write_text(description_path.read_text().partition("reach_frames")[0])
    play_command = [
        "play",
        tmp_path / "exact.lmic",
        "--psf",
        device.key_path,
        "-o",
        tmp_path / "decoded.wav",
    ]
    assert (
        "models fetch" in run_cli(*play_command, expected_exit_code=1, env=env_without_dac).stderr
    )
    run_cli(*play_command)
    run_cli("models", "roundtrip", clip_path, "-o", tmp_path / "round_trip.wav")
    assert (tmp_path / "decoded.wav").read_bytes() == (tmp_path / "round_trip.wav").read_bytes()

    run_cli(*record_command, tmp_path / "analog.lmic", "--mode", "analog")
    codes, findings = recover_codes_and_findings(device, tmp_path / "analog.lmic")
    codec, samples = catalog.load_codec("dac-16khz"), soundfile.read(clip_path, dtype="float32")[0]
    expected = encode_codes(codec, normalize_clip(samples, codec.info))
    assert findings.optics_match
    assert (codes == expected)[:, 0].mean() > 0.7


@pytest.fixture
def codec_directory(tmp_path, monkeypatch):
    """A copy of `lite`, installed under DAC's name."""
    monkeypatch.setenv("LMIC_MODELS", str(tmp_path / "models"))
    directory = shutil.copytree(
        catalog.get_codec_directories()["lite"], catalog.get_codec_directories()["dac-16khz"]
    )
    info = replace(read_info(directory), reach_frames=16, normalize_loudness=False)
    write_info(directory, info)
    return directory


def test_codebook_size_need_not_be_power_of_two(device, tmp_path, codec_directory):
    write_info(codec_directory, replace(read_info(codec_directory), codebook_size=1500))
    recording = api.record_file(SPEECH_PATH, tmp_path / "b.lmic", home=device.state_directory)
    assert recording.faults == []
    assert api.play(tmp_path / "b.lmic", device.key, tmp_path / "decoded.wav").optics_match
    run_cli(
        "models", "roundtrip", SPEECH_PATH, "-o", tmp_path / "round_trip.wav", "--codec", "lite"
    )
    assert (tmp_path / "decoded.wav").read_bytes() == (tmp_path / "round_trip.wav").read_bytes()


def test_modified_decoder_with_same_weights_is_refused(device, tmp_path, codec_directory):
    copy_directory = codec_directory.rename(codec_directory.with_name("copy"))
    api.record_file(SPEECH_PATH, tmp_path / "b.lmic", home=device.state_directory, codec="copy")
    with (copy_directory / "decoder.onnx").open("ab") as graph_file:
        graph_file.write(b"\x32\x01!")  # This appends a protobuf `doc_string` field.
    with pytest.raises(api.ModelError, match="other files of codec copy"):
        api.play(tmp_path / "b.lmic", device.key, tmp_path / "decoded.wav")
