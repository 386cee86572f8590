import dataclasses
import os
from pathlib import Path

import pytest
import tomli

from edge.config import Config, load_config
from edge.errors import InputError, LmicError

FIRMWARE = Path(__file__).parents[2] / "firmware"


def load_text(state_directory, text, encoding="utf-8"):
    (state_directory / "lmic.toml").write_bytes(text.encode(encoding))
    return load_config(state_directory)


def test_missing_file_gives_defaults(tmp_path):
    assert load_config(tmp_path) == Config()


def test_example_file_matches_defaults():
    defaults = dataclasses.asdict(Config())
    del defaults["sim"]
    assert tomli.loads((FIRMWARE / "lmic.toml").read_text()) == defaults
    assert load_config(FIRMWARE) == Config()


def test_simulator_defaults_are_in_range(tmp_path):
    lines = [f"{key} = {value}" for key, value in dataclasses.asdict(Config().sim).items()]
    assert load_text(tmp_path, "\n".join(["[sim]", *lines])) == Config()


def test_bom_and_crlf_are_accepted(tmp_path):
    text = '[audio]\r\nmicrophone = "Røde"\r\n[sim]\r\nwarp_px = 2\r\n'
    config = load_text(tmp_path, text, "utf-8-sig")
    assert (config.audio.microphone, repr(config.sim.warp_px)) == ("Røde", "2.0")


@pytest.mark.parametrize(
    ("text", "cause", "hint"),
    [
        ("[audio]\nmicrofone = 'x'", "unknown key 'microfone'", "did you mean 'microphone'"),
        ("[Camera]", "unknown section 'Camera'", "did you mean 'camera'"),
        ("[audio]\nled_pin = 4", "unknown key 'led_pin'", "move it under [controls]"),
        ("codec = 'lite'", "outside any section", "move it under [recording]"),
        ("[[mask]]", "outside any section", "write it as [mask]"),
        ("[controls]\nled_pin = '4'", "controls.led_pin must be an integer", "led_pin = 27"),
        ("[camera]\nnumber = true", "camera.number must be an integer", "number = 0"),
        ("[audio]\nmicrophone = 2", "must be a quoted string", 'microphone = ""'),
        ("[controls]\nled_pin = 40", "from 2 to 27, not 40", "led_pin = 27"),
        ("[controls]\nmode = 'Hold'", "cannot be 'Hold'", "did you mean 'hold'"),
        ("[mask]\nkind = 'diffuser'", "cannot be 'diffuser'", "fixed"),
        ("[sim]\nwarp_px = nan", "sim.warp_px must be finite", "warp_px = 5.0"),
        ("[sim]\nrefresh_hz = 0", "sim.refresh_hz must be from", "refresh_hz = 60.0"),
        ("[controls]\nled_pin = 25", "led_pin and mask.dc_pin both use GPIO25", "own pin"),
        ("[controls]\nbutton_pin = 11", "SPI bus both use GPIO11", "own pin"),
        ("[audio]\nmicrophone = USB", "line 2", "quotes"),
    ],
)
def test_invalid_setting_error_and_hint(tmp_path, text, cause, hint):
    with pytest.raises(InputError, match=rf"lmic\.toml.*{cause}") as error_info:
        load_text(tmp_path, text)
    assert hint in error_info.value.hint


def test_utf16_is_rejected(tmp_path):
    with pytest.raises(InputError, match="not UTF-8"):
        load_text(tmp_path, "[audio]", "utf-16")


def test_fixed_mask_frees_its_pins(tmp_path):
    assert load_text(tmp_path, "mask.kind = 'fixed'\ncontrols.led_pin = 25").controls.led_pin == 25


@pytest.mark.parametrize(
    ("folder", "expected"), [("", "recordings"), ("talks", "talks"), ("/mnt/usb", "/mnt/usb")]
)
def test_resolve_recording_directory(tmp_path, folder, expected):
    recording = load_text(tmp_path, f"recording.folder = '{folder}'").recording
    assert recording.resolve_directory(tmp_path) == tmp_path / expected


HOSTILE_CONFIGS = {
    "huge": ("#" * 70_000, "limit of 65,536 bytes"),
    "nested arrays": ("a = " + "[" * 30_000 + "]" * 30_000, "too deeply"),
    "nested tables": ("a = " + "{a=" * 10_000 + "1" + "}" * 10_000, "too deeply"),
    "nested value": ("audio.channel = " + "[" * 200 + "]" * 200, "must be an integer"),
    "dotted key": ("a." * 30_000 + "a = 1", "limit of 100 dots"),
    "dotted section": ("[" + "a." * 30_000 + "a]", "limit of 100 dots"),
    "decimal integer": ("audio.channel = " + "9" * 5000, "digits"),
    "hexadecimal integer": ("audio.channel = 0x" + "f" * 5000, "digits"),
    "long key": ("[audio]\n" + "a" * 60_000 + " = 1", "unknown key"),
    "long string": (f"recording.folder = '{'a' * 5000}'", "at most 4,096 characters"),
    "NUL": ('recording.folder = "a\\u0000"', "no NUL"),
    "unknown user": ("recording.folder = '~no-such-user/a'", "unknown user"),
}


@pytest.mark.parametrize(("text", "cause"), HOSTILE_CONFIGS.values(), ids=HOSTILE_CONFIGS)
def test_oversized_config_gives_short_error(tmp_path, text, cause):
    with pytest.raises(LmicError, match=cause) as error_info:
        load_text(tmp_path, text)
    assert len(str(error_info.value)) < len(str(tmp_path)) + 200


@pytest.mark.parametrize("create", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("/dev/zero")])
def test_config_must_be_a_regular_file(tmp_path, create):
    create(tmp_path / "lmic.toml")
    with pytest.raises(LmicError, match="pipe or device"):
        load_config(tmp_path)
