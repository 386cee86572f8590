"""The `lmic-edge` command. Each command imports its own heavy parts, to keep start-up quick."""


def main() -> None:
    from edge.cli.main import run_cli

    run_cli()
