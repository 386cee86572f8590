"""Run-time type checking for the arguments of the public functions."""

import functools
import inspect
import os
from collections.abc import Callable
from numbers import Integral, Real
from os import PathLike
from types import UnionType
from typing import Union, get_args, get_origin

import numpy as np

from edge.errors import InputError
from edge.keys.key import Key

StrPath = str | PathLike[str]
# NumPy scalars are accepted as Python numbers, and integers as booleans.
_COMPATIBLE_TYPES = {int: (Integral,), float: (Real,), bool: (Integral, np.bool_)}
_TYPE_NAMES = {
    str: "text",
    PathLike: "a path",
    Key: "a key from open_key",
    np.ndarray: "a NumPy array",
    type(None): "None",
}


def check_argument_types[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate `function` to raise `InputError` for an argument that violates its annotation."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call_checked(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        for name, value in signature.bind(*arguments, **options).arguments.items():
            annotation = signature.parameters[name].annotation
            is_union = get_origin(annotation) in (UnionType, Union)
            accepted_types = [
                get_origin(member) or member
                for member in (get_args(annotation) if is_union else [annotation])
            ]
            is_valid = any(
                isinstance(value, _COMPATIBLE_TYPES.get(accepted_type, accepted_type))
                for accepted_type in accepted_types
            )
            if is_valid and isinstance(value, str | PathLike):
                is_valid = isinstance(text := os.fspath(value), str) and "\0" not in text
            if not is_valid:
                expected = " or ".join(
                    _TYPE_NAMES.get(accepted_type, accepted_type.__name__)
                    for accepted_type in accepted_types
                )
                actual = (
                    "text with a NUL"
                    if str in accepted_types and isinstance(value, str)
                    else type(value).__name__
                )
                raise InputError(
                    f"`{name}` of {function.__name__} cannot be {actual}", hint=f"pass {expected}"
                )
        return function(*arguments, **options)

    return call_checked
