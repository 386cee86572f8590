"""The messages that `sync` and `sync-server` exchange over the SSH session's standard streams.

A server writes `GREETING` and a listing, and then answers one request at a time. Each message is a
line of JSON, and the response to `read` is followed by the bytes. A request names a file by its
index in the listing, so no file name reaches a shell, and a client cannot reach other files.
"""

import json
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

GREETING_PREFIX = b"lmic-edge sync protocol "
GREETING = GREETING_PREFIX + b"1\n"
# One server runs as the SSH user, who owns the keys, and the next as the service's account.
SCOPES = ("user", "service")
BUNDLE_SUFFIX, KEY_SUFFIX = ".lmic", ".npz"
MARKER_PREFIX = ".sync-marker-"
CHUNK_BYTES = 1 << 20
_MAX_MESSAGE_BYTES = 64 << 20


@dataclass(frozen=True)
class SourceFile:
    """A bundle or a key on the recorder. Construction validates it, since it arrives as JSON."""

    index: int
    path: str
    size_bytes: int
    modified_ns: int
    is_in_progress: bool

    def __post_init__(self) -> None:
        numbers = self.index, self.size_bytes, self.modified_ns
        if not (
            all(type(number) is int and number >= 0 for number in numbers)
            and is_transferable_name(self.name)
        ):
            raise ValueError(f"invalid listing entry {self!r:.200}")

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def is_key(self) -> bool:
        return self.name.lower().endswith(KEY_SUFFIX)


def is_transferable_name(name: str) -> bool:
    return (
        name.lower().endswith((BUNDLE_SUFFIX, KEY_SUFFIX))
        and not name.startswith(".")
        and "\0" not in name
    )


def write_message(stream: IO[bytes], message: dict[str, Any], data: bytes = b"") -> None:
    stream.write(json.dumps(message).encode() + b"\n" + data)
    stream.flush()


def read_message(stream: IO[bytes]) -> dict[str, Any]:
    """Return the next message. Raise `EOFError` if it is truncated, or `ValueError` if invalid."""
    line = stream.readline(_MAX_MESSAGE_BYTES)
    if not line.endswith(b"\n") and len(line) < _MAX_MESSAGE_BYTES:
        raise EOFError
    message = json.loads(line)
    if not isinstance(message, dict):
        raise ValueError(f"expected a JSON object, not {line[:80]!r}")
    return message
