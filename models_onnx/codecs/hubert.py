"""HuBERT as part of a streaming graph, with attention limited to overlapping windows."""

import numpy as np

from models_onnx.arrays import Floats
from models_onnx.codecs.dac import HOP_SAMPLES, WeightLoader
from models_onnx.graphs.builder import GraphBuilder, StreamTensor

PAST_CONTEXT_FRAMES, FUTURE_CONTEXT_FRAMES = 108, 54
STRIDES = (5, 2, 2, 2, 2, 2, 2)
POSITION_KERNEL_SIZE, POSITION_GROUPS = 128, 16
_ROWS_PER_FRAME = HOP_SAMPLES // STRIDES[0]


class HubertBuilder:
    """Adds HuBERT to `graph`. Private methods take and return the names of ONNX tensors."""

    def __init__(
        self, graph: GraphBuilder, weights: WeightLoader, layer_count: int, head_count: int
    ) -> None:
        self._graph, self._add_node, self._weights = graph, graph.add_node, weights
        self._layer_count, self._head_count = layer_count, head_count
        self._hidden_size = len(weights("encoder.layer_norm.bias"))
        self._window_frames = PAST_CONTEXT_FRAMES + graph.chunk_frames + FUTURE_CONTEXT_FRAMES

    def build_layer_mean(self, sample_frames: StreamTensor) -> StreamTensor:
        """Return the mean of all layers' hidden states, for input with one frame of samples per
        row.

        A recording shorter than one chunk is processed as a whole, as the reference model does.
        """
        add_node, graph = self._add_node, self._graph
        # The convolutions need half a frame of additional samples at each end.
        window = graph.prepend_context(
            sample_frames, PAST_CONTEXT_FRAMES + FUTURE_CONTEXT_FRAMES + 3, PAST_CONTEXT_FRAMES + 1
        )
        samples = add_node(
            "Slice",
            add_node("Reshape", window.name, [1, 1, -1]),
            [HOP_SAMPLES // 2],
            [-HOP_SAMPLES // 2],
            [2],
        )
        delay = window.delay_rows + PAST_CONTEXT_FRAMES
        validity_mask = graph.build_validity_mask(self._window_frames, 1, delay)
        x = self._apply_layer_norm(
            self._extract_features(samples, delay), "feature_projection.layer_norm"
        )
        x = add_node("Mul", self._apply_linear(x, "feature_projection.projection"), validity_mask)
        states = [
            self._apply_layer_norm(
                add_node("Add", x, self._embed_positions(x)), "encoder.layer_norm"
            )
        ]
        attention_mask = add_node(
            "Mul", add_node("Sub", add_node("Transpose", validity_mask), 1.0), 1e9
        )
        for layer in range(self._layer_count):
            states.append(
                self._build_transformer_layer(states[-1], f"encoder.layers.{layer}", attention_mask)
            )
        name = add_node(
            "Slice",
            add_node("Mean", *states),
            [PAST_CONTEXT_FRAMES],
            [PAST_CONTEXT_FRAMES + graph.chunk_frames],
        )
        return StreamTensor(name, graph.chunk_frames, self._hidden_size, window.delay_rows)

    def _extract_features(self, x: str, delay: int) -> str:
        """Apply the convolutional feature extractor, giving (frames, channels)."""
        add_node = self._add_node
        for index, stride in enumerate(STRIDES):
            name = f"feature_extractor.conv_layers.{index}"
            x = add_node("Conv", x, self._weights(f"{name}.conv.weight"), strides=[stride])
            x = self._apply_gelu(
                x if index else self._normalize_over_time(x, f"{name}.layer_norm", delay)
            )
        return add_node("Transpose", add_node("Squeeze", x, [0]))

    def _normalize_over_time(self, x: str, name: str, delay: int) -> str:
        """Apply per-channel group normalization, with statistics from valid time steps only."""
        add_node, rows_per_frame = self._add_node, _ROWS_PER_FRAME
        validity_mask = self._graph.build_validity_mask(
            rows_per_frame * (self._window_frames + 1) - 1,
            rows_per_frame,
            rows_per_frame * delay,
            1 - rows_per_frame,
        )
        mean_weights = add_node(
            "Div", validity_mask, add_node("Max", add_node("ReduceSum", validity_mask), 1.0)
        )
        x = add_node("Sub", x, add_node("MatMul", x, mean_weights))
        x = add_node(
            "Div",
            x,
            add_node(
                "Sqrt",
                add_node("Add", add_node("MatMul", add_node("Mul", x, x), mean_weights), 1e-5),
            ),
        )
        weight, bias = (self._weights(f"{name}.{part}")[:, None] for part in ("weight", "bias"))
        return add_node("Add", add_node("Mul", x, weight), bias)

    def _embed_positions(self, x: str) -> str:
        """Return the convolutional position embedding of `x`."""
        add_node, name = self._add_node, "encoder.pos_conv_embed.conv"
        x = add_node(
            "Conv",
            add_node("Unsqueeze", add_node("Transpose", x), [0]),
            self._read_normalized_weight(name),
            self._weights(f"{name}.bias"),
            group=POSITION_GROUPS,
            pads=[POSITION_KERNEL_SIZE // 2, POSITION_KERNEL_SIZE // 2 - 1],
        )
        return add_node("Transpose", add_node("Squeeze", self._apply_gelu(x), [0]))

    def _read_normalized_weight(self, name: str) -> Floats:
        """Return the weight g v / norm(v) of a weight-normalized layer."""
        # PyTorch versions store g and v under two different pairs of names.
        try:
            magnitude, direction = (self._weights(f"{name}.weight_{part}") for part in "gv")
        except KeyError:
            stem = f"{name}.parametrizations.weight.original"
            magnitude, direction = (self._weights(f"{stem}{part}") for part in "01")
        return np.asarray(magnitude * direction / np.linalg.norm(direction, axis=(0, 1)))

    def _build_transformer_layer(self, x: str, name: str, attention_mask: str) -> str:
        """Apply one post-norm transformer layer. `attention_mask` is added to the scores."""
        add_node, head_shape = self._add_node, [self._window_frames, self._head_count, -1]
        query, key, value = (
            add_node(
                "Transpose",
                add_node(
                    "Reshape", self._apply_linear(x, f"{name}.attention.{part}_proj"), head_shape
                ),
                perm=axis_order,
            )
            for part, axis_order in (("q", [1, 0, 2]), ("k", [1, 2, 0]), ("v", [1, 0, 2]))
        )
        scores = add_node(
            "Mul", add_node("MatMul", query, key), (self._head_count / self._hidden_size) ** 0.5
        )
        attended = add_node(
            "MatMul", add_node("Softmax", add_node("Add", scores, attention_mask)), value
        )
        attended = add_node("Flatten", add_node("Transpose", attended, perm=[1, 0, 2]))
        x = add_node("Add", x, self._apply_linear(attended, f"{name}.attention.out_proj"))
        x = self._apply_layer_norm(x, f"{name}.layer_norm")
        y = self._apply_gelu(self._apply_linear(x, f"{name}.feed_forward.intermediate_dense"))
        x = add_node("Add", x, self._apply_linear(y, f"{name}.feed_forward.output_dense"))
        return self._apply_layer_norm(x, f"{name}.final_layer_norm")

    def _apply_linear(self, x: str, name: str) -> str:
        return self._add_node(
            "Gemm", x, self._weights(f"{name}.weight").T, self._weights(f"{name}.bias")
        )

    def _apply_layer_norm(self, x: str, name: str) -> str:
        parts = (self._weights(f"{name}.{part}") for part in ("weight", "bias"))
        return self._add_node("LayerNormalization", x, *parts)

    def _apply_gelu(self, x: str) -> str:
        add_node = self._add_node
        return add_node(
            "Mul",
            add_node("Mul", x, add_node("Add", add_node("Erf", add_node("Div", x, 2**0.5)), 1.0)),
            0.5,
        )
