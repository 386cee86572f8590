"""The command-line parameters that the training commands share."""

from collections.abc import Callable
from pathlib import Path

import click

INPUT_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_DIRECTORY = click.Path(file_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)

type Command = Callable[..., None]


def add_training_options(peak_learning_rate: float) -> Callable[[Command], Command]:
    """Return a decorator that adds the parameters of a command that runs a `TrainingLoop`."""
    decorators: list[Callable[[Command], Command]] = [
        click.argument("data_directory", type=INPUT_DIRECTORY),
        click.argument("output_path", type=OUTPUT_FILE),
        click.option(
            "--seconds", default=1200.0, help="The learning rate reaches zero at this time."
        ),
        click.option("--batch-size", default=16),
        click.option(
            "--rate",
            "peak_learning_rate",
            default=peak_learning_rate,
            help="The peak learning rate.",
        ),
        click.option(
            "--start-from", "checkpoint_path", type=INPUT_FILE, help="The initial weights."
        ),
    ]

    def decorate_command(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate_command
