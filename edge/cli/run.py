"""The `run` command, which is the push-button service."""

from pathlib import Path

import click

from edge.cli.common import home_option


@click.command()
@click.option("--window", is_flag=True, help="Show the simulated screen and sensor; needs pygame.")
@home_option
def run(window: bool, home: Path) -> None:
    """Record whenever the button is pressed, until stopped.

    With simulated optics and no Pi, Enter is the button and the terminal shows the LED.
    """
    from edge.service.main import run_service

    run_service(home, window)
