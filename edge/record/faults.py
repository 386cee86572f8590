"""The faults that make a recorder store codes in fallback records."""

from enum import Enum


class Fault(Enum):
    """Each value is (symptom, remedy). Bundles store the member names in lower case."""

    DARK = (
        "the camera sees too little light",
        "check that the screen is on and uncovered, and that the mask has power",
    )
    BRIGHT = (
        "the camera sees too much light",
        "check that the mask is working, shield the rig, and restore the screen's brightness",
    )
    CLIPPED = ("the sensor is clipping", "shield the rig, and restore the screen's brightness")
    MOVED = (
        "the camera does not see what the screen shows as it did in calibration",
        "clear and shade the screen, restore its brightness and check the mask's cable; if the "
        "camera or screen has moved, calibrate again",
    )
    STALLED = ("the camera or screen has stopped working", "check their cables")
    UNCHECKED = (
        "this device's calibration is too old to check exposures, so all audio is also kept as "
        "rescue records",
        "calibrate again, and keep the old key for the old bundles",
    )
    DISK = ("the disk is nearly full", "move recordings off the device")
    HURRIED = (
        "there was no time to expose all of the audio",
        "let the recorder finish before stopping it",
    )

    def __str__(self) -> str:
        return "; ".join(self.value)

    @property
    def is_optical(self) -> bool:
        return self not in (Fault.UNCHECKED, Fault.DISK, Fault.HURRIED)
