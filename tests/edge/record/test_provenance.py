"""The source and the sequence number that a recording signs into each bundle's header."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile

from edge import api
from edge.bundle.reader import BundleReader
from edge.record.pipeline import iter_numbered_paths, record_source
from edge.record.signals import StopRequest
from edge.record.sources import AudioSource, SourceKind
from edge.record.throughput import measure_throughput
from tests.support.audio_files import encode_audio
from tests.support.device import SPEECH_PATH, load_speech, run_cli, run_cli_json
from tests.support.faults import record_samples
from tests.support.pulseaudio import pulseaudio

__all__ = ["pulseaudio"]


@pytest.fixture
def new_device(device, tmp_path):
    """A copy of the device that has made no recording yet."""
    return device.copy_state(tmp_path, '[audio]\nmicrophone = "pulse"\n')


def read_provenance(path):
    with BundleReader(path) as reader:
        return reader.header.source, reader.header.sequence_number


def test_command_signs_source_and_consecutive_numbers(new_device, pulseaudio):
    command = ["record", "--seconds", 0.1, "--home", new_device.state_directory]
    wav_bytes = encode_audio(load_speech(0.1))
    reports = [
        run_cli_json(*command),
        run_cli_json(*command, "--input", SPEECH_PATH),
        run_cli_json(*command, "--input", "-", input=wav_bytes, text=False),
    ]
    expected = [("microphone", 1), ("file", 2), ("file", 3)]
    assert [(report["source"], report["sequence_number"]) for report in reports] == expected
    assert [read_provenance(report["bundle"]) for report in reports] == expected


def test_api_signs_source_and_consecutive_numbers(new_device, tmp_path):
    soundfile.write(tmp_path / "a.wav", load_speech(0.1), 16000)
    home = new_device.state_directory
    results = [
        api.record_file(tmp_path / "a.wav", tmp_path / "a.lmic", home=home),
        api.record_array(load_speech(0.1), 16000, tmp_path / "b.lmic", home=home),
    ]
    expected = [("file", 1), ("array", 2)]
    assert [(result.source, result.sequence_number) for result in results] == expected
    assert [read_provenance(result.path) for result in results] == expected


def test_each_bundle_of_long_recording_is_numbered(new_device, tmp_path):
    recorder, _ = new_device.create_recorder()
    recorder.max_bundle_seconds = 0.1
    source = AudioSource(SourceKind.PIPE, [load_speech(0.25)])
    outcome = record_source(recorder, source, iter_numbered_paths(tmp_path / "a"), StopRequest())
    assert list(map(read_provenance, outcome.bundle_paths)) == [("file", n) for n in (1, 2, 3)]


def test_trials_and_discarded_bundles_consume_no_number(new_device, tmp_path):
    home = new_device.state_directory
    recorder, _ = new_device.create_recorder(wrap_rig=lambda rig: replace(rig, simulated=False))
    start_time = recorder.rig.clock.now()
    measure_throughput(recorder, tmp_path)
    assert recorder.rig.clock.now() > start_time
    with pytest.raises(api.LmicError, match="cannot write"):
        record_samples(recorder, load_speech(0.1), tmp_path / "absent" / "a.lmic")
    invalid_samples = np.append(load_speech(12), np.float32(np.nan))
    soundfile.write(tmp_path / "nan.wav", invalid_samples, 16000, "FLOAT")
    with pytest.raises(api.InputError, match="NaN"):
        api.record_file(tmp_path / "nan.wav", tmp_path / "a.lmic", home=home)
    assert record_samples(recorder, load_speech(0.1), tmp_path / "a.lmic").sequence_number == 1


def test_doctor_consumes_no_number(new_device, tmp_path, pulseaudio):
    run_cli("doctor", "--home", new_device.state_directory)
    recorder, _ = new_device.create_recorder()
    assert record_samples(recorder, load_speech(0.1), tmp_path / "a.lmic").sequence_number == 1


def test_unusable_counter_gives_unnumbered_recording(new_device):
    home = new_device.state_directory
    (home / "sequence.json").mkdir()
    report = run_cli_json("record", "--input", SPEECH_PATH, "--seconds", 0.1, "--home", home)
    assert report["sequence_number"] is None
    assert read_provenance(report["bundle"]) == ("file", 0)
    assert api.verify(report["bundle"], new_device.key).audio_seconds == 0.1
