"""The counter that numbers a device's recordings, so that a missing one can be detected."""

import json
from contextlib import suppress
from pathlib import Path

from edge.device.files import replace_state_file
from edge.errors import DamagedError, LmicError
from edge.storage.files import lock_directory, read_small_file

NOT_NUMBERED = 0
# A bundle's header stores the number in four bytes.
_MAX_NUMBER = 2**32 - 1
_MAX_FILE_BYTES = 256


class SequenceCounter:
    """A durable counter that concurrent recorders can share. It needs no state key."""

    def __init__(self, state_directory: Path) -> None:
        self.path = state_directory / "sequence.json"

    def allocate_number(self) -> int:
        """Store and return the next number, or `NOT_NUMBERED` if the counter is unusable.

        A damaged counter is not reset, because that would give two recordings one number.
        """
        with suppress(LmicError, OSError), lock_directory(self.path.parent):
            if (number := self.read_last_number() + 1) <= _MAX_NUMBER:
                self._write_last_number(number)
                return number
        return NOT_NUMBERED

    def release_number(self, number: int) -> None:
        """Return the `number` of a discarded bundle, unless a later one has been allocated."""
        with suppress(LmicError, OSError), lock_directory(self.path.parent):
            if number != NOT_NUMBERED and number == self.read_last_number():
                self._write_last_number(number - 1)

    def read_last_number(self) -> int:
        """Return the last allocated number, which is 0 for a new device."""
        if not self.path.exists(follow_symlinks=False):
            return 0
        with suppress(ValueError, KeyError, TypeError):
            fields = json.loads(read_small_file(self.path, _MAX_FILE_BYTES))
            number = fields["last_number"]
            if type(number) is int and number == fields["copy"] and 0 <= number <= _MAX_NUMBER:
                return number
        raise DamagedError(
            f"{self.path} is damaged, so new recordings are not numbered",
            hint='write {"last_number": N, "copy": N} to it, where N is the highest number that '
            "`lmic-edge info` shows for this device's recordings",
        )

    def _write_last_number(self, number: int) -> None:
        # The copy detects corruption, and unlike a checksum the owner can write it by hand.
        replace_state_file(self.path, json.dumps({"last_number": number, "copy": number}).encode())
