"""A codec's self-test, which keeps it from making a recording that it cannot play."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from models_onnx.codecs.description import REINSTALL_HINT
from models_onnx.codecs.runtime import Codec
from models_onnx.errors import ModelError

# How far beyond the declared receptive field the measurement looks.
_MARGIN_FRAMES = 5


def validate_codec(codec: Codec) -> None:
    """Raise ModelError unless `codec` passes a round trip and keeps to its `reach_frames`."""
    check_roundtrip(codec)
    with _convert_errors(codec):
        if measure_receptive_field(codec) > (declared_frames := codec.info.reach_frames):
            raise ValueError(
                f"a code changes samples further away than reach_frames, which is {declared_frames}"
            )


def check_roundtrip(codec: Codec) -> None:
    """Encode and decode 0.5 s of noise, and raise ModelError if any stage gives invalid values."""
    info = codec.info
    noise = np.random.default_rng(0).normal(0, 0.1, info.sample_rate // 2).astype(np.float32)
    with _convert_errors(codec):
        latents = codec.create_encoder().process_all(noise)
        codes = codec.quantize_latents(latents)
        if not np.isfinite(latents).all():
            raise ValueError("encoder.onnx gives values that are not finite")
        if codes.min() < 0 or codes.max() >= info.codebook_size:
            raise ValueError(
                f"quantizer.onnx gives codes outside a codebook_size of {info.codebook_size}"
            )
        for count in {info.fewest_codebooks, info.codebooks}:
            if not np.isfinite(
                codec.with_codebooks(count).create_decoder().process_all(codes[:, :count])
            ).all():
                raise ValueError("decoder.onnx gives samples that are not finite")


def measure_receptive_field(codec: Codec) -> int:
    """Measure the decoder's one-sided receptive field in frames, by changing one frame's codes."""
    info, rng = codec.info, np.random.default_rng(0)
    center_index = info.reach_frames + _MARGIN_FRAMES
    codes = rng.integers(0, info.codebook_size, (2 * center_index + 1, info.codebooks))
    changed_codes = codes.copy()
    changed_codes[center_index] = (codes[center_index] + 1) % info.codebook_size
    is_changed = codec.create_decoder().process_all(codes) != codec.create_decoder().process_all(
        changed_codes
    )
    return int(np.abs(np.flatnonzero(is_changed) // info.hop - center_index).max(initial=0))


@contextmanager
def _convert_errors(codec: Codec) -> Iterator[None]:
    """Raise any failure in the block as a ModelError that names `codec`."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # onnxruntime's errors share no narrower base class.
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"the codec {codec.info.name} does not work: {cause}", hint=REINSTALL_HINT
        ) from error
