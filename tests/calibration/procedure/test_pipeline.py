import json

import numpy as np
import pytest
import soundfile

from benchmarks.rigs import encode_codes, recover_codes
from calibration.errors import CalibrationError
from calibration.optics.geometry import Footprints, Geometry
from calibration.procedure.characterization import characterize_rig
from calibration.procedure.mask import generate_mask
from calibration.procedure.pipeline import calibrate_rig
from calibration.signals.patterns import Grid
from edge import api
from edge.audio.files import read_audio
from edge.bundle.reader import BundleReader
from edge.device.enrollment import calibrate_device
from edge.device.state import StateDirectory
from edge.keys.device_key import DeviceKey
from edge.playback.accumulator import analyze_bundle
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.rig.factory import FIELD_RIG_NAME
from edge.rig.scheduler import ExposureScheduler
from edge.rig.sim.rig import create_simulated_rig
from edge.sim_config import SIM_MASK_SHAPE, SimSettings
from models_onnx.codecs import catalog
from tests.support.device import (
    PASSPHRASE,
    SPEECH_PATH,
    apply_codec_round_trip,
    load_speech,
    run_cli,
    run_cli_json,
)

pytestmark = pytest.mark.slow


def make_masked_rig(noise_seed=0, **settings):
    rig, optics = create_simulated_rig(SimSettings(**settings), 3, noise_seed)
    rig.mask.set(generate_mask(SIM_MASK_SHAPE, np.random.default_rng(noise_seed)))
    return rig, optics


def test_reference_rig_meets_rate_and_margin(device):
    assert device.metadata["link_bits_per_second"] >= 24000
    assert device.metadata["margin_db"] >= 6
    assert device.metadata["rig_seconds"] <= 120
    assert 0.02 <= device.metadata["settle_seconds"] < 0.05


def test_masks_are_random_and_quarter_open():
    first, second = generate_mask(SIM_MASK_SHAPE), generate_mask(SIM_MASK_SHAPE)
    assert (first == 255).sum(axis=(0, 1)).tolist() == [108] * 3
    assert 0.3 < (first != second).mean() < 0.45


def test_characterization_measures_nondefault_screen():
    rig, _ = make_masked_rig(
        settle_seconds=0.12, screen_gamma=1.8, green_electrons_per_second=60000
    )
    characteristics = characterize_rig(ExposureScheduler(rig).capture_frames, rig.screen.size)
    assert 0.12 <= characteristics.settle_seconds < 0.16
    assert characteristics.screen_response == pytest.approx(
        np.linspace(0, 1, 256) ** 1.8, abs=0.015
    )
    assert characteristics.max_exposure_seconds < 0.1


def test_noise_does_not_inflate_settling_time():
    settle_times = []
    for noise_seed in range(5):
        rig, _ = make_masked_rig(noise_seed, green_electrons_per_second=900, screen_turn_degrees=93)
        settle_times.append(
            characterize_rig(ExposureScheduler(rig).capture_frames, rig.screen.size).settle_seconds
        )
    assert 0.04 < np.median(settle_times) < 0.075


def test_dim_blurry_rotated_rig_is_slower_but_exact(tmp_path, device):
    (tmp_path / "lmic.toml").write_text(
        "[sim]\ngreen_electrons_per_second = 900\nblur_centre_px = 4.5\nblur_at_180_px = 6\n"
        "screen_turn_degrees = 93\nscreen_width = 1600\nscreen_height = 900\nnoise_seed = 1\n"
    )
    options = {"cwd": tmp_path, "env": {"LMIC_HOME": str(tmp_path)}}
    rng = np.random.default_rng(0)
    summary = calibrate_device(
        StateDirectory(tmp_path), tmp_path / "key.npz", PASSPHRASE, "sim", rng=rng
    )
    assert summary["link_bits_per_second"] < device.metadata["link_bits_per_second"] / 2
    recorded = run_cli_json("record", "--input", SPEECH_PATH, "-o", "b.lmic", **options)
    assert recorded["faults"] == [] and recorded["kbps"] < 12
    run_cli("play", "b.lmic", "--psf", "key.npz", "-o", "heard.wav", **options)
    expected = apply_codec_round_trip(
        soundfile.read(SPEECH_PATH, dtype="float32")[0], "lite-2", recorded["kbps"]
    )
    assert soundfile.read(tmp_path / "heard.wav")[0] == pytest.approx(expected, abs=2**-15)
    assert json.loads((tmp_path / "enrolment.json").read_text())["enrolment"]["rig"] == "sim"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"green_electrons_per_second": 5}, "no difference between a white and a black"),
        ({"green_electrons_per_second": 3e6}, "clips even at"),
        ({"ambient_share": 5}, "a black screen looks"),
        ({"settle_seconds": 0.4}, "has not settled"),
    ],
)
def test_unusable_rig_error_names_cause(settings, cause):
    rig, _ = make_masked_rig(**settings)
    scheduler = ExposureScheduler(rig)
    with pytest.raises(CalibrationError, match=cause):
        calibrate_rig(
            scheduler.capture_frames,
            rig.screen.size,
            scheduler.overhead_seconds,
            np.random.default_rng(0),
        )


@pytest.mark.parametrize(("codec", "group"), [("lite-2", 0), ("lite", 2)])
def test_field_rig_uses_joint_model_and_plays(field_device, tmp_path, codec, group):
    home, key, summary = field_device
    assert key.model.is_joint
    assert summary["times_real_time"] > 1
    mode = {"mode": "analog", "group": group, "codec": codec} if group else {}
    soundfile.write(tmp_path / "clip.wav", load_speech(1 if group else 2), 16000, "FLOAT")
    recorded = api.record_file(tmp_path / "clip.wav", tmp_path / "b.lmic", home=home, **mode)
    assert recorded.faults == []
    with BundleReader(tmp_path / "b.lmic") as bundle:
        decrypted = DecryptedBundle(bundle, key)
        assert analyze_bundle(decrypted).optics_match
        decoded_codes = recover_codes(decrypted)
    clip = np.concatenate(list(read_audio(tmp_path / "clip.wav", 16000)))
    is_correct = decoded_codes == encode_codes(
        catalog.load_codec(codec).with_bit_rate(recorded.kbps), clip
    )
    assert is_correct[:, 0].mean() > 0.7 if group else is_correct.all()


@pytest.fixture(scope="module")
def field_device(tmp_path_factory):
    """A calibrated field rig, limited to few cells for speed."""
    home = tmp_path_factory.mktemp("field")
    (home / "lmic.toml").write_text("[sim]\nnoise_seed = 1\n")
    options = {"max_cells": 400, "rng": np.random.default_rng(0)}
    summary = calibrate_device(
        StateDirectory(home), home / "key.npz", PASSPHRASE, FIELD_RIG_NAME, 3, **options
    )
    return home, DeviceKey.from_file(home / "key.npz", PASSPHRASE), summary


def test_footprint_size_is_bounded_for_huge_cells():
    grid = Grid(40, 53, 0, 0, 29, 29)
    geometry = Geometry.from_linear_map(grid, np.eye(2) / 14.5)
    geometry.maps[:2] *= 100
    assert Footprints(geometry, grid).matrix.nnz < 21_000_000
