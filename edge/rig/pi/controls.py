"""The button and the status LED on GPIO pins, each driven by its own thread."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from edge.config import Config
from edge.errors import HardwareError
from edge.rig.pi.gpio import Pin, claim_pin
from edge.rig.protocols import ButtonEvent, Controls, LedPattern

# Edge detection is broken in RPi.GPIO on recent kernels, and rpi-lgpio's debouncing drops taps.
_POLL_SECONDS = 0.005
# Interference on a long wire lasts microseconds, and must not start a recording.
_CONFIRM_SECONDS = 0.001
_LED_UPDATE_SECONDS = 0.02


class Debouncer:
    """A leading-edge debouncer: reports a change, then ignores input for `bounce_seconds`."""

    def __init__(self, is_pressed: bool, bounce_seconds: float) -> None:
        self.is_pressed = is_pressed
        self._bounce_seconds = bounce_seconds
        self._ignore_until = float("-inf")
        # A button that is stuck or held at start-up has not been pressed.
        self._has_been_pressed = False

    def update_state(self, is_pressed: bool, now: float) -> ButtonEvent | None:
        """Return the event that this sample of the button causes, or None."""
        if is_pressed == self.is_pressed or now < self._ignore_until:
            return None
        self.is_pressed, self._ignore_until = is_pressed, now + self._bounce_seconds
        self._has_been_pressed |= is_pressed
        return ButtonEvent(is_pressed, now) if self._has_been_pressed else None


class GpioButton:
    """An active-low `Button`: pressing it connects the pin to ground."""

    def __init__(self, pin: Pin, bounce_seconds: float) -> None:
        self._pin = pin
        self._debouncer = Debouncer(not pin.read_level(), bounce_seconds)
        self._events: queue.SimpleQueue[ButtonEvent] = queue.SimpleQueue()
        self._error: HardwareError | None = None

    def wait_for_event(self, timeout: float) -> ButtonEvent | None:
        try:
            return self._events.get(timeout=timeout)
        except queue.Empty:
            if self._error:
                raise self._error from None
            return None

    def poll_pin(self, stop_event: threading.Event) -> None:
        try:
            while not stop_event.wait(_POLL_SECONDS):
                is_pressed, now = not self._pin.read_level(), time.monotonic()
                if is_pressed != self._debouncer.is_pressed:
                    time.sleep(_CONFIRM_SECONDS)
                    if is_pressed != self._pin.read_level() and (
                        event := self._debouncer.update_state(is_pressed, now)
                    ):
                        self._events.put(event)
        except HardwareError as error:
            self._error = error


class GpioLed:
    """An active-high `Led`, which is off until the first pattern is set."""

    def __init__(self, pin: Pin) -> None:
        self._pin = pin
        self._pattern_and_start: tuple[LedPattern, float] | None = None

    def set_pattern(self, pattern: LedPattern) -> None:
        if self._pattern_and_start is None or self._pattern_and_start[0] is not pattern:
            self._pattern_and_start = (pattern, time.monotonic())

    def drive_pin(self, stop_event: threading.Event) -> None:
        is_on = False
        while not stop_event.wait(_LED_UPDATE_SECONDS):
            if self._pattern_and_start:
                signal, start_time = self._pattern_and_start
                on_seconds, off_seconds = signal.value
                if is_on != (
                    (time.monotonic() - start_time) % (on_seconds + off_seconds) < on_seconds
                ):
                    is_on = not is_on
                    self._pin.write_level(is_on)
        self._pin.write_level(False)


@contextmanager
def _run_in_thread(target: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `target(stop_event)` in a thread for the duration of the context."""
    stop_event = threading.Event()
    thread = threading.Thread(target=target, args=(stop_event,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


@contextmanager
def open_pi_controls(config: Config) -> Iterator[Controls]:
    with (
        claim_pin(config.controls.button_pin, output=False) as button_pin,
        claim_pin(config.controls.led_pin, output=True) as led_pin,
    ):
        # Until the pull-up has charged the wire, the button reads as held.
        time.sleep(_POLL_SECONDS)
        button = GpioButton(button_pin, config.controls.debounce_ms / 1000)
        led = GpioLed(led_pin)
        with _run_in_thread(button.poll_pin), _run_in_thread(led.drive_pin):
            yield Controls(button, led)
