"""The paper's grouping of consecutive frames into one picture, in row-major order."""

from dataclasses import dataclass

import numpy as np

from models_onnx.arrays import Floats


@dataclass(frozen=True)
class FrameTiling:
    """A picture of `rows` x `columns` frames, separated by black gaps whose sizes are in cells."""

    rows: int = 1
    columns: int = 1
    row_gap: int = 0
    column_gap: int = 0

    @property
    def frame_count(self) -> int:
        return self.rows * self.columns

    def tile_frames(self, frames: Floats) -> Floats:
        """Convert `frames` (count, height, width) to pictures. Black frames fill the last one."""
        padding = (0, -len(frames) % self.frame_count), (0, self.row_gap), (0, self.column_gap)
        padded = np.pad(frames, padding)
        height, width = padded.shape[1:]
        tiles = padded.reshape(-1, self.rows, self.columns, height, width).swapaxes(2, 3)
        pictures = tiles.reshape(-1, self.rows * height, self.columns * width)
        return pictures[
            :, : self.rows * height - self.row_gap, : self.columns * width - self.column_gap
        ]

    def split_pictures(self, pictures: Floats) -> Floats:
        """Invert `tile_frames`. The result includes the frames that fill the last picture."""
        padded = np.pad(pictures, ((0, 0), (0, self.row_gap), (0, self.column_gap)))
        height, width = padded.shape[1] // self.rows, padded.shape[2] // self.columns
        tiles = padded.reshape(-1, self.rows, height, self.columns, width).swapaxes(2, 3)
        frames = tiles.reshape(-1, height, width)
        return frames[:, : height - self.row_gap, : width - self.column_gap]
