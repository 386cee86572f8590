import math
import re
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

from calibration.signals.exposure import MAX_EXPOSURE_SECONDS
from edge.config import CameraConfig
from edge.errors import HardwareError
from edge.rig.pi.camera import open_camera
from tests.support.fake_libcamera import IMX219, IMX296, IMX355, IMX477, IMX708

pytestmark = pytest.mark.filterwarnings("ignore:setDaemon:DeprecationWarning")


@pytest.fixture
def camera(camera_board):
    with open_camera(CameraConfig()) as camera:
        yield camera


@pytest.fixture
def short_timeout_camera(camera_board):
    with open_camera(CameraConfig(), timeout_seconds=0.3) as camera:
        yield camera


@pytest.mark.parametrize(("is_pi5", "order"), [(False, "BGGR"), (True, "GRBG")])
@pytest.mark.parametrize(
    ("sensor", "mode", "description", "bins", "readout_ms"),
    [
        (IMX477, "", "imx477, 12-bit 2028x1520", (95, 126), 25),
        (IMX477, "2028x1520", "imx477, 12-bit 2028x1520", (95, 126), 25),
        (IMX477, "4056x3040", "imx477, 12-bit 4056x3040", (95, 126), 100),
        (IMX219, "", "imx219, 10-bit 1640x1232", (102, 136), 24),
        (IMX219, "3280x2464", "imx219, 10-bit 3280x2464", (94, 126), 47),
        (IMX355, "", "imx355, 10-bit 1640x1232", (102, 136), 13),
        (IMX708, "", "imx708, 10-bit 2304x1296", (81, 144), 18),
        (IMX296, "", "imx296, 10-bit 1456x1088", (90, 121), 17),
    ],
)
@pytest.mark.slow
def test_binned_image_matches_scene_for_each_sensor_and_board(
    camera_board, is_pi5, order, sensor, mode, description, bins, readout_ms
):
    camera_board.is_pi5, camera_board.bayer_order, camera_board.sensor = is_pi5, order, sensor
    with open_camera(CameraConfig(mode=mode)) as camera:
        camera.start(0.02, 0.1)
        frame = camera.next_frame(0)
    assert (camera.description, round(camera.readout_seconds * 1000)) == (description, readout_ms)
    assert frame.image.shape == camera.shape == (3, *bins)
    expected = np.broadcast_to(np.array([0.5, 0.25, 0.125])[:, None, None], camera.shape)
    step = 1 / 3839 if sensor is IMX477 else 1 / 959
    np.testing.assert_allclose(frame.image, expected, atol=step / 2 + 1e-6)
    assert frame.clipped_share == 0
    assert frame.exposure_seconds == pytest.approx(0.02, abs=16e-6)


def test_stale_frames_are_never_returned(camera, camera_board):
    """https://github.com/raspberrypi/picamera2/issues/849"""
    flip = time.monotonic() + 0.2
    camera_board.scene = lambda start: (float(start >= flip),) * 3
    camera.start(0.045, 0.05)
    time.sleep(max(0, flip - time.monotonic()))
    frame = camera.next_frame(flip)
    assert frame.timestamp - frame.exposure_seconds >= flip
    assert (frame.image.min(), frame.clipped_share) == (1, 1)


def test_completed_frame_is_returned_once(camera):
    camera.start(0.01, 0.3)
    first = camera.next_frame(0)
    time.sleep(max(0, first.timestamp + 0.35 - time.monotonic()))
    assert camera.next_frame(0).timestamp - first.timestamp == pytest.approx(0.3)


def test_buffers_are_released_and_not_reallocated(camera, camera_board):
    for exposure in (0.01, 0.015):
        camera.start(exposure, 0.02)
        exposures = [camera.next_frame(0).exposure_seconds for _ in range(8)]
        assert exposures == pytest.approx([exposure] * 8, abs=16e-6)
    assert camera_board.configurations == 1


def test_frames_before_exposure_lock_are_skipped(camera, camera_board):
    camera_board.unlocked_frames = 3
    camera.start(0.015, 0.02)
    assert camera.next_frame(0).exposure_seconds == pytest.approx(0.015, abs=16e-6)


def test_exposure_that_never_locks_is_an_error(short_timeout_camera, camera_board):
    camera = short_timeout_camera
    camera_board.unlocked_frames = math.inf
    camera.start(0.015, 0.02)
    with pytest.raises(HardwareError, match=r"0\.0010 s at gain 8\.00, not 0\.0150 s"):
        camera.next_frame(0)


def test_stalled_camera_times_out_and_can_be_restarted(short_timeout_camera, camera_board):
    camera = short_timeout_camera
    camera_board.stalled = True
    camera.start(0.01, 0.02)
    with pytest.raises(HardwareError, match="no frame") as error_info:
        camera.next_frame(0)
    assert "ribbon cable" in error_info.value.hint
    camera_board.stalled = False
    camera.start(0.01, 0.05)
    assert camera.next_frame(0).image.max() > 0.4


def test_close_times_out_when_camera_hangs(camera_board):
    """https://github.com/raspberrypi/picamera2/issues/1264"""
    camera_board.stalled, camera_board.may_stop = True, threading.Event()
    with (
        pytest.raises(HardwareError, match="no frame"),
        open_camera(CameraConfig(), timeout_seconds=0.3) as camera,
    ):
        camera.start(0.01, 0.02)
        camera.next_frame(0)
    camera_board.may_stop.set()
    time.sleep(0.5)


def test_lossy_raw_format_is_refused(camera_board):
    """https://github.com/jareff-g/ALT-Scann8/pull/279"""
    camera_board.is_pi5 = camera_board.always_compresses = True
    with pytest.raises(HardwareError, match="BGGR_PISP_COMP1"), open_camera(CameraConfig()):
        pass


def test_unsupported_mode_is_rejected(camera_board):
    camera_board.sensor, config = IMX708, CameraConfig(mode="2028x1520")
    with pytest.raises(HardwareError, match="no 2028x1520 mode") as error_info, open_camera(config):
        pass
    assert "delete mode" in error_info.value.hint


def test_missing_camera_error_has_hint(camera_board):
    camera_board.connected = False
    with (
        pytest.raises(HardwareError, match="not connected") as error_info,
        open_camera(CameraConfig()),
    ):
        pass
    # An IMX355 is invisible to an old kernel, however well its cable is seated.
    assert re.search("full-upgrade.*IMX355.*rpicam-hello.*reseat", error_info.value.hint)


@pytest.mark.parametrize(
    ("exposure_seconds", "requested_seconds", "expected_seconds"),
    [(0.02, 0.08, 0.08), (0.02, 0.12, 0.06), (0.07, 0.12, 0.071), (0.05, 0.03, 0.051)],
)
def test_start_returns_actual_frame_period_and_keeps_exposure(
    camera_board, exposure_seconds, requested_seconds, expected_seconds
):
    camera_board.sensor = replace(IMX355, max_frame_seconds=0.1)
    with open_camera(CameraConfig()) as camera:
        assert camera.start(exposure_seconds, requested_seconds) == pytest.approx(expected_seconds)
        first, second = camera.next_frame(0), camera.next_frame(0)
    frame_count = (second.timestamp - first.timestamp) / expected_seconds
    assert frame_count == pytest.approx(max(1, round(frame_count)), abs=1e-3)
    assert first.exposure_seconds == pytest.approx(exposure_seconds, abs=16e-6)


def test_imx355_allows_longest_calibrated_exposure_and_refuses_longer(camera_board):
    camera_board.sensor = IMX355
    with open_camera(CameraConfig()) as camera:
        with pytest.raises(HardwareError, match=r"cannot expose for 0\.700 s.*at most 0\.677 s"):
            camera.start(0.7, 0.8)
        assert MAX_EXPOSURE_SECONDS < camera.start(MAX_EXPOSURE_SECONDS, 0.8) <= 0.677
