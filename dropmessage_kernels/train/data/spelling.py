"""Ids, classes and categories, of which `1` and `1.0`, or `Yes` and `yes`, are one."""

import re
import unicodedata
from collections.abc import Hashable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from ..config import Layout
from ..report import listed, note
from .table import Table

MISSING, NEW = -1, -2
# Not 007 or 1e3, which are codes more often than numbers.
_NUMBER = re.compile(r"[-+]?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?")


def _meaning(text: str, layout: Layout) -> Hashable:
    if layout.exact_spelling:
        return text
    if _NUMBER.fullmatch(number := text.replace(layout.decimal or ".", ".")):
        return Decimal(number)
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def distinct_names(table: Table, column: str) -> list[str]:
    """Sorted, each in its shortest and then most frequent spelling. Says which were merged."""
    counts = table.present(column).value_counts().to_dict()
    spellings: dict[Hashable, list[str]] = {}
    for text in sorted(map(str, counts), key=lambda text: (len(text), -counts[text], text)):
        spellings.setdefault(_meaning(text, table.layout), []).append(text)
    if merged := [" = ".join(map(repr, texts)) for texts in spellings.values() if len(texts) > 1]:
        more = f" and {len(merged) - 5:,} more" if len(merged) > 5 else ""
        note(
            f"{table.path}, column {listed([column])}: read {', '.join(merged[:5])}{more}; "
            "pass --exact-spelling to keep them apart"
        )
    return sorted(texts[0] for texts in spellings.values())


def codes_among(table: Table, column: str, names: Sequence[str]) -> np.ndarray:
    """Each cell's place among the names, or MISSING, or NEW."""
    place = {_meaning(name, table.layout): number for number, name in enumerate(names)}
    for pair in (("true", Decimal(1)), ("false", Decimal(0))):  # either comes back as the other
        known = [place[meaning] for meaning in pair if meaning in place]
        place |= dict.fromkeys(pair, known[0]) if len(known) == 1 else {}
    codes, texts = pd.factorize(table.present(column))
    found = [place.get(_meaning(text, table.layout), NEW) for text in texts]
    return np.array([*found, MISSING])[codes]


def as_ids(texts: Any, layout: Layout) -> Any:
    """12.0 is 12, since a join or a missing value turns a column of integers into floats."""
    is_exact, mark = layout.exact_spelling or layout.reader == 1, layout.decimal or "."
    if is_exact or not pc.any(pc.match_substring(texts, f"{mark}0")).as_py():
        return texts
    return pc.replace_substring_regex(texts, rf"^(-?\d+)[{mark}]0+$", r"\1")
