"""Checks that the codec loads, and encodes faster than real time."""

import time

import numpy as np

from edge.doctor.results import CheckWarning
from edge.errors import ModelError
from models_onnx.codecs import catalog

_TEST_AUDIO_SECONDS = 4
# The camera's frames and the bundle need the processor too.
MAX_REAL_TIME_FACTOR = 0.7


def check_codec(codec_name: str, audio_seconds: int = _TEST_AUDIO_SECONDS) -> str:
    codec = catalog.load_verified_codec(codec_name)
    name, encoder = codec.info.name, codec.create_encoder()
    noise = np.random.default_rng(0).normal(0, 0.1, audio_seconds * codec.info.sample_rate)
    # The first pass also loads and warms the graphs.
    for _ in range(2):
        start_time = time.perf_counter()
        codec.quantize_latents(encoder.push_rows(noise.astype(np.float32)))
        real_time_factor = (time.perf_counter() - start_time) / audio_seconds
    detail = f"{name} takes {real_time_factor:.2f} s to encode a second"
    if real_time_factor > MAX_REAL_TIME_FACTOR:
        lighter_codec_hint = 'set codec = "lite-2" under [recording] in lmic.toml'
        is_too_slow = real_time_factor >= 1
        raise (ModelError if is_too_slow else CheckWarning)(
            f"{detail}, which is {'too' if is_too_slow else 'nearly too'} slow for a microphone",
            hint="stop other programs, and check the cooling"
            if name in catalog.BUILT_IN_CODECS
            else lighter_codec_hint,
        )
    return detail
