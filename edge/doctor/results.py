"""Collects the results of checks, so that no failure stops the next check."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from edge.errors import LmicError

# Only "failed" keeps the device from recording.
CheckVerdict = Literal["ok", "warning", "failed", "skipped"]
REINSTALL_HINT = "install lmic-edge again; on a Pi, with `sudo make install`"


@dataclass(frozen=True)
class CheckResult:
    part: str
    verdict: CheckVerdict
    detail: str
    fix: str = ""


class CheckWarning(LmicError):
    """A problem that does not prevent recording."""


class ResultCollector:
    """Collects check results, and passes each to `on_result` as it arrives."""

    def __init__(self, on_result: Callable[[CheckResult], object]) -> None:
        self.results: list[CheckResult] = []
        self._on_result = on_result

    def add_result(self, result: CheckResult) -> None:
        self.results.append(result)
        self._on_result(result)

    def run_check(self, part: str, check: Callable[[], str], is_required: bool = True) -> bool:
        """Run `check`, which returns a description or raises. Return whether it passed."""
        with self.capture_failure(part, is_required):
            self.add_result(CheckResult(part, "ok", check()))
            return True
        return False

    def skip_check(self, part: str, prerequisite: str) -> None:
        self.add_result(CheckResult(part, "skipped", f"needs {prerequisite}"))

    @contextmanager
    def capture_failure(self, part: str, is_required: bool = True) -> Iterator[None]:
        """Record an exception as the result for `part`: a failure if required, else a warning."""
        try:
            yield
        except Exception as error:
            is_failure = is_required and not isinstance(error, CheckWarning)
            if isinstance(error, LmicError):
                detail, fix = str(error), error.hint
            else:
                detail, fix = f"{type(error).__name__}: {error}", REINSTALL_HINT
            self.add_result(CheckResult(part, "failed" if is_failure else "warning", detail, fix))
