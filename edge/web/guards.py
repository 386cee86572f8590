"""WSGI middleware that checks the Host, the Origin and the token of every request."""

import hmac
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class RequestGuard:
    """Serves `application` under /`token`/, and adds `SECURITY_HEADERS` to every response.

    The token is not a cookie, because a browser sends a host's cookies to all of its ports.
    """

    def __init__(self, application: WSGIApplication, token: str, port: int) -> None:
        self._application, self._prefix = application, f"/{token}/"
        port_suffix = "" if port == 80 else f":{port}"
        self._allowed_hosts = {f"127.0.0.1{port_suffix}", f"localhost{port_suffix}"}

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        def start_guarded_response(
            status: str, headers: list[tuple[str, str]], exc_info: Any = None, /
        ) -> Callable[[bytes], object]:
            kept = [header for header in headers if header[0] not in SECURITY_HEADERS]
            return start_response(status, [*kept, *SECURITY_HEADERS.items()], exc_info)

        if reason := self._find_violation(environ):
            body = f"{reason}. Open the URL that `lmic-edge ui` printed.\n".encode()
            headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body)))]
            start_guarded_response("403 Forbidden", headers)
            return [body]
        environ["SCRIPT_NAME"] = self._prefix[:-1]
        environ["PATH_INFO"] = environ["PATH_INFO"][len(self._prefix) - 1 :]
        return self._application(environ, start_guarded_response)

    def _find_violation(self, environ: WSGIEnvironment) -> str | None:
        host, origin = environ.get("HTTP_HOST"), environ.get("HTTP_ORIGIN")
        if host not in self._allowed_hosts:
            return "The Host header is not this server's"
        # A browser may omit Origin only for the methods that change nothing.
        is_origin_optional = environ["REQUEST_METHOD"] in ("GET", "HEAD")
        if origin != f"http://{host}" and not (origin is None and is_origin_optional):
            return "The Origin header is not this server's"
        prefix = environ["PATH_INFO"][: len(self._prefix)]
        if not hmac.compare_digest(prefix.encode(errors="replace"), self._prefix.encode()):
            return "The token is missing or wrong"
        return None
