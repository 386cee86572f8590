"""The monotonic clock, which the kernel also uses to timestamp camera frames."""

import time


class MonotonicClock:
    def now(self) -> float:
        return time.monotonic()

    def sleep_until(self, moment: float) -> None:
        time.sleep(max(0.0, moment - time.monotonic()))
