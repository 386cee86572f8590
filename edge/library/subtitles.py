"""Formats a transcript as plain text, SubRip or WebVTT."""

import html
import unicodedata
from collections.abc import Callable, Iterator

from edge.library.contents import MILLISECONDS_PER_SECOND, Transcript

# SubRip has no escape syntax, and players interpret <tags> and {\overrides}, so those brackets
# are replaced with their full-width forms.
_SRT_REPLACEMENTS = str.maketrans("<>{}", "\uff1c\uff1e\uff5b\uff5d")


def format_text(transcript: Transcript) -> str:
    return "".join(f"{text}\n" for _, _, text in _iter_cues(transcript))


def format_srt(transcript: Transcript) -> str:
    return "".join(
        f"{number}\n{_format_timing(start_ms, end_ms, ',')}\n"
        f"{text.translate(_SRT_REPLACEMENTS)}\n\n"
        for number, (start_ms, end_ms, text) in enumerate(_iter_cues(transcript), 1)
    )


def format_vtt(transcript: Transcript) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_format_timing(start_ms, end_ms, '.')}\n{html.escape(text, quote=False)}\n\n"
        for start_ms, end_ms, text in _iter_cues(transcript)
    )


FORMATTER_BY_SUFFIX: dict[str, Callable[[Transcript], str]] = {
    ".txt": format_text,
    ".srt": format_srt,
    ".vtt": format_vtt,
}


def _iter_cues(transcript: Transcript) -> Iterator[tuple[int, int, str]]:
    """Yield each segment's times in milliseconds, and its text without control characters."""
    for segment in transcript.segments:
        characters = (
            " " if unicodedata.category(character) == "Cc" else character
            for character in segment.text
        )
        if text := " ".join("".join(characters).split()):
            start_ms = round(segment.start_seconds * MILLISECONDS_PER_SECOND)
            # WebVTT requires a positive duration.
            end_ms = max(round(segment.end_seconds * MILLISECONDS_PER_SECOND), start_ms + 1)
            yield start_ms, end_ms, text


def _format_timing(start_ms: int, end_ms: int, decimal_marker: str) -> str:
    def format_timestamp(total_ms: int) -> str:
        seconds, milliseconds = divmod(total_ms, MILLISECONDS_PER_SECOND)
        clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        return f"{clock}{decimal_marker}{milliseconds:03}"

    return f"{format_timestamp(start_ms)} --> {format_timestamp(end_ms)}"
