"""The plaintext of a sidecar: a title, notes and a transcript. See docs/format-sidecar.md."""

import json
import struct
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from edge.errors import InputError

MAX_TITLE_LENGTH = 500
MAX_NOTES_LENGTH = 100_000
MILLISECONDS_PER_SECOND = 1000
SEGMENT_TERMINATOR = "\n"

_WORD_FIELDS = ("start_ms", "end_ms", "offset")
_WORD_DTYPE = np.dtype([(name, ">u4") for name in _WORD_FIELDS])
# The sizes in bytes of the metadata, the transcript's text and its word table.
_SIZES_STRUCT = struct.Struct(">III")
_MAX_UINT32 = 2**32 - 1


class Word(NamedTuple):
    """A recognized word. `text` includes its leading space, if it has one."""

    start_seconds: float
    end_seconds: float
    text: str


class Segment(NamedTuple):
    """A run of words, usually a sentence. `text` is the concatenation of their texts."""

    start_seconds: float
    end_seconds: float
    text: str
    words: tuple[Word, ...]

    @classmethod
    def from_words(cls, words: Iterable[Word]) -> Self:
        words = tuple(words)
        text = "".join(word.text for word in words)
        return cls(words[0].start_seconds, words[-1].end_seconds, text, words)


@dataclass(frozen=True)
class Transcript:
    """The speech in the first `transcribed_seconds` of a recording.

    It keeps the stored representation, so a search creates no object per word. In `text`, a
    newline terminates each segment. `language` is empty until speech is found.
    """

    model: str
    language: str = ""
    transcribed_seconds: float = 0.0
    is_complete: bool = False
    text: str = ""
    packed_words: bytes = b""

    @classmethod
    def from_segments(
        cls,
        model: str,
        language: str,
        segments: Iterable[Segment],
        transcribed_seconds: float,
        is_complete: bool,
    ) -> "Transcript":
        transcribed_ms = round(transcribed_seconds * MILLISECONDS_PER_SECOND)
        empty = cls(model, language, transcribed_ms / MILLISECONDS_PER_SECOND, is_complete)
        return empty.with_segments(segments)

    def with_segments(self, segments: Iterable[Segment]) -> "Transcript":
        """Return a copy with `segments` appended. Start times are clamped to be non-decreasing."""
        offset, word_texts, rows = len(self.text), [], []
        start_ms = int(self.word_table["start_ms"][-1]) if self.packed_words else 0
        for segment in segments:
            for index, word in enumerate(segment.words, 1):
                text = unicodedata.normalize("NFC", word.text).replace(SEGMENT_TERMINATOR, " ")
                text += SEGMENT_TERMINATOR if index == len(segment.words) else ""
                if text:
                    start_ms = max(start_ms, round(word.start_seconds * MILLISECONDS_PER_SECOND))
                    end_ms = max(start_ms, round(word.end_seconds * MILLISECONDS_PER_SECOND))
                    rows.append((start_ms, end_ms, offset))
                    word_texts.append(text)
                    offset += len(text)
        return Transcript(
            self.model,
            self.language,
            self.transcribed_seconds,
            self.is_complete,
            self.text + "".join(word_texts),
            self.packed_words + np.array(rows, _WORD_DTYPE).tobytes(),
        )

    @property
    def word_table(self) -> NDArray[np.void]:
        """One row per word: `start_ms`, `end_ms`, and its `offset` in `text` in code points."""
        return np.frombuffer(self.packed_words, _WORD_DTYPE)

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        segments, words = [], []
        rows = [*self.word_table.tolist(), (0, 0, len(self.text))]
        for (start_ms, end_ms, offset), (_, _, end_offset) in pairwise(rows):
            text = self.text[offset:end_offset]
            words.append(
                Word(
                    start_ms / MILLISECONDS_PER_SECOND,
                    end_ms / MILLISECONDS_PER_SECOND,
                    text.removesuffix(SEGMENT_TERMINATOR),
                )
            )
            if text.endswith(SEGMENT_TERMINATOR):
                segments.append(Segment.from_words(words))
                words = []
        return tuple(segments)


@dataclass(frozen=True)
class SidecarContents:
    """The decrypted title, notes and transcript of one recording."""

    title: str = ""
    notes: str = ""
    transcript: Transcript | None = None

    def check_limits(self) -> None:
        """Raise `InputError` if the title or the notes are too long."""
        for name, text, max_length in (
            ("title", self.title, MAX_TITLE_LENGTH),
            ("notes", self.notes, MAX_NOTES_LENGTH),
        ):
            if len(text) > max_length:
                raise InputError(
                    f"the length of the {name} is {len(text):,} characters, "
                    f"and the limit is {max_length:,}",
                    hint="shorten the text",
                )

    def to_bytes(self) -> bytes:
        metadata: dict[str, Any] = {"title": self.title, "notes": self.notes, "transcript": None}
        text, packed_words = b"", b""
        if transcript := self.transcript:
            metadata["transcript"] = {
                "model": transcript.model,
                "language": transcript.language,
                "transcribed_ms": round(transcript.transcribed_seconds * MILLISECONDS_PER_SECOND),
                "complete": transcript.is_complete,
            }
            text, packed_words = transcript.text.encode(), transcript.packed_words
        sections = json.dumps(metadata).encode(), text, packed_words
        return _SIZES_STRUCT.pack(*map(len, sections)) + b"".join(sections)

    @classmethod
    def from_bytes(cls, plaintext: bytes) -> Self:
        """Parse `plaintext`, ignoring its padding. Raise `ValueError` if it is malformed."""
        sections, offset = [], _SIZES_STRUCT.size
        for size in _SIZES_STRUCT.unpack_from(plaintext):
            sections.append(plaintext[offset : offset + size])
            offset += size
        if offset > len(plaintext):
            raise ValueError(f"its sections need {offset} bytes, but it has {len(plaintext)}")
        try:
            metadata = json.loads(sections[0].decode())
        except RecursionError as error:
            raise ValueError("its metadata is nested too deeply") from error
        match metadata:
            case {"title": str(title), "notes": str(notes), "transcript": description}:
                return cls(title, notes, _parse_transcript(description, *sections[1:]))
        raise ValueError("its metadata lacks a valid title, notes or transcript field")


def _parse_transcript(description: object, text: bytes, packed_words: bytes) -> Transcript | None:
    match description:
        case None if not (text or packed_words):
            return None
        case {
            "model": str(model),
            "language": str(language),
            "transcribed_ms": int(transcribed_ms),
            "complete": bool(is_complete),
        } if type(transcribed_ms) is int and 0 <= transcribed_ms <= _MAX_UINT32:
            seconds = transcribed_ms / MILLISECONDS_PER_SECOND
            transcript = Transcript(
                model, language, seconds, is_complete, text.decode(), packed_words
            )
            if (text or packed_words) and not _is_word_table_valid(transcript):
                raise ValueError("its word table does not match its text")
            return transcript
    raise ValueError("its transcript field is invalid")


def _is_word_table_valid(transcript: Transcript) -> bool:
    table = transcript.word_table
    # Comparing contiguous columns in native byte order is several times faster.
    starts, ends, offsets = (table[name].astype(np.uint32) for name in _WORD_FIELDS)
    return bool(
        len(table)
        and transcript.text.endswith(SEGMENT_TERMINATOR)
        and offsets[0] == 0
        and offsets[-1] < len(transcript.text)
        and (offsets[:-1] < offsets[1:]).all()
        and (starts[:-1] <= starts[1:]).all()
        and (starts <= ends).all()
    )
