from tests.support.camera import camera_board
from tests.support.pins import pins
from tests.support.pulseaudio import pulseaudio
from tests.support.xvfb import xvfb

__all__ = ["camera_board", "pins", "pulseaudio", "xvfb"]
