"""Write the enclosure's STL files and drawing to OUTPUT_DIRECTORY. Lengths are in millimeters."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from firmware.enclosure.dimensions import Dimensions
from firmware.enclosure.drawing import save_drawing
from firmware.enclosure.parts import make_printable_parts
from firmware.enclosure.stl import encode_stl

_OPTIONS: list[click.Parameter] = [
    click.Option(
        [f"--{parameter.name.replace('_', '-')}"],
        default=parameter.default,
        help=parameter.metadata["help"],
        show_default=True,
    )
    for parameter in fields(Dimensions)
]


@click.command(help=__doc__, params=_OPTIONS)
@click.argument("output_directory", type=click.Path(file_okay=False, path_type=Path))
def main(output_directory: Path, **parameters: Any) -> None:
    try:
        dimensions = Dimensions(**parameters)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, part in make_printable_parts(dimensions).items():
        (output_directory / f"{name}.stl").write_bytes(encode_stl(part))
    save_drawing(dimensions, output_directory / "drawing.svg")
    click.echo(f"Wrote the STL files and drawing.svg to {output_directory}.")


if __name__ == "__main__":
    main()
