"""Lazy loading of a codec directory's files, checked against their hashes and codec.toml."""

from functools import cache, cached_property
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession

from models_onnx import checksums, npz
from models_onnx.arrays import Floats
from models_onnx.codecs.description import DESCRIPTION_FILENAME, REINSTALL_HINT, read_info
from models_onnx.codecs.integrity import verify_codec_file
from models_onnx.errors import ModelError
from models_onnx.graphs.streaming import check_tensor_sizes, open_session, read_chunk_frames

MAX_DIRECTION_COUNT = 8192


class CodecFiles:
    """The files of one codec. Each is verified and loaded on first use."""

    def __init__(self, directory: Path, thread_count: int) -> None:
        self._directory, self._thread_count = directory, thread_count
        self.info = read_info(directory)
        self.get_sha256 = cache(self._compute_sha256)

    @cached_property
    def encoder(self) -> InferenceSession:
        session, frame_count = self._open_streaming_graph("encoder.onnx")
        shapes = [frame_count * self.info.hop], [frame_count, self.info.latent_size]
        self._check_shapes("encoder.onnx", session, shapes)
        return session

    @cached_property
    def quantizer(self) -> InferenceSession:
        session = self._open_graph("quantizer.onnx", thread_count=1)
        row_count = next((n for n in session.get_inputs()[0].shape[:1] if isinstance(n, int)), 1)
        shapes = [row_count, self.info.latent_size], [row_count, self.info.codebooks]
        self._check_shapes("quantizer.onnx", session, shapes)
        return session

    @cached_property
    def decoder(self) -> InferenceSession:
        session, frame_count = self._open_streaming_graph("decoder.onnx")
        shapes = [frame_count, self.info.codebooks], [frame_count * self.info.hop]
        self._check_shapes("decoder.onnx", session, shapes)
        return session

    @cached_property
    def statistics(self) -> dict[str, Floats]:
        """The arrays `directions`, `mean` and `covariance` of latents.npz, as float64."""
        path, size = self._directory / "latents.npz", self.info.latent_size
        verify_codec_file(self._directory, path.name)
        try:
            with path.open("rb") as file:
                arrays = npz.read_archive(file, checksums.MAX_FILE_BYTES[".npz"])
            if not 1 <= (row_count := len(arrays["directions"])) <= MAX_DIRECTION_COUNT:
                raise ValueError(
                    f"directions has {row_count} rows, and the limit is 1 to {MAX_DIRECTION_COUNT}"
                )
            shapes = {"directions": (row_count, size), "mean": (size,), "covariance": (size, size)}
            for name, shape in shapes.items():
                array = arrays[name]
                if array.shape != shape:
                    raise ValueError(f"{name} has the shape {array.shape}, not {shape}")
                if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
                    raise ValueError(f"{name} must hold finite real numbers")
        except (OSError, KeyError, *npz.PARSE_ERRORS) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ModelError(f"cannot read {path}: {cause}", hint=REINSTALL_HINT) from error
        return {name: arrays[name].astype(np.float64) for name in shapes}

    def _compute_sha256(self, filename: str) -> str:
        verify_codec_file(self._directory, filename)
        return checksums.compute_sha256(self._directory / filename, REINSTALL_HINT)

    def _open_graph(self, filename: str, thread_count: int) -> InferenceSession:
        path = self._directory / filename
        verify_codec_file(self._directory, filename)
        session = open_session(path, thread_count, REINSTALL_HINT)
        try:
            check_tensor_sizes(session)
        except ValueError as error:
            raise ModelError(f"cannot use {path}: {error}", hint=REINSTALL_HINT) from error
        return session

    def _open_streaming_graph(self, filename: str) -> tuple[InferenceSession, int]:
        """Return the session and the number of frames in each of its chunks."""
        session = self._open_graph(filename, self._thread_count)
        try:
            return session, read_chunk_frames(session)
        except ValueError as error:
            raise ModelError(
                f"{self._directory / filename} cannot stream: {error}", hint=REINSTALL_HINT
            ) from error

    def _check_shapes(
        self, filename: str, session: InferenceSession, expected: tuple[list[int], list[int]]
    ) -> None:
        """Raise ModelError unless the first input and output have the `expected` shapes."""
        actual = session.get_inputs()[0].shape, session.get_outputs()[0].shape
        if actual != expected:
            raise ModelError(
                f"{self._directory / filename} turns {actual[0]} into {actual[1]}, but by "
                f"{DESCRIPTION_FILENAME} it should turn {expected[0]} into {expected[1]}",
                hint=REINSTALL_HINT,
            )
