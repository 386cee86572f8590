"""Parsing and formatting of durations and timestamps."""

import re
from datetime import datetime

# The lookaheads limit a field that follows a colon to 59, and require two digits for its seconds.
_TIME_PATTERN = re.compile(r"(?:(?:(\d+):(?=[0-5]?\d:))?(\d+):(?=[0-5]\d(?!\d)))?(\d+\.?\d*|\.\d+)")


def parse_time(text: str) -> float | None:
    """Convert seconds or [h:]mm:ss, with an optional fraction, to seconds; None if invalid."""
    if not (match := _TIME_PATTERN.fullmatch(text.strip())):
        return None
    hours, minutes, seconds = (float(part or 0) for part in match.groups())
    return 3600 * hours + 60 * minutes + seconds


def format_duration(seconds: float) -> str:
    """Format `seconds` as [h:]mm:ss, rounded to a whole second."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def parse_local_time(timestamp: str) -> datetime | None:
    """Convert an untrusted ISO 8601 `timestamp` to local time, or return None if it is invalid."""
    try:
        return datetime.fromisoformat(timestamp).astimezone()
    except (ValueError, OverflowError, OSError):
        return None
