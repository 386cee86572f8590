"""The public function that decodes latent frames to audio."""

from typing import Any

import numpy as np

from edge.api.arguments import check_argument_types
from edge.captures.normalization import restore_latents
from edge.errors import InputError
from models_onnx.arrays import Floats
from models_onnx.codecs import catalog


@check_argument_types
def decode_latents(
    frames: np.ndarray[Any, Any],
    *,
    codec: str | None = None,
    ranges: np.ndarray[Any, Any] | None = None,
) -> tuple[Floats, int]:
    """Quantize and decode latent frames. Return the mono samples and their sample rate.

    `frames` has the shape (count, latent size) or (count, rows, columns). With `ranges`, which has
    each frame's (minimum, maximum) latent value, `frames` holds screen levels from 0 to 255, as
    `reconstruct` writes them.
    """
    loaded_codec = catalog.load_codec(codec or catalog.get_default_codec_name())
    info = loaded_codec.info
    _require_finite_numbers("frames", frames)
    if frames.ndim not in (2, 3) or not len(frames) or frames[0].size != info.latent_size:
        raise InputError(
            f"`frames` has the shape {frames.shape}, but codec {info.name} needs one or more "
            f"frames of {info.latent_size} values",
            hint="put the frames on the first axis, and pass the `codec` that produced them",
        )
    latents = frames.reshape(len(frames), -1)
    if ranges is not None:
        _require_finite_numbers("ranges", ranges)
        if ranges.shape != (len(frames), 2):
            raise InputError(
                f"`ranges` has the shape {ranges.shape}, not {(len(frames), 2)}",
                hint="pass one (minimum, maximum) for each frame",
            )
        latents = restore_latents(frames, ranges)
    codes = loaded_codec.quantize_latents(latents)
    return loaded_codec.create_decoder().process_all(codes), info.sample_rate


def _require_finite_numbers(name: str, values: np.ndarray[Any, Any]) -> None:
    if values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        raise InputError(
            f"`{name}` of type {values.dtype} holds values that are not finite real numbers",
            hint="pass integers or floats, without NaN or infinity",
        )
