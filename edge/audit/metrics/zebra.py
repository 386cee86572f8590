"""Speaker linkability metrics: ROCCH-EER, Cllr and ZEBRA (Nautsch et al., 2020)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import expit

from models_onnx.arrays import Bools, Floats

PRIOR_LOG10_ODDS = np.linspace(-4, 4, 81)
# The upper limit of `log10_l` for each ZEBRA category. Category F has none.
_TAG_LIMITS = {"0": 0, "A": 1, "B": 2, "C": 4, "D": 5, "E": 6}


@dataclass(frozen=True)
class ZebraMetrics:
    eer: float
    cllr: float
    min_cllr: float
    d_ece: float
    log10_l: float
    tag: str


@dataclass(frozen=True)
class ScoreBins:
    """The numbers of target and non-target trials in each score bin, in ascending order."""

    targets: Floats
    nontargets: Floats

    @classmethod
    def from_scores(
        cls, scores: Floats, is_target: Bools, weights: Floats | None = None
    ) -> "ScoreBins":
        """Create one bin per distinct score. `weights` gives the multiplicity of each trial."""
        weights = np.ones(len(scores)) if weights is None else weights
        counted = weights > 0
        bin_indices = np.unique(scores[counted], return_inverse=True)[1]
        weights, is_target = weights[counted], is_target[counted]
        counts = (
            np.bincount(bin_indices, weights * is_member) for is_member in (is_target, ~is_target)
        )
        return cls(*(count.astype(np.float64) for count in counts))

    def pool_adjacent_violators(self) -> "ScoreBins":
        """Merge bins until the target fraction is non-decreasing (the PAV algorithm)."""
        starts = _fit_isotonic(self.targets, self.nontargets).blocks[:-1]
        return ScoreBins(
            np.add.reduceat(self.targets, starts), np.add.reduceat(self.nontargets, starts)
        )

    def compute_eer(self) -> float:
        """Return the EER of pooled bins, whose edges are the vertices of the ROC convex hull."""
        misses = np.r_[0, self.targets.cumsum()] / self.targets.sum()
        false_alarms = 1 - np.r_[0, self.nontargets.cumsum()] / self.nontargets.sum()
        return float(np.interp(0, misses - false_alarms, misses))

    def compute_d_ece(self) -> float:
        """Return the expected disclosure of pooled bins in bits, averaged over all priors."""
        total = 0.0
        for fractions, llrs in self._compute_class_llrs():
            # The closed form is ill-conditioned near zero, so its Taylor series is used there.
            series = llrs / 6 - llrs**2 / 24
            safe_llrs = np.where(np.abs(llrs) < 1e-3, 1, llrs)
            closed_form = 0.25 + (safe_llrs - np.expm1(safe_llrs)) / (2 * np.expm1(safe_llrs) ** 2)
            total += float(fractions @ np.where(np.abs(llrs) < 1e-3, series, closed_form))
        return max(0.0, float(total / np.log(2)))

    def compute_ece(self, prior_log_odds: Floats) -> Floats:
        """Return the empirical cross-entropy of pooled bins in bits, at each prior."""
        entropy = np.zeros(len(prior_log_odds))
        for (fractions, llrs), sign in zip(self._compute_class_llrs(), (1, -1), strict=True):
            odds = sign * prior_log_odds
            entropy += expit(odds) * (np.logaddexp(0, -(llrs + odds[:, None])) @ fractions)
        return np.asarray(entropy / np.log(2))

    def compute_worst_log10_ratio(self) -> float:
        """Return the largest |log10 likelihood ratio| of unpooled bins.

        Dummy trials at both ends apply Laplace's rule of succession.
        """
        dummies = np.r_[1, 0, self.targets, 1, 0], np.r_[0, 1, self.nontargets, 0, 1]
        posteriors = _fit_isotonic(*dummies).x[2:-2]
        ratios = posteriors / (1 - posteriors) * self.nontargets.sum() / self.targets.sum()
        return float(np.abs(np.log10(ratios)).max())

    def _compute_class_llrs(self) -> list[tuple[Floats, Floats]]:
        """Return, for targets and non-targets, each bin's fraction and LLR for the true class."""
        targets = self.targets / self.targets.sum()
        nontargets = self.nontargets / self.nontargets.sum()
        class_llrs = []
        for true_class, other_class in ((targets, nontargets), (nontargets, targets)):
            # A ratio of e^200 represents infinity.
            ratios = true_class[true_class > 0] / other_class[true_class > 0].clip(np.exp(-200))
            class_llrs.append((true_class[true_class > 0], np.log(ratios)))
        return class_llrs


def _fit_isotonic(targets: Floats, nontargets: Floats) -> Any:
    return isotonic_regression(targets / (targets + nontargets), weights=targets + nontargets)


def compute_ece_profile(pooled: ScoreBins) -> list[float]:
    """Return the empirical cross-entropy in bits at each of `PRIOR_LOG10_ODDS`."""
    return [float(bits) for bits in pooled.compute_ece(PRIOR_LOG10_ODDS * np.log(10))]


def has_reversed_polarity(scores: Floats, is_target: Bools) -> bool:
    """Return whether the negated `scores` disclose more, as they do if they are distances."""
    forwards, backwards = (
        ScoreBins.from_scores(s, is_target).pool_adjacent_violators().compute_d_ece()
        for s in (scores, -scores)
    )
    return backwards > forwards + 1e-12


def compute_zebra_metrics(scores: Floats, is_target: Bools) -> ZebraMetrics:
    """Compute all metrics. Both classes must occur, and high `scores` mean the same speaker."""
    bins = ScoreBins.from_scores(scores, is_target)
    pooled, worst = bins.pool_adjacent_violators(), round(bins.compute_worst_log10_ratio(), 12)
    costs = np.logaddexp(0, np.where(is_target, -scores, scores)) / np.log(2)
    return ZebraMetrics(
        eer=pooled.compute_eer(),
        cllr=float(costs[is_target].mean() + costs[~is_target].mean()) / 2,
        min_cllr=round(float(pooled.compute_ece(np.zeros(1))[0]), 15),
        d_ece=pooled.compute_d_ece(),
        log10_l=worst,
        tag=next((tag for tag, limit in _TAG_LIMITS.items() if worst <= limit), "F"),
    )
