"""Tests on an emulated Raspberry Pi 4 processor, and between it and x86: `make test-arm`.

The file's name keeps pytest from collecting it unasked. `-k` picks a scenario.
"""

import platform
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile

from models_onnx.codecs import catalog
from tests.arm.processors import create_processors
from tests.support.device import load_speech
from tests.support.playback import correlate_spectrograms
from tests.vm.image import NUMPY_REQUIREMENT

SAMPLE_RATE = 16000
AUDIO_SECONDS = 3
DESCRIBE_SYSTEM = """
import platform, numpy, onnxruntime
print(platform.machine(), platform.python_version(), f"numpy=={numpy.__version__}", numpy.__file__)
print(onnxruntime.__version__, "openblas" in open("/proc/self/maps").read())
"""
# Each built-in codec is recorded on one processor, and decoded on both.
RECORDINGS = [("arm", catalog.LITE_2), ("x86", catalog.LITE)]


class Recording(NamedTuple):
    bundle_path: Path
    key_path: Path
    speech: np.ndarray


@pytest.fixture(scope="module")
def processors(tmp_path_factory):
    assert platform.machine() == "x86_64", "the comparison needs an x86-64 host"
    return create_processors(tmp_path_factory.mktemp("plugins"))


@pytest.fixture(scope="module")
def get_recording(processors, tmp_path_factory):
    @cache
    def calibrate_and_record(processor_name, codec_name):
        processor, directory = processors[processor_name], tmp_path_factory.mktemp(processor_name)
        # Rounding differences grow with the amplitude, so the speech is near full scale.
        speech = load_speech(AUDIO_SECONDS)
        speech *= 0.95 / np.abs(speech).max()
        soundfile.write(directory / "speech.wav", speech, SAMPLE_RATE)
        recording = Recording(directory / "speech.lmic", directory / "key.npz", speech)
        home = ["--home", directory / "home"]
        calibration = processor.run_cli_json(
            "calibrate-psf", "--rig", "small", "--seed", 1, "--out", recording.key_path, *home
        )
        print({name: calibration[name] for name in ("link_bits_per_second", "margin_db")})
        assert calibration["times_real_time"] >= 1 and calibration["margin_db"] >= 6
        source = ["--input", directory / "speech.wav", "--codec", codec_name]
        processor.run_cli_json("record", *source, "-o", recording.bundle_path, *home)
        return recording

    return calibrate_and_record


def compute_step_differences(first_path, second_path):
    first, second = (soundfile.read(path, dtype="int16")[0] for path in (first_path, second_path))
    return np.abs(first.astype(np.int32) - second)


def test_arm_has_debian_python_and_system_numpy(processors):
    output = processors["arm"].run_python("-c", DESCRIBE_SYSTEM, label="imports")
    print(output)
    machine, python_version, numpy_version, numpy_path, _, has_openblas = output.split()
    assert (machine, numpy_version, has_openblas) == ("aarch64", NUMPY_REQUIREMENT, "True")
    assert python_version.startswith("3.13.")
    assert "/usr/lib/python3/dist-packages/" in numpy_path


@pytest.mark.parametrize(("recorder_name", "codec_name"), RECORDINGS)
def test_bundle_plays_on_both_processors(
    processors, get_recording, tmp_path, recorder_name, codec_name
):
    bundle_path, key_path, speech = get_recording(recorder_name, codec_name)
    for name, processor in processors.items():
        output_path = tmp_path / f"{name}.wav"
        report = processor.run_cli_json("play", bundle_path, "--psf", key_path, "-o", output_path)
        assert (report["verdict"], report["optics_match"]) == ("complete", True)
        assert report["attested_seconds"] == report["audio_seconds"] == AUDIO_SECONDS
        samples = soundfile.read(output_path, dtype="float32")[0]
        assert correlate_spectrograms(np.pad(samples, 8000), speech)[1] > 0.7
    assert compute_step_differences(tmp_path / "arm.wav", tmp_path / "x86.wav").max() <= 1


@pytest.mark.parametrize(("recorder_name", "codec_name"), RECORDINGS)
def test_excerpt_verifies_on_other_processor(
    processors, get_recording, tmp_path, recorder_name, codec_name
):
    bundle_path, key_path, _ = get_recording(recorder_name, codec_name)
    arguments = [bundle_path, "--psf", key_path, "--start", 0.5, "--end", 2.5]
    rounded_counts = []
    for author_name, verifier_name in ("arm", "x86"), ("x86", "arm"):
        excerpt_path = tmp_path / f"{author_name}.wav"
        processors[author_name].run_cli_json("excerpt", *arguments, "-o", excerpt_path)
        report = processors[verifier_name].run_cli_json("verify", excerpt_path)
        assert report["verdict"] == "complete"
        rounded_counts.append(report["rounded_samples"])
    differences = compute_step_differences(tmp_path / "arm.wav", tmp_path / "x86.wav")
    fractions = differences.reshape(-1, SAMPLE_RATE).mean(axis=1)
    print("samples that differ, in each second:", *(f"{fraction:.2%}" for fraction in fractions))
    assert rounded_counts == [np.count_nonzero(differences)] * 2


def test_golden_files_open_on_arm(processors):
    # conftest.py and the slow tests start child interpreters, which qemu-aarch64 cannot execute.
    options = ["--noconftest", "-p", "no:cacheprovider", "-q", "-m", "not slow"]
    print(processors["arm"].run_python("-m", "pytest", *options, "tests/golden", label="golden"))
