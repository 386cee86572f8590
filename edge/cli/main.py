"""The root command, which turns every expected failure into a message and an exit code."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import click

from edge.cli import (
    audit,
    calibrate,
    demo,
    doctor,
    evaluate,
    excerpt,
    export,
    info,
    key,
    models,
    play,
    reconstruct,
    record,
    search,
    status,
    sync,
    train,
    transcribe,
    ui,
    verify,
)
from edge.cli.common import (
    HOME_META_KEY,
    JSON_PENDING_META_KEY,
    PATH_TYPE,
    print_result,
    print_stderr,
)
from edge.cli.run import run as run_service
from edge.cli.streams import flush_stdout, guard_standard_streams
from edge.errors import LmicError


class _RootGroup(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # A usage error can come before the command has read its own --json.
        ctx.meta[JSON_PENDING_META_KEY] = "--json" in takewhile(
            lambda argument: argument != "--", args
        )
        with _report_failures(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _report_failures(ctx):
            try:
                result = super().invoke(ctx)
            except click.exceptions.Exit:
                flush_stdout()
                raise
            flush_stdout()
            return result


@contextmanager
def _report_failures(context: click.Context) -> Iterator[None]:
    try:
        yield
    except LmicError as error:
        print_stderr(f"error: {error}")
        print_stderr(f"hint: {error.hint}")
        _report_error_as_json(context, str(error), error.hint)
        context.exit(error.exit_code)
    except click.UsageError as error:
        usage_hint = f"see `{(error.ctx or context).command_path} --help`"
        _report_error_as_json(context, error.format_message(), usage_hint)
        raise
    except (KeyboardInterrupt, click.Abort):
        _report_error_as_json(context, "interrupted", "run the command again")
        raise


def _report_error_as_json(context: click.Context, error: str, hint: str) -> None:
    # If standard output fails as well, the first failure is still the one to report.
    with suppress(LmicError, BrokenPipeError):
        if context.meta.get(JSON_PENDING_META_KEY):
            print_result(True, {"error": error, "hint": hint}, "")


@click.group(cls=_RootGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="lmic-edge")
@click.option("--home", type=PATH_TYPE, help="The directory of device state.")
@click.pass_context
def cli(context: click.Context, home: Path | None) -> None:
    """Record audio as light seen through a secret mask, and play it back with the key.

    Start with `lmic-edge demo`.

    Exit codes: 0 fine, 1 other failure, 2 usage, 3 incomplete, 4 damaged or forged, 5 wrong key,
    passphrase or signer.
    """
    context.meta[HOME_META_KEY] = home


for command in (
    demo.demo,
    calibrate.calibrate_psf,
    record.record,
    run_service,
    status.status,
    sync.sync,
    sync.sync_server,
    play.play,
    verify.verify,
    info.info,
    excerpt.excerpt,
    transcribe.transcribe,
    search.search,
    ui.ui,
    export.export,
    reconstruct.reconstruct,
    train.train,
    key.key,
    models.models,
    evaluate.evaluate,
    audit.audit,
    doctor.doctor,
):
    cli.add_command(command)


def run_cli() -> None:
    guard_standard_streams()
    # Idle BLAS workers spin, which starves onnxruntime's and costs a recorder a whole core.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # Unwinding, as for Ctrl-C, removes half-written audio and keys.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform != "win32":
        import resource

        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup sets SIG_IGN.
            signal.signal(signal.SIGHUP, signal.default_int_handler)
        # A crash must not write audio or keys to the disk.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        cli(prog_name="lmic-edge")
    finally:
        # Output that a failed command left in the buffer must not cause a traceback at exit.
        with suppress(LmicError, BrokenPipeError):
            sys.stdout.flush()
