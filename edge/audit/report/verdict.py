"""The overall verdict of an audit, derived from its rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from edge.audit.rows import Row


@dataclass(frozen=True)
class Verdict:
    # "leak", "inconclusive" or "no-leak-found"
    status: str
    headline: str
    details: list[str]


def pair_attack_rows(rows: Sequence[Row]) -> list[tuple[Row, Row]]:
    """Pair each attack on the defaults with the same attack on the unscrambled configuration."""
    unscrambled_rows = {
        (row["mode"], row["name"]): row for row in rows if row["role"] == "unscrambled"
    }
    return [
        (row, unscrambled_rows[row["mode"], row["name"]])
        for row in rows
        if row["role"] == "default"
    ]


def compute_verdict(rows: Sequence[Row]) -> Verdict:
    """Return the verdict. "no-leak-found" requires working controls and attacks in every mode."""
    pairs = pair_attack_rows(rows)
    if not pairs:
        return Verdict("inconclusive", "This run made no attack on the recorder.", [])
    leaks = [row for row, _ in pairs if row["outcome"] == "leak"]
    unclear = [row for row, _ in pairs if row["outcome"] == "unclear"]
    ineffective_attacks = [row for row, unscrambled in pairs if unscrambled["outcome"] != "leak"]
    failed_controls = [row for row in rows if row["role"] == "control" and row["outcome"] != "leak"]
    untested_modes = {row["mode"] for row in ineffective_attacks} - {
        row["mode"] for row, unscrambled in pairs if unscrambled["outcome"] == "leak"
    }
    details = [
        f"With the scrambler, {len(pairs) - len(leaks) - len(unclear)} of {len(pairs)} attacks sit "
        f"at chance. Without it, {len(pairs) - len(ineffective_attacks)} of them recover "
        "words or speakers."
    ]
    for matching_rows, sentence in (
        (leaks, "These leak with the scrambler on: {}."),
        (unclear, "These miss a target, by no more than a corpus this small can explain: {}."),
        (failed_controls, "Even these controls yield neither words nor speakers: {}."),
        (
            ineffective_attacks,
            "These fail even without the scrambler, so their failure proves nothing: {}.",
        ),
    ):
        if matching_rows:
            details.append(sentence.format(_format_row_names(matching_rows)))
    if leaks:
        return Verdict("leak", "The default settings leak.", details)
    if unclear or failed_controls or untested_modes:
        return Verdict("inconclusive", "No leak was found, but this run is inconclusive.", details)
    return Verdict(
        "no-leak-found", "No attack recovered words or speakers from the defaults.", details
    )


def _format_row_names(rows: Sequence[Row]) -> str:
    return "; ".join(
        ", ".join(row["name"] for row in rows if row["mode"] == mode) + (mode and f" in {mode}")
        for mode in dict.fromkeys(row["mode"] for row in rows)
    )
