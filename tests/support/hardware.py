"""The real Pi, for the hardware checklist."""

import os
from pathlib import Path

import pytest

# Read on import, before the test session points LMIC_HOME at a scratch folder.
STATE_DIRECTORY = Path(os.environ.get("LMIC_HOME", "/var/lib/lmic-edge"))
_BOARD_MODEL_PATH = Path("/proc/device-tree/model")
REQUIRES_RASPBERRY_PI = [
    pytest.mark.hardware,
    pytest.mark.skipif(
        not (_BOARD_MODEL_PATH.exists() and "Raspberry Pi" in _BOARD_MODEL_PATH.read_text()),
        reason="not a Raspberry Pi",
    ),
]
