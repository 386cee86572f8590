"""The errors that only the server raises, and the JSON form of every error."""

from edge.errors import LmicError


class LockedError(LmicError):
    """A request needs the keys, and the library is locked."""

    def __init__(self) -> None:
        super().__init__("the library is locked", hint="unlock it with the passphrase")


class BusyError(LmicError):
    """A task of the same type is already running."""


def serialize_error(error: BaseException | None) -> dict[str, str] | None:
    """Return the message and the hint. An unexpected error's text might quote a transcript."""
    if error is None:
        return None
    if isinstance(error, LmicError):
        return {"message": str(error), "hint": error.hint}
    return {
        "message": f"the server failed with {type(error).__name__}",
        "hint": "try again, and report it if it recurs",
    }
