"""Tests of the parsing and formatting of durations."""

import numpy as np
import pytest

from edge.playback.time_format import format_duration, parse_time


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), (".5", 0.5), ("1:30", 90), ("90:00", 5400), ("1:02:03.5", 3723.5), ("0", 0)],
)
def test_valid_time_is_parsed(text, seconds):
    assert parse_time(text) == seconds


@pytest.mark.parametrize("text", ["", "-1", "nan", "1:5", "1:60", "1:300", "1:60:00", "1:2:03:04"])
def test_invalid_time_returns_none(text):
    assert parse_time(text) is None


def test_formatted_duration_round_trips():
    for seconds in np.random.default_rng(0).integers(0, 30000, 300).tolist():
        assert parse_time(format_duration(seconds)) == seconds
