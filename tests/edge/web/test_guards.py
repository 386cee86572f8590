"""Tests of the server's guards and of its command line. They need no calibrated device."""

import json
import re
import stat
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import edge.web
from tests.support.device import run_cli
from tests.support.playback import wait_until
from tests.support.web import start_server


@pytest.fixture(scope="module")
def keyless_server():
    with start_server() as server:
        yield server


@pytest.mark.parametrize("path", ["", "static/main.js", "api/session"])
def test_every_path_needs_the_token(keyless_server, path):
    token = keyless_server.token
    assert len(token) >= 43
    assert keyless_server.send_request("GET", path).status == 200
    for prefix in "", f"/{token[:-1]}", f"/{token}x", f"/{token.swapcase()}", "/%C3%A9" * 20:
        response = keyless_server.send_request("GET", f"{prefix}/{path}")
        assert response.status == 403
        assert token.encode() not in response.body


@pytest.mark.parametrize(
    ("host", "expected_status"),
    [
        ("localhost:{port}", 200),
        ("example.invalid:{port}", 403),
        ("127.0.0.1.example.invalid:{port}", 403),
        ("127.0.0.1:{port}0", 403),
        ("127.0.0.1", 403),
    ],
)
def test_host_header_is_checked(keyless_server, host, expected_status):
    headers = {"Host": host.format(port=keyless_server.port), "Origin": None}
    assert keyless_server.send_request("GET", "", headers=headers).status == expected_status


@pytest.mark.parametrize("origin", ["null", "http://example.invalid", "http://127.0.0.1:1", None])
def test_origin_header_is_checked(keyless_server, origin):
    headers = {"Origin": origin}
    assert keyless_server.send_request("POST", "api/lock").status == 200
    for method in "POST", "OPTIONS", "DELETE":
        response = keyless_server.send_request(method, "api/lock", headers=headers)
        assert response.status == 403
        assert "Access-Control-Allow-Origin" not in response.headers
    expected_status = 403 if origin else 200
    assert keyless_server.send_request("GET", "", headers=headers).status == expected_status


@pytest.mark.parametrize("path", ["", "static/style.css", "api/recordings", "missing", "/"])
def test_every_response_has_security_headers(keyless_server, path):
    headers = keyless_server.send_request("GET", path).headers
    assert headers.get_all("Cache-Control") == ["no-store"]
    assert headers["Referrer-Policy"] == "no-referrer"
    assert headers["X-Content-Type-Options"] == "nosniff"
    policy = headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "frame-ancestors 'none'" in policy
    assert not re.search(r"unsafe|\*|http", policy)
    assert "Set-Cookie" not in headers


@pytest.mark.parametrize("path", ["static/../app.py", "static/..%2Fapp.py", "static/%2E%2E/app.py"])
def test_only_static_files_are_served(keyless_server, path):
    assert keyless_server.send_request("GET", path).status == 404


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_server_listens_only_on_loopback(keyless_server):
    tables = [path for path in map(Path, ["/proc/net/tcp", "/proc/net/tcp6"]) if path.exists()]
    rows = [line.split() for path in tables for line in path.read_text().splitlines()]
    suffix = f":{keyless_server.port:04X}"
    listening_addresses = [row[1] for row in rows if row[1].endswith(suffix) and row[3] == "0A"]
    assert listening_addresses == [f"0100007F{suffix}"]


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"passphrase": 1}', b'{"passphrase": "x"}'])
def test_bad_request_body_is_explained(keyless_server, body):
    headers = {"Content-Type": "application/json"}
    response = keyless_server.send_request("POST", "api/unlock", body, headers)
    assert response.status == 400
    assert json.loads(response.body)["error"]["hint"]


def test_front_end_names_no_remote_url_and_parses_no_html():
    paths = list((Path(edge.web.__file__).parent / "static").iterdir())
    assert paths
    for path in paths:
        assert not re.search(r"https?:|innerHTML|localStorage|indexedDB", path.read_text()), path


def test_browser_command_line_has_no_token(tmp_path, keyless_server):
    browser_path, arguments_path = tmp_path / "browser", tmp_path / "arguments"
    browser_path.write_text(f'#!/bin/sh\necho "$@" > {arguments_path}\n')
    browser_path.chmod(0o700)
    with start_server(env={"BROWSER": str(browser_path)}, open_browser=True) as server:
        wait_until(lambda: arguments_path.exists() and arguments_path.read_text())
        arguments = arguments_path.read_text().strip()
        assert server.token not in arguments
        assert server.token != keyless_server.token
        redirect_path = Path(urlsplit(arguments).path)
        assert server.url in redirect_path.read_text()
        assert stat.S_IMODE(redirect_path.stat().st_mode) == 0o600
    assert not redirect_path.exists()


def test_bad_command_line_is_explained(keyless_server, tmp_path):
    assert "--psf" in run_cli("ui", tmp_path, expected_exit_code=2).stderr
    missing_path = tmp_path / "missing"
    result = run_cli("ui", missing_path, "--psf", tmp_path, expected_exit_code=1)
    assert str(missing_path) in result.stderr
    result = run_cli("ui", "--no-browser", "--port", keyless_server.port, expected_exit_code=1)
    assert f"cannot listen on port {keyless_server.port}" in result.stderr
