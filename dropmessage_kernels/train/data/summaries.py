"""Columns of the edges, summarised for each node over its outgoing and its incoming rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from . import kinds
from .features import Feature, asked_kind, recognise
from .spelling import MISSING, NEW
from .table import Table

_LARGEST = np.finfo(np.float32).max


class EdgeColumn(NamedTuple):
    feature: Feature  # its categories are those whose shares are taken
    values: np.ndarray  # numbers, or codes: of those categories first, and then of all others

    def fitted(self, rows: np.ndarray | slice) -> "EdgeColumn":
        """With the categories that are most frequent in these rows."""
        if (names := self.feature.categories) is None:
            return self
        counts = np.bincount(self.values[rows] + 1, minlength=len(names) + 1)[1:]
        order = np.argsort(-counts, kind="stable")
        common = [names[code] for code in order[: kinds.MAX_ONE_HOT] if counts[code]]
        codes = np.r_[order.argsort(), MISSING][self.values]
        return EdgeColumn(replace(self.feature, categories=common), codes)


def read_column(table: Table, column: str, saved: Feature | None) -> EdgeColumn:
    """`saved` is what training made of it."""
    if saved is None:
        return EdgeColumn(*recognise(table, column, asked_kind(table, column)))
    if saved.is_new(values := saved.read(table)).any():
        others = len(saved.categories or ()) + recognise(table, column, saved.kind)[1]
        values = np.where(values == NEW, others, values)
    return EdgeColumn(saved, values)


def _statistics(
    feature: Feature, values: pd.Series, end: np.ndarray, rows: np.ndarray
) -> Iterator[tuple[str, ArrayLike]]:
    """Grouped by the node at one `end`. `rows` has each node's number of them."""
    nodes = pd.Categorical.from_codes(end, pd.RangeIndex(len(rows)), validate=False)
    grouped = partial(pd.Series.groupby, by=nodes, observed=False)
    if feature.categories is not None:
        yield "different values", grouped(values.where(values != MISSING)).nunique()
        for code, name in enumerate(feature.categories):
            yield f"share of {name}", np.bincount(end, values == code, len(rows)) / rows.clip(min=1)
    elif feature.kind == "dates":  # an age means the same in a later period, and a date does not
        ages = grouped(values.max() - values)
        yield from ((f"{name} age", ages.agg(name)) for name in ("mean", "min", "max", "std"))
    else:
        numbers = grouped(values)
        yield from ((name, numbers.agg(name)) for name in ("sum", "mean", "min", "max", "std"))


def summarise(
    columns: Sequence[EdgeColumn], ends: np.ndarray, count: int
) -> Iterator[tuple[Feature, np.ndarray]]:
    """Each summary, with a value for each of `count` nodes.

    They are rounded to float32, so that the order of the rows does not break a tie between nodes.
    """
    for side, end in zip(("outgoing", "incoming"), ends if columns else (), strict=False):
        rows = np.bincount(end, minlength=count).astype(np.float32)
        yield Feature(f"{side} rows", summarises="number of edges"), rows
        # In the nodes' order, since each statistic would otherwise miss the cache in every row.
        keys = np.sort(end.astype(np.int64) << 32 | np.arange(len(end)))
        for feature, cells in columns:
            source, ordered = f"{feature.column} of the edges", pd.Series(cells[keys & 0xFFFFFFFF])
            for name, values in _statistics(feature, ordered, keys >> 32, rows):
                rounded = np.asarray(values).clip(-_LARGEST, _LARGEST).astype(np.float32)
                yield Feature(f"{side} {feature.column}: {name}", summarises=source), rounded
