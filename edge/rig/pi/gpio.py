"""Claims pins through the RPi.GPIO API."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, chdir, contextmanager
from dataclasses import dataclass
from typing import Any

from edge.errors import HardwareError
from edge.rig.drivers import STOP_SERVICE_HINT, import_library, translate_driver_errors


@dataclass(frozen=True)
class Pin:
    gpio: Any
    number: int

    def read_level(self) -> bool:
        with _translate_pin_errors(self.number):
            return bool(self.gpio.input(self.number))

    def write_level(self, high: bool) -> None:
        with _translate_pin_errors(self.number):
            self.gpio.output(self.number, high)


def import_gpio() -> Any:
    # On import, lgpio creates a FIFO in the working directory, and crashes if it cannot.
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        return import_library("RPi.GPIO", "python3-rpi-lgpio")


def has_gpio() -> bool:
    """Return whether RPi.GPIO can be imported, which it can only on a Raspberry Pi."""
    try:
        import_gpio()
    except HardwareError:
        return False
    return True


@contextmanager
def claim_pin(number: int, *, output: bool) -> Iterator[Pin]:
    """Claim the BCM pin `number` as an output that starts low, or as a pulled-up input."""
    gpio = import_gpio()
    with _translate_pin_errors(number):
        gpio.setmode(gpio.BCM)
        if output:
            gpio.setup(number, gpio.OUT, initial=gpio.LOW)
        else:
            gpio.setup(number, gpio.IN, pull_up_down=gpio.PUD_UP)
    try:
        yield Pin(gpio, number)
    finally:
        with _translate_pin_errors(number):
            gpio.cleanup(number)


def _translate_pin_errors(number: int) -> AbstractContextManager[None]:
    return translate_driver_errors(
        f"cannot use GPIO{number}",
        f"join the group gpio, and check the pin in lmic.toml; {STOP_SERVICE_HINT}",
    )
