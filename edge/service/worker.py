"""The service's worker thread, which stores recordings in order and rechecks faults when idle."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from edge.record.block_writer import Recorded
from edge.record.faults import Fault
from edge.record.pipeline import store_bundles
from edge.record.recorder import Recorder
from edge.rig.protocols import Clock
from edge.service.capture import RecordingSession
from edge.service.directories import OutputDirectories
from edge.service.limits import ServiceLimits
from edge.service.status import UNMUTE_HINT, FaultRegistry, format_error, logger
from edge.service.status_file import LastRecording, find_last_recording
from edge.service.storage_rate import measure_bytes_per_second

# Each failed bundle keeps part of the audio, so a failing disk is not retried indefinitely.
_MAX_FAILED_BUNDLES = 2
_MAX_SHUTDOWN_ATTEMPTS = 2


class RecordingWorker:
    """Owns the optics. Its public methods are called from the main thread."""

    def __init__(
        self,
        recorder: Recorder,
        directories: OutputDirectories,
        faults: FaultRegistry,
        clock: Clock,
        limits: ServiceLimits,
    ) -> None:
        self._clock, self._limits = clock, limits
        self._recorder, self._directories, self._faults = recorder, directories, faults
        # Oldest first. A session leaves only when its bundle is closed.
        self._sessions: deque[RecordingSession] = deque()
        self._wake_event = threading.Event()
        self._is_shutting_down = False
        self.last_recording: LastRecording | None = None
        self.bytes_per_second: float | None = None
        self._last_progress_time = self._clock.now()
        self._thread = threading.Thread(target=self._process_sessions, name="worker", daemon=True)

    @property
    def sessions(self) -> list[RecordingSession]:
        return list(self._sessions.copy())

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def is_stalled(self) -> bool:
        """Whether the thread has made no progress for too long, as with a hung disk or encoder."""
        return self._clock.now() - self._last_progress_time > self._limits.stall_timeout_seconds

    def start(self) -> None:
        self._check_optics()
        self._directories.check_storage(self._recorder)
        directories = {self._directories.primary, self._directories.fallback}
        self.last_recording = find_last_recording(directories)
        self._thread.start()

    def add_session(self, session: RecordingSession) -> None:
        self._sessions.append(session)
        self._wake_event.set()

    def request_shutdown(self) -> None:
        """Make the thread exit once every session is stored."""
        self._is_shutting_down = True
        self._wake_event.set()

    def shed_load(self) -> None:
        """Bypass the optics wherever waiting for them would lose audio."""
        sessions = self.sessions
        is_half_full = len(sessions) > self._limits.max_pending_recordings // 2
        is_overloaded = is_half_full or any(
            session.encoder_queue.should_bypass_optics for session in sessions[1:]
        )
        for session in (
            sessions if self._is_shutting_down else sessions[:1] if is_overloaded else []
        ):
            session.bypass_optics_if_encoded()

    def _process_sessions(self) -> None:
        while self._sessions or not self._is_shutting_down:
            self._last_progress_time = self._clock.now()
            if self._sessions:
                self._store_session(self._sessions[0])
                self._sessions.popleft()
            elif self._wake_event.wait(self._limits.recheck_interval_seconds):
                self._wake_event.clear()
            else:
                self._directories.check_storage(self._recorder)
                if "optics" in self._faults:
                    self._check_optics()

    def _check_optics(self) -> None:
        fault = self._recorder.check_optics()
        if fault and fault.is_optical:
            self._faults.report_fault("optics", str(fault))
            return
        self.bytes_per_second = self.bytes_per_second or measure_bytes_per_second(self._recorder)
        self._faults.clear_fault("optics")
        if fault:
            logger.warning("%s", fault)

    def _store_session(self, session: RecordingSession) -> None:
        """Store `session`, and retry after errors. Its audio stays in memory meanwhile."""
        failed_directory: Path | None = None
        failed_bundle_count = shutdown_attempt_count = 0
        path: Path | None = None

        def iter_paths() -> Iterator[Path]:
            nonlocal path
            while True:
                path = None  # It stays None if no path can be created.
                path = self._directories.create_path(failed_directory=failed_directory)
                yield path

        while (
            failed_bundle_count < _MAX_FAILED_BUNDLES
            and shutdown_attempt_count < _MAX_SHUTDOWN_ATTEMPTS
        ):
            shutdown_attempt_count += self._is_shutting_down
            self._last_progress_time = self._clock.now()
            try:
                for recorded in store_bundles(
                    self._recorder,
                    session.encoder_queue,
                    iter_paths(),
                    partial(self._handle_progress, session),
                ):
                    self._report_bundle(recorded)
            except Exception as error:
                self._faults.report_fault("storage", format_error(error))
                failed_directory = path and path.parent
                if path:
                    session.is_cancelled = True
                    self._faults.report_fault(
                        "recording", "a recording was ended by a failed write"
                    )
                    if os.path.lexists(path):
                        failed_bundle_count += 1
                        logger.error("%s is incomplete: play it with --partial", path)
                if not self._is_shutting_down:
                    retry_seconds = self._limits.recheck_interval_seconds / 3
                    self._clock.sleep_until(self._clock.now() + retry_seconds)
            else:
                self._finish_session(session, recorded)
                return
        session.is_cancelled = True
        self._faults.report_fault("recording", "audio was lost, because no bundle could be written")
        session.encoder_queue.discard_remaining()

    def _handle_progress(self, session: RecordingSession, recorded: Recorded) -> None:
        self._last_progress_time = self._clock.now()
        if optical_faults := _get_optical_faults(recorded):
            self._faults.report_fault("optics", str(optical_faults[-1]))
        if recorded.is_disk_full:
            session.is_cancelled = True
            self._faults.report_fault("storage", str(Fault.DISK))

    def _report_bundle(self, recorded: Recorded) -> None:
        self.last_recording = LastRecording.from_path(recorded.path, recorded.audio_seconds)
        logger.info(
            "stored %s: %.1f s of audio, %.1f s of it as rescue records",
            recorded.path,
            recorded.audio_seconds,
            recorded.rescued_seconds,
        )
        for fault in {Fault.HURRIED, Fault.UNCHECKED}.intersection(recorded.faults):
            logger.warning("%s", fault)
        if recorded.exposures and set(recorded.faults) <= {Fault.UNCHECKED}:
            self._faults.clear_fault("optics")

    def _finish_session(self, session: RecordingSession, last_bundle: Recorded) -> None:
        session.is_cancelled = True
        if session.encoder_queue.is_silent:
            self._faults.report_fault(
                "silence", f"{last_bundle.path} holds pure silence; {UNMUTE_HINT}"
            )
        if session.encoder_queue.error:
            self._faults.report_fault(
                "recording", f"encoding failed: {format_error(session.encoder_queue.error)}"
            )


def _get_optical_faults(recorded: Recorded) -> list[Fault]:
    return [fault for fault in recorded.faults if fault.is_optical]
