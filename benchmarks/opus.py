"""Opus at a constant bit rate, as the baseline for the built-in codecs."""

import io
from typing import Any

import av
import numpy as np
import soxr

from benchmarks.rigs import SAMPLE_RATE
from models_onnx.arrays import Floats

# FFmpeg always decodes Opus at this sample rate.
_DECODED_SAMPLE_RATE = 48000


def roundtrip_opus(audio: Floats, kbps: float) -> Floats:
    """Encode and decode 16 kHz `audio`. The result is aligned with it, and has its length."""
    file = io.BytesIO()
    with av.open(file, "w", "ogg") as output_container:
        options = {"vbr": "off", "application": "audio"}
        stream: Any = output_container.add_stream("libopus", SAMPLE_RATE, options, layout="mono")
        stream.bit_rate, stream.format = round(1000 * kbps), "flt"
        frame = av.AudioFrame.from_ndarray(audio.astype(np.float32)[None], "flt", "mono")
        frame.sample_rate, frame.pts = SAMPLE_RATE, 0
        output_container.mux([*stream.encode(frame), *stream.encode(None)])
    file.seek(0)
    with av.open(file, "r") as input_container:
        blocks = [frame.to_ndarray()[0] for frame in input_container.decode(audio=0)]
    decoded = soxr.resample(np.concatenate(blocks), _DECODED_SAMPLE_RATE, SAMPLE_RATE)
    return np.pad(decoded, (0, max(len(audio) - len(decoded), 0)))[: len(audio)]
