"""Synchronizes screen flips with the exposures of a free-running camera, on any rig."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from calibration.signals.exposure import CapturedFrame, Timing
from calibration.signals.patterns import Picture
from edge.errors import HardwareError
from edge.rig.protocols import MIN_BLANKING_SECONDS, Frame, Rig

# The margin for timestamp error and wake-up latency, on each side of an exposure.
_GUARD_SECONDS = 0.001
_MAX_ATTEMPTS = 5
_EXPOSURE_RELATIVE_TOLERANCE = 0.05


class ExposureScheduler:
    """Times each screen flip so that one exposure sees exactly one picture."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._timing: Timing | None = None
        self._frame_seconds = 0.0
        self._last_timestamp: float | None = None
        # The picture that was displayed in advance, and its flip time.
        self._preloaded: tuple[Picture, float] | None = None

    @property
    def overhead_seconds(self) -> float:
        """The time per cycle that is spent neither exposing nor settling."""
        return self._rig.camera.readout_seconds + self._rig.screen.flip_seconds + 2 * _GUARD_SECONDS

    def capture_frames(
        self, pictures: Sequence[Picture], timing: Timing, next_picture: Picture | None = None
    ) -> Iterator[CapturedFrame]:
        """Yield one frame per picture, whose timestamps show exposure to that picture only.

        The next picture is displayed before a frame is fetched, so the caller's processing overlaps
        the next exposure. Passing the next call's first picture as `next_picture` saves one cycle.
        The caller may make another call between two frames, as a pose search does.
        Raise `HardwareError` after `_MAX_ATTEMPTS` invalid frames for one picture.
        """
        screen = self._rig.screen
        hold_seconds = self._rig.camera.readout_seconds - timing.overlap_seconds
        for index, picture in enumerate(pictures):
            if timing != self._timing:
                self._start_stream(timing)
            period = self._frame_seconds
            preloaded, self._preloaded = self._preloaded, None
            next_shown_at = (
                preloaded[1] if preloaded and _is_same_picture(preloaded[0], picture) else None
            )
            following_picture = pictures[index + 1] if index + 1 < len(pictures) else next_picture
            for _ in range(_MAX_ATTEMPTS):
                shown_at = screen.show(picture) if next_shown_at is None else next_shown_at
                settled_at = shown_at + timing.settle_seconds
                hidden_at, next_shown_at = math.inf, None
                if following_picture is not None and self._last_timestamp is not None:
                    earliest_readout = settled_at + timing.exposure_seconds
                    period_count = max(
                        1, math.ceil((earliest_readout - self._last_timestamp) / period)
                    )
                    readout_time = self._last_timestamp + period_count * period
                    self._rig.clock.sleep_until(readout_time + hold_seconds + _GUARD_SECONDS)
                    hidden_at = self._rig.clock.now()
                    next_shown_at = screen.show(following_picture)
                frame = self._fetch_frame(settled_at)
                exposure_start = frame.timestamp - frame.exposure_seconds
                exposure_end = frame.timestamp + hold_seconds
                is_exposure_correct = math.isclose(
                    frame.exposure_seconds,
                    timing.exposure_seconds,
                    rel_tol=_EXPOSURE_RELATIVE_TOLERANCE,
                )
                if (
                    exposure_start >= settled_at - 1e-9
                    and exposure_end <= hidden_at
                    and is_exposure_correct
                ):
                    self._last_timestamp = frame.timestamp
                    if following_picture is not None and next_shown_at is not None:
                        self._preloaded = following_picture, next_shown_at
                    yield CapturedFrame(frame.image, frame.clipped_share, exposure_start - shown_at)
                    break
                # The predicted readout time was wrong. Display the picture again, and hold it until
                # a frame arrives.
                self._last_timestamp = next_shown_at = None
            else:
                self._timing = None
                raise HardwareError(
                    "the camera keeps delivering stale or wrongly exposed frames",
                    hint="close other programs that use the camera, then run `lmic-edge doctor`",
                )

    def _start_stream(self, timing: Timing) -> None:
        # A long overlap can make the cycle shorter than the exposure.
        requested_seconds = max(
            timing.get_cycle_seconds(self.overhead_seconds),
            timing.exposure_seconds + MIN_BLANKING_SECONDS,
        )
        actual_seconds = self._rig.camera.start(timing.exposure_seconds, requested_seconds)
        self._frame_seconds = actual_seconds or requested_seconds
        self._timing, self._last_timestamp = timing, None

    def _fetch_frame(self, exposed_after: float) -> Frame:
        try:
            return self._rig.camera.next_frame(exposed_after)
        except HardwareError:
            self._timing = None  # The next use restarts the stream.
            raise


def _is_same_picture(first: Picture, second: Picture) -> bool:
    return first.grid == second.grid and np.array_equal(first.levels, second.levels)
