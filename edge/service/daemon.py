"""The service's main thread: polls the button, forwards the audio, and publishes the status.

It never waits for the encoder or the optics, so the microphone is always being read.
"""

import math
from collections.abc import Callable
from pathlib import Path

from edge.audio.timeline import AudioBlock
from edge.config import Config, RecordingConfig
from edge.errors import LmicError
from edge.record.encoder import EncodedAudioQueue
from edge.record.recorder import Recorder
from edge.rig.clock import MonotonicClock
from edge.rig.protocols import Clock, Controls, LedPattern
from edge.service.capture import AudioInput, ReconnectingMicrophone, RecordingSession
from edge.service.directories import OutputDirectories
from edge.service.limits import ServiceLimits
from edge.service.status import UNMUTE_HINT, FaultRegistry, SystemdNotifier, logger
from edge.service.status_file import StatusFile
from edge.service.worker import RecordingWorker
from models_onnx.codecs import catalog

_SHUTDOWN_POLL_SECONDS = 0.02


class RecorderService:
    """The push-button recorder's main loop. A `RecordingWorker` stores the recordings."""

    def __init__(
        self,
        recorder: Recorder,
        microphone: AudioInput,
        controls: Controls,
        config: Config,
        state_path: Path,
        clock: Clock | None = None,
        limits: ServiceLimits | None = None,
        status_file: StatusFile | None = None,
    ) -> None:
        """`clock` must be the one that stamps the microphone's blocks and the button's events."""
        self._clock, self._limits = clock or MonotonicClock(), limits or ServiceLimits()
        self._recorder, self._microphone, self._controls = recorder, microphone, controls
        self._is_toggle_mode = config.controls.mode == "toggle"
        self._faults, self._systemd = FaultRegistry(), SystemdNotifier(self._clock)
        self._status_file = status_file
        self._directories = OutputDirectories(
            config.recording.resolve_directory(state_path),
            RecordingConfig().resolve_directory(state_path),
            self._faults,
        )
        self._reconnecting_microphone = ReconnectingMicrophone(
            microphone, self._faults, self._clock, self._limits.reopen_interval_seconds
        )
        self._worker = RecordingWorker(
            recorder, self._directories, self._faults, self._clock, self._limits
        )
        self._session: RecordingSession | None = None
        self._latest_encoder_queue: EncodedAudioQueue | None = None

    def run(self, should_stop: Callable[[], bool]) -> None:
        """Serve the button until `should_stop()` is true. Close every bundle, even on an error."""
        self._start_service()
        try:
            while not should_stop():
                if not self._worker.is_alive:
                    raise LmicError("the worker thread has died", hint="run `lmic-edge doctor`")
                self._poll_inputs()
        finally:
            self._stop_service()

    def _start_service(self) -> None:
        # A broken codec fails now, and not at the first press.
        self._recorder.codec.create_encoder()
        self._worker.start()
        while (
            self._reconnecting_microphone.read_block() is None
            and self._reconnecting_microphone.is_open
        ):
            pass
        # Discard the presses that were made before the microphone was open.
        while self._controls.button.wait_for_event(0):
            pass
        self._publish_status()
        self._systemd.send_message("READY=1")
        logger.info("ready: %s the button to record", "press" if self._is_toggle_mode else "hold")

    def _poll_inputs(self) -> None:
        session = self._session
        block = self._reconnecting_microphone.read_block(
            session.captured_until_time if session else None
        )
        if session is None:
            if (event := self._controls.button.wait_for_event(0)) and event.pressed:
                self._begin_recording(event.time)
        else:
            self._continue_recording(session, block)
        if self._session and self._session.is_muted:
            self._faults.report_fault(
                "silence", f"the recording is pure silence so far; {UNMUTE_HINT}"
            )
        elif self._latest_encoder_queue and self._latest_encoder_queue.has_sound:
            self._faults.clear_fault("silence")
        self._worker.shed_load()
        self._publish_status()

    def _begin_recording(self, press_time: float) -> None:
        if "microphone" in self._faults or not self._directories.check_storage(self._recorder):
            logger.error("a press was refused: %s", "; ".join(self._faults.get_messages()))
        elif len(self._worker.sessions) >= (limit := self._limits.max_pending_recordings):
            self._faults.report_fault(
                "recording",
                f"a press was refused: {limit} recordings are waiting; let them finish",
            )
        else:
            self._faults.clear_fault("recording")
            self._microphone.seek_to_time(press_time)
            self._session = RecordingSession(self._recorder, press_time, self._limits)
            self._latest_encoder_queue = self._session.encoder_queue
            self._worker.add_session(self._session)
            logger.info("recording")

    def _continue_recording(self, session: RecordingSession, block: AudioBlock | None) -> None:
        try:
            # Until the audio before a stop has arrived, later presses stay in the button's queue.
            event = (
                self._controls.button.wait_for_event(0) if session.stop_time == math.inf else None
            )
            if event and event.pressed == self._is_toggle_mode:
                session.stop_time = event.time
        finally:
            if block is not None:
                session.add_block(block)
        now = self._clock.now()
        # A long disconnection is added as several gaps, so that the optics keep up with it.
        if not self._reconnecting_microphone.is_open and now > min(
            session.captured_until_time + self._limits.reopen_interval_seconds, session.stop_time
        ):
            session.add_gap(now)
        if session.is_overflowing:
            # No codec is faster than the built-in ones.
            hint = (
                "stop other programs, and check the cooling"
                if self._recorder.codec.info.name in catalog.BUILT_IN_CODECS
                else f'set codec = "{catalog.LITE_2}" under [recording] in lmic.toml'
            )
            self._faults.report_fault(
                "recording",
                f"a recording was ended, because the encoder fell too far behind; {hint}",
            )
        if session.is_closed or session.is_cancelled or session.is_overflowing:
            session.close()
            self._session = None

    def _publish_status(self) -> None:
        if self._worker.is_stalled:
            self._faults.report_fault("service", "storing has hung; check the disk and the cables")
        else:
            self._faults.clear_fault("service")
            self._systemd.ping_watchdog()
        is_recording = self._session is not None and self._session.stop_time == math.inf
        if messages := self._faults.get_messages():
            led_pattern = LedPattern.FAULT
        elif is_recording:
            led_pattern = LedPattern.RECORDING
        else:
            led_pattern = LedPattern.FINISHING if self._worker.sessions else LedPattern.READY
        self._controls.led.set_pattern(led_pattern)
        self._systemd.publish_status(led_pattern.name, messages)
        if self._status_file:
            directory = self._directories.active_directory
            self._status_file.update_status(
                state=led_pattern.name.lower(),
                faults=tuple(messages),
                is_recording=is_recording,
                output_directory=directory and str(directory.absolute()),
                bytes_per_second=self._worker.bytes_per_second,
                last_recording=self._worker.last_recording,
            )

    def _stop_service(self) -> None:
        self._systemd.send_message("STOPPING=1")
        logger.info("stopping")
        stop_time = self._clock.now()
        try:
            if self._session:
                self._session.stop_time = min(self._session.stop_time, stop_time)
            while self._session:
                self._poll_inputs()
        finally:
            if self._session:
                self._session.close()
            self._worker.request_shutdown()
            while self._worker.is_alive and not self._worker.is_stalled:
                self._worker.shed_load()
                if self._clock.now() - stop_time > self._limits.shutdown_timeout_seconds:
                    self._faults.report_fault(
                        "recording", "there was no time to encode the last audio"
                    )
                    for session in self._worker.sessions:
                        session.encoder_queue.abort_encoding()
                self._publish_status()
                self._clock.sleep_until(self._clock.now() + _SHUTDOWN_POLL_SECONDS)
        if unfinished_count := len(self._worker.sessions):
            raise LmicError(
                f"storing has failed, and recordings are unfinished: {unfinished_count}",
                hint="run `lmic-edge doctor`; `play --partial` plays what was written",
            )
