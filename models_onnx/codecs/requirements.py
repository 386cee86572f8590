"""Predicts whether this machine can run a published codec, before its weights are downloaded."""

import math
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from models_onnx.arrays import Floats
from models_onnx.codecs import dac
from models_onnx.graphs.builder import GraphBuilder
from models_onnx.graphs.streaming import GraphStream, open_session

# Building DAC peaks at about 1,250 MB, and the operating system needs memory too.
MIN_MEMORY_MEGABYTES = 1500
_INPUT_CHANNELS = 64
# The last block has three quarters of the encoder's weights, so the probe omits it.
_PROBE_STRIDES = dac.STRIDES[:-1]
# A block's arithmetic is proportional to its row rate times its squared channel count.
_BLOCK_COSTS = 4.0 ** np.arange(len(dac.STRIDES)) / np.cumprod((1, *dac.STRIDES[:-1]))
_PROBE_COST_FRACTION = _BLOCK_COSTS[:-1].sum() / _BLOCK_COSTS.sum()
_PROBE_RUN_COUNT = 4


def get_memory_megabytes() -> float:
    """Return the size of physical memory, or infinity on Windows, which has no `sysconf`."""
    if sys.platform == "win32":
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 10**6


def estimate_encoding_seconds(sample_rate: int) -> float:
    """Return the time that DAC's encoder would take for one second of audio at `sample_rate`.

    This times the encoder's first three blocks with constant weights. X-Codec's encoder contains
    DAC's, so for that codec the result is a lower bound.
    """
    chunk = np.full(dac.CHUNK_FRAMES * dac.HOP_SAMPLES, 0.1, np.float32)
    graph = GraphBuilder(dac.CHUNK_FRAMES, [len(chunk)])
    output = dac.DacBuilder(graph, _create_probe_weight).build_encoder("encoder", _PROBE_STRIDES)
    with tempfile.TemporaryDirectory() as directory:
        graph.save_stream(path := Path(directory, "probe.onnx"), output)
        stream = GraphStream(open_session(path, thread_count=0), np.float32)
    durations = []
    for _ in range(_PROBE_RUN_COUNT):
        start_time = time.perf_counter()
        stream.push_rows(chunk)
        durations.append(time.perf_counter() - start_time)
    return float(min(durations) / _PROBE_COST_FRACTION * sample_rate / len(chunk))


def _create_probe_weight(name: str) -> Floats:
    """Return a constant tensor for the weight `name`, with its shape in the published encoder."""
    layer, _, kind = name.removeprefix("encoder.").rpartition(".")
    shape: tuple[int, int, int]
    match layer.split("."):
        case ["conv1"]:
            shape = _INPUT_CHANNELS, 1, 7
        case ["block", index, "conv1"]:
            channels = _INPUT_CHANNELS << int(index)
            shape = 2 * channels, channels, 2 * dac.STRIDES[int(index)]
        case ["block", index, *_, sublayer]:
            channels = _INPUT_CHANNELS << int(index)
            shape = channels, channels, 7 if sublayer == "conv1" else 1
        case _:
            # The output layer is reduced to one channel, because it is not part of the estimate.
            shape = 1, _INPUT_CHANNELS << len(_PROBE_STRIDES), 3
    if kind == "weight":
        return np.full(shape, 1 / (shape[1] * shape[2]), np.float32)
    return np.ones(shape[0] if kind == "bias" else shape[1], np.float32)
