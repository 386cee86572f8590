"""Folding, word boundaries and times of phrase search."""

import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.errors import InputError
from edge.library.contents import SidecarContents
from edge.library.search import MAX_QUERY_LENGTH, SearchQuery
from tests.support.sidecars import make_transcript


def find_matched_texts(query, text):
    matches = SearchQuery(query).find_matches(SidecarContents(notes=text))
    return [match.text[match.match_start : match.match_end] for match in matches]


@pytest.mark.parametrize(
    ("query", "text", "expected"),
    [
        ("CAFE", "Un café, deux Cafés", ["café", "Café"]),
        ("café", unicodedata.normalize("NFD", "le café noir"), ["café"]),
        ("dont", "I don\u2019t know", ["don\u2019t"]),
        ("well known", "a well-known fact", ["well-known"]),
        ("yes, no!", "Yes… no", ["Yes… no"]),
        ("1000", "paid 1,000 euros", ["1,000"]),
        ("ete", "l'été", ["été"]),
        ("strasse 5", "Große Straße 5", ["Straße 5"]),
        ("lodz soren", "Łódź, Søren", ["Łódź, Søren"]),
        ("istanbul", "İSTANBUL", ["İSTANBUL"]),
        ("ΟΔΟΣ", "οδός", ["οδός"]),
        ("كتاب", "الكِتَاب", ["كِتَاب"]),
        ("交易 几乎", "甚至出现交易几乎停滞", ["交易几乎"]),
        ("出现交易", "甚至 出现。交易", ["出现。交易"]),
        ("iphone", "新しいiPhoneです", ["iPhone"]),
        ("ｶﾞｽ", "都市ガスとカス", ["ガス"]),
        ("서울", "나는 서울에 산다", ["서울"]),
        ("ภาษา", "พูดภาษาไทย", ["ภาษา"]),
        ("art", "a party", []),
        ("here", "he read", []),
        ("the rapist", "therapist", []),
        ("काम", "कम", []),
        ("a.*b", "a to b", []),
    ],
)
def test_query_matches_expected_text(query, text, expected):
    assert find_matched_texts(query, text) == expected


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.text(), st.text("aéßﬁŒ語が한", min_size=1, max_size=8), st.text())
@pytest.mark.slow
def test_word_is_found_in_any_context(before, word, after):
    assert word in find_matched_texts(word, f"{before} 0 {word} 0 {after}")


def test_phrase_across_segments_has_word_times():
    contents = SidecarContents(
        "Before the vote",
        "",
        make_transcript("Größe, he left before.", "The vote failed.", "甚至|出现", "交易|几乎"),
    )
    title_match, match = SearchQuery("before the vote").find_matches(contents)
    assert title_match[:3] == ("title", None, None)
    assert match[:4] == ("transcript", 3, 11.5, "Größe, he left before. The vote failed.")
    assert SearchQuery("现交").find_matches(contents)[0][1:3] == (21, 30.5)


@pytest.mark.parametrize("query", ["", " ?! ", "\udc80", "a" * (MAX_QUERY_LENGTH + 1)], ids=len)
def test_invalid_query_is_refused(query):
    with pytest.raises(InputError, match="the query"):
        SearchQuery(query)
