"""Reconstruction of shown frames from captures. `calibration.captures.solver` has the method."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from calibration.captures.camera import FittedCamera
from calibration.captures.pairs import bin_frame
from calibration.captures.prior import FramePrior
from calibration.captures.solver import LinearizedFrame, WhitenedCapture, linearize_frame
from calibration.captures.whitening import FrameWhitener
from calibration.errors import WrongKeyError
from calibration.signals.measurement import MAX_GRAY_CELL_BINS, compute_dct_window
from models_onnx.arrays import Floats
from models_onnx.learned.runtime import LearnedDecoder

_MIN_USABLE_FRACTION = 0.05
# The initial variance floor of each prior, for levels from 0 to 1.
LEARNED_FLOOR = 0.002
_UNINFORMED_FLOOR = 0.03
# Stop early once the unmatched frames exceed half of those read by this many.
_MAX_EXCESS_UNMATCHED = 8
_CELL_BATCH_SIZE = 32


class CameraKey(Protocol):
    """A fitted camera, and the name by which error messages refer to it."""

    @property
    def name(self) -> str: ...

    @property
    def camera(self) -> FittedCamera: ...


@dataclass(frozen=True)
class ReconstructedFrame:
    # Screen levels from 0 to 255, with the shape of a shown frame.
    levels: Floats
    is_matched: bool


class FrameReconstructor:
    """Reconstructs captures. Each clips in different bins, so each has its own linear system.

    A `decoder` replaces both the unrolled ADMM and the key's prior.
    """

    def __init__(
        self, key: CameraKey, use_learned_prior: bool = True, decoder: LearnedDecoder | None = None
    ) -> None:
        self._key_name, self._camera, self._decoder = key.name, key.camera, decoder
        model = self._camera.model
        self._grid = model.geometry.field
        height, width = self._camera.cell_pixels
        self.shown_shape = (self._grid.rows * height, self._grid.columns * width)
        self._prior, self._initial_floor = self._camera.prior, LEARNED_FLOOR
        if decoder:
            self._prior = FramePrior(*decoder.get_frame_prior(self._grid.cells))
        elif not use_learned_prior:
            self._prior = FramePrior.make_uninformed(self._grid.cells)
            self._initial_floor = _UNINFORMED_FLOOR
        forward = model.make_forward_operator(self._grid)
        identity = np.eye(self._grid.cells, dtype=np.float32)
        images = [
            forward(identity[start : start + _CELL_BATCH_SIZE, None])
            for start in range(0, len(identity), _CELL_BATCH_SIZE)
        ]
        # The image of each cell at full intensity, with shape (cells, rows, columns).
        self._cell_images = np.concatenate(images)[:, 0]
        intensity = (self._prior.mean**self._camera.gamma).astype(np.float32)
        self._mean_image = np.tensordot(intensity, self._cell_images, 1) + model.offset[0]
        resolved_bins = np.minimum(model.geometry.get_cell_bins(self._grid), MAX_GRAY_CELL_BINS)
        self._window = compute_dct_window(resolved_bins, model.sensor_shape)

    def reconstruct_frames(self, captured: Iterable[Floats]) -> Iterator[ReconstructedFrame]:
        """Yield one frame per capture. Raise `WrongKeyError` if most do not match the key."""
        frame_count = unmatched_count = 0
        for frame in captured:
            reconstructed = self._reconstruct_frame(frame)
            frame_count = frame_count + 1
            unmatched_count = unmatched_count + (not reconstructed.is_matched)
            if unmatched_count > frame_count / 2 + _MAX_EXCESS_UNMATCHED:
                break
            yield reconstructed
        if unmatched_count > frame_count / 2:
            raise WrongKeyError(
                f"{unmatched_count} of {frame_count} captures do not match the "
                f"optics in {self._key_name}",
                hint="use a key fitted to captures with the same mask, orientation, exposure and "
                "number range",
            )

    def whiten_capture(self, captured: Floats) -> WhitenedCapture | None:
        """Return the whitened model of `captured`, or None if nearly all of it is clipped."""
        camera = self._camera
        if captured.shape != camera.captured_shape:
            raise WrongKeyError(
                f"the captures have shape {captured.shape}, but {self._key_name} was fitted to "
                f"{camera.captured_shape}",
                hint="use a key fitted to captures of this size and orientation",
            )
        image = bin_frame(captured)[None]
        weights = camera.sensor.compute_weights(image)[0]
        if np.count_nonzero(weights) <= _MIN_USABLE_FRACTION * camera.sensor.usable_bins.sum():
            return None
        whitener = FrameWhitener(weights, self._window, self._mean_image, camera.drift_basis)
        [measurement] = whitener.whiten(camera.sensor.linearize_images(image) - camera.model.offset)
        return WhitenedCapture(
            whitener.whiten(self._cell_images).T,
            measurement,
            camera.gamma,
            len(measurement) * float((weights > 0).mean()),
        )

    def _reconstruct_frame(self, captured: Floats) -> ReconstructedFrame:
        levels, is_matched = self._prior.mean, False
        if capture := self.whiten_capture(captured):
            frame = linearize_frame(capture, self._prior, self._initial_floor)
            deviation, fit_db = self._solve_frame(frame)
            levels, is_matched = (levels + deviation).clip(0, 1), fit_db >= frame.match_threshold_db
        shown = 255 * levels.reshape(self._grid.rows, self._grid.columns)
        return ReconstructedFrame(
            np.kron(shown, np.ones(self._camera.cell_pixels)).astype(np.float32), is_matched
        )

    def _solve_frame(self, frame: LinearizedFrame) -> tuple[Floats, float]:
        if not self._decoder:
            return frame.solve_unrolled()
        problem = frame.equations.diagonalize()
        deviation, fit_db = self._decoder.solve(
            problem, problem.measurements, frame.make_latent_prior(), frame.deviation[None]
        )
        return deviation[0, 0], float(fit_db[0])
