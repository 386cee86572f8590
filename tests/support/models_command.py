"""Runs `lmic-edge models` in this process."""

import json

from click.testing import CliRunner

from edge.cli.models import models


def run_models(arguments):
    return json.loads(
        CliRunner().invoke(models, f"{arguments} --json", catch_exceptions=False).stdout
    )
