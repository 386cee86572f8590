"""Opens the optical devices of a Raspberry Pi together."""

from collections.abc import Iterator
from contextlib import contextmanager

from edge.config import Config
from edge.rig.clock import MonotonicClock
from edge.rig.pi.camera import open_camera
from edge.rig.pi.mask import open_mask
from edge.rig.pi.screen import open_screen
from edge.rig.protocols import Rig


@contextmanager
def open_pi_rig(config: Config) -> Iterator[Rig]:
    """Open the camera, mask and screen. Raise `HardwareError` if one is unavailable."""
    with (
        open_camera(config.camera) as camera,
        open_mask(config.mask) as mask,
        open_screen(config.screen) as screen,
    ):
        yield Rig(MonotonicClock(), screen, mask, camera, simulated=False)
