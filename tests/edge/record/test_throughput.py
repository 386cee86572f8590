from dataclasses import replace

import pytest

from edge.bundle.writer import BundleWriter
from edge.device.state import StateDirectory
from edge.record.recorder import Recorder
from edge.record.throughput import measure_throughput
from edge.rig.sim.rig import create_simulated_rig
from edge.sim_config import SimSettings
from models_onnx.codecs import catalog
from tests.support.device import RECORDING_NOISE_SEED, load_speech


@pytest.fixture
def create_slow_recorder(device, monkeypatch):
    """Return a factory of recorders whose rig counts as real, and whose writes are delayed."""

    def create_recorder(seconds_per_write, kbps=0, **settings):
        rig, _ = create_simulated_rig(SimSettings(**settings), device.seed, RECORDING_NOISE_SEED)
        append = BundleWriter.append_record

        def append_with_delay(writer, *arguments):
            rig.clock.sleep_until(rig.clock.now() + seconds_per_write)
            append(writer, *arguments)

        monkeypatch.setattr(BundleWriter, "append_record", append_with_delay)
        real_rig = replace(rig, simulated=False)
        return Recorder(
            StateDirectory(device.state_directory),
            real_rig,
            catalog.load_codec("lite-2"),
            kbps=kbps,
        )

    return create_recorder


def test_slow_writes_lower_bit_rate(create_slow_recorder, tmp_path):
    recorder = create_slow_recorder(0.2)
    assert recorder.codec.info.kbps == 16
    measure_throughput(recorder, tmp_path)
    assert 6 < recorder.codec.info.kbps < 12 and not list(tmp_path.iterdir())
    recorded = recorder.store_bundle(
        recorder.start_encoding([load_speech(4)], is_live=False), tmp_path / "b.lmic"
    )
    assert recorded.faults == [] and recorded.optical_seconds < recorded.audio_seconds


def test_fast_writes_keep_high_bit_rate(create_slow_recorder, tmp_path):
    measure_throughput(recorder := create_slow_recorder(0), tmp_path)
    assert recorder.codec.info.kbps >= 14


def test_explicit_bit_rate_is_kept_and_measured(create_slow_recorder, tmp_path):
    measure_throughput(recorder := create_slow_recorder(0.4, kbps=16), tmp_path)
    assert recorder.codec.info.kbps == 16 and recorder.real_time_factor < 1


@pytest.mark.parametrize(
    ("directory_name", "settings"), [("absent", {}), ("", {"ambient_share": 1.0})]
)
def test_failed_trial_keeps_bit_rate(create_slow_recorder, tmp_path, directory_name, settings):
    measure_throughput(recorder := create_slow_recorder(0.4, **settings), tmp_path / directory_name)
    assert recorder.codec.info.kbps == 16
