"""Speech recognition on arrays in memory, through faster-whisper."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edge.errors import ModelError
from edge.library.contents import Segment, Word
from edge.library.models import DEFAULT_MODEL, MODEL_HINT, resolve_model_directory
from edge.storage.paths import is_directory
from models_onnx.arrays import Floats

__all__ = [
    "DECODING_OPTIONS",
    "DEFAULT_MODEL",
    "SAMPLE_RATE",
    "Recognizer",
    "SpeechModelError",
    "load_whisper",
]

SAMPLE_RATE = 16000
DECODING_OPTIONS = {
    "vad_filter": True,
    "word_timestamps": True,
    # Conditioning lets one misrecognition repeat for minutes, and makes a resumed run differ.
    "condition_on_previous_text": False,
}
# Whisper's alignment counts a preceding pause as part of the word. Few real words last longer.
_MAX_WORD_SECONDS = 0.9
# Voice activity detection removes longer pauses, so Whisper's segments can span them.
_MAX_PAUSE_SECONDS = 2.0


class SpeechModelError(ModelError):
    """The speech model cannot be used, whichever recording it is given."""


def load_whisper(directory: Path) -> Any:
    """Return the `faster_whisper.WhisperModel` in `directory`."""
    from faster_whisper import WhisperModel

    thread_count = os.process_cpu_count() or 1
    return WhisperModel(str(directory), "cpu", compute_type="int8", cpu_threads=thread_count)


class Recognizer:
    """A speech model, loaded on first use. `report_status` is told of a download or conversion."""

    def __init__(
        self, model: str = DEFAULT_MODEL, report_status: Callable[[str], None] = lambda _: None
    ) -> None:
        self.model = str(Path(model).resolve()) if is_directory(Path(model)) else model
        self._report_status = report_status

    @cached_property
    def _whisper(self) -> Any:
        if not find_spec("faster_whisper"):
            raise SpeechModelError(
                "transcription needs faster-whisper, which is not installed",
                hint="run `pip install 'lmic-edge[transcribe]'`",
            )
        try:
            directory = resolve_model_directory(self.model, self._report_status)
        except ModelError as error:
            raise SpeechModelError(str(error), hint=error.hint) from error
        try:
            return load_whisper(directory)
        except Exception as error:  # The tokenizers library raises plain `Exception`.
            raise SpeechModelError(
                f"cannot load the model in {directory}: {error}",
                hint=f"delete that directory if it is a damaged download, or {MODEL_HINT}",
            ) from error

    def load_model(self, language: str | None) -> None:
        """Load the model, and raise `SpeechModelError` unless it supports the code `language`."""
        supported_languages = self._whisper.supported_languages
        if language is not None and language not in supported_languages:
            raise SpeechModelError(
                f"the model {self.model} does not support the language {language!r}",
                hint=f"give one of these codes: {' '.join(sorted(supported_languages))}",
            )

    def recognize_speech(
        self, samples: Floats, start_seconds: float, language: str | None, detected_language: str
    ) -> tuple[str, Iterator[Segment]]:
        """Return the initial language and the segments of `samples`, which are at `SAMPLE_RATE`.

        Times are offset by `start_seconds`. Without `language`, it is detected for every 30 s of
        speech, because Whisper translates speech in any other than the given language. A non-empty
        `detected_language` from an earlier call saves one encoder pass.
        """
        is_multilingual = len(self._whisper.supported_languages) > 1
        segments, info = self._whisper.transcribe(
            samples,
            language=language or detected_language or None,
            multilingual=language is None and is_multilingual,
            **DECODING_OPTIONS,
        )
        end_seconds = start_seconds + len(samples) / SAMPLE_RATE
        return info.language, _convert_segments(segments, start_seconds, end_seconds)


def _convert_segments(
    segments: Iterable[Any], start_seconds: float, end_seconds: float
) -> Iterator[Segment]:
    """Offset faster-whisper's `segments` by `start_seconds`, and split them at long pauses."""
    for segment in segments:
        words: list[Word] = []
        for word in segment.words:
            word_end = min(start_seconds + float(word.end), end_seconds)
            word_start = max(start_seconds + float(word.start), word_end - _MAX_WORD_SECONDS)
            if words and word_start - words[-1].end_seconds > _MAX_PAUSE_SECONDS:
                yield Segment.from_words(words)
                words = []
            words.append(Word(min(word_start, word_end), word_end, word.word))
        if words:
            yield Segment.from_words(words)
