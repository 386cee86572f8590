"""Checks whether the wall clock is synchronized. A Pi 4 has no battery-backed clock."""

import ctypes
import sys

_TIME_ERROR = 5
# This exceeds `struct timex` on every architecture. A zeroed struct queries without adjusting.
_TIMEX_BYTES = 512


def is_clock_synchronized() -> bool:
    """Return the kernel's NTP status from adjtimex(2), or False on other systems than Linux."""
    if sys.platform != "linux":
        return False
    status = ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(_TIMEX_BYTES))
    return status not in (-1, _TIME_ERROR)
