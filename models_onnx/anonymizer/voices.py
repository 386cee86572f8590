"""Speaker embeddings, and pseudo-speakers averaged from a pool of real voices."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from models_onnx.arrays import Floats, Ints
from models_onnx.checksums import MAX_FILE_BYTES, verify_packaged_file
from models_onnx.npz import read_archive

_AVERAGED_VOICE_COUNT, _DISTANCE_QUANTILE_COUNT = 4, 3


class Voice(NamedTuple):
    embedding: Floats
    # The mean and standard deviation of log F0.
    log_f0_mean: float
    log_f0_std: float


@dataclass(frozen=True)
class VoicePool:
    """A linear speaker encoder and a pool of voices. The field names are the keys of voices.npz."""

    # An embedding is (mean state - origin) @ directions.
    origin: Floats
    directions: Floats
    # One row for each voice: its embedding, and the median and deviation of its log F0.
    embeddings: Floats
    ranges: Floats

    @classmethod
    def from_file(cls, path: Path) -> "VoicePool":
        verify_packaged_file(path)
        with path.open("rb") as file:
            return cls(**read_archive(file, MAX_FILE_BYTES[".npz"]))

    def save_npz(self, path: Path) -> None:
        np.savez(path, **{name: array.astype(np.float32) for name, array in asdict(self).items()})

    def compute_embedding(self, voiced_states: Floats) -> Floats:
        """Return the unit-RMS embedding of the speaker states (voiced frames, features)."""
        return _normalize_rms((voiced_states.mean(0) - self.origin) @ self.directions)

    def average_embeddings(self, voice_indices: Ints) -> Floats:
        """Return the mean of the unit-RMS embeddings along the last axis of `voice_indices`."""
        return np.asarray(_normalize_rms(self.embeddings[voice_indices]).mean(-2))

    def draw_voice(self, seed: bytes, far_from: Floats | None = None) -> Voice:
        """Return the average of a few voices, selected by `seed`.

        With `far_from`, an embedding, only the third of the candidates least similar to it is used.
        The high-pitched or low-pitched half of the pool is selected at random first. Otherwise a
        male voice would nearly always become a female one, which would also reveal the speaker's
        sex.
        """
        # SHAKE-256 keeps a named voice fixed, whereas NumPy's generators may change between
        # releases.
        random_keys = np.frombuffer(
            hashlib.shake_256(seed).digest(4 * (len(self.ranges) + 1)), "<u4"
        )
        candidates = np.array_split(np.argsort(self.ranges[:, 0], kind="stable"), 2)[
            random_keys[-1] % 2
        ]
        if far_from is not None:
            by_similarity = candidates[
                np.argsort(self.average_embeddings(candidates[:, None]) @ far_from)
            ]
            candidates = np.array_split(by_similarity, _DISTANCE_QUANTILE_COUNT)[0]
        voice_indices = candidates[
            np.argsort(random_keys[candidates], kind="stable")[:_AVERAGED_VOICE_COUNT]
        ]
        return Voice(self.average_embeddings(voice_indices), *self.ranges[voice_indices].mean(0))


def _normalize_rms(embeddings: Floats) -> Floats:
    """Scale each embedding to a mean square of 1."""
    return np.asarray(embeddings / np.sqrt(np.square(embeddings).mean(-1, keepdims=True) + 1e-12))
