"""How a field of the config is declared, and read from a flag or a keyword."""

import math
import os
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable, Collection
from dataclasses import Field, field, fields
from pathlib import Path
from typing import Any

PER_NODE_RATES = ("diversity", "column")
_METAVARS = {Path: "FILE", str: "TEXT"}


def option(default: Any, kind: Any = str, help: str | None = None, **more: Any) -> Any:
    """`kind` is a function of a text, a tuple of choices, or `bool`. `more` is for argparse."""
    return field(default=default, metadata={"kind": kind, "help": help, **more})


def flag(name: str) -> str:
    return "--" + {"drops": "drop", "rates": "p"}.get(name, name).replace("_", "-")


def _number(name: str, kind: type, low: float, high: float, wanted: str) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        if not low <= kind(text) <= high or kind(text) == math.inf:
            raise ArgumentTypeError(f"must be {wanted}, got {text}")
        return kind(text)

    read.__name__ = name  # which argparse prints
    return read


count = _number("count", int, 1, math.inf, "at least 1")
amount = _number("amount", float, 0, math.inf, "finite and not negative")
fraction = _number("fraction", float, 0, 1, "in [0, 1]")
seed = _number("seed", int, 0, 2**31 - 1, "in [0, 2^31)")


def column(text: str) -> str:
    return text


def rate(text: str) -> float | str:
    return text if text in PER_NODE_RATES else fraction(text)


def fanout(text: str) -> int:
    return -1 if text in ("all", "-1") else count(text)


def add_flags(
    parser: ArgumentParser, section: Any, leave_out: Collection[str] = (), title: str = ""
) -> None:
    """Only the flags that are given reach the namespace."""
    add = parser.add_argument_group(
        title or section.__doc__.splitlines()[0].rstrip(".")
    ).add_argument
    for own in (own for own in fields(section) if own.metadata and own.name not in leave_out):
        more = dict(own.metadata)
        if (kind := more.pop("kind")) is bool:
            more["action"] = BooleanOptionalAction
        elif isinstance(kind, tuple):
            more["choices"] = kind
        else:
            more = {"type": kind, "metavar": _METAVARS.get(kind, kind.__name__.upper())} | more
        add(flag(own.name), dest=own.name, default=SUPPRESS, **more)


def read_value(own: Field[Any], value: Any) -> Any:
    """A keyword's value, checked as its flag would be."""
    kind = own.metadata["kind"]

    def read(value: Any) -> Any:
        if kind is Path:  # or a table in memory
            return Path(value) if isinstance(value, (str, os.PathLike)) else value
        if kind is not bool and not isinstance(kind, tuple):
            return kind(str(value))
        if value not in (choices := (True, False) if kind is bool else kind):
            raise ValueError(f"must be one of {choices}, got {value!r}")
        return value

    try:
        if own.metadata.get("nargs") not in ("+", "*"):
            return read(value)
        is_one = isinstance(value, str) or not isinstance(value, Collection)
        return tuple(map(read, [value] if is_one else value))
    except (ValueError, ArgumentTypeError) as error:
        raise ValueError(f"{own.name}: {error}") from error
