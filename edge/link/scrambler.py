"""The keyed scrambler, which makes displayed pictures unreadable without the bundle's key."""

import numpy as np

from edge.bundle.crypto import generate_keystream
from models_onnx.arrays import Bytes, Floats, Ints


class Scrambler:
    """Derives an independent keystream for each exposure number of a bundle."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def generate_keystream(self, exposure_number: int, byte_count: int) -> Bytes:
        return np.frombuffer(generate_keystream(self._key, exposure_number, byte_count), np.uint8)

    def generate_signed_permutation(
        self, exposure_number: int, cell_count: int
    ) -> tuple[Ints, Floats]:
        """Return the index of the value that each cell shows, and each cell's sign (1 or -1)."""
        random_words = self.generate_keystream(exposure_number, 8 * cell_count).view("<u8")
        signs = 1 - 2 * (random_words & np.uint64(1)).astype(np.float32)
        return np.argsort(random_words >> np.uint64(1), kind="stable"), signs
