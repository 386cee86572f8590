"""The mapping between latent frames and screen cells in each mode, as an attacker models it.

Cell arrays have shape (exposures, channels, cells) and values from -1 to 1. Exact mode has three
color channels, and analog mode has one.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibration.signals.patterns import make_gray_picture
from calibration.signals.tiling import FrameTiling
from edge.bundle.records import Exposure, Slot
from edge.keys.device_key import DeviceKey
from edge.link.exact import ExactLink
from edge.link.modes import EncodedSlot, LinkMode, create_mode
from edge.link.scrambler import Scrambler
from models_onnx.arrays import Bytes, Floats, Ints
from models_onnx.codecs.runtime import Codec

_DECODE_BATCH_SIZE = 64


class _NoScrambler(Scrambler):
    def generate_keystream(self, exposure: int, length: int) -> Bytes:
        return np.zeros(length, np.uint8)


class Layout(ABC):
    """The cell layout of one mode. `attacker_latents` are the attacker's training frames."""

    name: str
    channel_count: int

    def __init__(
        self, key: DeviceKey, codec: Codec, attacker_latents: Floats, mode: LinkMode
    ) -> None:
        self.key, self.codec, self.attacker_latents, self.mode = key, codec, attacker_latents, mode
        self.grid = mode.grid
        self.capture = mode.capture
        self.frames_per_slot = mode.frames_per_slot

    def encode_slots(self, latents: Floats, scrambler: Scrambler | None) -> list[EncodedSlot]:
        """Return the screen patterns for `latents`, unscrambled if `scrambler` is None."""
        scrambler = scrambler or _NoScrambler(b"")
        return [
            self.mode.encode_slot(
                scrambler,
                slot_index,
                self.mode.packing.pack_codes(self.codec.quantize_latents(group)),
                group,
            )
            for slot_index, group in enumerate(self._group_frames(latents))
        ]

    def decode_counts(self, counts: Ints, slots: list[EncodedSlot], scrambler: Scrambler) -> Ints:
        """Return the codes that authorized playback recovers from the quantized `counts`."""
        receiver = self.mode.make_receiver(self.key, scrambler)
        exposures = [
            Exposure(Slot(0, slot_index, self.frames_per_slot), counts[slot_index], ranges)
            for slot_index, (_, ranges) in enumerate(slots)
        ]
        return np.concatenate(
            [
                self.mode.packing.unpack_codes(result.payload or b"\0", self.frames_per_slot)
                for start in range(0, len(slots), _DECODE_BATCH_SIZE)
                for result in receiver.decode_exposures(
                    exposures[start : start + _DECODE_BATCH_SIZE]
                )
            ]
        )

    @abstractmethod
    def compute_prior(self) -> tuple[Floats, Floats]:
        """Return (mean, patterns): unscrambled cells are mean + z @ patterns, z ~ N(0, I)."""

    @abstractmethod
    def group_cells_by_frame(self, cells: Floats) -> Floats:
        """Return one row per latent frame, with the cells that hold it when unscrambled."""

    @abstractmethod
    def decode_cells(self, cells: Floats) -> Ints:
        """Return the codes that `cells` represent, assuming that they are unscrambled."""

    def extract_cells(self, slots: list[EncodedSlot]) -> Floats:
        """Return the cell values that a noiseless film of the screen would measure."""
        screen_response = np.asarray(self.key.settings.screen_response, np.float32)
        levels = np.stack([picture.levels[: self.channel_count] for picture, _ in slots])
        return np.asarray(
            2 * screen_response[levels].reshape(len(slots), self.channel_count, -1) - 1
        )

    def _group_frames(self, frames: NDArray[Any]) -> NDArray[Any]:
        padded = np.pad(frames, ((0, -len(frames) % self.frames_per_slot), (0, 0)), mode="edge")
        return padded.reshape(-1, self.frames_per_slot, frames.shape[1])


class ExactLayout(Layout):
    """The binary color cells of exact mode, as an attacker models them."""

    name, channel_count = "exact", 3

    def __init__(self, key: DeviceKey, codec: Codec, attacker_latents: Floats) -> None:
        super().__init__(key, codec, attacker_latents, create_mode(key.settings, codec))

    def compute_prior(self) -> tuple[Floats, Floats]:
        return self._mean_cells, np.eye(self.grid.cells, dtype=np.float32)

    def group_cells_by_frame(self, cells: Floats) -> Floats:
        bits = self.mode.packing.frame_bits
        message = ExactLink(self.key.settings).code.interleaver[: self.frames_per_slot * bits]
        return cells.reshape(len(cells), -1)[:, message].reshape(-1, bits)

    def decode_cells(self, cells: Floats) -> Ints:
        bits = self.group_cells_by_frame(cells) > 0
        return self.mode.packing.unpack_codes(np.packbits(bits).tobytes(), len(bits))

    @cached_property
    def _mean_cells(self) -> Floats:
        return np.asarray(
            self.extract_cells(self.encode_slots(self.attacker_latents, None)).mean(axis=0)
        )


class AnalogLayout(Layout):
    """Analog mode. Unscrambled, it is the paper's layout of tiled, min-max normalized frames."""

    channel_count = 1

    def __init__(self, key: DeviceKey, codec: Codec, attacker_latents: Floats, group: int) -> None:
        super().__init__(
            key, codec, attacker_latents, create_mode(key.settings, codec, "analog", group)
        )
        self.name = f"analog G={group}"
        self._tiling = FrameTiling(group, group)
        self._tile_size = self.grid.rows // group
        self._quantizer_basis = np.linalg.qr(codec.get_quantizer_directions().T)[0]

    def encode_slots(self, latents: Floats, scrambler: Scrambler | None) -> list[EncodedSlot]:
        if scrambler:
            return super().encode_slots(latents, scrambler)
        response = self.key.settings.screen_response
        return [
            EncodedSlot(make_gray_picture(self.grid, (cells + 1) / 2, response), np.empty((0, 2)))
            for cells in self._tile_frames(self._group_frames(self._normalize_frames(latents)[0]))
        ]

    def compute_prior(self) -> tuple[Floats, Floats]:
        values = self._normalize_frames(self.attacker_latents)[0]
        variances, axes = np.linalg.eigh(np.cov(values.T))
        is_significant = variances > 1e-4 * variances.max()
        patterns = np.kron(
            np.eye(self.frames_per_slot),
            (axes[:, is_significant] * np.sqrt(variances[is_significant])).T,
        )
        mean = np.tile(values.mean(axis=0), (1, self.frames_per_slot))
        return self._tile_frames(mean), self._tile_frames(patterns)

    def group_cells_by_frame(self, cells: Floats) -> Floats:
        pictures = cells.reshape(-1, self.grid.rows, self.grid.columns)
        return self._tiling.split_pictures(pictures).reshape(-1, self._tile_size**2)

    def decode_cells(self, cells: Floats) -> Ints:
        return self.codec.quantize_latents(self.estimate_latents(cells))

    def estimate_latents(self, cells: Floats) -> Floats:
        """Return the latents that unscrambled `cells` represent, with estimated ranges."""
        values = self.group_cells_by_frame(cells)
        midpoint, half_range = (np.c_[values, np.ones(len(values))] @ self._range_weights).T[
            ..., None
        ]
        return np.asarray(midpoint + np.abs(half_range) * values)

    @cached_property
    def _range_weights(self) -> Floats:
        """The ridge regression that predicts a frame's range, unknown to the attacker."""
        values, ranges = self._normalize_frames(self.attacker_latents)
        inputs = np.c_[values, np.ones(len(values))]
        ridge = np.diag([0.05 * len(values)] * values.shape[1] + [0])
        return np.asarray(np.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ ranges))

    def _normalize_frames(self, latents: Floats) -> tuple[Floats, Floats]:
        """Return the frames scaled to [-1, 1], and each frame's (midpoint, half range)."""
        mean = self.codec.get_latent_prior()[0]
        frames = mean + (latents - mean) @ self._quantizer_basis @ self._quantizer_basis.T
        half_range = np.ptp(frames, axis=1, keepdims=True) / 2 + 1e-9
        midpoint = frames.min(axis=1, keepdims=True) + half_range
        return (frames - midpoint) / half_range, np.c_[midpoint, half_range]

    def _tile_frames(self, groups: Floats) -> Floats:
        pictures = self._tiling.tile_frames(groups.reshape(-1, self._tile_size, self._tile_size))
        return pictures.reshape(-1, self.grid.cells).astype(np.float32)
