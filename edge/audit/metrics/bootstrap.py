"""Percentile confidence intervals from a bootstrap over clusters, such as speakers or clips."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from models_onnx.arrays import Floats, Ints

_RESAMPLE_COUNT = 400


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% confidence interval."""

    value: float
    low: float
    high: float


def draw_bootstrap_counts(cluster_count: int) -> Floats:
    """Return how often each resample (row) draws each cluster. Row 0 is the original sample."""
    probabilities = [1 / cluster_count] * cluster_count
    draws = np.random.default_rng(0).multinomial(cluster_count, probabilities, _RESAMPLE_COUNT)
    return np.vstack([np.ones(cluster_count), draws])


def estimate_ratio(counts: Floats, numerators: Floats, denominators: Floats | Ints) -> Estimate:
    """Estimate sum(numerators) / sum(denominators). `counts` has one column for each term."""
    numerator_sums, denominator_sums = counts @ numerators, counts @ denominators
    is_defined = denominator_sums > 0
    return summarize_bootstrap(
        list(numerator_sums[is_defined] / denominator_sums[is_defined]) or [1.0]
    )


def summarize_bootstrap(values: Sequence[float]) -> Estimate:
    """Return the estimate for `values`: the observed value, followed by its resamples."""
    low, high = np.percentile(values, [2.5, 97.5])
    return Estimate(float(values[0]), float(low), float(high))
