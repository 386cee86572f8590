"""The client's connection to a recorder, through the system's `ssh`."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from edge.errors import InputError, LmicError
from edge.sync import protocol
from edge.sync.protocol import SourceFile

# `ssh` can substitute both names into a ProxyCommand, which a shell runs.
_HOST_PATTERN = re.compile(r"(\w[\w.@+-]*@)?[\w:][\w.:%-]*")
_SSH_OPTIONS = [
    "-T",
    "-oClearAllForwardings=yes",
    "-oForwardAgent=no",
    "-oRemoteCommand=none",
    "-oConnectTimeout=20",
    # A connection that is silent for 45 s counts as dropped.
    "-oServerAliveInterval=15",
    "-oServerAliveCountMax=3",
]
_REMOTE_COMMAND = " && ".join(f"lmic-edge sync-server {scope}" for scope in protocol.SCOPES)
_SSH_FAILURE_EXIT_CODE = 255
_EXIT_TIMEOUT_SECONDS = 5
_MAX_LOGIN_OUTPUT_LINES, _MAX_LINE_BYTES = 1000, 4096
_INSTALL_HINT = (
    "install this version of lmic-edge on the recorder with `sudo make install`, and log in as a "
    "user in its group sudo"
)


class SessionError(LmicError):
    """The SSH session cannot continue, so no further file can be transferred."""


class ConnectionLostError(SessionError):
    """`ssh` could not connect, or its connection dropped."""


def validate_host(host: str) -> None:
    if not _HOST_PATTERN.fullmatch(host):
        raise InputError(
            f"{host!r} is not a host name or an address, with an optional user",
            hint="write it as you@recorder.local; a port and other options go in ~/.ssh/config",
        )


@contextmanager
def open_connection(host: str) -> Iterator["Connection"]:
    validate_host(host)
    with tempfile.TemporaryFile() as error_log:
        try:
            process = subprocess.Popen(
                ["ssh", *_SSH_OPTIONS, "--", host, _REMOTE_COMMAND],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=error_log,
            )
        except OSError as error:
            raise SessionError(
                f"cannot run ssh: {error.strerror}", hint="install the OpenSSH client"
            ) from error
        with process:
            try:
                yield Connection(host, process, error_log)
            finally:
                process.terminate()
                # Closing flushes a request that a lost connection left in the buffer.
                with suppress(OSError):
                    assert process.stdin
                    process.stdin.close()


class Connection:
    """A method raises `SessionError`, or `LmicError` if the recorder refuses that one request."""

    def __init__(self, host: str, process: subprocess.Popen[bytes], error_log: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self._requests, self._responses = process.stdin, process.stdout
        self._host, self._process, self._error_log = host, process, error_log

    def iter_listings(self) -> Iterator[tuple[list[SourceFile], list[LmicError]]]:
        """Yield the files and the errors of each scope. Requests refer to the latest listing."""
        for _ in protocol.SCOPES:
            with self._translate_errors():
                self._read_greeting()
                listing = protocol.read_message(self._responses)
                files = [SourceFile(**fields) for fields in listing["files"]]
                errors = list(map(_parse_error, listing["errors"]))
            yield files, errors
            with self._translate_errors():
                protocol.write_message(self._requests, {"operation": "quit"})

    def fetch_sha256(self, source: SourceFile) -> str:
        with self._translate_errors():
            sha256: str = self._send_request("hash", source)["sha256"]
            if not re.fullmatch("[0-9a-f]{64}", sha256):
                raise ValueError(f"invalid SHA-256 {sha256!r}")
        return sha256

    def read_chunk(self, source: SourceFile, offset: int) -> bytes:
        size = min(protocol.CHUNK_BYTES, source.size_bytes - offset)
        with self._translate_errors():
            self._send_request("read", source, offset=offset)
            if len(data := self._responses.read(size)) < size:
                raise EOFError
        return data

    def remove_source(self, source: SourceFile, copy_sha256: str, marker: str) -> None:
        with self._translate_errors():
            self._send_request("remove", source, sha256=copy_sha256, marker=marker)

    def _send_request(self, operation: str, source: SourceFile, **fields: Any) -> dict[str, Any]:
        request = {"operation": operation, "index": source.index} | fields
        protocol.write_message(self._requests, request)
        if "error" in (response := protocol.read_message(self._responses)):
            raise _parse_error(response)
        return response

    def _read_greeting(self) -> None:
        """Skip the output of the login shell, up to the server's greeting."""
        for _ in range(_MAX_LOGIN_OUTPUT_LINES):
            line = self._responses.readline(_MAX_LINE_BYTES)
            if line == protocol.GREETING:
                return
            if not line:
                raise EOFError
            if line.startswith(protocol.GREETING_PREFIX) and line.endswith(b"\n"):
                break
        raise ValueError(f"expected {protocol.GREETING!r}, not {line[:80]!r}")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            raise self._make_exit_error() from error
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise SessionError(
                f"{self._host} sent an invalid response: {error!s:.300}", hint=_INSTALL_HINT
            ) from error

    def _make_exit_error(self) -> SessionError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_SECONDS)
        self._error_log.seek(0)
        log_lines = self._error_log.read(1 << 16).decode(errors="replace").strip().splitlines()
        exit_code = self._process.returncode
        cause = " ".join(log_lines[-3:]) or f"ssh exited with code {exit_code}"
        if exit_code is None or exit_code < 0 or exit_code == _SSH_FAILURE_EXIT_CODE:
            return ConnectionLostError(
                f"the connection to {self._host} failed: {cause}",
                hint=f"check that `ssh {self._host}` works; another `lmic-edge sync` then resumes",
            )
        return SessionError(f"sync-server failed on {self._host}: {cause}", hint=_INSTALL_HINT)


def _parse_error(fields: dict[str, Any]) -> LmicError:
    return LmicError(str(fields["error"]), hint=str(fields["hint"]))
