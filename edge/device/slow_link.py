"""The warning for an optical link that is slower than real time."""

SLOW_LINK_HINT = "brighten the screen, shield the camera from other light, and calibrate again"


def format_slow_link_warning(times_real_time: float) -> str:
    return (
        f"the link is slower than real time: each minute of sound takes {1 / times_real_time:.1f} "
        "minutes to store, and a power cut loses what is still waiting; past nine minutes of "
        "backlog, sound is stored as rescue records, which play but are not attested"
    )
