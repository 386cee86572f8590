"""Runs `evaluate` in this process, which imports PyTorch only once for all tests."""

import json

from click.testing import CliRunner

from edge.cli.main import cli
from tests.support.device import PASSPHRASE


def run_evaluate(*arguments, expected_exit_code=0):
    result = CliRunner().invoke(
        cli,
        ["evaluate", *map(str, arguments)],
        env={"LMIC_PASSPHRASE": PASSPHRASE},
        catch_exceptions=False,
    )
    assert result.exit_code == expected_exit_code, result.stderr
    return result


def run_evaluate_json(*arguments):
    return json.loads(run_evaluate(*arguments, "--json").stdout)


def index_by_method(rows):
    return {row["method"]: row for row in rows}
