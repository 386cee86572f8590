"""Options and output formatting that the commands share."""

import json
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from edge.playback.time_format import parse_time
from edge.storage.paths import get_default_state_directory

HOME_META_KEY, JSON_PENDING_META_KEY = "lmic.home", "lmic.json_pending"
PATH_TYPE = click.Path(path_type=Path, readable=False)
# A file or a directory. It stays a string, because Path drops a trailing slash.
PATH_STRING = click.Path(readable=False)
_Command = TypeVar("_Command", bound=Callable[..., None])


class _KeyPath(click.Path):
    """The type of --psf. Its usage error explains that the option takes the key file."""

    def get_missing_message(self, param: click.Parameter, ctx: click.Context | None) -> str:
        return "This is the key that `lmic-edge calibrate-psf` wrote, such as key.npz."


_KEY_PATH_TYPE = _KeyPath(path_type=Path, readable=False)


def _store_json_flag(context: click.Context, _: click.Parameter, value: bool) -> bool:
    context.meta[JSON_PENDING_META_KEY] = value
    return value


def _resolve_state_directory(
    context: click.Context, _: click.Parameter, value: Path | None
) -> Path:
    return (value or context.meta.get(HOME_META_KEY) or get_default_state_directory()).expanduser()


def parse_time_option(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    """Convert the value of a time option, such as --start, to seconds."""
    if text is None:
        return None
    if (seconds := parse_time(text)) is None:
        raise click.BadParameter(f"{text!r} is not a time such as 90, 1:30 or 1:02:03.5")
    return seconds


json_option = click.option(
    "--json", "as_json", is_flag=True, callback=_store_json_flag, help="Print one JSON object."
)
force_option = click.option("--force", is_flag=True, help="Replace the output if it exists.")
home_option = click.option(
    "--home",
    type=PATH_TYPE,
    callback=_resolve_state_directory,
    help="The directory of device state [env: LMIC_HOME].",
)
passphrase_option = click.option(
    "--passphrase-file",
    type=PATH_TYPE,
    help="Read the key's passphrase from a file, in place of LMIC_PASSPHRASE or a prompt.",
)


def make_key_option(required: bool) -> Callable[[_Command], _Command]:
    return click.option(
        "--psf",
        "key_path",
        type=_KEY_PATH_TYPE,
        required=required,
        multiple=True,
        callback=_require_single_key,
        help="The key from calibrate-psf.",
    )


def _require_single_key(
    _: click.Context, __: click.Parameter, paths: tuple[Path, ...]
) -> Path | None:
    if len(paths) > 1:
        raise click.BadParameter("this command takes one key")
    return paths[0] if paths else None


def make_keyring_option(required: bool) -> Callable[[_Command], _Command]:
    return click.option(
        "--psf",
        "key_paths",
        metavar="KEYS",
        type=_KEY_PATH_TYPE,
        required=required,
        multiple=True,
        help="A key from calibrate-psf, a grant, or a directory of them. Repeat it for more.",
    )


def escape_control_characters(text: str) -> str:
    """Escape unprintable characters, so that untrusted text cannot control the terminal."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def print_stderr(message: str) -> None:
    click.echo(escape_control_characters(message), err=True)


def print_result(as_json: bool, result: dict[str, Any], text: str) -> None:
    click.get_current_context().meta[JSON_PENDING_META_KEY] = False
    if as_json:
        click.echo(json.dumps(result))
    elif text:
        click.echo("\n".join(map(escape_control_characters, text.split("\n"))))


def format_table(fields: dict[str, Any]) -> str:
    return format_columns(
        [[name.replace("_", " "), _format_cell(value)] for name, value in fields.items()]
    )


def format_columns(
    rows: Sequence[Sequence[str]], right_aligned_columns: Container[int] = ()
) -> str:
    """Format `rows` as a table. The column indices in `right_aligned_columns` align right."""
    rows = [list(map(escape_control_characters, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[-1] = 0
    return "\n".join(
        "  ".join(
            cell.rjust(width) if index in right_aligned_columns else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )


def _format_cell(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_cell, value))
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"
    return str(value)


def reject_options(parameter_names: Sequence[str], scope: str) -> None:
    """Raise a usage error if one of the options was given. `scope` says where it applies."""
    context = click.get_current_context()
    for parameter in context.command.params:
        name = parameter.name or ""
        if (
            name in parameter_names
            and context.get_parameter_source(name) is not ParameterSource.DEFAULT
        ):
            raise click.UsageError(f"{parameter.opts[0]} applies to {scope}")
