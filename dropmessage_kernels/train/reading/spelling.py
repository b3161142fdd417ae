"""Classes and categories, of which `1` and `1.0`, or `Yes` and `yes`, are one."""

import re
import unicodedata
from collections.abc import Hashable, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd

from ..report import listed, note
from ..table import Table

# Not 007 or 1e3, which are codes more often than numbers.
_NUMBER = re.compile(r"[-+]?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?")


def _meaning(text: str, decimal: str, exact: bool) -> Hashable:
    if exact:
        return text
    if _NUMBER.fullmatch(number := text.replace(decimal, ".")):
        return Decimal(number)
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _present(table: Table, column: str) -> "pd.Series[str]":
    return table.text(column).mask(table.is_missing(column))


def distinct_names(table: Table, column: str, exact: bool) -> list[str]:
    """Sorted, each in its shortest and then most frequent spelling. Says which were merged."""
    counts = _present(table, column).value_counts().to_dict()
    spellings: dict[Hashable, list[str]] = {}
    for text in sorted(map(str, counts), key=lambda text: (len(text), -counts[text], text)):
        spellings.setdefault(_meaning(text, table.decimal, exact), []).append(text)
    if merged := [" = ".join(map(repr, texts)) for texts in spellings.values() if len(texts) > 1]:
        more = f" and {len(merged) - 5:,} more" if len(merged) > 5 else ""
        note(
            f"{table.path}, column {listed([column])}: read {', '.join(merged[:5])}{more}; "
            "pass --exact-spelling to keep them apart"
        )
    return sorted(texts[0] for texts in spellings.values())


MISSING, NEW = -1, -2


def codes_among(table: Table, column: str, names: Sequence[str], exact: bool) -> np.ndarray:
    """Each cell's place among the names, or MISSING, or NEW."""
    place = {_meaning(name, table.decimal, exact): number for number, name in enumerate(names)}
    codes, texts = pd.factorize(_present(table, column))
    found = [place.get(_meaning(text, table.decimal, exact), NEW) for text in texts]
    return np.array([*found, MISSING])[codes]
