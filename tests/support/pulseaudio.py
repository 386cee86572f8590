"""The `pulseaudio` fixture: a private sound server that loops its output back to its input.

PortAudio lists it as the device "pulse", in this process and in child processes.
"""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest


class PulseAudioServer:
    def __init__(self, directory):
        self.socket = Path(directory, "native")
        self._directory = directory

    def start(self):
        modules = [
            f"module-native-protocol-unix auth-anonymous=1 socket={self.socket}",
            # Without norewinds the sink runs two seconds ahead until a client asks otherwise.
            "module-null-sink sink_name=room rate=48000 norewinds=1",
        ]
        command = ["pulseaudio", "-n", "--exit-idle-time=-1", "--use-pid-file=no", "--disable-shm"]
        command += ["--realtime=no", "--high-priority=no", *(f"--load={m}" for m in modules)]
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": self._directory,
            "TMPDIR": self._directory,
        }
        self.process = subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
        deadline = time.monotonic() + 10
        while subprocess.run(
            ["pactl", "set-default-source", "room.monitor"], capture_output=True
        ).returncode:
            assert time.monotonic() < deadline, "PulseAudio did not start"
            time.sleep(0.02)

    def stop(self):
        """Kill the server, which simulates unplugging the microphone."""
        self.process.kill()
        self.process.wait()
        self.socket.unlink(missing_ok=True)

    def play_file(self, path):
        """Start playing an audio file into the loopback sink, and return the player's process."""
        return subprocess.Popen(["paplay", "--device=room", "--latency-msec=300", path])


@contextmanager
def raise_priority():
    """Keep other tests from delaying this one and its child processes, if the user may do so."""
    priority = os.getpriority(os.PRIO_PROCESS, 0)
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, -15)
    try:
        yield
    finally:
        os.setpriority(os.PRIO_PROCESS, 0, priority)


@pytest.fixture
def pulseaudio(monkeypatch):
    # A socket's path is limited to about 100 bytes, which pytest's directories can exceed.
    with raise_priority(), tempfile.TemporaryDirectory() as directory:
        server = PulseAudioServer(directory)
        monkeypatch.setenv("PULSE_SERVER", f"unix:{server.socket}")
        monkeypatch.setenv("PULSE_COOKIE", f"{directory}/cookie")
        try:
            server.start()
            yield server
        finally:
            server.stop()
