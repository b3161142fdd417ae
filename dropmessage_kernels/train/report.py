"""What the commands print. Under torchrun, only the first rank does."""

import sys
from collections.abc import Iterable
from typing import Any

from . import ranks


def printable(text: str) -> str:
    """With escapes for what could steer a terminal, in a file's name or a parser's words."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    """A result, on standard output."""
    if ranks.is_first():
        print(printable(text), flush=True)


def note(text: str) -> None:
    """What was understood or done on the way, on standard error."""
    if ranks.is_first():
        print(printable(text), file=sys.stderr, flush=True)


def progress_bar(name: str, total: int, shown: bool = True, **options: Any) -> Any:
    from tqdm import tqdm  # not before it is needed, since `dropmessage info` runs without it

    hidden = None if shown and ranks.is_first() else True  # None: unless on a terminal
    return tqdm(desc=name, total=total, leave=False, mininterval=0.5, disable=hidden, **options)


def listed(names: Iterable[str], most: int = 20) -> str:
    """Quoted and escaped, so that a user's text cannot break a line or steer a terminal.

    Example:
        >>> listed(["a", "b", "c"], most=2)
        "'a', 'b' and 1 more"
    """
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest
