"""Imports hardware libraries on demand, and translates their exceptions."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from edge.errors import HardwareError, LmicError

STOP_SERVICE_HINT = "if the service is using it, run `sudo systemctl stop lmic-edge`"


@contextmanager
def translate_driver_errors(message: str, hint: str) -> Iterator[None]:
    """Re-raise any exception but `LmicError` as a `HardwareError` with `message` and `hint`.

    The libraries have no common exception class: lgpio and pygame each define their own.
    """
    try:
        yield
    except LmicError:
        raise
    except Exception as error:
        cause = f"{error} ({error.__cause__})" if error.__cause__ else str(error)
        raise HardwareError(f"{message}: {cause}", hint=hint) from error


def import_library(module: str, package: str) -> Any:
    """Import `module`. On failure, name the Debian `package` that provides it."""
    hint = (
        f"on a Raspberry Pi, `sudo make install` sets up {package} with the system's numpy; "
        "elsewhere, use the simulator: `lmic-edge calibrate-psf --rig sim`"
    )
    with translate_driver_errors(f"cannot load {module}", hint):
        return importlib.import_module(module)
