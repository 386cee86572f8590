"""Reading of a NumPy array with the same conditioning as an audio file."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.audio.events import BLOCK_FRAMES, PcmBlock
from edge.audio.reader import AudioReader
from edge.errors import InputError
from models_onnx.arrays import Floats

_MAX_CHANNELS = 64


class ArrayReader(AudioReader):
    """Reads samples of shape (frames,) or (frames, channels), sampled at `input_rate`.

    Integers are scaled by the range of their type, as in a WAV file.
    """

    def __init__(
        self,
        samples: NDArray[Any],
        input_rate: int,
        sample_rate: int,
        channel: int | None,
        default_channel: int,
    ) -> None:
        dtype = samples.dtype
        if dtype.kind != "f" and dtype.name not in ("uint8", "int8", "int16", "int32"):
            raise InputError(
                f"the array holds {dtype.name}, which has no full scale",
                hint="pass floats from -1 to 1, int16 or int32",
            )
        self._samples = samples[:, None] if samples.ndim == 1 else samples
        if self._samples.ndim != 2 or not 0 < self._samples.shape[1] <= _MAX_CHANNELS:
            raise InputError(
                f"the array has the shape {samples.shape}",
                hint="pass (frames,) or (frames, channels); `.T` transposes (channels, frames)",
            )
        self._input_rate = input_rate
        super().__init__(None, sample_rate, channel, default_channel)

    def get_gap_error(self, before_seconds: float = 0) -> None:
        """Return None, because an array has no gaps."""

    def _read_blocks(self) -> Iterator[Floats]:
        self.name = "the array"
        is_float = self._samples.dtype.kind == "f"
        if is_float:
            for block in self._iter_float_blocks():
                self._update_peak(block)
        yield from self._convert_blocks(
            PcmBlock(self._input_rate, x, is_float) for x in self._iter_float_blocks()
        )

    def _iter_float_blocks(self) -> Iterator[Floats]:
        dtype = self._samples.dtype
        scale = 1 if dtype.kind == "f" else 2 ** (8 * dtype.itemsize - 1)
        for start in range(0, len(self._samples), BLOCK_FRAMES):
            block = self._samples[start : start + BLOCK_FRAMES].T.astype(np.float32, order="C")
            yield block / np.float32(scale) - np.float32(dtype.kind == "u")
