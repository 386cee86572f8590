from dataclasses import replace

import numpy as np
import pytest

from calibration.signals.exposure import Timing
from calibration.signals.patterns import Grid, make_solid_picture
from edge.errors import HardwareError
from edge.rig.scheduler import ExposureScheduler
from edge.rig.sim.rig import create_simulated_rig
from edge.sim_config import SIM_MASK_SHAPE, SimSettings
from tests.support.faults import wrap_camera_frames

TIMING = Timing(0.02, 0.05)
LIT = [1, 0, 0, 1, 1, 0, 1, 0, 1, 0, 0, 1]
PICTURES = [make_solid_picture(Grid(1, 1, 0, 0, 1200, 1920), (255 * lit,) * 3) for lit in LIT]


@pytest.fixture
def rig():
    rig, _ = create_simulated_rig(SimSettings(flicker=0), 0, noise_seed=0)
    rig.mask.set(np.full(SIM_MASK_SHAPE, 128, np.uint8))
    return rig


def assert_frames_match_pictures(captured_frames):
    means = np.array([captured_frame.image.mean() for captured_frame in captured_frames])
    assert (means - means.min()) / np.ptp(means) == pytest.approx(LIT, abs=0.001)


def test_scheduler_uses_consecutive_frames(rig):
    scheduler = ExposureScheduler(rig)
    list(scheduler.capture_frames(PICTURES[:1], TIMING))
    exposure_start = rig.clock.now()
    assert_frames_match_pictures(list(scheduler.capture_frames(PICTURES, TIMING)))
    cycle = 0.02 + 0.05 + scheduler.overhead_seconds
    assert rig.clock.now() - exposure_start == pytest.approx(len(LIT) * cycle)


@pytest.mark.parametrize("seed", range(4))
def test_slow_caller_does_not_mix_pictures(rig, seed):
    rng, captured_frames = np.random.default_rng(seed), []
    for captured_frame in ExposureScheduler(rig).capture_frames(PICTURES, TIMING):
        captured_frames.append(captured_frame)
        rig.clock.sleep_until(rig.clock.now() + rng.uniform(0, 0.3))
    assert_frames_match_pictures(captured_frames)


@pytest.mark.parametrize("nested_timing", [TIMING, Timing(0.04, 0.05)])
def test_nested_call_does_not_mix_pictures(rig, nested_timing):
    scheduler, captured_frames = ExposureScheduler(rig), []
    for captured_frame in scheduler.capture_frames(PICTURES, TIMING):
        captured_frames.append(captured_frame)
        list(scheduler.capture_frames(PICTURES[:1], nested_timing))
    assert_frames_match_pictures(captured_frames)


def test_stale_and_dropped_frames_are_retried(rig):
    captured = []

    def fetch_unreliable_frame(index, frame):
        captured.append(frame)
        if index % 5 == 2:
            return captured[-2]
        return rig.camera.next_frame(0) if index % 5 == 4 else frame

    assert_frames_match_pictures(
        list(
            ExposureScheduler(wrap_camera_frames(rig, fetch_unreliable_frame)).capture_frames(
                PICTURES, TIMING
            )
        )
    )


def test_wrong_exposure_time_raises_hardware_error(rig):
    faulty_rig = wrap_camera_frames(rig, lambda _, frame: replace(frame, exposure_seconds=0.01))
    with pytest.raises(HardwareError, match="wrongly exposed"):
        list(ExposureScheduler(faulty_rig).capture_frames(PICTURES, TIMING))


def test_overlap_shortens_cycle_and_affects_only_last_rows(rig):
    timing, scheduler = replace(TIMING, overlap_seconds=0.02), ExposureScheduler(rig)
    list(scheduler.capture_frames(PICTURES[:2], timing, next_picture=PICTURES[0]))
    exposure_start = rig.clock.now()
    captured_frames = [
        *scheduler.capture_frames(PICTURES[:5], timing, PICTURES[5]),
        *scheduler.capture_frames(PICTURES[5:], timing),
    ]
    cycle = 0.05 + scheduler.overhead_seconds
    assert rig.clock.now() - exposure_start == pytest.approx(len(LIT) * cycle)
    assert_frames_match_pictures(
        [
            replace(captured_frame, image=captured_frame.image[:, :12])
            for captured_frame in captured_frames
        ]
    )


def test_simulated_camera_shortens_exposure_that_exceeds_frame(rig):
    rig.camera.start(0.2, 0.1)
    first, second = rig.camera.next_frame(0), rig.camera.next_frame(0)
    assert first.exposure_seconds == 0.1
    assert second.timestamp - first.timestamp == pytest.approx(0.1)


def test_cycle_shorter_than_exposure_keeps_exposure_time(rig):
    scheduler, timing = ExposureScheduler(rig), Timing(0.1, 0.004, overlap_seconds=0.056)
    assert timing.get_cycle_seconds(scheduler.overhead_seconds) < 0.095 * 0.95
    assert len(list(scheduler.capture_frames(PICTURES[:3], timing))) == 3


@pytest.mark.parametrize("max_frame_seconds", [0.05, 0.08, 0.1])
def test_camera_with_shorter_frames_needs_no_retry(rig, monkeypatch, max_frame_seconds):
    start_stream, fetched_indices = rig.camera.start, []

    def start_clamped_stream(exposure_seconds, frame_seconds):
        assert frame_seconds > max_frame_seconds
        start_stream(exposure_seconds, max_frame_seconds)
        return max_frame_seconds

    def count_frame(index, frame):
        fetched_indices.append(index)
        return frame

    monkeypatch.setattr(rig.camera, "start", start_clamped_stream)
    scheduler = ExposureScheduler(wrap_camera_frames(rig, count_frame))
    assert_frames_match_pictures(list(scheduler.capture_frames(PICTURES, TIMING)))
    assert len(fetched_indices) == len(PICTURES)
