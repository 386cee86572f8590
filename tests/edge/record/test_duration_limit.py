"""The recorder writes only bundles that are within the player's limits."""

import json
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

from edge import api
from edge.audio.timeline import AudioBlock, Gap
from edge.bundle.records import AUDIO_SLOTS_PER_BLOCK, MAX_RECORDING_SECONDS
from edge.cli.record import record
from edge.device.state import StateDirectory
from edge.record import pipeline
from edge.record.pipeline import iter_numbered_paths, record_source
from edge.record.recorder import Recorder
from edge.record.signals import StopRequest
from edge.record.sources import AudioSource, SourceKind
from edge.rig.sim.rig import create_simulated_rig
from edge.sim_config import SimSettings
from models_onnx.codecs import catalog
from tests.support.audio_files import encode_audio
from tests.support.device import (
    RECORDING_NOISE_SEED,
    apply_codec_round_trip,
    load_speech,
    run_cli,
    run_cli_json,
)
from tests.support.playback import decode_bundle

RATE, HOP = 16000, 320


def create_recorder(device, max_bundle_seconds, mode="exact"):
    rig, _ = create_simulated_rig(SimSettings(), device.seed, RECORDING_NOISE_SEED)
    codec = catalog.load_codec("lite")
    return Recorder(
        StateDirectory(device.state_directory),
        rig,
        codec,
        mode,
        max_bundle_seconds=max_bundle_seconds,
    )


def record_blocks(recorder, kind, blocks, directory):
    paths = iter_numbered_paths(directory / "a.lmic")
    return record_source(recorder, AudioSource(kind, blocks), paths, StopRequest())


def assert_bundles_partition(device, paths, samples, bundle_sample_count):
    for path, start in zip(paths, range(0, len(samples), bundle_sample_count), strict=True):
        decoded, result = decode_bundle(path, device.key)
        expected = apply_codec_round_trip(samples[start : start + bundle_sample_count])
        np.testing.assert_array_equal(decoded, expected)
        assert result.verdict == "complete"


@pytest.mark.parametrize(("seed", "extra_samples"), [(0, 0), (1, 1), (2, 4321)])
def test_live_audio_is_partitioned_exactly(device, tmp_path, seed, extra_samples):
    rng = np.random.default_rng(seed)
    sample_count = HOP * int(rng.integers(20, 40))
    samples = load_speech(3)[4000 : 4000 + 2 * sample_count + extra_samples]
    blocks = np.split(samples, np.sort(rng.integers(0, len(samples), 3 * seed)))
    # A limit that is not a whole number of frames is rounded down.
    recorder = create_recorder(device, (sample_count + 100) / RATE)
    outcome = record_blocks(recorder, SourceKind.PIPE, blocks, tmp_path)
    assert outcome.error is None
    assert outcome.total.audio_seconds == pytest.approx(len(samples) / RATE)
    assert_bundles_partition(device, outcome.bundle_paths, samples, sample_count)


def test_limit_at_end_of_block(device, tmp_path):
    sample_count = AUDIO_SLOTS_PER_BLOCK * device.create_recorder()[0].mode.frames_per_slot * HOP
    samples = load_speech(sample_count / RATE + 0.5)
    recorder = create_recorder(device, (sample_count + 1) / RATE)
    outcome = record_blocks(recorder, SourceKind.PIPE, [samples], tmp_path)
    assert_bundles_partition(device, outcome.bundle_paths, samples, sample_count)


def test_microphone_gap_is_split_between_bundles(device, tmp_path):
    blocks = [
        AudioBlock(0, RATE, load_speech(0.75)),
        Gap(0.75, RATE, np.zeros(RATE // 2, np.float32)),
        AudioBlock(1.25, RATE, load_speech(0.25)),
    ]
    outcome = record_blocks(create_recorder(device, 1), SourceKind.MICROPHONE, blocks, tmp_path)
    gaps = [decode_bundle(path, device.key)[1].gaps for path in outcome.bundle_paths]
    assert gaps == [[(0.75, 1)], [(0, 0.25)]]


def test_record_command_numbers_bundles_and_skips_existing_names(device, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "create_recorder", lambda *_: create_recorder(device, 1))
    os.mkfifo(fifo := tmp_path / "fifo")
    (tmp_path / "a-2.lmic").write_text("existing")
    arguments = [
        "--input",
        fifo,
        "--home",
        device.state_directory,
        "-o",
        tmp_path / "a.lmic",
        "--json",
    ]
    with ThreadPoolExecutor(1) as executor:
        executor.submit(fifo.write_bytes, encode_audio(load_speech(2.5)))
        result = CliRunner().invoke(record, list(map(str, arguments)), catch_exceptions=False)
    report = json.loads(result.stdout)
    assert report["bundles"] == [str(tmp_path / f"{name}.lmic") for name in ("a", "a-3", "a-4")]
    assert (report["bundle"], report["audio_seconds"]) == (report["bundles"][0], 2.5)
    assert [len(decode_bundle(path, device.key)[0]) for path in report["bundles"]] == [
        RATE,
        RATE,
        8000,
    ]
    assert f"continues in {tmp_path / 'a-4.lmic'}" in result.stderr
    assert (tmp_path / "a-2.lmic").read_text() == "existing"


@pytest.mark.parametrize(("seconds", "error_type"), [(1, type(None)), (1.5, api.IncompleteError)])
def test_file_of_unknown_length_stops_at_limit(device, tmp_path, seconds, error_type):
    recorder = create_recorder(device, 1)
    outcome = record_blocks(recorder, SourceKind.FILE, [load_speech(seconds)], tmp_path)
    assert isinstance(outcome.error, error_type)
    assert_bundles_partition(device, list(tmp_path.iterdir()), load_speech(1), RATE)


def test_file_over_limit_is_refused_unless_shortened(device, tmp_path):
    """The file is sparse: 8-bit samples at 4 kHz, one second over the limit."""
    byte_count, path = 4000 * (MAX_RECORDING_SECONDS + 1), tmp_path / "long.wav"
    soundfile.write(path, np.zeros(0), 4000, "PCM_U8")
    header = path.read_bytes()
    sizes = [struct.pack("<I", size) for size in (len(header) - 8 + byte_count, byte_count)]
    path.write_bytes(header[:4] + sizes[0] + header[8:-4] + sizes[1])
    os.truncate(path, len(header) + byte_count)
    command = [
        "record",
        "--input",
        path,
        "--home",
        device.state_directory,
        "-o",
        tmp_path / "a.lmic",
    ]
    assert "604801.0 s long" in run_cli(*command, expected_exit_code=1).stderr
    with path.open("rb") as file:
        assert (
            "7 days"
            in run_cli(*command[:2], "-", *command[3:], stdin=file, expected_exit_code=1).stderr
        )
    assert list(tmp_path.iterdir()) == [path]
    assert run_cli_json(*command, "--seconds", 0.5)["audio_seconds"] == 0.5


def test_array_over_limit_is_refused(device, tmp_path):
    samples = np.broadcast_to(np.float32(0), RATE * MAX_RECORDING_SECONDS + 1)
    with pytest.raises(api.InputError, match="at most 604800 s"):
        api.record_array(samples, RATE, tmp_path / "a.lmic", home=device.state_directory)
    assert not list(tmp_path.iterdir())


def test_oversized_description_is_refused_before_writing(device, tmp_path):
    recorder = create_recorder(device, 1)
    recorder.codec.info = replace(recorder.codec.info, weights_sha256="0" * 70000)
    with pytest.raises(api.ModelError, match="does not fit in a bundle"):
        record_blocks(recorder, SourceKind.ARRAY, [load_speech(0.1)], tmp_path)
    assert not list(tmp_path.iterdir())


def test_analog_ranges_over_limit_become_fallback_records(device, tmp_path, monkeypatch):
    recorder = create_recorder(device, 1, "analog")
    encode_slot = recorder.mode.encode_slot

    def encode_with_large_ranges(*arguments):
        encoded_slot = encode_slot(*arguments)
        return encoded_slot._replace(ranges=encoded_slot.ranges * 1e12)

    monkeypatch.setattr(recorder.mode, "encode_slot", encode_with_large_ranges)
    total = record_blocks(recorder, SourceKind.ARRAY, [load_speech(0.1)], tmp_path).total
    assert total.rescued_seconds == pytest.approx(0.1)
    np.testing.assert_array_equal(
        decode_bundle(total.path, device.key)[0], apply_codec_round_trip(load_speech(0.1))
    )
