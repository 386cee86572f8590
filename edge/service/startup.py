"""Holds the service's start until the state key, which decrypts the device state, is available."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from edge.config import Config
from edge.device.state import Enrollment, StateDirectory
from edge.device.state_key import StateKeyError
from edge.errors import HardwareError
from edge.rig.clock import MonotonicClock
from edge.rig.pi.controls import open_pi_controls
from edge.rig.protocols import LedPattern
from edge.service.status import FaultRegistry, SystemdNotifier, format_error
from edge.service.status_file import StatusFile

_RETRY_INTERVAL_SECONDS = 1.0


def wait_for_enrollment(
    state_directory: StateDirectory,
    config: Config,
    is_stop_requested: Callable[[], bool],
    status_file: StatusFile,
) -> Enrollment | None:
    """Return the enrollment once its state key is available, or None after a stop request.

    Until then the log, the LED and the status show the fault, and presses are ignored.
    """
    with suppress(StateKeyError):
        return state_directory.load_enrollment()
    faults, systemd = FaultRegistry(), SystemdNotifier(MonotonicClock())
    with ExitStack() as stack:
        # A computer without GPIO has no LED, and a wiring error is reported once the rig opens.
        with suppress(HardwareError):
            stack.enter_context(open_pi_controls(config)).led.set_pattern(LedPattern.FAULT)
        # Otherwise the boot would wait for this unit, until systemd's start timeout killed it.
        systemd.send_message("READY=1")
        while not is_stop_requested():
            systemd.send_message("WATCHDOG=1")
            try:
                enrollment = state_directory.load_enrollment()
            except StateKeyError as error:
                faults.report_fault("state key", format_error(error))
                systemd.publish_status(LedPattern.FAULT.name, faults.get_messages())
                status_file.update_status(state="fault", faults=tuple(faults.get_messages()))
                time.sleep(_RETRY_INTERVAL_SECONDS)
            else:
                faults.clear_fault("state key")
                systemd.publish_status("starting")
                status_file.update_status(state="starting", faults=())
                return enrollment
    return None
