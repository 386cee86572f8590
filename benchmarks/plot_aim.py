"""Draw the guide's examples of `doctor --aim`: `python -m benchmarks.plot_aim docs/aim.png`."""

from dataclasses import replace
from pathlib import Path
from textwrap import fill
from typing import Any

import click
from matplotlib.figure import Figure

from edge.doctor.aim import iter_aim_measurements
from edge.rig.field.compact import sample_compact_parameters
from edge.rig.field.rig import create_field_rig
from edge.rig.preview import normalize_to_uint8
from edge.sim_config import SimSettings

_SEED = 0
# Each example's changes to the rig's parameters, and its disturbance.
_EXAMPLES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "Good": ({}, {}),
    "Bad: the gap is twice the focal distance": ({}, {"gap_factor": 2}),
    "Bad: the aperture is 1 mm off-center": ({}, {"mask_slide_mm": (0, 1)}),
    "Bad: room light leaks in": ({"ambient_share": 1.6}, {}),
}


@click.command(help=__doc__)
@click.argument("output_path", type=click.Path(dir_okay=False, path_type=Path))
def main(output_path: Path) -> None:
    parameters = sample_compact_parameters(_SEED, SimSettings())
    parameters = replace(parameters, gap_mm=3, offset_mm=(0, 0))
    figure = Figure((8.4, 8), layout="constrained")
    for axes, (title, (changes, disturbance)) in zip(
        figure.subplots(2, 2).flat, _EXAMPLES.items(), strict=True
    ):
        rig, simulation = create_field_rig(_SEED, 1, replace(parameters, **changes))
        simulation.schedule_disturbance(**disturbance)
        measurement = next(iter_aim_measurements(rig))
        if measurement.spot_image is None:
            raise click.ClickException(f"{title}: {measurement.advice}")
        gray = normalize_to_uint8(measurement.spot_image.mean(axis=0, keepdims=True))[0]
        axes.imshow(gray, cmap="gray", vmin=0, vmax=255)
        axes.set(title=title, xticks=[], yticks=[])
        axes.set_xlabel(fill(str(measurement), 48), loc="left", family="monospace", size=9)
    figure.savefig(output_path, dpi=100)


if __name__ == "__main__":
    main()
