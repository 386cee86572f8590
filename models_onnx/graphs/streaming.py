"""Opens ONNX sessions, and runs streaming graphs as defined in `models_onnx.graphs.builder`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from models_onnx.arrays import Floats, Ints
from models_onnx.checksums import verify_packaged_file
from models_onnx.errors import ModelError

# The value of the `end` input while the recording's length is unknown.
UNKNOWN_END_FRAME = 2**40
MAX_CHUNK_FRAMES = 4096
MAX_DELAY_FRAMES = 4096
# The total number of values in a graph's inputs, state included, and in its first output.
MAX_TENSOR_VALUES = 1 << 25


class GraphStream:
    """Runs a graph on fixed-size chunks, so the output does not depend on how the input is split.

    `dtype` is that of the graph's input. `preprocess` is applied to each block of input rows.
    """

    def __init__(
        self,
        session: onnxruntime.InferenceSession,
        dtype: type[np.generic],
        preprocess: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray,
    ) -> None:
        self._session, self._preprocess = session, preprocess
        input_node, _, _, *states = session.get_inputs()
        metadata = session.get_modelmeta().custom_metadata_map
        self.chunk_frames, self.delay_rows = int(metadata["frames"]), int(metadata["delay"])
        self._chunk_rows, *row_shape = input_node.shape
        output_rows, *output_shape = session.get_outputs()[0].shape
        self._input_rows_per_frame = self._chunk_rows // self.chunk_frames
        self._output_rows_per_frame = output_rows // self.chunk_frames
        self._empty_output = np.empty((0, *output_shape), np.float32)
        self._pending_rows: NDArray[Any] = np.empty((0, *row_shape), dtype)
        self._state = {state.name: np.zeros(state.shape, np.float32) for state in states}
        self._start_frame = 0

    def push_rows(self, rows: Floats | Ints) -> Floats:
        """Append input rows, and return the output rows that they complete."""
        pending = np.concatenate(
            [self._pending_rows, self._preprocess(rows)], dtype=self._pending_rows.dtype
        )
        complete_rows = len(pending) - len(pending) % self._chunk_rows
        self._pending_rows = pending[complete_rows:].copy()
        chunks = pending[:complete_rows].reshape(-1, self._chunk_rows, *pending.shape[1:])
        return np.concatenate(
            [self._empty_output, *(self._run_chunk(chunk, UNKNOWN_END_FRAME) for chunk in chunks)]
        )

    def flush_output(self) -> Floats:
        """End the stream, zero-padding a partial last frame, and return the remaining output."""
        end_frame = self._start_frame + -(-len(self._pending_rows) // self._input_rows_per_frame)
        outputs: list[Floats] = [self._empty_output]
        while (
            end_frame
            and self._start_frame * self._output_rows_per_frame - self.delay_rows
            < end_frame * self._output_rows_per_frame
        ):
            chunk = np.zeros(
                (self._chunk_rows, *self._pending_rows.shape[1:]), self._pending_rows.dtype
            )
            chunk[: len(self._pending_rows)] = self._pending_rows
            self._pending_rows = self._pending_rows[:0]
            outputs.append(self._run_chunk(chunk, end_frame))
        return np.concatenate(outputs)

    def process_all(self, rows: Floats | Ints) -> Floats:
        """Append the last input rows, end the stream, and return all the remaining output."""
        return np.concatenate([self.push_rows(rows), self.flush_output()])

    def _run_chunk(self, chunk: NDArray[Any], end_frame: int) -> Floats:
        """Run one chunk, and return its output rows that lie between frame 0 and `end_frame`."""
        frame_range = {
            "start": np.array(self._start_frame, np.int64),
            "end": np.array(end_frame, np.int64),
        }
        output, *state = self._session.run(None, {"input": chunk, **frame_range, **self._state})
        self._state = dict(zip(self._state, state, strict=True))
        first_row = self._start_frame * self._output_rows_per_frame - self.delay_rows
        self._start_frame += self.chunk_frames
        return np.asarray(
            output[max(0, -first_row) : end_frame * self._output_rows_per_frame - first_row]
        )


def read_chunk_frames(session: onnxruntime.InferenceSession) -> int:
    """Return the frames in a chunk. Raise ValueError if the graph cannot be run as a stream."""
    metadata, inputs = session.get_modelmeta().custom_metadata_map, session.get_inputs()
    if not all(metadata.get(name, "").isdecimal() for name in ("frames", "delay")):
        raise ValueError("its metadata must give `frames` and `delay`")
    if [node.name for node in inputs[:3]] != ["input", "start", "end"]:
        raise ValueError("its first inputs must be `input`, `start` and `end`")
    if len(session.get_outputs()) != len(inputs) - 2:
        raise ValueError("it must return the next value of each state")
    if not all(isinstance(length, int) for node in inputs for length in node.shape):
        raise ValueError("its inputs must have fixed shapes")
    frame_count, delay_rows = int(metadata["frames"]), int(metadata["delay"])
    if not 1 <= frame_count <= MAX_CHUNK_FRAMES:
        raise ValueError(f"`frames` is {frame_count}, and the limit is 1 to {MAX_CHUNK_FRAMES}")
    output_rows = next((n for n in session.get_outputs()[0].shape[:1] if isinstance(n, int)), 1)
    if delay_rows * frame_count > MAX_DELAY_FRAMES * output_rows:
        raise ValueError(
            f"`delay` is {delay_rows} rows, over the limit of {MAX_DELAY_FRAMES} frames"
        )
    return frame_count


def check_tensor_sizes(session: onnxruntime.InferenceSession) -> None:
    """Raise ValueError unless the graph has inputs, and its tensors fit `MAX_TENSOR_VALUES`."""
    if not session.get_inputs():
        raise ValueError("it has no inputs")
    value_count = sum(
        math.prod(length for length in node.shape if isinstance(length, int))
        for node in (*session.get_inputs(), session.get_outputs()[0])
    )
    if value_count > MAX_TENSOR_VALUES:
        raise ValueError(
            f"its inputs and output hold {value_count:,} values, "
            f"over the limit of {MAX_TENSOR_VALUES:,}"
        )


def open_session(
    path: Path, thread_count: int, hint: str = "reinstall lmic-edge"
) -> onnxruntime.InferenceSession:
    """Verify and load the graph at `path` on the CPU. A `thread_count` of 0 uses every core."""
    verify_packaged_file(path, hint)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4  # Failures are raised below, so only fatal errors are logged.
    # Idle worker threads would otherwise spin between chunks and waste CPU time.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no narrower base.
        raise ModelError(f"cannot load {path}: {error}", hint=hint) from error
