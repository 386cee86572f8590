"""A fake RPi.GPIO, keeping its pins in the directory that FAKE_PINS names.

It has no edge detection, which real boards cannot be trusted to have either.
"""

import os
import time
from pathlib import Path

BCM, OUT, IN, LOW, HIGH, PUD_OFF, PUD_UP = 11, 0, 1, 0, 1, 20, 22
_SPI_CHIP_SELECTS = (7, 8)
_mode = None
_claimed = {}


def _file(pin, suffix):
    return Path(os.environ["FAKE_PINS"], f"{pin}.{suffix}")


def setmode(new_mode):
    global _mode
    _mode = new_mode


def setup(chanlist, direction, pull_up_down=PUD_OFF, initial=None):
    if _mode != BCM:
        raise RuntimeError("Please set pin numbering mode")
    if chanlist in _SPI_CHIP_SELECTS or _file(chanlist, "busy").exists():
        raise Exception("'GPIO busy'")
    _claimed[chanlist] = (direction, pull_up_down)
    if direction == OUT:
        output(chanlist, initial)


def input(channel):
    if channel not in _claimed or _file(channel, "busy").exists():
        raise RuntimeError("You must setup() the GPIO channel first")
    return int(_claimed[channel] == (IN, PUD_UP) and not _file(channel, "grounded").exists())


def output(channel, value):
    if _claimed.get(channel) != (OUT, PUD_OFF):
        raise RuntimeError("The GPIO channel has not been set up as an OUTPUT")
    with _file(channel, "log").open("a") as log:
        log.write(f"{time.monotonic()} {int(value)}\n")


def cleanup(chanlist=None):
    for pin in list(_claimed) if chanlist is None else [chanlist]:
        del _claimed[pin]
