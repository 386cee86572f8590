"""Dataclass field factories that attach the allowed values to a setting's default."""

from dataclasses import field


def make_range_field[T](minimum: float, maximum: float, *, default: T) -> T:
    return field(default=default, metadata={"range": (minimum, maximum)})


def make_choice_field[T](default: T, *others: T) -> T:
    return field(default=default, metadata={"choices": (default, *others)})
