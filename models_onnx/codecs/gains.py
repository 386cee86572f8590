"""The stored form of a time-varying gain, and its removal from decoded samples.

Each frame has two gain codes of one byte, for its start and its end. A frame's level can therefore
be restored without any other frame. docs/format-contents.md defines the codes.
"""

import numpy as np

from models_onnx.arrays import Floats

GAIN_BYTES_PER_FRAME = 2
_MIN_GAIN_DB, _GAIN_STEP_DB, _CODE_COUNT = -20, 0.25, 256
_GAIN_DB_BY_CODE = _MIN_GAIN_DB + _GAIN_STEP_DB * np.arange(_CODE_COUNT)
_INVERSE_GAIN_BY_CODE = 10 ** (-_GAIN_DB_BY_CODE / 20)
MAX_GAIN_DB = float(_GAIN_DB_BY_CODE[-1])


def quantize_gain(gain_db: float) -> int:
    """Return the code of the highest gain that does not exceed `gain_db`, or the lowest code."""
    return min(max(int((gain_db - _MIN_GAIN_DB) / _GAIN_STEP_DB), 0), _CODE_COUNT - 1)


def decode_gains_db(gains: bytes) -> Floats:
    """Return the gain in dB at the start and the end of each frame, with the shape (frames, 2)."""
    return _GAIN_DB_BY_CODE[_parse_codes(gains)]


def slice_gains(gains: bytes, first_frame: int, frame_count: int) -> bytes:
    """Return the gains of `frame_count` frames from index `first_frame`, or fewer at the end."""
    start = first_frame * GAIN_BYTES_PER_FRAME
    return gains[start : start + frame_count * GAIN_BYTES_PER_FRAME]


def compute_inverse_gains(gains: bytes, hop: int) -> Floats:
    """Return the factor that restores each sample's level, for frames of `hop` samples."""
    start, end = _INVERSE_GAIN_BY_CODE[_parse_codes(gains)].T[..., None]
    return np.asarray(start + (end - start) * (np.arange(hop) / hop)).ravel()


def _parse_codes(gains: bytes) -> np.ndarray[tuple[int, ...], np.dtype[np.uint8]]:
    return np.frombuffer(gains, np.uint8).reshape(-1, GAIN_BYTES_PER_FRAME)


class GainRemover:
    """Restores the level of a decoder's output. The result does not depend on how it is split.

    Call `add_frames` for all codes that the decoder receives, and `restore_level` for all samples
    that it returns. Unless `is_normalized`, the samples are returned unchanged.
    """

    def __init__(self, hop: int, is_normalized: bool) -> None:
        self._hop, self._is_normalized = hop, is_normalized
        self._inverse_gains: Floats = np.empty(0)

    def add_frames(self, frame_count: int, gains: bytes) -> None:
        """Append `frame_count` frames. Lost frames have empty `gains`, and are muted."""
        if self._is_normalized:
            factors = (
                compute_inverse_gains(gains, self._hop)
                if gains
                else np.zeros(frame_count * self._hop)
            )
            self._inverse_gains = np.concatenate([self._inverse_gains, factors])

    def restore_level(self, samples: Floats) -> Floats:
        """Return the decoder's next `samples` at the level that they had before normalization."""
        if not self._is_normalized:
            return samples
        factors, self._inverse_gains = np.split(self._inverse_gains, [len(samples)])
        return np.asarray(samples * factors, np.float32)
