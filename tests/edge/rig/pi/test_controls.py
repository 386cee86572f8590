import os
import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.config import Config
from edge.errors import HardwareError
from edge.rig.pi.controls import Debouncer, open_pi_controls
from edge.rig.protocols import LedPattern

BOUNCE = st.lists(st.booleans(), max_size=18)
HOLD = st.tuples(BOUNCE, st.integers(22, 100))


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.tuples(HOLD, HOLD), max_size=5))
def test_debouncer_reports_each_press_once_at_first_contact(presses):
    levels, expected = [], []
    for press in presses:
        for is_pressed, (bounce, steady) in zip((True, False), press, strict=True):
            expected.append((is_pressed, len(levels)))
            levels += [is_pressed, *bounce, *[is_pressed] * steady]
    debouncer = Debouncer(False, 20)
    events = [
        debouncer.update_state(is_pressed, millisecond)
        for millisecond, is_pressed in enumerate(levels)
    ]
    assert [(event.pressed, event.time) for event in events if event] == expected


def test_debouncer_keeps_click_shorter_than_bounce_time():
    debouncer = Debouncer(False, 20)
    events = [debouncer.update_state(millisecond < 3, millisecond) for millisecond in range(50)]
    assert [(event.pressed, event.time) for event in events if event] == [(True, 0), (False, 20)]


def test_button_works_without_edge_detection(pins):
    """https://github.com/raspberrypi/linux/issues/6037"""
    with open_pi_controls(Config()) as controls:
        assert controls.button.wait_for_event(0.02) is None
        event_time = pins.press_button()
        press = controls.button.wait_for_event(5)
        assert press.pressed and event_time <= press.time <= time.monotonic()
        pins.release_button()
        assert not controls.button.wait_for_event(5).pressed


def test_button_held_at_start_is_not_a_press(pins):
    pins.press_button()
    with open_pi_controls(Config()) as controls:
        assert controls.button.wait_for_event(0.05) is None
        pins.release_button()
        assert controls.button.wait_for_event(0.2) is None
        pins.press_button()
        assert controls.button.wait_for_event(5).pressed


def test_failing_pin_is_reported(pins):
    with open_pi_controls(Config()) as controls:
        pins.mark_pin_busy(17)
        with pytest.raises(HardwareError, match="GPIO17"):
            controls.button.wait_for_event(0.3)
    with pytest.raises(HardwareError, match="GPIO busy") as error_info, open_pi_controls(Config()):
        pass
    assert "systemctl stop lmic-edge" in error_info.value.hint


def test_led_follows_pattern_and_turns_off_on_close(pins):
    with open_pi_controls(Config()) as controls:
        controls.led.set_pattern(LedPattern.RECORDING)
        time.sleep(0.4)
        assert [level for _, level in pins.read_output_history()] == [0, 1]
        for _ in range(20):
            controls.led.set_pattern(LedPattern.FAULT)
            time.sleep(0.03)
    levels = [level for _, level in pins.read_output_history()]
    assert levels[:5] == [0, 1, 0, 1, 0]
    assert levels[-1] == 0


def test_fake_button_reaches_child_process(pins):
    script = """
from edge.config import Config
from edge.rig.pi.controls import open_pi_controls
with open_pi_controls(Config()) as controls:
    print(flush=True)
    print(controls.button.wait_for_event(10).time)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        event_time = pins.press_button()
        assert event_time <= float(child.stdout.read()) <= time.monotonic()


def test_real_gpio_imports_in_read_only_directory_and_matches_fake():
    """https://github.com/joan2937/lg/issues/22"""
    script = """
import inspect, os
from edge.rig.pi.gpio import import_gpio
from tests.support.fake_pins.RPi import GPIO as fake
os.chdir("/proc")
real = import_gpio()
assert os.getcwd() == "/proc"
for name, value in vars(fake).items():
    if inspect.isfunction(value) and name[0] != "_":
        assert inspect.signature(value) == inspect.signature(getattr(real, name)), name
    elif name.isupper() and name[0] != "_":
        assert value == getattr(real, name), name
"""
    pi4 = {**os.environ, "RPI_LGPIO_REVISION": "c03114"}
    result = subprocess.run([sys.executable, "-c", script], env=pi4, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
