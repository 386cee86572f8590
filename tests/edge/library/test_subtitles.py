"""Exported text is never interpreted as markup or as another cue."""

from dataclasses import replace

from edge.library.contents import Segment, Word
from edge.library.subtitles import format_srt, format_text, format_vtt
from tests.support.sidecars import make_transcript

TRANSCRIPT = make_transcript("<b>a&b</b>|\r\r1 --> 2\x1b|{\\an8}").with_segments(
    [Segment.from_words([Word(3723.004, 3723.004, " été")])]
)


def test_vtt_escapes_markup():
    assert format_vtt(TRANSCRIPT) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:02.500\n&lt;b&gt;a&amp;b&lt;/b&gt; 1 --&gt; 2 {\\an8}\n\n"
        "01:02:03.004 --> 01:02:03.005\nété\n\n"
    )


def test_srt_replaces_brackets():
    first_cue, second_cue, _ = format_srt(TRANSCRIPT).split("\n\n")
    number, timing, text = first_cue.split("\n")
    assert (number, timing) == ("1", "00:00:00,000 --> 00:00:02,500")
    assert not set(text) & set("<>{}")
    assert second_cue == "2\n01:02:03,004 --> 01:02:03,005\nété"


def test_text_has_one_line_per_segment():
    assert format_text(TRANSCRIPT) == "<b>a&b</b> 1 --> 2 {\\an8}\nété\n"
    assert format_text(replace(TRANSCRIPT, text="", packed_words=b"")) == ""
