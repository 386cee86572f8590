"""Selects the bit rate of a multi-rate codec from the link's throughput."""

from collections.abc import Callable

from edge.errors import InputError
from models_onnx.codecs.runtime import Codec

# Headroom for catching up after a retry, a longer exposure or a slow write.
_MIN_TIMES_REAL_TIME = 1.3
_MIN_KBPS = 6


def select_min_bit_rate(codec: Codec) -> Codec:
    """Return `codec` at the lowest bit rate that automatic selection may use."""
    codebook_counts = (
        codebook_count
        for codebook_count, kbps in codec.info.kbps_by_codebook_count.items()
        if kbps >= _MIN_KBPS
    )
    return codec.with_codebooks(min(codebook_counts, default=codec.info.codebooks))


def select_max_sustainable_bit_rate(
    codec: Codec, compute_times_real_time: Callable[[Codec], float]
) -> Codec:
    """Return `codec` at the highest bit rate that runs at `_MIN_TIMES_REAL_TIME` or faster.

    On a slower link, return the highest bit rate that is as fast as the minimum one.
    """
    min_rate_codec = select_min_bit_rate(codec)
    required_speed = min(_MIN_TIMES_REAL_TIME, compute_times_real_time(min_rate_codec))
    for codebook_count in range(codec.info.codebooks, min_rate_codec.info.codebooks, -1):
        try:
            if (
                compute_times_real_time(candidate := codec.with_codebooks(codebook_count))
                >= required_speed
            ):
                return candidate
        except InputError:
            continue  # An exposure cannot hold even one frame.
    return min_rate_codec
