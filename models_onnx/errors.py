"""The base class of all expected failures, defined in the lowest layer so that all can raise it."""


class LmicError(Exception):
    """A failure with a cause in its message and the user's next step in `hint`."""

    exit_code = 1

    def __init__(self, message: str, *, hint: str) -> None:
        super().__init__(message)
        self.hint = hint


class ModelError(LmicError):
    """A codec or other model is missing, unreadable, corrupt, or not the required one."""
