"""Protocols for the optical devices, the button and the LED. Times are rig clock seconds."""

from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from calibration.signals.patterns import Picture
from models_onnx.arrays import Bytes, Floats

# A frame must exceed its exposure by a few sensor rows, or libcamera shortens the exposure.
MIN_BLANKING_SECONDS = 0.001


@dataclass(frozen=True)
class Frame:
    """One exposure. `image` runs from 0 at the black level to 1 at full scale."""

    image: Floats
    clipped_share: float
    # The readout time of the first row, which is the end of that row's exposure.
    timestamp: float
    exposure_seconds: float


class Clock(Protocol):
    def now(self) -> float: ...

    def sleep_until(self, moment: float) -> None:
        """Block until the time `moment`. Return immediately if it has passed."""


class Screen(Protocol):
    @property
    def size(self) -> tuple[int, int]:
        """Height and width in pixels."""

    @property
    def flip_seconds(self) -> float:
        """The maximum normal duration of `show`."""

    def show(self, picture: Picture) -> float:
        """Display `picture`, and return a time by which the buffer flip has completed."""


class Mask(Protocol):
    @property
    def shape(self) -> tuple[int, int, int]:
        """The pattern's shape: (rows, columns, colors)."""

    def set(self, pattern: Bytes) -> None:
        """Display `pattern`, 8-bit levels of shape `shape`, and block until it has settled."""


class Camera(Protocol):
    """A free-running camera that delivers binned, timestamped frames."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of each image: (3, bin rows, bin columns), in RGB order."""

    @property
    def readout_seconds(self) -> float:
        """The rolling-shutter delay between the first and the last row."""

    def start(self, exposure_seconds: float, frame_seconds: float) -> float | None:
        """Start or restart a free-running stream at minimum gain, with both times fixed.

        Return the actual frame period, or None if it is always `frame_seconds`.
        """

    def next_frame(self, exposed_after: float) -> Frame:
        """Return the oldest available frame whose exposure started after `exposed_after`.

        The newest completed frame stays available until the next one completes. Raise
        `HardwareError` if no frame arrives.
        """


@dataclass(frozen=True)
class Rig:
    """The optical devices. The context manager that yields them also releases them."""

    clock: Clock
    screen: Screen
    mask: Mask
    camera: Camera
    simulated: bool


class LedPattern(Enum):
    """An LED blink pattern. Each value is (seconds on, seconds off), repeated."""

    READY = (0.05, 1.95)
    RECORDING = (1.0, 0.0)
    FINISHING = (0.5, 0.5)
    FAULT = (0.1, 0.1)


@dataclass(frozen=True)
class ButtonEvent:
    pressed: bool
    # On `time.monotonic`, like the microphone's blocks. It is never earlier than the contact
    # change.
    time: float


class Button(Protocol):
    def wait_for_event(self, timeout: float) -> ButtonEvent | None:
        """Return the oldest unread event, or None after `timeout` seconds.

        Presses and releases alternate, beginning with a press.
        """


class Led(Protocol):
    def set_pattern(self, pattern: LedPattern) -> None:
        """Repeat the blink pattern until another replaces it. This call does not block."""


@dataclass(frozen=True)
class Controls:
    """The button and the LED. The context manager that yields them also releases the pins."""

    button: Button
    led: Led
