"""Detection of recordings that are missing from the middle of a device's sequence."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from edge.bundle.crypto import compute_fingerprint
from edge.bundle.reader import BundleReader
from edge.errors import LmicError


class SequenceGap(NamedTuple):
    """An inclusive range of sequence numbers that is missing for the fingerprint `device`."""

    device: str
    first: int
    last: int

    def format_message(self) -> str:
        if self.first == self.last:
            return f"Recording {self.first} of device {self.device} is missing."
        return f"Recordings {self.first} to {self.last} of device {self.device} are missing."


def find_sequence_gaps(paths: Iterable[Path]) -> list[SequenceGap]:
    """Return the gaps between each device's lowest and highest sequence number in `paths`.

    Unnumbered bundles and files without an authentic header are ignored.
    """
    numbers_by_signer = defaultdict[bytes, set[int]](set)
    for path in paths:
        with suppress(LmicError), BundleReader(path) as bundle:
            if bundle.header.sequence_number:
                numbers_by_signer[bundle.header.signer].add(bundle.header.sequence_number)
    return sorted(
        SequenceGap(compute_fingerprint(signer), previous + 1, following - 1)
        for signer, numbers in numbers_by_signer.items()
        for previous, following in pairwise(sorted(numbers))
        if following > previous + 1
    )
