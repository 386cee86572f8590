"""What an owner checks on a real Pi, with the service stopped: `pytest -m hardware -s`.

Aim the camera at the screen first. Two checks ask for a press and for a few words.
"""

import time
from pathlib import Path

import numpy as np
import pytest

from calibration.signals.patterns import Grid, Picture
from edge.audio.devices import Gap, Microphone
from edge.config import load_config
from edge.device.board import compute_board_hmac
from edge.rig.pi.controls import open_pi_controls
from edge.rig.pi.mask import PATTERN_SHAPE
from edge.rig.pi.rig import open_pi_rig
from edge.rig.protocols import LedPattern
from tests.support.hardware import REQUIRES_RASPBERRY_PI, STATE_DIRECTORY

pytestmark = REQUIRES_RASPBERRY_PI
EXPOSURE_SECONDS, FRAME_SECONDS = 0.1, 0.25


@pytest.fixture(scope="module")
def config():
    return load_config(STATE_DIRECTORY)


@pytest.fixture(scope="module")
def rig(config):
    with open_pi_rig(config) as rig:
        rig.mask.set(np.full(PATTERN_SHAPE, 255, np.uint8))
        rig.camera.start(EXPOSURE_SECONDS, FRAME_SECONDS)
        yield rig


def fill_screen(rig, level):
    levels = np.full((3, 1, 1), level, np.uint8)
    return rig.screen.show(Picture(Grid(1, 1, 0, 0, *rig.screen.size), levels))


def measure_light(rig, level):
    return rig.camera.next_frame(fill_screen(rig, level) + 0.3).image.mean()


def test_frame_period_is_stable_and_timestamps_use_rig_clock(rig):
    rig.camera.next_frame(rig.clock.now())
    timestamps = []
    for _ in range(8):
        timestamps.append(rig.camera.next_frame(0).timestamp)
        assert 0 < rig.clock.now() - timestamps[-1] < rig.camera.readout_seconds + EXPOSURE_SECONDS
    np.testing.assert_allclose(np.diff(timestamps), FRAME_SECONDS, atol=0.002)


def test_flip_duration_is_within_flip_seconds(rig):
    durations = []
    for index in range(40):
        time.sleep(0.05 + index / 2000)
        started = rig.clock.now()
        durations.append(fill_screen(rig, index % 2 * 255) - started)
    assert np.percentile(durations, 95) <= rig.screen.flip_seconds
    assert np.ptp(durations) > 0.004, "flips do not wait for the monitor's refresh"


def test_screen_light_dominates_ambient_light(rig):
    dark, bright = measure_light(rig, 0), measure_light(rig, 255)
    assert dark > -0.002, "the black level is wrong"
    assert bright > 0.01, "the camera does not see the screen"
    assert dark < bright / 4, "too much room light reaches the camera"


def test_flip_after_readout_does_not_affect_frame(rig):
    bright, dark = measure_light(rig, 255), measure_light(rig, 0)
    readout = rig.camera.next_frame(rig.clock.now()).timestamp + FRAME_SECONDS
    rig.clock.sleep_until(readout + rig.camera.readout_seconds)
    fill_screen(rig, 255)
    frame = rig.camera.next_frame(readout - EXPOSURE_SECONDS - 0.01)
    assert frame.timestamp == pytest.approx(readout, abs=0.002)
    assert frame.image.mean() - dark < 0.02 * (bright - dark)


def test_closed_mask_blocks_light(rig, config):
    if config.mask.kind == "fixed":
        pytest.skip("no LCD is fitted")
    open_level = measure_light(rig, 255)
    rig.mask.set(np.zeros(PATTERN_SHAPE, np.uint8))
    closed_level = measure_light(rig, 255)
    rig.mask.set(np.full(PATTERN_SHAPE, 255, np.uint8))
    assert closed_level < open_level / 2, "check the mask's wiring, and top and left under [mask]"


def test_led_and_button(config):
    with open_pi_controls(config) as controls:
        controls.led.set_pattern(LedPattern.FAULT)
        print("\nIf the LED is flickering, press the button once.")
        events = [controls.button.wait_for_event(timeout) for timeout in (30, 10, 1)]
    assert [event and event.pressed for event in events] == [True, False, None]


def test_microphone_captures_speech_without_gaps(config):
    print("\nSpeak for five seconds.")
    with Microphone(config.audio.microphone, 16000) as microphone:
        blocks = [microphone.read(3)]
        while blocks[-1].end_time < blocks[0].time + 5:
            blocks.append(microphone.read(3))
    assert 0 <= time.monotonic() - blocks[-1].end_time < 0.5
    assert not any(isinstance(block, Gap) for block in blocks)
    assert max(block.samples.std() for block in blocks) > 0.005, "raise the gain in alsamixer"


def test_board_hmac_is_deterministic():
    """This needs the OTP key, which `calibrate-psf` offers to write. The test never writes it."""
    assert compute_board_hmac(b"a") == compute_board_hmac(b"a") != compute_board_hmac(b"b")


def test_service_swap_can_be_disabled():
    controllers = Path("/sys/fs/cgroup/cgroup.controllers").read_text().split()
    assert "memory" in controllers, "reboot after `sudo make install`"
