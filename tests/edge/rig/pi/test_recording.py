"""The real drivers under the scheduler and the recorder."""

import time

import numpy as np
import pytest

from calibration.signals.exposure import Timing
from calibration.signals.patterns import Grid, Picture, make_solid_picture
from edge.config import CameraConfig, ScreenConfig
from edge.errors import HardwareError
from edge.rig.clock import MonotonicClock
from edge.rig.pi.camera import open_camera
from edge.rig.pi.mask import FixedMask
from edge.rig.pi.screen import open_screen
from edge.rig.protocols import Rig
from edge.rig.scheduler import ExposureScheduler
from tests.support.device import apply_codec_round_trip, load_speech
from tests.support.playback import decode_bundle

pytestmark = pytest.mark.filterwarnings("ignore:setDaemon:DeprecationWarning")
TIMING = Timing(0.02, 0.03)
LEVELS = [20, 220, 60, 180, 100, 140]
PICTURES = [make_solid_picture(Grid(1, 1, 0, 0, 8, 8), (level,) * 3) for level in LEVELS]


@pytest.mark.slow
def test_recording_round_trips_through_pygame_screen(device, xvfb, tmp_path):
    def show_via_framebuffer(rig):
        photograph = rig.screen.show

        def show(picture):
            screen.show(picture)
            pixels = xvfb.read_pixels()
            return photograph(Picture(Grid(*pixels.shape[1:], 0, 0, 1, 1), pixels.copy()))

        rig.screen.show = show
        return rig

    with open_screen(ScreenConfig("x11")) as screen:
        recorder, _ = device.create_recorder(wrap_rig=show_via_framebuffer)
        recorded = recorder.store_bundle(
            recorder.start_encoding([load_speech(1.2)], is_live=False), tmp_path / "a.lmic"
        )
    assert recorded.faults == []
    decoded, verification = decode_bundle(recorded.path, device.key)
    assert verification.optics_match and not verification.unattested
    np.testing.assert_array_equal(decoded, apply_codec_round_trip(load_speech(1.2)))


class SlowScreen:
    """A screen that shows a wrong level until it has settled, and logs its flips."""

    size, flip_seconds = (8, 8), 0.001

    def __init__(self):
        self.flips = [(-np.inf, 0)]

    def show(self, picture):
        self.flips.append((time.monotonic(), picture.levels[0, 0, 0] / 255))
        return self.flips[-1][0]

    def light(self, start):
        flip_time, level = [flip for flip in self.flips if flip[0] <= start + 0.02][-1]
        return (level if start >= flip_time + TIMING.settle_seconds - 1e-4 else 1.0,) * 3


@pytest.fixture
def scheduler(camera_board):
    screen = SlowScreen()
    camera_board.scene = screen.light
    with open_camera(CameraConfig(), timeout_seconds=0.5) as camera:
        yield ExposureScheduler(Rig(MonotonicClock(), screen, FixedMask(), camera, simulated=False))


def measure_level(captured_frame):
    return round(captured_frame.image.mean() * 255)


def test_frames_match_pictures_despite_stale_and_dropped_frames(scheduler, camera_board):
    camera_board.unlocked_frames = 2
    captured = []
    for captured_frame in scheduler.capture_frames(PICTURES, TIMING):
        captured.append(measure_level(captured_frame))
        # A delay lets completed frames accumulate; a short stall drops the expected one.
        camera_board.stalled = len(captured) == 4
        time.sleep(0.25 if len(captured) in (2, 4) else 0)
        camera_board.stalled = False
    assert captured == LEVELS


def test_scheduler_recovers_after_camera_timeout(scheduler, camera_board):
    captured_frames = scheduler.capture_frames(PICTURES, TIMING)
    assert measure_level(next(captured_frames)) == LEVELS[0]
    camera_board.stalled = True
    with pytest.raises(HardwareError, match="no frame"):
        list(captured_frames)
    camera_board.stalled = False
    assert [
        measure_level(captured_frame)
        for captured_frame in scheduler.capture_frames(PICTURES[:3], TIMING)
    ] == LEVELS[:3]
