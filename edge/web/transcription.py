"""Runs one transcription on a thread, and reports its progress."""

import gc
import threading
from contextlib import closing
from typing import Any

from edge.library.recognizer import Recognizer
from edge.library.transcription import iter_transcription
from edge.web.catalog import Entry
from edge.web.errors import serialize_error


class TranscriptionTask:
    """Only the thread refers to the entry, so its key is released when the thread ends."""

    def __init__(self, entry: Entry, recognizer: Recognizer, language: str | None) -> None:
        self._entry_id, self._cancelled = entry.id, threading.Event()
        self._completed_seconds = self._total_seconds = 0.0
        self._error: dict[str, str] | None = None
        self.is_running = True
        threading.Thread(
            target=self._run, args=[[entry], recognizer, language], daemon=True
        ).start()

    def cancel_transcription(self) -> None:
        self._cancelled.set()

    def get_status(self) -> dict[str, Any]:
        return {
            "id": self._entry_id,
            "is_running": self.is_running,
            "completed_seconds": self._completed_seconds,
            "total_seconds": self._total_seconds,
            "error": self._error,
        }

    def _run(self, entries: list[Entry], recognizer: Recognizer, language: str | None) -> None:
        try:
            self._transcribe_entry(entries.pop(), recognizer, language)
        except Exception as error:
            self._error = serialize_error(error)
        gc.collect()  # Reference cycles keep a used key in memory.
        self.is_running = False

    def _transcribe_entry(self, entry: Entry, recognizer: Recognizer, language: str | None) -> None:
        with (
            entry.open_bundle() as bundle,
            closing(iter_transcription(bundle, entry.get_sidecar(), recognizer, language)) as steps,
        ):
            for progress in steps:
                self._completed_seconds = progress.completed_seconds
                self._total_seconds = progress.total_seconds
                if self._cancelled.is_set():
                    return
