"""PESQ, which only the benchmarks use. `edge.audit.metrics.speech` has the other speech metrics."""

import pesq

from edge.audit.corpus import SAMPLE_RATE
from models_onnx.arrays import Floats


def compute_pesq_wb(original: Floats, decoded: Floats) -> float:
    """Return wideband PESQ (ITU-T P.862.2) of two aligned 16 kHz clips, from 1.04 to 4.64."""
    return float(pesq.pesq(SAMPLE_RATE, original, decoded, "wb"))
