"""Checks of the button and the LED."""

import time

from edge.errors import HardwareError
from edge.rig.pi.gpio import claim_pin


def check_button(pin_number: int) -> str:
    with claim_pin(pin_number, output=False) as pin:
        time.sleep(0.05)  # The pull-up resistor must charge the wire.
        if not pin.read_level():
            raise HardwareError(
                f"GPIO{pin_number} reads as pressed",
                hint="let go of the button; on one with four legs, wire two that lie diagonally",
            )
    return f"GPIO{pin_number} reads as released"


def check_led(pin_number: int) -> str:
    with claim_pin(pin_number, output=True) as pin:
        for level in (True, False) * 3:
            pin.write_level(level)
            time.sleep(0.15)
    return f"GPIO{pin_number}: you should have seen three blinks"
