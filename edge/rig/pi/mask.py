"""Mask drivers: an ST7735R LCD without its backlight, or a fixed mask."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

import numpy as np

from edge.config import MaskConfig
from edge.rig.drivers import import_library, translate_driver_errors
from edge.rig.pi.gpio import Pin, claim_pin
from edge.rig.protocols import Mask
from models_onnx.arrays import Bytes

# The region of the panel in front of the sensor: (rows, columns, RGB).
PATTERN_SHAPE = (18, 24, 3)
_SOFTWARE_RESET, _SLEEP_OUT, _DISPLAY_ON = 0x01, 0x11, 0x29
_COLUMN_RANGE, _ROW_RANGE, _WRITE_MEMORY = 0x2A, 0x2B, 0x2C
_WAKE_SECONDS = 0.12
_PANEL_ROWS, _PANEL_COLUMNS = 128, 160
# The register values that DigiCam runs with, so that levels have the same transmission.
_REGISTERS = {
    0x36: "C8",  # scan direction and color order
    0x3A: "05",  # RGB565
    0xB4: "07",  # inversion scheme
    0xB1: "012C2D",  # frame rates
    0xB2: "012C2D",
    0xB3: "012C2D012C2D",
    0xC0: "020284",  # drive voltages
    0xC1: "C5",
    0xC2: "0A00",
    0xC3: "8A2A",
    0xC4: "8AEE",
    0xC5: "0E",
    0x20: "",  # levels not inverted
    0xE0: "021C07123732292D29252B3900010310",  # gamma
    0xE1: "031D07062E2C292D2E2E373F00000210",
    0x13: "",  # whole panel in use
}


class FixedMask:
    shape = PATTERN_SHAPE

    def set(self, pattern: Bytes) -> None:
        """Ignore `pattern`: a printed mask or a diffuser cannot change."""


class St7735Mask:
    """A programmable mask on an ST7735R LCD panel, driven over SPI."""

    shape = PATTERN_SHAPE

    def __init__(self, spi: Any, data_pin: Pin, config: MaskConfig) -> None:
        self._spi, self._data_pin, self._config = spi, data_pin, config

    def initialize_panel(self, reset_pin: Pin) -> None:
        """Reset the controller, write its registers and turn on a black display."""
        for level in (False, True):
            reset_pin.write_level(level)
            time.sleep(_WAKE_SECONDS)
        for command in (_SOFTWARE_RESET, _SLEEP_OUT):
            self._send_command(command)
            time.sleep(_WAKE_SECONDS)
        for register, value in _REGISTERS.items():
            self._send_command(register, bytes.fromhex(value))
        self.clear_panel()
        self._send_command(_DISPLAY_ON)

    def set(self, pattern: Bytes) -> None:
        self._write_pattern(pattern)
        time.sleep(self._config.settle_seconds)

    def clear_panel(self) -> None:
        self._write_pattern(np.zeros(PATTERN_SHAPE, np.uint8))

    def _write_pattern(self, pattern: Bytes) -> None:
        """Write `pattern` as RGB565 on a black panel. The controller's axes are rotated 90°."""
        red, green, blue = np.moveaxis(pattern.astype(np.uint16), 2, 0)
        top, left = self._config.top, self._config.left
        panel = np.zeros((_PANEL_ROWS, _PANEL_COLUMNS), ">u2")
        panel[top : top + PATTERN_SHAPE[0], left : left + PATTERN_SHAPE[1]] = (
            (red >> 3 << 11) | (green >> 2 << 5) | (blue >> 3)
        )
        self._send_command(_COLUMN_RANGE, bytes([0, 0, 0, _PANEL_ROWS - 1]))
        self._send_command(_ROW_RANGE, bytes([0, 0, 0, _PANEL_COLUMNS - 1]))
        self._send_command(_WRITE_MEMORY, np.rot90(panel).tobytes())

    def _send_command(self, command: int, data: bytes = b"") -> None:
        with _translate_spi_errors(self._config):
            self._data_pin.write_level(False)
            self._spi.writebytes2(bytes([command]))
            if data:
                self._data_pin.write_level(True)
                # Unlike writebytes, this splits what exceeds the kernel's 4096-byte buffer.
                self._spi.writebytes2(data)


def _translate_spi_errors(config: MaskConfig) -> AbstractContextManager[None]:
    return translate_driver_errors(
        f"cannot reach the mask on /dev/spidev{config.spi_bus}.{config.spi_device}",
        "`sudo make install` and a reboot enable SPI and add you to the group spi; "
        'with no LCD, set kind = "fixed" under [mask] in lmic.toml',
    )


@contextmanager
def open_mask(config: MaskConfig) -> Iterator[Mask]:
    if config.kind == "fixed":
        yield FixedMask()
        return
    # The kernel drives chip select: on a Pi 5 that pin cannot be claimed as a GPIO.
    with closing(import_library("spidev", "python3-spidev").SpiDev()) as spi:
        with _translate_spi_errors(config):
            spi.open(config.spi_bus, config.spi_device)
            spi.mode = 0
            spi.max_speed_hz = config.spi_hz
        with (
            claim_pin(config.dc_pin, output=True) as data_pin,
            claim_pin(config.reset_pin, output=True) as reset_pin,
        ):
            mask = St7735Mask(spi, data_pin, config)
            mask.initialize_panel(reset_pin)
            try:
                yield mask
            finally:
                # The panel would otherwise keep displaying the secret pattern.
                mask.clear_panel()
