"""Helpers that run `lmic-edge ui`, send it requests, and start Chromium."""

import http.client
import json
import os
import shutil
import subprocess
from contextlib import closing, contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

from playwright.sync_api import sync_playwright

from tests.support.device import CLI_COMMAND, PASSPHRASE
from tests.support.playback import wait_until

# Playwright adds --no-sandbox. The resolver rule fails every host but the loopback address.
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class LibraryServer:
    def __init__(self, process):
        self.process, self.url = process, process.stdout.readline().strip()
        assert self.url, process.stderr.read()
        parts = urlsplit(self.url)
        self.port, self.token = parts.port, parts.path.strip("/")
        self.origin = f"http://127.0.0.1:{self.port}"

    def send_request(self, method, path, body=None, headers=None):
        """Send one request. A relative `path` gets the token. A header of None is omitted."""
        headers = {"Origin": self.origin} | (headers or {})
        if isinstance(body, dict):
            body, headers = json.dumps(body), {"Content-Type": "application/json"} | headers
        target = path if path.startswith("/") else f"/{self.token}/{path}"
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as client:
            client.request(method, target, body, {k: v for k, v in headers.items() if v})
            response = client.getresponse()
            return SimpleNamespace(
                status=response.status, headers=response.headers, body=response.read()
            )

    def request_json(self, method, path, body=None, expected_status=200):
        response = self.send_request(method, f"api/{path}", body)
        assert response.status == expected_status, response.body
        return json.loads(response.body)

    def unlock_library(self):
        """Unlock if necessary, and return the checked rows by file name."""
        if self.request_json("GET", "session")["is_locked"]:
            self.request_json("POST", "unlock", {"passphrase": PASSPHRASE})
        wait_until(lambda: all(row["state"] != "pending" for row in self.get_rows().values()))
        return self.get_rows()

    def get_rows(self):
        return {row["name"]: row for row in self.request_json("GET", "recordings")["recordings"]}


@contextmanager
def start_server(*arguments, env=None, open_browser=False):
    command = [
        *CLI_COMMAND,
        "ui",
        *map(str, arguments),
        *([] if open_browser else ["--no-browser"]),
    ]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | (env or {}), text=True, **pipes) as process:
        try:
            server = LibraryServer(process)
            yield server
        finally:
            process.terminate()
        stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 0, stderr
    assert "Traceback" not in stderr, stderr
    assert server.token not in stdout + stderr


@contextmanager
def start_chromium():
    executable_path = shutil.which("chromium")
    assert executable_path, "chromium is not on PATH; see tests/debian-packages.txt"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path, args=CHROMIUM_FLAGS)
        with closing(browser):
            yield browser
