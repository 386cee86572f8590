"""On a weak field rig, every analog recording that the recorder accepts plays completely."""

import numpy as np
import pytest
import soundfile

from benchmarks import rigs
from benchmarks.disturbances import DISTURBANCE_KINDS
from benchmarks.disturbed_rig import DisturbedRig
from edge.record import validation
from edge.record.faults import Fault
from tests.support.device import load_speech, run_cli_json
from tests.support.shared import build_once

pytestmark = pytest.mark.slow
FIELD_RIG_SEED = 229
EXPOSURE_COUNT = 6
NOISY_CASES = [(1, 0.006), (4, 0.004)]


@pytest.fixture(scope="module")
def weak_device(tmp_path_factory):
    """A private copy of a field rig that is calibrated once per run."""

    def calibrate_into_cache(cache_directory):
        with rigs.open_cached_device(FIELD_RIG_SEED, True, cache_directory):
            return cache_directory

    cache_directory = build_once(tmp_path_factory, "weak-field-rig", calibrate_into_cache)
    with rigs.open_cached_device(FIELD_RIG_SEED, True, cache_directory) as device:
        yield device


def record_and_play(device, group, noise_fraction, output_path):
    """Return the recording's result and the report of `play`, which must output every sample."""
    disturbance = DISTURBANCE_KINDS["sensor noise"][1](noise_fraction, np.random.default_rng(1))
    recorder = device.create_recorder("analog", group, DisturbedRig(device, [disturbance], 3).rig)
    audio = load_speech(3)[8000:][: EXPOSURE_COUNT * group**2 * recorder.codec.info.hop]
    result = device.record_audio(recorder, audio)
    arguments = [result.path, "--psf", device.key_path, "-o", output_path]
    report = run_cli_json("play", *arguments, env={"LMIC_PASSPHRASE": rigs.PASSPHRASE})
    assert (report["verdict"], report["lost_spans"]) == ("complete", [])
    samples = soundfile.read(output_path)[0]
    assert len(samples) == len(audio)
    assert samples.std() > 0.2 * audio.std()
    return result, report


@pytest.mark.parametrize("group", [1, 4])
def test_undisturbed_recording_needs_no_fallback(weak_device, tmp_path, group):
    result, report = record_and_play(weak_device, group, 0, tmp_path / "output.wav")
    assert (result.faults, report["unattested_spans"]) == ([], [])


@pytest.mark.parametrize(("group", "noise_fraction"), NOISY_CASES)
def test_sensor_noise_triggers_fallback(weak_device, tmp_path, group, noise_fraction):
    result, _ = record_and_play(weak_device, group, noise_fraction, tmp_path / "output.wav")
    assert result.faults == [Fault.MOVED]
    assert result.rescued_seconds > 0.8 * result.audio_seconds
    # Rejected analog exposures are not stored.
    assert result.exposures <= 1


@pytest.mark.parametrize(("group", "noise_fraction"), NOISY_CASES)
def test_accepted_noisy_exposures_play(weak_device, tmp_path, monkeypatch, group, noise_fraction):
    """Release 0.2.0 had no noise estimate, and its bundles hold exposures like these."""
    monkeypatch.setattr(validation.ExposureValidator, "_estimate_noise_ratio", lambda *_: 0.0)
    result, report = record_and_play(weak_device, group, noise_fraction, tmp_path / "output.wav")
    assert result.rescued_seconds == 0
    assert report["optics_score_db"] < 2.5
    assert report["optics_match"] is not False
