"""Plotting and encoding of figures, without a display."""

import base64
import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from edge.audit.metrics.zebra import PRIOR_LOG10_ODDS, ScoreBins, compute_ece_profile


def plot_ece_profiles(profiles: Mapping[str, Sequence[float]]) -> Figure:
    figure = Figure((8, 3.6), layout="constrained")
    axes = figure.subplots()
    prior_profile = compute_ece_profile(ScoreBins(np.ones(1), np.ones(1)))
    axes.plot(PRIOR_LOG10_ODDS, prior_profile, color="0.8", linewidth=6, label="no evidence")
    for label, profile in profiles.items():
        axes.plot(PRIOR_LOG10_ODDS, profile, label=label)
    axes.set(xlabel="prior log10 odds", ylabel="empirical cross-entropy (bit)", ylim=(-0.03, 1.05))
    axes.legend(fontsize="small", frameon=False)
    return figure


def plot_estimates(
    panels: Mapping[str, Mapping[str, tuple[float, tuple[float, float] | None]]],
) -> Figure:
    """Plot one panel for each metric, with the value and interval of each label on its own line."""
    line_count = max(map(len, panels.values()))
    figure = Figure((8, 0.9 + 0.25 * line_count), layout="constrained")
    [all_axes] = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    for axes, (metric_name, estimates) in zip(all_axes, panels.items(), strict=True):
        for label, (value, interval) in estimates.items():
            axes.plot(interval or (value, value), [label, label], color="C0")
            axes.plot([value], [label], "o", color="C0")
        axes.set_xlabel(metric_name)
        axes.grid(color="0.9")
    all_axes[0].set_ylim(line_count - 0.5, -0.5)
    return figure


def encode_figure(figure: Figure, image_format: str = "png") -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=image_format, dpi=120)
    return file.getvalue()


def encode_image_uri(figure: Figure) -> str:
    return "data:image/png;base64," + base64.b64encode(encode_figure(figure)).decode()
