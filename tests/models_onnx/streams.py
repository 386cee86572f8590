"""Helpers shared by the codec tests."""

from importlib.resources import files

import numpy as np
import soundfile

SPEECH = soundfile.read(files("edge") / "demo/speech.flac", dtype="float32")[0]


def run_stream(stream, data, split_indices=()):
    """Push `data` through `stream`, split at `split_indices`, and return all the output."""
    return np.concatenate(
        [*map(stream.push_rows, np.split(data, sorted(split_indices))), stream.flush_output()]
    )
