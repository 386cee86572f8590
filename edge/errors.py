"""The application's exception types, each with its exit code."""

from calibration.errors import CalibrationError, WrongKeyError
from models_onnx.errors import LmicError, ModelError

__all__ = [
    "CalibrationError",
    "DamagedError",
    "HardwareError",
    "IncompleteError",
    "InputError",
    "LmicError",
    "ModelError",
    "WrongKeyError",
]


class InputError(LmicError):
    """An audio file, setting or other input cannot be used."""


class HardwareError(LmicError):
    """A device is missing, stalled or misbehaving."""


class IncompleteError(LmicError):
    """A recording was cut short, or part of it cannot be recovered."""

    exit_code = 3


class DamagedError(LmicError):
    """A file is damaged or forged."""

    exit_code = 4
