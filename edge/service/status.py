"""The service's active faults, and its notifications to systemd."""

import logging
import math
import os
import socket
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from edge.errors import LmicError
from edge.rig.protocols import Clock

# A "recording" fault stays active until the next recording begins, and a "silence" fault until a
# recording has sound. The others stay active while their cause lasts.
type Subsystem = Literal[
    "microphone", "silence", "optics", "storage", "recording", "service", "state key"
]
UNMUTE_HINT = "unmute the microphone in alsamixer (F4), or run `lmic-edge doctor`"
logger = logging.getLogger("lmic-edge")


class FaultRegistry:
    """The active fault of each subsystem. Any thread may report; each change is logged once."""

    def __init__(self) -> None:
        self._active_faults: dict[Subsystem, str] = {}

    def __contains__(self, subsystem: Subsystem) -> bool:
        return subsystem in self._active_faults

    def get_messages(self) -> list[str]:
        return list(self._active_faults.copy().values())

    def report_fault(self, subsystem: Subsystem, message: str) -> None:
        if self._active_faults.get(subsystem) != message:
            self._active_faults[subsystem] = message
            logger.error("fault: %s", message)

    def clear_fault(self, subsystem: Subsystem) -> None:
        if self._active_faults.pop(subsystem, None):
            logger.info("the %s fault has cleared", subsystem)


def format_error(error: Exception) -> str:
    """Return a one-line description of `error` that cannot contain audio."""
    if isinstance(error, LmicError):
        return f"{error}; {error.hint}"
    # A library's message may quote the array that it was given, which could be audio.
    stack_frame = traceback.extract_tb(error.__traceback__)[-1]
    location = f"{stack_frame.filename}:{stack_frame.lineno}"
    return f"{type(error).__name__} at {location}; run `lmic-edge doctor`"


class SystemdNotifier:
    """Implements sd_notify(3). Outside a systemd unit it does nothing."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog_interval_seconds = float(os.environ.get("WATCHDOG_USEC", math.inf)) / 1e6 / 4
        self._last_watchdog_time = self._clock.now()
        self._status = ""

    def publish_status(self, state: str, fault_messages: Sequence[str] = ()) -> None:
        """Send the one-line status "state: message: ...", if it has changed."""
        status = " ".join(": ".join([state.lower(), *fault_messages]).split())
        if status != self._status:
            self._status = status
            self.send_message(f"STATUS={status}")

    def send_message(self, message: str) -> None:
        if self._address:
            # A busy or absent systemd must not block the thread that reads the microphone.
            with (
                suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket,
            ):
                notify_socket.sendto(
                    message.encode(errors="replace"), socket.MSG_DONTWAIT, self._address
                )

    def ping_watchdog(self) -> None:
        if self._clock.now() - self._last_watchdog_time >= self._watchdog_interval_seconds:
            self._last_watchdog_time = self._clock.now()
            self.send_message("WATCHDOG=1")
