"""A user's tables joined by node id: the edges as numbers, and each table with one row a node."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from ..data import SparseRows
from ..edges import edges_as_read
from ..report import listed, note
from ..table import Table
from . import columns
from .delimited import LAYOUT
from .layout import Files, Layout, Source
from .matrix import read_matrix

FEATURE_ROLES = ("nodes", "features")
_ID_FIELDS = {"nodes": "id", "features": "feature_id", "labels": "label_id"}
_SKIP = "pass --skip-unknown to leave such rows out"


def _read_ids(table: Table, column: str) -> pa.Array:
    ids = table.text(column)
    if (ids == "").any():
        table.refuse(column, ids == "", "is no node id")
    if (repeated := ids.duplicated()).any():
        first = (ids == ids[repeated].iloc[0]).idxmax()
        table.refuse(column, repeated, f"is already the id of row {first}")
    return table.strings(column).combine_chunks()


def places(values: Any, ids: Any) -> np.ndarray:
    """Where each value is among the ids, or -1."""
    return pc.index_in(values, ids).fill_null(-1).to_numpy()


class Joined:
    """The nodes are the rows of the node table, else of the features, else all ids that occur.

    Args:
        not_ids: Columns that are known to be something else.

    Attributes:
        layout: With the columns that were guessed.
        tables: By their field of `Files`, each with the rows of `ids`.
        matrix: The features of an .npy or .npz file, with the rows of `ids`.
    """

    def __init__(
        self,
        files: Files,
        layout: Layout,
        not_ids: Sequence[str | None] = (),
        index_dtype: Any = np.int64,
    ) -> None:
        self.layout = layout
        roles = [role for role in _ID_FIELDS if getattr(files, role) is not None]
        roles = [role for role in roles if role != "features" or not files.matrix]
        self.tables = {role: layout.open(files, role) for role in roles}
        self.matrix = read_matrix(files.matrix) if files.matrix else None
        edges = layout.open(files, "edges")
        if len(edges.columns) < 2:
            raise ValueError(f"{edges.path} has only the column {listed(edges.columns)}. {LAYOUT}")
        self.edges_path, self.edge_columns = edges.path, edges.columns
        own_ids = {role: self._ids_of(role, edges, [layout.label, *not_ids]) for role in roles}

        self.ids: Any = None
        if lister := next((role for role in roles if role != "labels"), None):
            self.ids, self._lister = own_ids.pop(lister), str(self.tables[lister].path)
        elif self.matrix is not None:
            self.ids = pa.array(np.arange(self.matrix.shape[0])).cast(pa.string())
            self._lister = f"{files.matrix}, whose rows are numbered from 0"
        ends, weight = self._read_edges(edges, own_ids.get("labels"))
        del edges
        pa.default_memory_pool().release_unused()
        self.edge_index, self.edge_weight = edges_as_read(
            ends, weight, layout.directed, index_dtype
        )
        for role, ids in own_ids.items():
            self._align(role, ids)
        if self.matrix is not None and lister:
            self.matrix = self._aligned_matrix(self.matrix, str(files.matrix))

    def _ids_of(self, role: str, edges: Table, taken: list[str | None]) -> pa.Array:
        table, field = self.tables[role], _ID_FIELDS[role]
        column = getattr(self.layout, field)
        if column is None and table.has_header_line and self.layout.id in table.columns:
            column = self.layout.id
        if column is None:
            option = "--" + field.replace("_", "-")
            column = columns.id_column(table, option, edges, self.layout, taken)
        self.layout = replace(self.layout, **{field: column})
        return _read_ids(table, column)

    def id_column(self, role: str) -> str:
        return getattr(self.layout, _ID_FIELDS[role])

    def _read_edges(self, edges: Table, labelled: Any) -> tuple[np.ndarray, np.ndarray | None]:
        source, target = columns.end_columns(edges, self.ids, self.layout)
        self.layout = replace(self.layout, source=source, target=target)
        codes, texts = edges.factorised(source, target)
        if self.ids is None:
            ids = pc.unique(
                pa.concat_arrays([texts.sort()] if labelled is None else [labelled, texts.sort()])
            )
            self.ids, self._lister = ids.filter(pc.not_equal(ids, "")), ""
        ends, known = self._numbered(edges, codes, texts)
        if (column := self.layout.weight_column) is None:
            return ends, None
        if column in (source, target):
            raise ValueError(f"{edges.path}: --weight-column names {column!r}, an end of the edges")
        weight = edges.numbers(column)
        if (wrong := ~((weight >= 0) & (weight < 1e30))).any():
            edges.refuse(column, wrong, "is not a weight from 0 to 1e30")
        return ends, weight[known]

    def read_pairs(self, source: Source) -> np.ndarray:
        """More pairs of the same nodes, in a table laid out as the edges are."""
        table, layout = self.layout.open(Files(source), "edges"), self.layout
        return self._numbered(table, *table.factorised(str(layout.source), str(layout.target)))[0]

    def _numbered(self, table: Table, codes: np.ndarray, texts: Any) -> tuple[np.ndarray, Any]:
        """The ends as node numbers, and which of the table's rows those are."""
        number = places(texts, self.ids)
        ends = number[codes]
        if number.min() >= 0:
            return ends, slice(None)
        source, target = str(self.layout.source), str(self.layout.target)
        known = self._known(table, {source: ends[0] < 0, target: ends[1] < 0})
        return ends[:, known], known

    def _known(self, table: Table, unknown: dict[str, np.ndarray]) -> np.ndarray:
        """The rows whose ids are all known. The others are refused, or counted."""
        known = ~np.logical_or.reduce(list(unknown.values()))
        why = f"is not a node id in {self._lister}" if self._lister else "is no node id"
        if not known.all():
            column = next(column for column, wrong in unknown.items() if wrong.any())
            if not known.any():
                table.refuse(column, unknown[column], f"{why}, and no row has only known ids")
            if not self.layout.skip_unknown:
                table.refuse(column, unknown[column], f"{why}; {_SKIP}")
            first = table.take(np.flatnonzero(unknown[column])[:1]).text(column)
            note(
                f"{table.path}: skipped {(~known).sum():,} of {len(table):,} rows with unknown "
                f"ids, such as {first.iloc[0]!r} in row {first.index[0]}"
            )
        return known

    def _align(self, role: str, ids: pa.Array) -> None:
        table = self.tables[role]
        self._known(table, {self.id_column(role): places(ids, self.ids) < 0})
        rows = places(self.ids, ids)
        if absent := int((rows < 0).sum()):
            note(f"{table.path}: {absent:,} node(s) have no row, so their {role} are missing")
        self.tables[role] = table.take(rows)

    def _aligned_matrix(self, matrix: Tensor | SparseRows, name: str) -> Tensor | SparseRows:
        count, order = matrix.shape[0], self.layout.feature_rows
        numbers = places(self.ids, pa.array(np.arange(count)).cast(pa.string()))
        if order == "id":
            if (numbers < 0).any():
                why = f"is not a row of {name}, which has the rows 0 to {count - 1:,}"
                self.tables["nodes"].refuse(self.id_column("nodes"), numbers < 0, why)
            return (
                matrix.take(numbers) if isinstance(matrix, SparseRows) else matrix[numbers.copy()]
            )
        if count != len(self.ids):
            raise ValueError(
                f"{name} has {count:,} rows, but {self._lister} has {len(self.ids):,}; "
                "if the ids are row numbers, pass --feature-rows id"
            )
        if order is None and (numbers >= 0).all() and (numbers != np.arange(count)).any():
            raise ValueError(
                f"the rows of {name} could follow the rows of {self._lister} or its ids, which "
                "are row numbers in another order; pass --feature-rows table or --feature-rows id"
            )
        return matrix

    def holder(self, column: str, roles: Sequence[str] = tuple(_ID_FIELDS)) -> Table:
        """The one table, of those with these roles, that has a column."""
        tables = [table for role, table in self.tables.items() if role in roles]
        holders = [table for table in tables if column in table.columns]
        if len(holders) > 1:
            raise ValueError(
                f"{holders[0].path} and {holders[1].path} both have the column {column!r}; "
                "rename one, or list it after --ignore"
            )
        if not holders and len(tables) == 1:
            tables[0].require(column)
        if not holders:
            where = listed(str(table.path) for table in tables) or "no table of nodes is given"
            raise ValueError(f"the column {column!r} is in none of the tables ({where})")
        return holders[0]

    def label_table(self) -> Table | None:
        """The table of labels, else the one that has the label's column, if any does."""
        if "labels" in self.tables:
            return self.tables["labels"]
        return next((t for t in self.tables.values() if self.layout.label in t.columns), None)
