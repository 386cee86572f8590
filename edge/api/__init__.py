"""The public Python interface. docs/python.md describes it; every failure is an `LmicError`."""

from calibration.signals.patterns import Grid, Picture
from edge.api.excerpts import create_excerpt, verify_excerpt
from edge.api.latents import decode_latents
from edge.api.playback import Audio, describe, open_key, play, stream, verify
from edge.api.recording import calibrate, record_array, record_file
from edge.errors import (
    DamagedError,
    HardwareError,
    IncompleteError,
    InputError,
    LmicError,
    ModelError,
    WrongKeyError,
)
from edge.excerpt.result import Excerpt
from edge.keys.key import Key
from edge.playback.result import Findings
from edge.record.block_writer import Recorded
from edge.rig.protocols import Camera, Clock, Frame, Mask, Rig, Screen

__all__ = [
    "Audio",
    "Camera",
    "Clock",
    "DamagedError",
    "Excerpt",
    "Findings",
    "Frame",
    "Grid",
    "HardwareError",
    "IncompleteError",
    "InputError",
    "Key",
    "LmicError",
    "Mask",
    "ModelError",
    "Picture",
    "Recorded",
    "Rig",
    "Screen",
    "WrongKeyError",
    "calibrate",
    "create_excerpt",
    "decode_latents",
    "describe",
    "open_key",
    "play",
    "record_array",
    "record_file",
    "stream",
    "verify",
    "verify_excerpt",
]
