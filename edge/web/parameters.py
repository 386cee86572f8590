"""Reads and validates the parameters of the current request."""

import math

from flask import request

from edge.errors import InputError
from edge.playback.result import Span


def get_text_field(name: str) -> str:
    """Return the string `name` of the JSON body. Text never goes in a URL, which may be logged."""
    body = request.get_json()
    value = body.get(name) if isinstance(body, dict) else None
    if not isinstance(value, str):
        raise InputError(f"the request has no string field {name!r}", hint="reload the page")
    # JSON can carry a lone surrogate, which UTF-8 cannot.
    return value.encode(errors="replace").decode()


def get_span(max_seconds: float) -> Span:
    """Return the `start` and `end` query parameters, in seconds."""
    start, end = (request.args.get(name, math.nan, float) for name in ("start", "end"))
    if not 0 <= start < end <= start + max_seconds or math.isinf(end):
        raise InputError(
            f"the span from {start:g} s to {end:g} s is empty or longer than {max_seconds:,} s",
            hint="select a shorter span, with its end after its start",
        )
    return start, end
