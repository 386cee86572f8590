"""The released command options, configuration keys and `edge.api` signatures keep working."""

import dataclasses
import inspect

import click
import pytest

from edge import api
from edge.cli.main import cli
from edge.config import load_config
from tests.support.public import RELEASED


def list_options(command, prefix="lmic-edge"):
    """Return "command --option" for every option of `command` and of its subcommands."""
    options = {
        f"{prefix} {spelling}"
        for parameter in command.params
        if isinstance(parameter, click.Option)
        for spelling in parameter.opts
    }
    subcommands = getattr(command, "commands", {}).items()
    return options.union(*(list_options(child, f"{prefix} {name}") for name, child in subcommands))


def list_parameters(function):
    """Return [name, kind, repr of the default] for each parameter, in order."""
    return [
        [parameter.name, parameter.kind.name, repr(parameter.default)]
        for parameter in inspect.signature(function).parameters.values()
    ]


def get_api_object(qualified_name):
    name, _, member = qualified_name.partition(".")
    return getattr(getattr(api, name), member) if member else getattr(api, name)


def test_command_options_remain():
    assert set(RELEASED["options"]) - list_options(cli) == set()


def test_config_keys_load_and_keep_their_defaults(tmp_path):
    defaults = dataclasses.asdict(load_config(tmp_path))
    lines = []
    for section, settings in RELEASED["config"].items():
        assert settings.items() <= defaults[section].items()
        lines += [f"[{section}]", *(f"{key} = {value!r}" for key, value in settings.items())]
    (tmp_path / "lmic.toml").write_text("\n".join(lines))
    assert dataclasses.asdict(load_config(tmp_path)) == defaults


def test_api_exports_remain():
    assert set(RELEASED["api_names"]) <= set(api.__all__) <= set(dir(api))


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_api_signature_accepts_released_calls(name):
    released, current = RELEASED["signatures"][name], list_parameters(get_api_object(name))
    positional = [parameter for parameter in released if parameter[1] != "KEYWORD_ONLY"]
    assert current[: len(positional)] == positional
    assert all(parameter in current for parameter in released)
    added_defaults = [parameter[2] for parameter in current if parameter not in released]
    assert repr(inspect.Parameter.empty) not in added_defaults


@pytest.mark.parametrize("name", RELEASED["attributes"])
def test_api_class_keeps_documented_attributes(name):
    cls = getattr(api, name)
    attributes = {*dir(cls), *inspect.get_annotations(cls), *cls.__static_attributes__}
    assert set(RELEASED["attributes"][name]) - attributes == set()
