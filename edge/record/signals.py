"""Stop signals, and the stop request that they make to a recording."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Windows has no SIGHUP.
_STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]
# SIGKILL may follow SIGTERM, so the optics get only this long to expose the queued audio.
_TERMINATION_GRACE_SECONDS = 5.0


@contextmanager
def handle_stop_signals(handler: Callable[[int], object]) -> Iterator[None]:
    """Call `handler(signal_number)` on SIGINT, SIGTERM and SIGHUP.

    SIGHUP stays ignored if it already is, as under nohup.
    """
    previous_handlers = {
        number: signal.signal(number, lambda received, _: handler(received))
        for number in _STOP_SIGNALS
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


class StopRequest:
    """The state of a request to stop a recording. Times are on `time.monotonic`.

    It holds no lock, so a signal handler may update it while other threads poll it.
    """

    def __init__(self, grace_seconds: float = _TERMINATION_GRACE_SECONDS) -> None:
        # Until this is set there is no audio to keep, and a signal raises KeyboardInterrupt.
        self.is_recording = False
        # Set for audio that can be read again, where the first signal aborts.
        self.aborts_at_once = False
        # The input ends at this time. Audio that was delivered before it is still stored.
        self.input_end_time = math.inf
        # Whether audio that has not been encoded is dropped.
        self.is_aborted = False
        self._bypass_time = math.inf
        self._grace_seconds = grace_seconds
        self._sigint_count = 0

    @property
    def is_requested(self) -> bool:
        return self.input_end_time < math.inf

    def should_bypass_optics(self) -> bool:
        return self.is_aborted or time.monotonic() >= self._bypass_time

    def end_input(self) -> None:
        self.input_end_time = min(self.input_end_time, time.monotonic())

    def handle_signal(self, number: int) -> None:
        """End the input, and escalate on each further SIGINT: bypass the optics, then abort.

        SIGTERM and SIGHUP do not escalate, because they often arrive twice: `timeout` signals
        its child and then the process group, and a closed terminal's shell repeats the SIGHUP.
        """
        if not self.is_recording:
            raise KeyboardInterrupt
        if number != signal.SIGINT:
            self._bypass_time = min(self._bypass_time, time.monotonic() + self._grace_seconds)
        else:
            self._sigint_count += 1
            if self.is_requested:
                self._bypass_time = -math.inf
        self.is_aborted = self.aborts_at_once or self._sigint_count > 2
        self.end_input()
