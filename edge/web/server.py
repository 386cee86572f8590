"""The HTTP server. Cheroot streams request and response bodies, and spools neither to disk."""

import html
import os
import secrets
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from wsgiref.types import WSGIApplication

from cheroot.server import HTTPConnection
from cheroot.wsgi import Server

from edge.errors import InputError
from edge.web.guards import RequestGuard

_LOOPBACK_ADDRESS = "127.0.0.1"
_MAX_HEADER_BYTES = 64 << 10
# Cheroot reads and discards the body of a refused request, so every body needs a limit.
MAX_BODY_BYTES = 512 << 20
_SOCKET_TIMEOUT_SECONDS = 60


class _Connection(HTTPConnection):
    def close(self) -> None:
        """Also close the writer, whose finalizer would print an error after an aborted request."""
        with suppress(OSError):
            self.wfile.close()
        super().close()


@contextmanager
def run_server(application: WSGIApplication, port: int) -> Iterator[str]:
    """Serve `application` on a thread, and yield its URL. A `port` of 0 selects a free one."""
    server = Server(
        (_LOOPBACK_ADDRESS, port),
        application,
        request_queue_size=64,
        timeout=_SOCKET_TIMEOUT_SECONDS,
        shutdown_timeout=1,
    )
    server.ConnectionClass = _Connection
    server.max_request_header_size = _MAX_HEADER_BYTES
    server.max_request_body_size = MAX_BODY_BYTES
    # With this variable set, Cheroot would adopt descriptor 3, whatever its address.
    os.environ.pop("LISTEN_PID", None)
    try:
        server.prepare()
    except OSError as error:
        raise InputError(
            f"cannot listen on port {port}: {error}", hint="give another --port, or omit it"
        ) from error
    token, bound_port = secrets.token_urlsafe(32), int(server.bind_addr[1])
    server.wsgi_app = RequestGuard(application, token, bound_port)
    threading.Thread(target=server.serve, name="http", daemon=True).start()
    try:
        yield f"http://{_LOOPBACK_ADDRESS}:{bound_port}/{token}/"
    finally:
        server.stop()


@contextmanager
def open_browser(url: str) -> Iterator[None]:
    """Open `url` through a private redirect file, since all users can read a command line."""
    with tempfile.TemporaryDirectory(prefix="lmic-edge-") as directory:
        path = Path(directory, "open.html")
        path.touch(0o600)
        path.write_text(
            '<!doctype html><meta name="referrer" content="no-referrer">'
            f'<meta http-equiv="refresh" content="0;url={html.escape(url)}">'
        )
        # The call blocks until a browser that $BROWSER names has exited.
        threading.Thread(target=webbrowser.open, args=[path.as_uri()], daemon=True).start()
        yield
