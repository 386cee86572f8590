"""The `ui` command."""

import math
import time
from contextlib import ExitStack
from pathlib import Path

import click

from edge.cli.common import (
    PATH_TYPE,
    home_option,
    json_option,
    make_keyring_option,
    passphrase_option,
    print_result,
    print_stderr,
)
from edge.cli.passphrases import decrypt_key, has_noninteractive_passphrase, read_passphrase
from edge.errors import LmicError
from edge.storage.files import translate_os_errors
from edge.storage.paths import find_keys

_IDLE_POLL_SECONDS = 0.25


@click.command()
@click.argument("paths", metavar="BUNDLE...", nargs=-1, type=PATH_TYPE)
@make_keyring_option(required=False)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="N",
    help="The port on 127.0.0.1.  [default: any free port]",
)
@click.option("--no-browser", is_flag=True, help="Only print the URL.")
@click.option(
    "--lock-after",
    "idle_timeout_seconds",
    type=click.FloatRange(1, 86400),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="Lock the library after this long without activity.",
)
@click.option("--model", metavar="NAME|DIR", help="The speech model, as for `transcribe`.")
@home_option
@passphrase_option
@json_option
def ui(
    paths: tuple[Path, ...],
    key_paths: tuple[Path, ...],
    port: int,
    no_browser: bool,
    idle_timeout_seconds: float,
    model: str | None,
    home: Path,
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Open recordings in the browser, to listen, search, annotate and quote.

    The page is served only to this computer, until Ctrl-C. Without arguments it only verifies
    excerpts, which needs no key.
    """
    if bool(paths) != bool(key_paths):
        raise click.UsageError("give both BUNDLE... and --psf, or neither to verify excerpts only")
    if math.isnan(idle_timeout_seconds):
        raise click.UsageError("--lock-after must be a number, not nan")
    for path in paths:
        with translate_os_errors("read", path):
            path.stat()
    find_keys(key_paths)
    try:
        from edge.web.app import create_app
        from edge.web.server import open_browser, run_server
    except ModuleNotFoundError as error:
        raise LmicError(
            f"the page needs the ui extra ({error})",
            hint="in the checkout, run `pip install '.[ui]'`",
        ) from error
    from edge.cli.excerpt import format_excerpt_report
    from edge.keys.device_key import DeviceKey
    from edge.library.recognizer import DEFAULT_MODEL, Recognizer
    from edge.record.signals import handle_stop_signals
    from edge.web.session import Session

    session = Session(
        paths,
        key_paths,
        lambda path, passphrase: DeviceKey.from_key(decrypt_key(path, passphrase)),
        idle_timeout_seconds,
    )
    if key_paths and has_noninteractive_passphrase(passphrase_file):
        session.unlock_library(read_passphrase(passphrase_file))
    recognizer = Recognizer(model or DEFAULT_MODEL, print_stderr)
    app = create_app(session, home, recognizer, format_excerpt_report)
    received_signals: list[int] = []
    with ExitStack() as stack:
        stack.callback(session.close_session)
        url = stack.enter_context(run_server(app, port))
        stack.enter_context(handle_stop_signals(received_signals.append))
        print_result(as_json, {"url": url}, url)
        print_stderr("Keep this URL private. Press Ctrl-C to stop.")
        if not no_browser:
            stack.enter_context(open_browser(url))
        while not received_signals:
            time.sleep(_IDLE_POLL_SECONDS)
            session.lock_if_idle()
