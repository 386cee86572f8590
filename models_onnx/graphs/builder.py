"""Builds streaming ONNX graphs: fixed-size chunks in and out, with state carried between chunks.

Tensors are laid out (time, channels), which turns every convolution into a matrix product. A layer
with lookahead delays its output, so each tensor records its delay. The inputs `start` and `end`
give the chunk's first frame and the recording's length in frames. Each layer uses them to see zeros
outside the recording, exactly as in one padded pass over the whole recording.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from models_onnx.arrays import Floats, Ints

type Operand = str | float | list[int] | NDArray[Any]


@dataclass(frozen=True)
class StreamTensor:
    """One chunk of a (time, channels) tensor: its ONNX name, its shape, and its delay in rows."""

    name: str
    row_count: int
    channel_count: int
    delay_rows: int = 0
    missing_rows: int = 0  # The number of rows that the recording's last frame lacks.


class GraphBuilder:
    """An ONNX graph under construction, whose input `input` holds `chunk_frames` frames."""

    def __init__(
        self, chunk_frames: int, shape: list[int], element_type: int = TensorProto.FLOAT
    ) -> None:
        self.chunk_frames = chunk_frames
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs = [helper.make_tensor_value_info("input", element_type, shape)]
        self._next_states: list[onnx.ValueInfoProto] = []

    def add_node(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        """Add a node and return its output's name. String operands name existing tensors."""
        inputs = [self.add_constant(operand) for operand in operands]
        name = f"n{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def add_constant(self, value: Operand) -> str:
        """Return a tensor name for `value`. A float16 array is stored so, and cast when loaded."""
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        is_float16 = array.dtype == np.float16
        if not is_float16:
            array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        name = f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(array, name))
        return self.add_node("Cast", name, to=TensorProto.FLOAT) if is_float16 else name

    def apply_op(
        self, op_type: str, x: StreamTensor, *operands: Operand, **attributes: Any
    ) -> StreamTensor:
        """Add a node whose first input is `x`. The result keeps the metadata of `x`."""
        return replace(x, name=self.add_node(op_type, x.name, *operands, **attributes))

    def apply_linear(self, x: StreamTensor, weight: Floats, bias: Floats) -> StreamTensor:
        """Return x @ weight + bias."""
        return replace(self.apply_op("Gemm", x, weight, bias), channel_count=weight.shape[1])

    def split_channels(self, x: StreamTensor, part_count: int) -> list[StreamTensor]:
        """Split the channels of `x` into `part_count` equal parts."""
        width = x.channel_count // part_count
        slices = [
            self.apply_op("Slice", x, [n * width], [(n + 1) * width], [1])
            for n in range(part_count)
        ]
        return [replace(part, channel_count=width) for part in slices]

    def split_rows(self, x: StreamTensor, factor: int) -> StreamTensor:
        """Reshape each row of `x` into `factor` consecutive rows."""
        row_count, channel_count = x.row_count * factor, x.channel_count // factor
        name = self.add_node("Reshape", x.name, [row_count, channel_count])
        return StreamTensor(
            name, row_count, channel_count, x.delay_rows * factor, x.missing_rows * factor
        )

    def align_delay(self, early: StreamTensor, late: StreamTensor) -> str:
        """Delay `early` to match the delay of `late`, and return the result's name."""
        if late.delay_rows <= early.delay_rows:
            return early.name
        return self.add_node(
            "Slice",
            self._prepend_state(early, late.delay_rows - early.delay_rows),
            [0],
            [late.row_count],
        )

    def add_aligned(self, early: StreamTensor, late: StreamTensor) -> StreamTensor:
        """Return the sum of two tensors, after delaying `early` to match `late`."""
        return self.apply_op("Add", late, self.align_delay(early, late))

    def prepend_context(
        self, x: StreamTensor, span: int, left_padding: int, stride: int = 1
    ) -> StreamTensor:
        """Prepend past rows to `x`, so that output row n can read rows n * stride + [0, span).

        `left_padding` is that of the convolution. The result carries the row count and delay of the
        convolution's output.
        """
        delay = -(-(x.delay_rows + span - left_padding - stride) // stride)
        masked = self.apply_op(
            "Mul",
            x,
            self.build_validity_mask(
                x.row_count, x.row_count // self.chunk_frames, x.delay_rows, x.missing_rows
            ),
        )
        extended = self._prepend_state(masked, delay * stride + left_padding - x.delay_rows)
        return StreamTensor(extended, x.row_count // stride, x.channel_count, delay, x.missing_rows)

    def gather_windows(
        self,
        x: StreamTensor,
        kernel_size: int,
        left_padding: int,
        stride: int = 1,
        dilation: int = 1,
    ) -> StreamTensor:
        """Concatenate in each row the `kernel_size` rows that a convolution would read (im2col)."""
        x = self.prepend_context(x, (kernel_size - 1) * dilation + 1, left_padding, stride)
        index: Ints = np.arange(x.row_count)[:, None] * stride + np.arange(kernel_size) * dilation
        flat = self.add_node("Flatten", self.add_node("Gather", x.name, index))
        return replace(x, name=flat, channel_count=kernel_size * x.channel_count)

    def build_fourier_basis(self, size: int) -> str:
        """Add the Hann-windowed real DFT matrix (size, 2 * bins): cosines, then negative sines.

        The graph computes the matrix when it is loaded, which keeps the file small.
        """
        time = np.arange(size)[:, None]
        phase_indices = self.add_node(
            "Mod", self.add_node("Mul", time, np.arange(size // 2 + 1)), size
        )
        angles = self.add_node(
            "Mul", self.add_node("Cast", phase_indices, to=TensorProto.FLOAT), -2 * np.pi / size
        )
        sinusoids = self.add_node(
            "Concat", self.add_node("Cos", angles), self.add_node("Sin", angles), axis=1
        )
        return self.add_node("Mul", sinusoids, np.sin(np.pi * time / size) ** 2)

    def save_stream(self, path: Path, y: StreamTensor) -> None:
        """Save a streaming graph with the output `y`. A single channel is saved as a vector."""
        shape = [y.row_count, y.channel_count] if y.channel_count > 1 else [y.row_count]
        self._inputs[1:1] = [
            helper.make_tensor_value_info(name, TensorProto.INT64, []) for name in ("start", "end")
        ]
        self.save_model(
            path, self.add_node("Reshape", y.name, shape), shape, TensorProto.FLOAT, y.delay_rows
        )

    def save_model(
        self, path: Path, output_name: str, shape: list[int], element_type: int, delay: int = 0
    ) -> None:
        """Save the graph, with the tensor `output_name` and then the next states as its outputs."""
        outputs = [
            helper.make_tensor_value_info(output_name, element_type, shape),
            *self._next_states,
        ]
        model = helper.make_model(
            helper.make_graph(self._nodes, path.stem, self._inputs, outputs),
            opset_imports=[helper.make_opsetid("", 17)],
            ir_version=8,
        )
        helper.set_model_props(model, {"frames": str(self.chunk_frames), "delay": str(delay)})
        # Constants are moved one at a time, because DAC's fill much of a Raspberry Pi's memory.
        while self._constants:
            model.graph.initializer.append(self._constants.pop())
        onnx.save(model, path)

    def build_validity_mask(
        self, row_count: int, rows_per_frame: int, delay: int, missing_rows: int = 0
    ) -> str:
        """Return the name of a column that is 1 for rows within the recording, else 0."""
        row = self.add_node(
            "Add",
            self.add_node("Mul", "start", rows_per_frame),
            np.arange(row_count)[:, None] - delay,
        )
        end_row = self.add_node("Sub", self.add_node("Mul", "end", rows_per_frame), missing_rows)
        is_valid = self.add_node(
            "And", self.add_node("Greater", row, -1), self.add_node("Less", row, end_row)
        )
        return self.add_node("Cast", is_valid, to=TensorProto.FLOAT)

    def _prepend_state(self, x: StreamTensor, past_rows: int) -> str:
        """Prepend the previous `past_rows` rows to `x`, and add a state tensor to carry them."""
        if not past_rows:
            return x.name
        state, shape = f"state{len(self._next_states)}", [past_rows, x.channel_count]
        extended = self.add_node("Concat", state, x.name, axis=0)
        next_state = self.add_node("Slice", extended, [x.row_count], [x.row_count + past_rows])
        self._inputs.append(helper.make_tensor_value_info(state, TensorProto.FLOAT, shape))
        self._next_states.append(
            helper.make_tensor_value_info(next_state, TensorProto.FLOAT, shape)
        )
        return extended
