"""The HTML report of `audit run`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from edge.audit.attacks import reconstruction, side_channels
from edge.audit.attacks.conditions import format_psf_attack_name
from edge.audit.metrics import anonymity
from edge.audit.metrics.evaluator import CHANCE_EER, CHANCE_WER
from edge.audit.report.media import render_page
from edge.audit.report.plots import encode_image_uri, plot_ece_profiles
from edge.audit.report.verdict import Verdict, pair_attack_rows
from edge.audit.rows import FILM, ORIGINAL, Row

# Row key, axis label, scale factor and chance level of each panel.
_PANELS = (
    ("stoi", "STOI", 1, None),
    ("wer", "word error rate (%)", 100, CHANCE_WER),
    ("eer", "speaker EER (%)", 100, CHANCE_EER),
)


def render_report_page(
    results: dict[str, Any], verdict: Verdict, known_percentages: Sequence[int]
) -> bytes:
    rows: list[Row] = results["rows"]
    by_mode: dict[str, list[Row]] = {}
    for pair in pair_attack_rows(rows):
        by_mode.setdefault(pair[0]["mode"], []).extend(pair)
    has_sweep = len(known_percentages) > 1 and any(
        row["name"] == format_psf_attack_name(known_percentages[0]) for row in rows
    )
    # A film is the strongest attack: every other one only estimates the screen.
    first_mode = next(iter(by_mode), "")
    profiles = {
        ", ".join(filter(None, (row["name"], row["mode"], row["role"]))): row["ece_profile"]
        for row in rows
        if row["name"] in (ORIGINAL, anonymity.OA, anonymity.AA)
        or (row["name"] == FILM and (row["role"] == "default" or row["mode"] == first_mode))
    }
    return render_page(
        "report.html",
        title="What lmic-edge leaks",
        verdict=verdict,
        shades={"leak": "bad", "unclear": "unsure", "inconclusive": "unsure"}
        | dict.fromkeys(["chance", "no-leak-found"], "good"),
        setup=results["setup"],
        others=[row for row in rows if row["role"] == "control"],
        anonymity=results["anonymity"],
        anonymised=[row for row in rows if row["role"] == anonymity.ROLE],
        by_mode=by_mode,
        sweep=encode_image_uri(_plot_mask_sweep(by_mode, known_percentages)) if has_sweep else "",
        profiles=encode_image_uri(plot_ece_profiles(profiles)),
        footprints=results["footprints"],
        footprint_seconds=side_channels.RECORDING_SECONDS,
        masks=reconstruction.TRAINING_MASK_COUNT,
        known_exposures=reconstruction.KNOWN_EXPOSURE_COUNT,
    )


def _plot_mask_sweep(by_mode: dict[str, list[Row]], known_percentages: Sequence[int]) -> Figure:
    """Plot STOI, WER and EER against the percentage of the mask that the attacker knows."""
    figure = Figure((11, 3.6), layout="constrained")
    for axes, (measure, label, scale, target) in zip(figure.subplots(1, 3), _PANELS, strict=True):
        for color, (mode, rows) in enumerate(by_mode.items()):
            for role, line_style in (("default", "-"), ("unscrambled", "--")):
                estimates = {row["name"]: row[measure] for row in rows if row["role"] == role}
                value, low, high = (
                    scale
                    * np.array(
                        [
                            estimates[format_psf_attack_name(percent)][part]
                            for percent in known_percentages
                        ]
                    )
                    for part in ("value", "low", "high")
                )
                name = mode if role == "default" and measure == "stoi" else None
                axes.plot(known_percentages, value, f"C{color}{line_style}", marker=".", label=name)
                axes.fill_between(
                    known_percentages, low, high, color=f"C{color}", alpha=0.1, linewidth=0
                )
        if target:
            axes.axhline(scale * target, color="0.4", linestyle=":")
        # The square root spreads out the small percentages.
        axes.set_xscale("function", functions=(lambda w: np.sqrt(np.abs(w)), np.square))
        axes.set(
            xlim=(known_percentages[0], known_percentages[-1]),
            xticks=known_percentages,
            xlabel="W (%)",
            ylabel=label,
        )
        axes.set_ylim(bottom=0)
    figure.legend(loc="outside upper center", ncols=len(by_mode), frameon=False)
    return figure
