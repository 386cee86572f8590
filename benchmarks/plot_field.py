"""Plot recording speed against storage rate: `python -m benchmarks.plot_field CSV PNG`.

CSV has one row for each rig, with the columns `rig` ("reference" or "field SEED"),
`real_time_factor` and `kb_per_second`.
"""

import csv
from pathlib import Path

import click
from matplotlib.figure import Figure

from edge.rig.field.parameters import sample_parameters

_MARKER_BY_RIG_KIND = {"Field rig, LCD mask": "o", "Field rig, diffuser": "^", "Reference rig": "D"}


def _get_rig_kind(rig_name: str) -> str:
    if rig_name == "reference":
        return "Reference rig"
    parameters = sample_parameters(int(rig_name.removeprefix("field ")))
    return "Field rig, diffuser" if parameters.diffuser else "Field rig, LCD mask"


@click.command(help=__doc__)
@click.argument("csv_path", metavar="CSV", type=click.Path(exists=True, path_type=Path))
@click.argument("png_path", metavar="PNG", type=click.Path(path_type=Path))
def main(csv_path: Path, png_path: Path) -> None:
    with csv_path.open(newline="") as file:
        rows = list(csv.DictReader(file))

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for kind, marker in _MARKER_BY_RIG_KIND.items():
        matching_rows = [row for row in rows if _get_rig_kind(row["rig"]) == kind]
        axes.scatter(
            [float(row["real_time_factor"]) for row in matching_rows],
            [float(row["kb_per_second"]) for row in matching_rows],
            marker=marker,
            alpha=0.8,
            label=f"{kind} (n = {len(matching_rows)})",
        )
    axes.axvline(1, color="gray", linestyle="--", label="Real time")
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.set_xlabel("Recording speed (multiple of real time)")
    axes.set_ylabel("Storage (kB per second of audio)")
    axes.set_title("Speed and storage of the simulated rigs")
    axes.legend(loc="lower left", framealpha=1)
    figure.savefig(png_path, dpi=110)


if __name__ == "__main__":
    main()
