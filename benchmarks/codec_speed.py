"""Time the streaming codecs and PyTorch's DAC: `python -m benchmarks.codec_speed`.

DAC has seeded random weights here, which do not affect its speed.
"""

import os
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
import soundfile
import torch

from benchmarks.rigs import SAMPLE_RATE, print_table
from edge.demo.stages import SPEECH_PATH
from models_onnx.arrays import Floats, Ints
from models_onnx.codecs import catalog
from models_onnx.codecs.runtime import Codec
from tests.models_onnx.seeded_codecs import install_seeded_codec, write_seeded_dac

# Input arrives in blocks of a tenth of a second, as from a microphone.
_BLOCK_FRAMES = 5
# PyTorch processes whole clips without overlap, and its fastest clip length counts.
_PYTORCH_CLIP_SECONDS = (1, 2, 5, 10)
_PYTORCH_LABEL = "DAC in PyTorch, whole passes"


def encode_stream(codec: Codec, audio: Floats) -> Ints:
    encoder, block_size = codec.create_encoder(), _BLOCK_FRAMES * codec.info.hop
    codes = [
        codec.quantize_latents(encoder.push_rows(audio[start : start + block_size]))
        for start in range(0, len(audio), block_size)
    ]
    return np.concatenate([*codes, codec.quantize_latents(encoder.flush_output())])


def decode_stream(codec: Codec, codes: Ints) -> Floats:
    decoder = codec.create_decoder()
    blocks = [
        decoder.push_rows(codes[start : start + _BLOCK_FRAMES])
        for start in range(0, len(codes), _BLOCK_FRAMES)
    ]
    return np.concatenate([*blocks, decoder.flush_output()])


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--threads", "thread_count", default=1, help="One is timed in CPU time, and more in wall time."
)
@click.option("--seconds", default=20, type=click.IntRange(min=max(_PYTORCH_CLIP_SECONDS)))
@click.option("--repeats", "repeat_count", default=3)
def main(thread_count: int, seconds: int, repeat_count: int) -> None:
    timer = time.process_time if thread_count == 1 else time.perf_counter

    def measure_cost(audio_seconds: float, *functions: Callable[[], object]) -> list[float]:
        """Return each function's fastest time, in milliseconds per second of audio."""
        return [
            1000
            * min(timeit.repeat(function, timer=timer, repeat=repeat_count, number=1))
            / audio_seconds
            for function in functions
        ]

    speech = soundfile.read(SPEECH_PATH, dtype="float32")[0]
    audio = np.resize(speech, seconds * SAMPLE_RATE)
    torch.set_num_threads(thread_count)
    # The encoding and decoding costs, by row label.
    costs = {}
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
        os.environ["LMIC_MODELS"] = scratch
        pytorch_dac = write_seeded_dac(Path(scratch) / "source", full_size=True)
        install_seeded_codec(catalog.DAC, Path(scratch) / "source", speech)
        for name in (*catalog.BUILT_IN_CODECS, catalog.DAC):
            codec = catalog.load_codec(name, thread_count if name == catalog.DAC else 1)
            # These two calls load the networks before they are timed.
            codes = encode_stream(codec, audio)
            codec.create_decoder()
            costs[name] = measure_cost(
                seconds, partial(encode_stream, codec, audio), partial(decode_stream, codec, codes)
            )
        # `codec` and `codes` are now DAC's.
        pytorch_costs = []
        for clip_seconds in _PYTORCH_CLIP_SECONDS:
            sample_count = clip_seconds * SAMPLE_RATE
            samples = torch.from_numpy(audio[None, None, :sample_count])
            frames = torch.from_numpy(codes.T[None, :, : sample_count // codec.info.hop])
            pytorch_costs.append(
                measure_cost(
                    clip_seconds,
                    partial(pytorch_dac.encode, samples),
                    partial(pytorch_dac.decode, None, frames),
                )
            )
    costs[_PYTORCH_LABEL] = np.min(pytorch_costs, axis=0).tolist()
    print_table(
        [
            {
                "codec": label,
                "encode, ms per audio second": f"{cost[0]:.1f}",
                "decode": f"{cost[1]:.1f}",
                "speed against PyTorch's DAC": "{:.2f}x, {:.2f}x".format(
                    *np.divide(costs[_PYTORCH_LABEL], cost)
                ),
            }
            for label, cost in costs.items()
        ]
    )


if __name__ == "__main__":
    main()
