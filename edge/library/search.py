"""Finds a phrase in titles, notes and transcripts, ignoring case, accents and punctuation."""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.errors import InputError
from edge.library.contents import MILLISECONDS_PER_SECOND, SidecarContents, Transcript

MAX_QUERY_LENGTH = 1000
# A match's context extends this many characters to each side, at most to the ends of its lines.
_CONTEXT_LENGTH = 120

# Combining accents, Hebrew and Arabic vowel points, the Arabic elongation mark, modifier
# apostrophes and variation selectors. Other marks, such as Indic vowel signs, distinguish words.
_ACCENT_PATTERN = re.compile(
    "[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u065f\u0670"
    "\u02bb\u02bc\ufe00-\ufe0f]"
)
# Letters for which Unicode defines no decomposition.
_BASE_LETTERS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe"}
)
# Scripts in which spaces do not reliably delimit words: Hebrew and Arabic (which attach
# prefixes), Thai, Lao, Tibetan, Myanmar, Khmer, Chinese, Japanese and Korean.
_UNSPACED_SCRIPT_PATTERN = re.compile(
    "[\u05d0-\u06ff\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7af\U00020000-\U0003ffff]"
)

# Maps a code point to its folded code point, or to one of these markers. It is filled on demand.
_IGNORED, _MULTIPLE_LETTERS, _NOT_COMPUTED = 0, 0x110000, 0x110001
_FOLDING_TABLE = np.full(0x110000, _NOT_COMPUTED, "<u4")

_Field = Literal["title", "notes", "transcript"]
_Separator = Literal["none", "punctuation", "space"]


class Match(NamedTuple):
    """An occurrence of a query, which is `text[match_start:match_end]`.

    The times are those of the matching words, and are None for a title or notes.
    """

    field: _Field
    start_seconds: float | None
    end_seconds: float | None
    text: str
    match_start: int
    match_end: int


class _FoldedText:
    """The `letters` of `text` after folding, with the offset in `text` of each."""

    def __init__(self, text: str) -> None:
        self.text = text
        code_points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        # Every index is in range, and this mode is faster than the one that checks them.
        folded = _FOLDING_TABLE.take(code_points, mode="clip")
        if (maximum := folded.max(initial=0)) == _NOT_COMPUTED:
            for code_point in set(code_points[folded == _NOT_COMPUTED].tolist()):
                letters = _fold_character(chr(code_point))
                _FOLDING_TABLE[code_point] = (
                    _MULTIPLE_LETTERS if len(letters) > 1 else ord(letters or chr(_IGNORED))
                )
            folded = _FOLDING_TABLE.take(code_points)
        self.offsets: NDArray[np.intp] = np.flatnonzero(folded != _IGNORED)
        folded = folded.take(self.offsets, mode="clip")
        if maximum >= _MULTIPLE_LETTERS:
            indices = np.flatnonzero(folded == _MULTIPLE_LETTERS)
            expansions = [_fold_character(text[offset]) for offset in self.offsets[indices]]
            letter_counts = np.ones(len(folded), np.intp)
            letter_counts[indices] = list(map(len, expansions))
            self.offsets, folded = self.offsets.repeat(letter_counts), folded.repeat(letter_counts)
            folded[folded == _MULTIPLE_LETTERS] = list(map(ord, "".join(expansions)))
        self.letters = str(folded.data, "utf-32-le")

    def get_separators(self, start_index: int, end_index: int) -> list[_Separator]:
        """Return what separates each adjacent pair in `letters[start_index:end_index]`."""
        return [
            _classify_separator(self.text[left + 1 : right]) if right - left > 1 else "none"
            for left, right in pairwise(self.offsets[start_index:end_index].tolist())
        ]

    def is_in_unspaced_script(self, index: int) -> bool:
        """Return whether letter `index` or its predecessor is of a script without spaces."""
        return bool(_UNSPACED_SCRIPT_PATTERN.search(self.letters, index - 1, index + 1))

    def is_word_start(self, index: int) -> bool:
        return (
            index == 0
            or self.get_separators(index - 1, index + 1) != ["none"]
            or self.is_in_unspaced_script(index)
        )


def _classify_separator(skipped: str) -> _Separator:
    """Return the type of `skipped`, the ignored characters between two letters."""
    if " " in skipped or any(map(str.isspace, skipped)):
        return "space"
    return "punctuation" if _ACCENT_PATTERN.sub("", skipped) else "none"


@cache
def _fold_character(character: str) -> str:
    """Return the letters that represent `character` in a search, or "" if it is ignored."""
    if unicodedata.category(character)[0] not in "LMN":
        return ""
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    base = _ACCENT_PATTERN.sub("", decomposed).translate(_BASE_LETTERS)
    letters = unicodedata.normalize("NFC", base)
    return "".join(letter for letter in letters if unicodedata.category(letter)[0] in "LMN")


class SearchQuery:
    """A phrase. It matches from the start of a word, and may end inside one.

    Punctuation matches a space, other punctuation or nothing. In scripts without spaces, a match
    may start anywhere, and spaces are ignored.
    """

    def __init__(self, text: str) -> None:
        if len(text) > MAX_QUERY_LENGTH:
            raise InputError(
                f"the query has {len(text):,} characters, and the limit is {MAX_QUERY_LENGTH:,}",
                hint="search for a shorter phrase",
            )
        self._folded = _FoldedText(unicodedata.normalize("NFKC", text))
        if not self._folded.letters:
            raise InputError(
                f"the query {text!r} has no letter or digit", hint="search for a word or a phrase"
            )
        self._separators = self._folded.get_separators(0, len(self._folded.letters))

    def find_matches(self, contents: SidecarContents) -> list[Match]:
        """Return the matches in the title, then in the notes, then in the transcript."""
        matches = []
        texts: dict[_Field, str] = {"title": contents.title, "notes": contents.notes}
        for field, stored_text in texts.items():
            text = unicodedata.normalize("NFC", stored_text)
            for start, end in self._iter_spans(text):
                matches.append(Match(field, None, None, *_get_context(text, start, end)))
        if contents.transcript:
            matches += self._find_transcript_matches(contents.transcript)
        return matches

    def _find_transcript_matches(self, transcript: Transcript) -> list[Match]:
        if not (spans := list(self._iter_spans(transcript.text))):
            return []
        table = transcript.word_table
        # The indices of the words that hold each span's first and last character.
        indices = np.searchsorted(table["offset"], np.array(spans) - (0, 1), "right") - 1
        start_times = (table["start_ms"][indices[:, 0]] / MILLISECONDS_PER_SECOND).tolist()
        end_times = (table["end_ms"][indices[:, 1]] / MILLISECONDS_PER_SECOND).tolist()
        return [
            Match("transcript", start_seconds, end_seconds, *_get_context(transcript.text, *span))
            for span, start_seconds, end_seconds in zip(spans, start_times, end_times, strict=True)
        ]

    def _iter_spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield the start and end offsets in `text` of each non-overlapping match."""
        folded, letters, index = _FoldedText(text), self._folded.letters, 0
        while (index := folded.letters.find(letters, index)) >= 0:
            end_index = index + len(letters)
            if folded.is_word_start(index) and self._has_compatible_separators(folded, index):
                yield int(folded.offsets[index]), int(folded.offsets[end_index - 1]) + 1
                index = end_index
            else:
                index += 1

    def _has_compatible_separators(self, folded: _FoldedText, start_index: int) -> bool:
        separators = folded.get_separators(start_index, start_index + len(self._folded.letters))
        return separators == self._separators or all(
            set(pair) != {"none", "space"} or self._folded.is_in_unspaced_script(index)
            for index, pair in enumerate(zip(separators, self._separators, strict=True), 1)
        )


def _get_context(text: str, start: int, end: int) -> tuple[str, int, int]:
    """Return the text around `text[start:end]` as one line, and that span's offsets in it."""
    before = text[max(start - _CONTEXT_LENGTH, 0) : start].rpartition("\n")[2].lstrip()
    after = text[end : end + _CONTEXT_LENGTH].partition("\n")[0].rstrip()
    matched = " ".join(text[start:end].split())
    return before + matched + after, len(before), len(before) + len(matched)
