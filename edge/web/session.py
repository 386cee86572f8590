"""The lock state of the library, and its idle timeout."""

import gc
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from edge.errors import InputError
from edge.web.catalog import Catalog, KeyDecryptor
from edge.web.errors import LockedError
from edge.web.recording import RecordingTask
from edge.web.transcription import TranscriptionTask


class Session:
    """Owns the catalog while the library is unlocked, and the background tasks."""

    def __init__(
        self,
        paths: Sequence[Path],
        key_paths: Sequence[Path],
        decrypt_key: KeyDecryptor,
        idle_timeout_seconds: float,
    ) -> None:
        self.paths, self.key_paths, self._decrypt_key = list(paths), key_paths, decrypt_key
        self.idle_timeout_seconds = idle_timeout_seconds
        self.catalog: Catalog | None = None
        self.transcription: TranscriptionTask | None = None
        self.recording: RecordingTask | None = None
        # It serializes unlocking, locking and starting a task.
        self.mutex = threading.RLock()
        # The monotonic clock stops while a laptop is suspended, and that time counts as idle.
        self._last_activity_time = time.time()

    def get_catalog(self) -> Catalog:
        if (catalog := self.catalog) is None:
            raise LockedError
        return catalog

    def unlock_library(self, passphrase: str) -> None:
        """Open the keys of `passphrase`, in addition to any that are open."""
        if not self.key_paths:
            raise InputError("no key was given", hint="start `lmic-edge ui` with --psf")
        with self.mutex:
            catalog = self.catalog or Catalog(self.paths, self.key_paths, self._decrypt_key)
            catalog.add_passphrase(passphrase)
            self.record_activity()
            self.catalog = catalog

    def lock_library(self, cancel_transcription: bool = True) -> None:
        """Drop the keys, and end a recording. A running request keeps its key until it returns."""
        with self.mutex:
            if self.catalog:
                self.catalog.is_closed = True
            self.catalog = None
            if self.recording:
                self.recording.stop_recording()
            if self.transcription and cancel_transcription:
                self.transcription.cancel_transcription()
        gc.collect()  # Reference cycles keep a used key in memory.

    def record_activity(self) -> None:
        self._last_activity_time = time.time()

    def lock_if_idle(self) -> None:
        """Lock after the timeout. A transcription may take longer, so it is left to finish."""
        with self.mutex:
            idle_seconds = time.time() - self._last_activity_time
            if self.catalog and idle_seconds > self.idle_timeout_seconds:
                self.lock_library(cancel_transcription=False)

    def close_session(self) -> None:
        """Lock, and wait until a recording has been stored."""
        self.lock_library()
        if self.recording:
            self.recording.thread.join()
