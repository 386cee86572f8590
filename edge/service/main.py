"""The service's entry point: opens the devices, and runs until a stop signal arrives."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from edge.audio.devices import Microphone
from edge.config import Config, load_config
from edge.device.state import StateDirectory
from edge.errors import HardwareError, InputError, LmicError
from edge.record.pipeline import create_recorder, load_codec
from edge.record.signals import handle_stop_signals
from edge.record.throughput import measure_throughput
from edge.rig.desktop import TerminalControls, open_preview_window
from edge.rig.factory import open_rig
from edge.rig.pi.controls import open_pi_controls
from edge.rig.pi.gpio import has_gpio
from edge.rig.protocols import Controls, LedPattern
from edge.service.daemon import RecorderService
from edge.service.startup import wait_for_enrollment
from edge.service.status import format_error, logger
from edge.service.status_file import StatusFile

_EXIT_FAULT_DISPLAY_SECONDS = 2.0


def run_service(state_path: Path, show_window: bool = False) -> None:
    # Each time that sounddevice looks for the microphone, it points descriptor 2 at /dev/null.
    log_stream = os.fdopen(os.dup(2), "w", errors="backslashreplace")
    logger.addHandler(logging.StreamHandler(log_stream))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    with StatusFile(state_path) as status_file:
        try:
            _run_until_signal(state_path, show_window, status_file)
        except Exception as error:
            status_file.update_status(state="fault", faults=(format_error(error),))
            raise


def _run_until_signal(state_path: Path, show_window: bool, status_file: StatusFile) -> None:
    received_signals: set[int] = set()
    config = load_config(state_path)
    try:
        with handle_stop_signals(received_signals.add), ExitStack() as stack:
            run_with_devices(
                stack,
                StateDirectory(state_path),
                config,
                show_window,
                lambda: bool(received_signals),
                status_file,
            )
    except LmicError:
        # A headless device has only its LED to show the error.
        with suppress(HardwareError), open_pi_controls(config) as controls:
            controls.led.set_pattern(LedPattern.FAULT)
            time.sleep(_EXIT_FAULT_DISPLAY_SECONDS)
        raise


def run_with_devices(
    stack: ExitStack,
    state_directory: StateDirectory,
    config: Config,
    show_window: bool,
    is_stop_requested: Callable[[], bool],
    status_file: StatusFile,
) -> None:
    """Open the devices on `stack`, and run the service until `is_stop_requested()` is true."""
    enrollment = wait_for_enrollment(state_directory, config, is_stop_requested, status_file)
    if enrollment is None:
        return
    codec = load_codec(config)
    rig = stack.enter_context(open_rig(enrollment.rig_name, enrollment.seed, config))
    is_simulated = enrollment.rig_name != "pi" and rig.simulated
    if is_simulated:
        logger.warning("the optics are simulated, and every bundle will say so")
    elif show_window:
        raise InputError(
            "--window shows only simulated optics",
            hint="leave it out; `lmic-edge doctor --snapshot` shows what a real camera sees",
        )
    window = stack.enter_context(open_preview_window(rig)) if show_window else None
    recorder = create_recorder(state_directory, config, window.rig if window else rig, codec)
    measure_throughput(recorder, state_directory.path)
    logger.info(
        "the link carries %g kbit/s at %.1fx real time",
        recorder.codec.info.kbps,
        recorder.real_time_factor,
    )

    terminal = None
    if is_simulated and (window or not has_gpio()):
        logger.info("Enter is the button, and Ctrl-C ends")
        terminal = TerminalControls(logger.info)
        controls = Controls(terminal, terminal)
        # A terminal reports no key releases.
        config = replace(config, controls=replace(config.controls, mode="toggle"))
    else:
        controls = stack.enter_context(open_pi_controls(config))

    def should_stop() -> bool:
        if terminal and window:
            window.process_events(on_enter=terminal.click_button)
            return is_stop_requested() or window.is_closed
        return is_stop_requested() or bool(terminal and terminal.is_finished)

    audio_config = config.audio
    microphone = Microphone(
        audio_config.microphone, codec.info.sample_rate, channel=audio_config.channel
    )
    with closing(microphone):
        RecorderService(
            recorder, microphone, controls, config, state_directory.path, status_file=status_file
        ).run(should_stop)
