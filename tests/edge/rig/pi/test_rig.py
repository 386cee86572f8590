import sys

import numpy as np
import pytest

from calibration.signals.patterns import Grid, Picture
from edge.config import Config, MaskConfig, ScreenConfig
from edge.errors import HardwareError
from edge.rig.pi.mask import PATTERN_SHAPE
from edge.rig.pi.rig import open_pi_rig


@pytest.mark.filterwarnings("ignore:setDaemon:DeprecationWarning")
@pytest.mark.parametrize("xvfb", ["640x480"], indirect=True)
def test_camera_captures_displayed_picture(xvfb, camera_board, pins):
    camera_board.scene = lambda start: xvfb.read_pixels()[:, 240, 320] / 255
    config = Config(screen=ScreenConfig("x11"), mask=MaskConfig(settle_seconds=0))
    with open_pi_rig(config) as rig:
        rig.mask.set(np.full(PATTERN_SHAPE, 255, np.uint8))
        rig.camera.start(0.02, 0.06)
        for color in ([200, 0, 50], [10, 240, 90]):
            levels = np.array(color, np.uint8).reshape(3, 1, 1)
            settled = rig.screen.show(Picture(Grid(1, 1, 0, 0, 480, 640), levels)) + 0.1
            rig.clock.sleep_until(settled)
            frame = rig.camera.next_frame(settled)
            assert settled < frame.timestamp < rig.clock.now()
            np.testing.assert_allclose(frame.image.mean(axis=(1, 2)) * 255, color, atol=0.1)
    assert not rig.simulated


def test_missing_libraries_hint_suggests_simulator(monkeypatch):
    monkeypatch.setitem(sys.modules, "picamera2", None)
    with pytest.raises(HardwareError, match="picamera2") as error_info, open_pi_rig(Config()):
        pass
    assert "--rig sim" in error_info.value.hint


def test_numpy_abi_mismatch_has_hint(tmp_path, monkeypatch):
    """https://github.com/raspberrypi/picamera2/issues/1088"""
    (tmp_path / "picamera2.py").write_text("raise ValueError('numpy.dtype size changed')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "picamera2", raising=False)
    with (
        pytest.raises(HardwareError, match="dtype size changed") as error_info,
        open_pi_rig(Config()),
    ):
        pass
    assert "system's numpy" in error_info.value.hint
