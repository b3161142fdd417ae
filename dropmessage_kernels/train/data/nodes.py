"""The nodes' ids, and the rows of other tables and of matrices that belong to them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from ..config import Config
from ..report import note
from .spelling import as_ids
from .table import Table

Rows = np.ndarray | slice
_ROUNDED = r"^-?\d([.,]\d+)?[eE]\+\d+$"


def places(values: pa.Array, ids: pa.Array) -> np.ndarray:
    """Where each value is among the ids, or -1."""
    return pc.index_in(values, ids).fill_null(-1).to_numpy()


def row_numbers(count: int) -> pa.Array:
    return pa.array(np.arange(count)).cast(pa.string())


def _checked_ids(table: Table, column: str, texts: pa.ChunkedArray) -> pa.Array:
    """`texts` are at least the column's distinct cells."""
    may_be_rounded = (
        not table.layout.exact_spelling and pc.any(pc.match_substring(texts, "+")).as_py()
    )
    if may_be_rounded and (wrong := table.text(column).str.match(_ROUNDED)).any():
        table.refuse(column, wrong, "is an id that was rounded; save the ids as text or integers")
    return as_ids(texts, table.layout).combine_chunks()


def read_ids(table: Table, column: str) -> pa.Array:
    texts = _checked_ids(table, column, table.strings(column))
    ids = pd.Series(pd.arrays.ArrowStringArray(texts), table.rows)
    if (ids == "").any():
        table.refuse(column, ids == "", "is no node id")
    if (repeated := ids.duplicated()).any():
        first = (ids == ids[repeated].iloc[0]).idxmax()
        table.refuse(column, repeated, f"is already the id of row {first}")
    return texts


def read_ends(table: Table, ends: Sequence[str]) -> tuple[np.ndarray, pa.Array]:
    """Codes of shape [2, rows], and the id of each code."""
    with ThreadPoolExecutor(2) as pool:
        codes, texts = zip(*pool.map(table.factorised, ends), strict=True)
    ids = [_checked_ids(table, *pair) for pair in zip(ends, texts, strict=True)]
    return np.stack([codes[0], codes[1] + len(ids[0])]), pa.concat_arrays(ids)


@dataclass(frozen=True)
class Nodes:
    ids: pa.Array  # as text
    given: ArrayLike  # in their own type and spelling
    lister: str  # the file that they are from, for messages

    def known_rows(self, table: Table, columns: Sequence[str], numbers: np.ndarray) -> Rows:
        """Those where no column's node number is -1. The others are refused, or counted."""
        if numbers.min() >= 0:
            return slice(None)
        known, why = numbers.min(axis=0) >= 0, f"is not a node id in {self.lister}"
        place = numbers.min(axis=1).argmin()
        column, unknown = columns[place], numbers[place] < 0
        if not known.any():
            table.refuse(column, unknown, f"{why}, and no row has only known ids")
        if not table.layout.skip_unknown:
            table.refuse(column, unknown, f"{why}; pass --skip-unknown to leave such rows out")
        first = table.take(np.flatnonzero(unknown)[:1]).text(column)
        note(
            f"{table.path}: skipped {(~known).sum():,} of {len(table):,} rows with unknown "
            f"ids, such as {first.iloc[0]!r} in row {first.index[0]}"
        )
        return known

    def aligned(self, table: Table, column: str, role: str) -> Table:
        """With one row for each node."""
        ids = read_ids(table, column)
        self.known_rows(table, (column,), places(ids, self.ids)[None])
        rows = places(self.ids, ids)
        if absent := int((rows < 0).sum()):
            note(f"{table.path}: {absent:,} node(s) have no row, so their {role} are missing")
        return table.take(rows)

    def matrix_rows(self, count: int, name: str, config: Config) -> np.ndarray:
        """Each node's row in a matrix."""
        numbers, order = places(self.ids, row_numbers(count)), config.feature_rows
        if order == "id":
            if (numbers < 0).any():
                raise ValueError(
                    f"{self.lister}: the id {self.ids[numbers.argmin()].as_py()!r} is not a row "
                    f"of {name}, which has the rows 0 to {count - 1:,}"
                )
            return numbers
        if count != len(self.ids):
            raise ValueError(
                f"{name} has {count:,} rows, but {self.lister} has {len(self.ids):,}; "
                "if the ids are row numbers, pass --feature-rows id"
            )
        if order is None and (numbers >= 0).all() and (numbers != np.arange(count)).any():
            raise ValueError(
                f"the rows of {name} could follow the rows of {self.lister} or its ids, which "
                "are row numbers in another order; pass --feature-rows table or --feature-rows id"
            )
        return np.arange(count)
