"""Recording and playback with a DAC whose weights are sensitive to level."""

import itertools
import json
import signal
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from edge import api
from edge.bundle import records
from edge.bundle.records import Exposure, FallbackRecord, StreamInfo
from edge.device.state import StateDirectory
from edge.record.recorder import Recorder
from edge.record.signals import StopRequest
from edge.rig.sim.rig import create_simulated_rig
from edge.sim_config import SimSettings
from models_onnx.codecs import catalog, fetch
from tests import independent_excerpt_reader
from tests.models_onnx.streams import SPEECH
from tests.models_onnx.transform_codec import write_transform_dac
from tests.support.device import RECORDING_NOISE_SEED, run_cli
from tests.support.faults import make_frame_corrupter, read_payloads, record_samples, rewrite_bundle
from tests.support.playback import decode_bundle
from tests.support.shared import build_once

pytestmark = pytest.mark.slow

REVISION = "0123456789abcdef" * 2 + "01234567"
# Loud speech, and then the same speech 46 dB lower.
LOUD, QUIET = slice(0, 24000), slice(32000, 56000)
AUDIO = np.r_[SPEECH[8000:32000] * 2, np.zeros(8000), SPEECH[8000:32007] / 100].astype(np.float32)


def create_recorder(device, mode="exact", wrap_rig=lambda rig: rig, **options):
    rig = create_simulated_rig(SimSettings(), device.seed, RECORDING_NOISE_SEED)[0]
    state_directory = StateDirectory(device.state_directory)
    return Recorder(
        state_directory, wrap_rig(rig), catalog.load_codec(catalog.DAC), mode, **options
    )


def apply_roundtrip(samples):
    return np.concatenate(list(catalog.load_codec(catalog.DAC).roundtrip_audio([samples])))


def compute_snr_db(reference, decoded):
    return 10 * np.log10(np.sum(reference**2) / np.sum((reference - decoded) ** 2))


@pytest.fixture(autouse=True)
def recording(device, tmp_path_factory, monkeypatch):
    """A bundle of `AUDIO`, the samples that it must play, and the installed codec."""

    def build(directory):
        monkeypatch.setenv("LMIC_MODELS", str(directory / "models"))
        fetch.install_codec(catalog.DAC, write_transform_dac(directory / "hub"), SPEECH, REVISION)
        path = record_samples(create_recorder(device), AUDIO, directory / "exact.lmic").path
        return SimpleNamespace(path=path, expected=apply_roundtrip(AUDIO))

    result = build_once(tmp_path_factory, "normalized", build)
    monkeypatch.setenv("LMIC_MODELS", str(result.path.parent / "models"))
    return result


def test_quiet_and_loud_speech_keep_their_levels(device, recording):
    decoded, findings = decode_bundle(recording.path, device.key)
    assert findings.optics_match and np.array_equal(decoded, recording.expected)
    for part in LOUD, QUIET:
        assert compute_snr_db(AUDIO[part], decoded[part]) > 5
        assert abs(20 * np.log10(decoded[part].std() / AUDIO[part].std())) < 2


def test_bundle_without_gains_plays_as_before(device, tmp_path):
    recorder = create_recorder(device)
    codec, samples = recorder.codec, AUDIO[QUIET][:8000] * np.repeat([100, 1], 4000)
    codec.info = replace(codec.info, normalize_loudness=False, revision="")
    path = record_samples(recorder, samples, tmp_path / "b.lmic").path
    decoded = decode_bundle(path, device.key)[0]
    codes = codec.quantize_latents(codec.create_encoder().process_all(samples))
    assert np.array_equal(decoded, codec.create_decoder().process_all(codes))
    # Without the gain, this codec loses the quiet half.
    assert decoded[:4000].any() and not decoded[4160:].any()
    stream_info = records.encode_payload(read_payloads(path, device.key)[0])
    assert not {"normalized", "codec_revision"} & json.loads(stream_info[1:]).keys()


def test_split_playback_equals_whole_playback(device, recording):
    spans = itertools.pairwise([0, 0.7131, 1.62, 2.9, 4])
    parts = [decode_bundle(recording.path, device.key, span=span)[0] for span in spans]
    assert np.array_equal(np.concatenate(parts), recording.expected)


def test_rescue_records_carry_gains(device, recording, tmp_path):
    recorder = create_recorder(device)
    stop_request = StopRequest(grace_seconds=0)
    stop_request.is_recording = True
    stop_request.handle_signal(signal.SIGTERM)
    encoder_queue = recorder.start_encoding([AUDIO], is_live=False, stop_request=stop_request)
    assert not recorder.store_bundle(encoder_queue, tmp_path / "b.lmic").exposures
    assert np.array_equal(decode_bundle(tmp_path / "b.lmic", device.key)[0], recording.expected)


def remove_slots(payloads, positions):
    return [
        payload
        for payload in payloads
        if not isinstance(payload, Exposure)
        or payload.slot.block_index
        or payload.slot.position not in positions
    ]


@pytest.mark.parametrize("positions", [(0, 3), (2, 16)])
def test_parity_recovers_gains_of_lost_records(device, recording, tmp_path, positions):
    path = rewrite_bundle(device, recording.path, lambda p: remove_slots(p, positions), tmp_path)
    assert np.array_equal(decode_bundle(path, device.key)[0], recording.expected)


def test_samples_beside_lost_frames_keep_their_level(device, recording, tmp_path):
    path = rewrite_bundle(device, recording.path, lambda p: remove_slots(p, (0, 1, 2)), tmp_path)
    decoded, findings = decode_bundle(path, device.key)
    [(_, lost_end_seconds)] = findings.lost
    lost_end = round(lost_end_seconds * 16000)
    assert lost_end < QUIET.stop - 8000 and not decoded[:lost_end].any()
    assert np.array_equal(decoded[lost_end:], recording.expected[lost_end:])


@pytest.mark.parametrize(
    "changes", [{"gains": b""}, {"normalized": False}, {"codec_revision": "$(x)"}]
)
def test_inconsistent_records_are_refused(device, recording, tmp_path, changes):
    def edit_payloads(payloads):
        for payload in payloads:
            if isinstance(payload, StreamInfo) and "gains" not in changes:
                yield b"\1" + json.dumps(vars(payload) | changes).encode()
            elif isinstance(payload, Exposure) and "gains" in changes:
                yield replace(payload, **changes)
            else:
                yield payload

    with pytest.raises(api.DamagedError, match="no recorder writes"):
        decode_bundle(rewrite_bundle(device, recording.path, edit_payloads, tmp_path), device.key)


def test_each_bundle_of_long_recording_has_its_own_gains(device, tmp_path):
    recorder, samples = create_recorder(device, max_bundle_seconds=0.4), AUDIO[18000:27000]
    encoder_queue = recorder.start_encoding([samples], is_live=False)
    for index, part in enumerate(np.split(samples, [6400])):
        path = recorder.store_bundle(encoder_queue, tmp_path / f"{index}.lmic").path
        assert np.array_equal(decode_bundle(path, device.key)[0], apply_roundtrip(part))
        encoder_queue.begin_next_bundle()


def test_analog_mode_restores_level(device, tmp_path):
    samples = AUDIO[QUIET][:4800]
    recorder = create_recorder(device, "analog", make_frame_corrupter(range(3, 1000)))
    path = record_samples(recorder, samples, tmp_path / "b.lmic").path
    assert {Exposure, FallbackRecord} <= set(map(type, read_payloads(path, device.key)))
    assert compute_snr_db(apply_roundtrip(samples), decode_bundle(path, device.key)[0]) > 6


def test_export_gives_gains_that_restore_level(device, recording, tmp_path):
    run_cli("export", recording.path, "--psf", device.key_path, "-o", tmp_path / "b.npz")
    arrays = dict(np.load(tmp_path / "b.npz"))
    start, end = 10 ** (-arrays["gains_db"].T[..., None] / 20)
    decoded = catalog.load_codec(catalog.DAC).create_decoder().process_all(arrays["codes"])
    restored = decoded * (start + (end - start) * np.arange(320) / 320).ravel()
    np.testing.assert_allclose(restored[: len(AUDIO)], recording.expected, rtol=1e-4, atol=1e-9)


def test_excerpt_has_original_level_and_only_its_own_gains(device, recording, tmp_path):
    path = tmp_path / "quote.wav"
    api.create_excerpt(recording.path, device.key, path, start=1.02, end=2.5)
    assert api.verify_excerpt(path).verdict == "complete"
    # The last 8 samples of DAC's decoder depend on the next frame.
    samples, expected = soundfile.read(path)[0], recording.expected[16320:40000]
    np.testing.assert_allclose(samples[:-8], expected[:-8], atol=2**-15)
    assert independent_excerpt_reader.get_verdict(path.read_bytes()) == "complete"
    encoder = catalog.load_codec(catalog.DAC).create_normalizing_encoder()
    gains = encoder.pop_gains(len(encoder.push_rows(AUDIO)))
    disclosed = independent_excerpt_reader.parse_excerpt(path.read_bytes()).gains
    assert b"".join(disclosed) == gains[2 * 51 : 2 * 125]


def test_missing_or_different_codec_error_names_fetch_command(
    device, recording, tmp_path, monkeypatch
):
    excerpt_path = tmp_path / "quote.wav"
    api.create_excerpt(recording.path, device.key, excerpt_path, start=0.2, end=0.4)
    monkeypatch.setenv("LMIC_MODELS", str(tmp_path / "models"))
    play_command = ["play", recording.path, "--psf", device.key_path, "-o", tmp_path / "b.wav"]

    def assert_hints(command):
        assert f"`{command}`" in run_cli(*play_command, expected_exit_code=1).stderr
        with pytest.raises(api.ModelError) as failure:
            api.verify_excerpt(excerpt_path)
        assert f"`{command}`" in failure.value.hint

    assert_hints(f"lmic-edge models fetch dac-16khz --revision {REVISION}")
    fetch.install_codec(catalog.DAC, write_transform_dac(tmp_path / "hub", seed=1), SPEECH)
    assert_hints(f"lmic-edge models fetch dac-16khz --revision {REVISION} --force")
