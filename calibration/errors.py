"""Exceptions raised by calibration and reconstruction."""

from models_onnx.errors import LmicError


class CalibrationError(LmicError):
    """The rig or the captures cannot produce a working key."""


class WrongKeyError(LmicError):
    """The key, passphrase or signer is not the one that the file needs."""

    exit_code = 5
