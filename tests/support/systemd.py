"""The `systemd` fixture: a private socket that receives a service's notifications."""

import socket
import tempfile
import threading

import pytest

from tests.support.playback import wait_until


class FakeSystemd:
    def __init__(self):
        self.messages = []

    @property
    def statuses(self):
        return [m.removeprefix("STATUS=") for m in self.messages if m.startswith("STATUS=")]

    def wait_for_status(self, prefix):
        """Wait until the latest status starts with `prefix`, and return it."""
        return wait_until(lambda: "".join(s for s in self.statuses[-1:] if s.startswith(prefix)))

    def receive_messages(self, notify_socket):
        while message := notify_socket.recv(4096):
            self.messages.append(message.decode())


@pytest.fixture
def systemd(monkeypatch):
    with (
        tempfile.TemporaryDirectory() as directory,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket,
    ):
        notify_socket.bind(f"{directory}/notify")
        monkeypatch.setenv("NOTIFY_SOCKET", f"{directory}/notify")
        monkeypatch.setenv("WATCHDOG_USEC", "200000")
        fake_systemd = FakeSystemd()
        thread = threading.Thread(
            target=fake_systemd.receive_messages, args=(notify_socket,), daemon=True
        )
        thread.start()
        yield fake_systemd
        notify_socket.sendto(b"", f"{directory}/notify")
        thread.join()
