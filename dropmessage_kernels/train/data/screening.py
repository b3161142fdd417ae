"""Columns that are no features, unless they are asked for: the split, ids, copies of the label."""

import re

import numpy as np
import pandas as pd

from .columns import words
from .spelling import present
from .table import Table

PARTS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "test": 2, "testing": 2}
LEAST_ROWS = 20  # fewer say too little
_MOST_ROWS = 20_000
_ID_WORDS = {"id", "uuid", "guid", "key", "idx", "index"}


def is_split(table: Table, column: str) -> bool:
    def words_in(rows: Table) -> set[str]:
        return set(present(rows, column).dropna().str.lower().unique())

    if not re.match("(large_|dictionary<values=(large_)?)?string", str(table.stored_type(column))):
        return False
    if table.sample.plain_numbers(column) is not None or words_in(table.sample) - PARTS.keys():
        return False
    return len(parts := words_in(table)) > 1 and parts <= PARTS.keys()


def text_is_an_id(table: Table, column: str) -> bool:
    cells = present(table, column).dropna()
    return len(cells) >= LEAST_ROWS and cells.nunique() > 0.9 * len(cells)


def numbers_are_ids(column: str, values: np.ndarray) -> bool:
    """Whole numbers that are called so, or never repeat and count the rows or are long alike."""
    values = values[~np.isnan(values)]
    if len(values) < LEAST_ROWS or (values % 1).any():
        return False
    distinct, low, high = len(np.unique(values)), values.min(), values.max()
    if (last := set(words(column)[-1:]) & _ID_WORDS) and distinct > 2:
        return last != {"index"} or distinct == len(values)
    is_long = low >= 1e6 and high < 10 * low and low % 1000 + high % 1000 > 0
    return distinct == len(values) and (high - low < 2 * distinct or is_long)


def gives_label_away(values: np.ndarray, y: np.ndarray) -> bool:
    """Whether a few values, being missing, or being any other value, tell the class.

    A threshold on a measurement does not count. Both arrays are of the training rows.
    """
    step = len(y) // _MOST_ROWS + 1
    group, y = pd.factorize(values[::step], use_na_sentinel=False)[0], y[::step]
    is_common = np.bincount(group) >= max(3, len(y) // 200)
    if len(y) < LEAST_ROWS or is_common.sum() > y.max() + 8:
        return False
    counts = np.zeros((is_common.sum() + 1, y.max() + 1), int)
    np.add.at(counts, ((is_common.cumsum() * is_common)[group], y), 1)
    errors, errors_without = len(y) - counts.max(axis=1).sum(), len(y) - counts.sum(axis=0).max()
    return errors_without >= 5 and errors <= 0.05 * errors_without
