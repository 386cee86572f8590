"""Loads and validates lmic.toml, the configuration file in the state directory."""

import dataclasses
import difflib
import math
import re
import reprlib
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli

from edge.config_fields import make_choice_field, make_range_field
from edge.errors import InputError
from edge.sim_config import SimSettings
from edge.storage.files import read_small_file, translate_os_errors

CONFIG_FILE_NAME = "lmic.toml"
MAX_CONFIG_BYTES = 64 << 10
# The parser's memory grows with the square of the number of parts in a dotted key.
MAX_DOTS_PER_LINE = 100
MAX_STRING_LENGTH = 4096
_MAX_NUMERIC_VALUE = 1e12
_SPI0_PINS = range(7, 12)

_format_value = reprlib.Repr(maxlevel=3, maxstring=80).repr


@dataclass(frozen=True)
class RecordingConfig:
    """The `[recording]` section."""

    # An empty string selects the default codec.
    codec: str = ""
    # Zero selects the bit rate from the optical link's throughput.
    kbps: float = make_range_field(0, 1000, default=0.0)
    folder: str = ""
    min_free_mb: int = make_range_field(1, 1_000_000, default=200)

    def __post_init__(self) -> None:
        try:
            Path(self.folder).expanduser()
        except RuntimeError:
            raise InputError(
                f"recording.folder {self.folder!r} names an unknown user's home directory",
                hint="write an absolute path",
            ) from None

    def resolve_directory(self, state_directory: Path) -> Path:
        """Return the service's output directory, which is relative to `state_directory`."""
        return state_directory / Path(self.folder or "recordings").expanduser()


@dataclass(frozen=True)
class AudioConfig:
    microphone: str = ""
    # Channels are numbered from 1. Zero mixes all channels.
    channel: int = make_range_field(0, 64, default=0)
    loudspeaker: str = ""


@dataclass(frozen=True)
class ControlsConfig:
    mode: str = make_choice_field("toggle", "hold")
    button_pin: int = make_range_field(2, 27, default=17)
    led_pin: int = make_range_field(2, 27, default=27)
    debounce_ms: int = make_range_field(1, 200, default=20)


@dataclass(frozen=True)
class CameraConfig:
    number: int = make_range_field(0, 7, default=0)
    # An empty string selects the whole sensor, with binning if the sensor supports it.
    mode: str = ""

    def __post_init__(self) -> None:
        if not re.fullmatch("([1-9][0-9]{1,4}x[1-9][0-9]{1,4})?", self.mode):
            raise InputError(
                f"camera.mode cannot be {self.mode!r}",
                hint='write a size that `rpicam-hello --list-cameras` lists, such as "2028x1520"',
            )


@dataclass(frozen=True)
class ScreenConfig:
    driver: str = make_choice_field("kmsdrm", "x11", "wayland")
    number: int = make_range_field(0, 7, default=0)


@dataclass(frozen=True)
class MaskConfig:
    kind: str = make_choice_field("st7735r", "fixed")
    spi_bus: int = make_range_field(0, 10, default=0)
    spi_device: int = make_range_field(0, 2, default=0)
    spi_hz: int = make_range_field(100_000, 32_000_000, default=24_000_000)
    dc_pin: int = make_range_field(2, 27, default=25)
    reset_pin: int = make_range_field(2, 27, default=24)
    top: int = make_range_field(0, 110, default=46)
    left: int = make_range_field(0, 136, default=65)
    settle_seconds: float = make_range_field(0, 10, default=3.0)


@dataclass(frozen=True)
class DeviceConfig:
    # "board", "none" or the path of a key file. An empty string selects the default for the rig.
    state_key: str = ""


@dataclass(frozen=True)
class Config:
    recording: RecordingConfig = field(default_factory=RecordingConfig)
    audio: AudioConfig = field(default_factory=AudioConfig)
    controls: ControlsConfig = field(default_factory=ControlsConfig)
    camera: CameraConfig = field(default_factory=CameraConfig)
    screen: ScreenConfig = field(default_factory=ScreenConfig)
    mask: MaskConfig = field(default_factory=MaskConfig)
    device: DeviceConfig = field(default_factory=DeviceConfig)
    sim: SimSettings = field(default_factory=SimSettings)


_SECTION_TYPES: dict[str, Any] = {
    section.name: section.type for section in dataclasses.fields(Config)
}
_FIELDS_BY_SECTION = {
    name: {setting_field.name: setting_field for setting_field in dataclasses.fields(value_type)}
    for name, value_type in _SECTION_TYPES.items()
}
_TYPE_NAMES = {str: "a quoted string", int: "an integer", float: "a number"}


def load_config(state_directory: Path) -> Config:
    """Return the defaults, overridden by lmic.toml in `state_directory` if that file exists."""
    path = state_directory / CONFIG_FILE_NAME
    with translate_os_errors("read", path):
        try:
            path.stat()
        except FileNotFoundError:
            return Config()
    data = read_small_file(path, MAX_CONFIG_BYTES)
    try:
        return _build_config(_parse_toml(data.decode("utf-8-sig")))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text", hint="save it as UTF-8") from error
    except tomli.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}",
            hint='write each setting once, as key = 12 or key = "text" with straight quotes',
        ) from error
    except RecursionError:
        raise InputError(
            f"{path} nests arrays or tables too deeply",
            hint="remove them: each setting is one number or string under a [section]",
        ) from None
    except ValueError:
        raise InputError(
            f"{path} has an integer of more than {sys.get_int_max_str_digits():,} digits",
            hint="correct that setting",
        ) from None
    except InputError as error:
        raise InputError(f"{path}: {error}", hint=error.hint) from None


def _parse_toml(text: str) -> dict[str, Any]:
    text = re.sub("\r\n?", "\n", text)
    for line_number, line in enumerate(text.split("\n"), 1):
        if line.count(".") > MAX_DOTS_PER_LINE and not line.lstrip().startswith("#"):
            raise InputError(
                f"line {line_number} exceeds the limit of {MAX_DOTS_PER_LINE} dots",
                hint="write each setting as `key = value` under a [section]",
            )
    return tomli.loads(text)


def _build_config(document: dict[str, Any]) -> Config:
    sections = {}
    for name, table in document.items():
        if not isinstance(table, dict):
            raise InputError(
                f"{_format_value(name)} is outside any section",
                hint=f"write it as [{name}]"
                if name in _SECTION_TYPES
                else _suggest_section_or_key(name, _FIELDS_BY_SECTION),
            )
        if name not in _SECTION_TYPES:
            raise InputError(
                f"unknown section {_format_value(name)}", hint=_suggest_name(name, _SECTION_TYPES)
            )
        values = {key: _validate_setting(name, key, value) for key, value in table.items()}
        sections[name] = _SECTION_TYPES[name](**values)
    config = Config(**sections)
    _check_pin_conflicts(config)
    return config


def _validate_setting(section: str, key: str, value: Any) -> Any:
    """Return `value` as the setting's type, after checking its choices or its range."""
    declared_field = _FIELDS_BY_SECTION[section].get(key)
    if declared_field is None:
        raise InputError(
            f"unknown key {_format_value(key)} in [{section}]",
            hint=_suggest_section_or_key(key, [section]),
        )
    value_type: Any = type(declared_field.default)
    setting = f"{section}.{key}"
    example = f"for example, {key} = {declared_field.default!r}".replace("'", '"')
    if type(value) is not value_type and (value_type, type(value)) != (float, int):
        raise InputError(
            f"{setting} must be {_TYPE_NAMES[value_type]}, not {_format_value(value)}", hint=example
        )
    if value_type is str and ("\0" in value or len(value) > MAX_STRING_LENGTH):
        raise InputError(
            f"{setting} must have at most {MAX_STRING_LENGTH:,} characters and no NUL", hint=example
        )
    choices = declared_field.metadata.get("choices")
    if choices and value not in choices:
        raise InputError(f"{setting} cannot be {value!r}", hint=_suggest_name(value, choices))
    if value_type is not str:
        minimum, maximum = declared_field.metadata.get("range", (0, math.inf))
        if not minimum <= value <= min(maximum, _MAX_NUMERIC_VALUE):
            bounds = (
                f"from {minimum} to {maximum}"
                if maximum < math.inf
                else f"finite and at least {minimum}"
            )
            raise InputError(
                f"{setting} must be {bounds}, not {_format_value(value)}", hint=example
            )
    return value_type(value)


def _suggest_name(name: str, known_names: Iterable[str]) -> str:
    close_matches = difflib.get_close_matches(name.lower(), list(known_names), n=1)
    return (
        f"did you mean {close_matches[0]!r}?"
        if close_matches
        else f"use one of: {', '.join(known_names)}"
    )


def _suggest_section_or_key(key: str, likely_sections: Iterable[str]) -> str:
    if section_names := [f"[{name}]" for name, keys in _FIELDS_BY_SECTION.items() if key in keys]:
        return f"move it under {' or '.join(section_names)}"
    return _suggest_name(
        key, [known_key for name in likely_sections for known_key in _FIELDS_BY_SECTION[name]]
    )


def _check_pin_conflicts(config: Config) -> None:
    """Raise `InputError` if two functions are assigned the same GPIO pin."""
    pin_assignments = [("controls.button_pin", config.controls.button_pin)]
    pin_assignments += [("controls.led_pin", config.controls.led_pin)]
    if config.mask.kind != "fixed":
        pin_assignments += [
            ("mask.dc_pin", config.mask.dc_pin),
            ("mask.reset_pin", config.mask.reset_pin),
        ]
        if config.mask.spi_bus == 0:
            pin_assignments += [("the mask's SPI bus", pin) for pin in _SPI0_PINS]
    function_by_pin: dict[int, str] = {}
    for function, pin in pin_assignments:
        if function_by_pin.setdefault(pin, function) != function:
            raise InputError(
                f"{function_by_pin[pin]} and {function} both use GPIO{pin}",
                hint="give each its own pin, by GPIO number and not by position on the header",
            )
