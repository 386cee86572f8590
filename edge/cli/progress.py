"""Progress bars."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

from edge.cli.common import escape_control_characters
from edge.playback.time_format import format_duration

if TYPE_CHECKING:
    from tqdm import tqdm

# tqdm's default lock is a multiprocessing lock, which starts a resource tracker process.
_TQDM_LOCK = threading.RLock()


def create_progress_bar(
    description: str, total: float | Callable[[], float] | None, unit: str, is_hidden: bool = False
) -> "tqdm[NoReturn]":
    """Return a progress bar that is shown only on a terminal, and only for the main thread.

    With a `total` it shows the remaining time. A callable `total` is evaluated only if the bar is
    shown.
    """
    from tqdm import tqdm

    tqdm.set_lock(_TQDM_LOCK)
    is_hidden |= threading.current_thread() is not threading.main_thread()
    if callable(total):
        total = total() if sys.stderr.isatty() and not is_hidden else None
    bar_format = "{desc} {n:.0f} {unit} [{elapsed}]"
    if total:
        bar_format = "{desc} {bar} {n:.0f}/{total:.0f} {unit} [{elapsed}, {remaining} left]"
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        leave=False,
        disable=is_hidden or None,
        bar_format=bar_format,
    )


def set_progress(bar: "tqdm[NoReturn]", completed: float) -> None:
    """Set the position of `bar`, extending its estimated total if `completed` exceeds it."""
    if bar.total:
        bar.total = max(bar.total, completed + 1e-6)
    bar.update(completed - bar.n)


@contextmanager
def show_playback_position(
    name: str, start_seconds: float, end_seconds: float
) -> Iterator[Callable[[float], None]]:
    """Show the playback position. Yield a function that takes the seconds just played."""
    with create_progress_bar(escape_control_characters(name), None, "s") as bar:
        bar.bar_format, position_seconds = "{desc}{postfix}", start_seconds

        def advance_position(seconds: float) -> None:
            nonlocal position_seconds
            bar.set_postfix_str(
                f"{format_duration(min(position_seconds, end_seconds))} "
                f"of {format_duration(end_seconds)}"
            )
            position_seconds += seconds

        advance_position(0)
        yield advance_position
