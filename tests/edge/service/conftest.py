from tests.support.board import state_key_path
from tests.support.pins import pins
from tests.support.pulseaudio import pulseaudio
from tests.support.service import service
from tests.support.systemd import systemd
from tests.support.xvfb import xvfb

__all__ = ["pins", "pulseaudio", "service", "state_key_path", "systemd", "xvfb"]
