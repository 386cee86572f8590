import numpy as np
import pytest

from edge.config import MaskConfig
from edge.errors import HardwareError
from edge.rig.pi.mask import PATTERN_SHAPE, open_mask

PATTERN = np.random.default_rng(0).integers(0, 256, PATTERN_SHAPE, np.uint8)


def test_mask_initializes_writes_pattern_and_clears_on_close(pins):
    with open_mask(MaskConfig(settle_seconds=0)) as mask:
        mask.set(PATTERN)
    commands = pins.read_spi_commands()
    assert [level for _, level in pins.read_output_history(24)][-2:] == [0, 1]
    assert commands[:4] == [(0x01, b""), (0x11, b""), (0x36, b"\xc8"), (0x3A, b"\x05")]
    assert commands[-7:-4] == [(0x29, b""), (0x2A, b"\0\0\0\x7f"), (0x2B, b"\0\0\0\x9f")]

    expected = bytearray(2 * 160 * 128)
    for y, x in np.ndindex(18, 24):
        red, green, blue = PATTERN[y, x].tolist()
        offset = 2 * ((159 - (65 + x)) * 128 + 46 + y)
        expected[offset : offset + 2] = (red // 8 * 2048 + green // 4 * 32 + blue // 8).to_bytes(
            2, "big"
        )
    black = bytes(len(expected))
    assert [data for command, data in commands if command == 0x2C] == [black, expected, black]


def test_chip_select_pin_is_not_claimed(pins):
    """https://github.com/adafruit/Adafruit_CircuitPython_RGB_Display/issues/125"""
    with open_mask(MaskConfig()):
        from RPi import GPIO

        assert set(GPIO._claimed) == {24, 25}
    assert not GPIO._claimed


def test_disabled_spi_error_has_hint(pins):
    with (
        pytest.raises(HardwareError, match=r"spidev1\.0") as error_info,
        open_mask(MaskConfig(spi_bus=1)),
    ):
        pass
    assert "enable SPI" in error_info.value.hint


def test_fixed_mask_uses_no_hardware(pins):
    with open_mask(MaskConfig(kind="fixed")) as mask:
        mask.set(PATTERN)
    assert not list(pins.directory.iterdir())
