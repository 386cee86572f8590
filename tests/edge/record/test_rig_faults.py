"""A bundle that the recorder closed plays completely, whichever fault the rig had."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from benchmarks import losses, rigs
from benchmarks.disturbances import DISTURBANCE_KINDS
from benchmarks.disturbed_rig import DisturbedRig
from calibration.procedure.mask import generate_mask
from edge import api
from edge.audio import timeline
from edge.bundle.records import Exposure, FallbackRecord
from edge.errors import HardwareError
from edge.record.faults import Fault
from edge.sim_config import SIM_MASK_SHAPE, SimSettings
from tests.support.device import (
    SPEECH_PATH,
    apply_codec_round_trip,
    load_speech,
    run_cli,
    run_cli_json,
)
from tests.support.faults import (
    corrupt_frame,
    disable_validation,
    make_frame_corrupter,
    read_payloads,
    record_samples,
    wrap_camera_frames,
)

AUDIO = load_speech(18)
OTHER_MASK = generate_mask(SIM_MASK_SHAPE, np.random.default_rng(5))


@pytest.fixture(scope="module")
def expected():
    return apply_codec_round_trip(AUDIO)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bundle.lmic"


def play_bundle(device, path, **options):
    result = api.play(path, device.key, path.with_suffix(".wav"), **options)
    return result, soundfile.read(path.with_suffix(".wav"))[0]


def assert_exact(device, path, expected, **options):
    result, decoded = play_bundle(device, path, **options)
    assert np.abs(decoded - expected).max() <= 2**-15
    return result


@pytest.mark.slow
def test_disturbances_near_threshold_lose_no_audio(device, tmp_path):
    home = device.copy_state(tmp_path).state_directory
    benchmark_device = rigs.Device(home, device.seed, SimSettings(), device.key, device.metadata)
    # One trial of each kind gives the staircases no time to climb, so start them higher.
    strengths = {name: 2 * kind.initial_strength for name, kind in DISTURBANCE_KINDS.items()}
    outcomes = list(
        losses.run_loss_trials(
            benchmark_device, load_speech(20), len(strengths), np.random.default_rng(0), strengths
        )
    )
    assert [outcome for outcome in outcomes if not outcome.is_complete] == []
    assert sum(outcome.attested_fraction < 0.99 for outcome in outcomes) >= 3
    assert sum(outcome.fallback_fraction == 0 for outcome in outcomes) >= 3


@pytest.mark.parametrize(
    ("kind", "strength"),
    [
        ("picture's centre covered", 0.15),
        ("picture's corner covered", 0.2),
        ("a cable across it", 0.15),
        ("a reflection", 0.6),
        ("a lamp on the sensor's corner", 0.15),
        ("blur in the centre", 5),
    ],
)
@pytest.mark.slow
def test_validation_prevents_audio_loss(device, tmp_path, kind, strength):
    def create_recorder():
        disturbance = DISTURBANCE_KINDS[kind][1](strength, np.random.default_rng(1))
        benchmark_device = rigs.Device(
            device.state_directory, device.seed, SimSettings(), device.key, device.metadata
        )
        return benchmark_device.create_recorder(
            rig=DisturbedRig(benchmark_device, [disturbance], 3).rig
        )

    record_samples(disable_validation(create_recorder()), AUDIO[:48000], tmp_path / "blind.lmic")
    with pytest.raises(api.LmicError, match=r"cannot recover|did not pass"):
        play_bundle(device, tmp_path / "blind.lmic")
    record_samples(create_recorder(), AUDIO[:48000], tmp_path / "checked.lmic")
    assert_exact(device, tmp_path / "checked.lmic", apply_codec_round_trip(AUDIO[:48000]))


def test_partly_covered_screen_is_attested(device, path):
    cover = DISTURBANCE_KINDS["picture's centre covered"][1](0.03, np.random.default_rng(1))
    benchmark_device = rigs.Device(
        device.state_directory, device.seed, SimSettings(), device.key, device.metadata
    )
    recorder = benchmark_device.create_recorder(rig=DisturbedRig(benchmark_device, [cover], 3).rig)
    audio = AUDIO[: 16 * recorder.mode.frames_per_slot * recorder.codec.info.hop]
    assert record_samples(recorder, audio, path).rescued_seconds > 0
    assert assert_exact(device, path, apply_codec_round_trip(audio)).optics_match


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["closed_transmission = 0.4", "screen_turn_degrees = 20"])
def test_changed_rig_fails_doctor_and_plays_with_warning(device, path, setting):
    home = device.copy_state(path.parent, f"[sim]\n{setting}\n").state_directory
    checks = run_cli_json("doctor", "--home", home, expected_exit_code=1)["checks"]
    assert "exposures" in [check["part"] for check in checks if check["verdict"] == "failed"]
    process = run_cli(
        "record", "--input", SPEECH_PATH, "--seconds", 2, "-o", path, "--home", home, "--kbps", 6
    )
    assert "warning" in process.stderr
    decoded = run_cli("play", path, "--psf", device.key_path, "-o", path.with_suffix(".wav"))
    assert "not proved to have passed through the mask: 0.00-2.00 s" in decoded.stderr
    assert soundfile.info(path.with_suffix(".wav")).duration == 2
    report = run_cli_json("verify", path, "--psf", device.key_path, expected_exit_code=3)
    assert (report["optics_match"], report["attested_seconds"]) == (None, 0)


def test_corrupt_exposure_gets_one_fallback_record(device, path, expected):
    recorder, _ = device.create_recorder(wrap_rig=make_frame_corrupter({3, 4, 5, 20}))
    recorder.compensator = None
    assert record_samples(recorder, AUDIO, path).faults == [Fault.MOVED]
    fallback_slots = [
        payload.slot
        for payload in read_payloads(path, device.key)
        if isinstance(payload, FallbackRecord)
    ]
    assert [(slot.block_index, slot.position) for slot in fallback_slots] == [
        (0, 3),
        (0, 4),
        (0, 5),
        (1, 2),
    ]
    assert len(assert_exact(device, path, expected).unattested) == 2


def test_corrupt_parity_slot_gives_block_fallback_records(device, path, expected):
    recorder, _ = device.create_recorder(wrap_rig=make_frame_corrupter({17}))
    recorder.compensator = None
    block_seconds = 16 * recorder.mode.frames_per_slot / 50
    assert record_samples(recorder, AUDIO, path).rescued_seconds == pytest.approx(block_seconds)
    assert assert_exact(device, path, expected).attested_seconds == 18


@pytest.mark.parametrize("frame_indices", [{3, 23, 40}, {16, 17, 20, 21}])
def test_parity_recovers_unvalidated_corruption(device, path, expected, frame_indices):
    record_samples(
        disable_validation(device.create_recorder(wrap_rig=make_frame_corrupter(frame_indices))[0]),
        AUDIO,
        path,
    )
    assert assert_exact(device, path, expected).unattested == []


@pytest.mark.slow
def test_unrecoverable_span_is_muted_and_reported(device, path, expected):
    record_samples(
        disable_validation(device.create_recorder(wrap_rig=make_frame_corrupter({5, 6, 7, 8}))[0]),
        AUDIO,
        path,
    )
    output_path = path.with_suffix(".wav")
    report = run_cli_json(
        "play", path, "--psf", device.key_path, "-o", output_path, expected_exit_code=3
    )
    [(start, end)] = report["lost_spans"]
    slot_seconds = device.metadata["payload_bytes"] // 15 / 50
    assert 4 * slot_seconds <= report["lost_seconds"] < 4 * slot_seconds + 1.2
    silenced = expected.copy()
    silenced[round(start * 16000) : round(end * 16000)] = 0
    assert np.abs(soundfile.read(output_path)[0] - silenced).max() <= 2**-15
    assert (
        "cannot recover"
        in run_cli("verify", path, "--psf", device.key_path, expected_exit_code=3).stderr
    )


@pytest.mark.parametrize("is_validated", [True, False])
@pytest.mark.parametrize("shift", [(2, 2), (-3, 1.3)])
def test_shift_and_dimming_remain_attested(device, path, expected, shift, is_validated):
    def disturb_rig(frame_index, frame):
        if frame_index == 9:
            optics.shift_px, optics.brightness = np.array(shift), 0.7
        return frame

    recorder, optics = device.create_recorder(
        wrap_rig=lambda rig: wrap_camera_frames(rig, disturb_rig)
    )
    record_samples(recorder if is_validated else disable_validation(recorder), AUDIO, path)
    assert assert_exact(device, path, expected).attested_seconds == 18


def test_small_shift_is_tracked_without_fallback(device, path):
    assert (
        record_samples(device.create_recorder(screen_down_px=1.5)[0], AUDIO[:64000], path).faults
        == []
    )
    shifts = [
        payload.shift
        for payload in read_payloads(path, device.key)
        if isinstance(payload, Exposure)
    ]
    assert np.array(shifts) == pytest.approx(np.tile([1.5 / 4, 0], (len(shifts), 1)), abs=0.1)


def raise_camera_timeout(_):
    raise HardwareError("no frame", hint="")


@pytest.mark.parametrize(
    ("fault", "inject_fault"),
    [
        (Fault.DARK, lambda optics: setattr(optics, "brightness", 0.0)),
        (Fault.DARK, lambda optics: optics.set_mask(np.zeros(SIM_MASK_SHAPE, np.uint8))),
        (Fault.BRIGHT, lambda optics: optics.set_mask(np.full(SIM_MASK_SHAPE, 255, np.uint8))),
        (Fault.CLIPPED, lambda optics: setattr(optics, "brightness", 40.0)),
        (Fault.MOVED, lambda optics: setattr(optics, "shift_px", np.array([129.0, -44.0]))),
        (Fault.MOVED, lambda optics: optics.set_mask(OTHER_MASK)),
        (Fault.STALLED, raise_camera_timeout),
        (Fault.STALLED, lambda optics: 1 / 0),
    ],
    ids=["covered", "closed", "clear", "clipping", "moved", "garbled", "stalled", "driver bug"],
)
def test_fault_is_classified_and_audio_is_kept(device, path, expected, fault, inject_fault):
    def inject_fault_in_second_block(frame_index, frame):
        if frame_index >= 25:
            inject_fault(optics)
        return frame

    recorder, optics = device.create_recorder(
        wrap_rig=lambda rig: wrap_camera_frames(rig, inject_fault_in_second_block)
    )
    assert record_samples(recorder, AUDIO, path).faults[0] == fault
    result = assert_exact(device, path, expected)
    [(start, end)] = result.unattested
    assert (start > 9, end, result.attested_seconds) == (True, 18, pytest.approx(start))


@pytest.mark.parametrize("group", [1, 4])
def test_analog_exposures_are_validated(device, path, group):
    def corrupt_third_frame(rig):
        return wrap_camera_frames(
            rig, lambda frame_index, frame: corrupt_frame(frame) if frame_index == 2 else frame
        )

    slot_seconds = group**2 / 50
    recorder, _ = device.create_recorder("analog", group, corrupt_third_frame)
    recorder.compensator = None
    recorded = record_samples(recorder, load_speech(5 * slot_seconds), path)
    assert recorded.rescued_seconds == pytest.approx(slot_seconds)
    assert play_bundle(device, path)[0].unattested == [(2 * slot_seconds, 3 * slot_seconds)]


def test_analog_playback_ignores_row_gains(device, path):
    rng = np.random.default_rng(0)

    def add_row_gains(_, frame):
        gains = rng.normal(0.9, 0.03, (frame.image.shape[1], 1)).astype(np.float32)
        return replace(frame, image=frame.image * gains)

    recorder, _ = device.create_recorder(
        "analog", 1, lambda rig: wrap_camera_frames(rig, add_row_gains)
    )
    assert record_samples(recorder, load_speech(0.4), path).rescued_seconds == 0
    assert play_bundle(device, path)[0].attested_seconds == pytest.approx(0.4)


def test_microphone_gaps_are_reported(device, path):
    recorder, _ = device.create_recorder()
    gap = timeline.Gap(1, 16000, np.zeros(8000, np.float32))
    recorder.store_bundle(
        recorder.start_encoding([AUDIO[:16000], gap, AUDIO[:8000]], is_live=True), path
    )
    result, decoded = play_bundle(device, path, partial=True)
    assert (result.gaps, result.verdict, len(decoded)) == ([(1, 1.5)], "incomplete", 32000)


def test_abort_stores_queued_audio_as_fallback(device, path, expected):
    recorder, _ = device.create_recorder()
    encoder_queue = recorder.start_encoding([AUDIO], is_live=False)
    recorded = recorder.store_bundle(
        encoder_queue,
        path,
        lambda progress: progress.audio_seconds > 9 and encoder_queue.abort_encoding(),
    )
    assert recorded.faults == [Fault.HURRIED]
    assert assert_exact(device, path, expected).verdict == "complete"


def test_full_disk_closes_bundle_with_encoded_audio(device, path, expected, monkeypatch):
    recorder, _ = device.create_recorder()
    recorder.min_free_bytes = 10**6
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=1_030_000 - path.stat().st_size)
    )
    assert record_samples(recorder, AUDIO, path).is_disk_full
    assert assert_exact(device, path, expected).verdict == "complete"
    with pytest.raises(api.InputError, match="1 MB is free"):
        recorder.require_free_space(path.parent)


def test_mismatched_codec_weights_are_refused(device, path):
    recorder, _ = device.create_recorder()
    recorder.codec.info = replace(recorder.codec.info, weights_sha256="\x1b[2J")
    record_samples(recorder, AUDIO[:320], path)
    with pytest.raises(api.ModelError, match="other weights"):
        play_bundle(device, path)
