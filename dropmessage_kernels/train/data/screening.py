"""What a column's values prove: that it is a split or an id, or that it tells the label."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .table import Table

PARTS = {"train": 0, "training": 0, "test": 2, "testing": 2}
PARTS |= dict.fromkeys(("val", "valid", "validation", "dev"), 1)
LEAST_ROWS = 20  # fewer say too little
_MOST_ROWS = 20_000


def is_split(table: Table, column: str) -> bool:
    """Whether it names a training part, and a test part or nothing but parts."""
    if "string" not in str(kind := table.cells(column).type) or pa.types.is_nested(kind):
        return False
    if not table.layout.missing and str(table.cells(column)[0]).lstrip("-")[:1].isdigit():
        return False  # which spares most columns the search
    text = table.cells(column).cast(pa.large_string())
    if not pc.any(pc.match_substring(text, "train", ignore_case=True)).as_py():
        return False
    words = set(table.present(column).dropna().str.lower().unique())
    if table.layout.reader < 3:
        return table.layout.reader == 2 and len(words) > 1 and words <= PARTS.keys() - {"dev"}
    parts = {PARTS.get(word) for word in words}
    return parts >= {0, 2} or parts == {0, 1}


def text_is_an_id(table: Table, column: str) -> bool:
    cells = table.present(column).dropna()
    return len(cells) >= LEAST_ROWS and cells.nunique() > 0.9 * len(cells)


def counts_rows(values: np.ndarray) -> bool:
    """Whole numbers without a gap or a repeat, in any order."""
    spans_rows = len(values) >= LEAST_ROWS and np.ptp(values) == len(values) - 1
    return bool(spans_rows and (np.diff(np.sort(values)) == 1).all())


def class_counts(values: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`[groups, classes]`. The first group has the rare values. Being missing is a value too."""
    step = len(y) // _MOST_ROWS + 1
    group, y = pd.factorize(values[::step], use_na_sentinel=False)[0], y[::step]
    is_common = np.bincount(group) >= max(3, len(y) // 200)
    counts = np.zeros((is_common.sum() + 1, y.max() + 1), int)
    np.add.at(counts, ((is_common.cumsum() * is_common)[group], y), 1)
    return counts


def gives_label_away(counts: np.ndarray) -> bool:
    """Whether a few groups tell nearly every row's class. A threshold on numbers does not count."""
    rows, (groups, classes) = counts.sum(), counts.shape
    errors, errors_without = rows - counts.max(axis=1).sum(), rows - counts.sum(axis=0).max()
    is_telling = errors_without >= 5 and errors <= 0.05 * errors_without
    return bool(is_telling and rows >= LEAST_ROWS and groups <= classes + 8)


def nearly_decides(counts: np.ndarray) -> bool:
    """Whether one value, or all others, marks a fifth of a class and hardly any other row."""
    sizes = counts.sum(axis=0)
    marked = np.vstack([counts[1:], sizes - counts[1:]])
    is_pure = marked >= 0.98 * marked.sum(axis=1, keepdims=True)
    is_many = marked >= np.maximum(sizes / 5, 10)
    return bool((is_pure & is_many & (sizes < 0.6 * sizes.sum())).any())
