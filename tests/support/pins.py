"""The `pins` fixture: fake RPi.GPIO and spidev, for this process and those that it starts."""

import os
import sys
import time
from pathlib import Path

import pytest

FAKE_LIBRARY_DIRECTORY = Path(__file__).with_name("fake_pins")
_MODULES = ("RPi", "RPi.GPIO", "spidev")


class FakePins:
    """Drives the fake inputs and reads the fake outputs, through files in `directory`."""

    def __init__(self, directory):
        self.directory = directory

    def press_button(self, pin=17):
        """Ground `pin`, and return the time just before that."""
        timestamp = time.monotonic()
        (self.directory / f"{pin}.grounded").touch()
        return timestamp

    def release_button(self, pin=17):
        (self.directory / f"{pin}.grounded").unlink()

    def click_button(self, pin=17):
        timestamp = self.press_button(pin)
        time.sleep(0.15)
        self.release_button(pin)
        return timestamp

    def mark_pin_busy(self, pin):
        (self.directory / f"{pin}.busy").touch()

    def read_output_history(self, pin=27):
        """Return every (time, level) written to an output. It is empty until claimed."""
        return [(float(timestamp), int(level)) for timestamp, level in self._read_log(f"{pin}.log")]

    def read_spi_commands(self):
        """Return every (command, data) sent to the mask."""
        commands = []
        for mode, speed_hz, is_data, payload in self._read_log("spi.log"):
            assert (mode, speed_hz) == ("0", "24000000")
            if is_data == "1":
                commands[-1][1] += bytes.fromhex(payload)
            else:
                commands.append([int(payload, 16), b""])
        return [tuple(command) for command in commands]

    def _read_log(self, name):
        log = self.directory / name
        return [line.split() for line in log.read_text().splitlines()] if log.exists() else []


@pytest.fixture
def pins(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("pins")
    monkeypatch.setenv("FAKE_PINS", str(directory))
    monkeypatch.setenv("PYTHONPATH", str(FAKE_LIBRARY_DIRECTORY), prepend=os.pathsep)
    monkeypatch.syspath_prepend(FAKE_LIBRARY_DIRECTORY)
    for name in _MODULES:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield FakePins(directory)
    for name in _MODULES:
        sys.modules.pop(name, None)
