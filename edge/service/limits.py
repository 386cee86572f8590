"""The service's queue limits and timeouts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ServiceLimits:
    """The service's queue limits and timeouts."""

    # Presses are refused while this many recordings are waiting to be stored.
    max_pending_recordings: int = 16
    # A recording ends when its encoder is this far behind the microphone.
    max_unencoded_seconds: float = 60.0
    # A microphone with a noise gate is silent until someone speaks.
    silence_grace_seconds: float = 5.0
    # How often a missing microphone is opened again.
    reopen_interval_seconds: float = 1.0
    # How often the idle worker checks the disk and faulty optics.
    recheck_interval_seconds: float = 3.0
    # Twice the longest block of exposures with a camera that times out at its end.
    stall_timeout_seconds: float = 60.0
    # Half of the unit's TimeoutStopSec. After this, audio that is not yet encoded is dropped.
    shutdown_timeout_seconds: float = 30.0
