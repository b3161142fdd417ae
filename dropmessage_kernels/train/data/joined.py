"""A user's tables joined by node id: the edges as numbers, and each table with one row a node."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
import torch

from .. import checks
from ..config import Config
from ..report import listed, note
from . import columns
from .edges import edges_as_read
from .inputs import SparseRows
from .matrix import is_matrix, read_matrix
from .parquet import is_parquet
from .record import Edges
from .spelling import as_ids, present, refuse_rounded_ids
from .splits import read_times
from .table import LAYOUT, Table
from .types import type_name, typed

FEATURE_ROLES = ("nodes", "features")
_ID_FIELDS = {"nodes": "id", "features": "feature_id", "labels": "label_id"}
_SKIP = "pass --skip-unknown to leave such rows out"


def _read_ids(table: Table, column: str) -> pa.Array:
    texts = as_ids(table.strings(column), table.layout).combine_chunks()
    refuse_rounded_ids(table, column, texts)
    ids = pd.Series(pd.arrays.ArrowStringArray(texts), table.rows)
    if (ids == "").any():
        table.refuse(column, ids == "", "is no node id")
    if (repeated := ids.duplicated()).any():
        first = (ids == ids[repeated].iloc[0]).idxmax()
        table.refuse(column, repeated, f"is already the id of row {first}")
    return texts


def places(values: Any, ids: Any) -> np.ndarray:
    """Where each value is among the ids, or -1."""
    return pc.index_in(values, ids).fill_null(-1).to_numpy()


def _row_numbers(numbers: np.ndarray) -> pa.Array:
    return pa.array(numbers).cast(pa.string())


def _name(source: Any, role: str) -> str:
    return str(source) if isinstance(source, Path) else f"the matrix of {role}"


def _tables_among(config: Config) -> dict[str, Any]:
    """By role. Refuses the options that are about a table which is not there."""
    given = {"edges": config.edges, "nodes": config.nodes, "labels": config.labels}
    tables = {role: source for role, source in given.items() if source is not None}
    tables |= {} if config.feature_file is None else {"features": config.feature_file}
    matrices = [role for role in ("edges", "features") if is_matrix(tables.get(role))]
    tables = {role: source for role, source in tables.items() if role not in matrices}
    texts = [role for role, source in tables.items() if not is_parquet(source)]
    for role in _ID_FIELDS.keys() - tables.keys():
        checks.refuse(config, [_ID_FIELDS[role]], f"there is no table of {role}")
    if not (matrices and tables.keys() & FEATURE_ROLES):
        checks.refuse(config, ["feature_rows"], "only for --nodes with an .npy or .npz file")
    for role in set(config.no_header) - {*texts, "none"}:
        checks.refuse(config, ["no_header"], f"no text file of {role} is given")
    if not texts:
        checks.warn(config, ["sep", "encoding", "quotes", "comment"], "no table is a text file")
    return tables


class Joined:
    """The nodes are the rows of the node table, else of the features, else all ids that occur.

    Attributes:
        config: With the columns that were guessed.
        tables: By their role, each with the rows of `ids`.
        matrix: The features of an .npy or .npz file, or none, with the rows of `ids`.
    """

    def __init__(self, config: Config, index_dtype: Any = np.int64) -> None:
        self.index_dtype = index_dtype
        self.config, sources = config, _tables_among(config)
        roles = [role for role in _ID_FIELDS if role in sources]
        self.tables = {role: Table(sources[role], config, role) for role in roles}
        edges, side = self._open_edges(config.edges)
        self.edges_path, self.edge_columns = edges.path, edges.columns
        taken = [config.label, config.split_column, config.rate_column, config.time_column]
        taken += [*config.ignore, *config.categorical]
        own_ids = {role: self._ids_of(role, edges, taken) for role in roles}

        name, matrix = _name(config.feature_file, "features"), None
        if is_matrix(config.feature_file):
            matrix = read_matrix(config.feature_file, name)
        self.ids: Any = None
        self._role = next((role for role in roles if role != "labels"), None)
        if self._role:
            self.ids, self._lister = own_ids.pop(self._role), str(self.tables[self._role].path)
        elif matrix is not None or side:
            self.ids = _row_numbers(np.arange(side if matrix is None else matrix.shape[0]))
            self._lister = f"{edges.path if matrix is None else name}, whose rows count from 0"
        rows = _row_numbers(self._matrix_rows(side, str(edges.path))) if side else None
        ends, weight = self._read_edges(edges, own_ids.get("labels"), rows)
        self._rows = (ends, weight) if config.edge_time_column else None
        del edges
        pa.default_memory_pool().release_unused()
        self.edge_index, self.edge_weight = edges_as_read(
            ends, weight, config.directed, index_dtype
        )
        for role, ids in own_ids.items():
            self._align(role, ids)
        self.matrix: Any = torch.empty(len(self.ids), 0)
        if matrix is not None:
            order = self._matrix_rows(matrix.shape[0], name)
            matrix = matrix if np.array_equal(order, range(matrix.shape[0])) else matrix[order]
            self.matrix = (
                SparseRows(matrix) if scipy.sparse.issparse(matrix) else torch.from_numpy(matrix)
            )

    def _open_edges(self, source: Any) -> tuple[Table, int]:
        """For a matrix, a table of its entries, and its side."""
        if not is_matrix(source):
            edges = Table(source, self.config, "edges")
            if len(edges.columns) < 2:
                only = listed(edges.columns)
                raise ValueError(f"{edges.path} has only the column {only}. {LAYOUT}")
            return edges, 0
        name = _name(source, "edges")
        matrix = scipy.sparse.coo_array(read_matrix(source, name))
        if matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"{name} has shape {list(matrix.shape)}; edges need a square matrix")
        entries = pd.DataFrame({"source": matrix.row, "target": matrix.col, "value": matrix.data})
        edges = Table(entries[matrix.data != 0].reset_index(drop=True), self.config, "edges")
        edges.path, edges.columns = Path(name), list(entries.columns)
        self.config = replace(self.config, source="source", target="target")
        return edges, matrix.shape[0]

    def _ids_of(self, role: str, edges: Table, taken: list[Any]) -> pa.Array:
        table, field = self.tables[role], _ID_FIELDS[role]
        column = getattr(self.config, field)
        if column is None and table.has_header_line and self.config.id in table.columns:
            column = self.config.id
        if column is None:
            option = "--" + field.replace("_", "-")
            column = columns.id_column(table, option, edges, self.config, taken)
        self.config = replace(self.config, **{field: column})
        return _read_ids(table, column)

    def id_column(self, role: str) -> str:
        return getattr(self.config, _ID_FIELDS[role])

    def _read_edges(self, edges: Table, labelled: Any, rows: Any) -> tuple[np.ndarray, Any]:
        """The ends and the weights. A matrix calls the nodes by their `rows`."""
        source, target = columns.end_columns(edges, self.ids, self.config)
        self.config = replace(self.config, source=source, target=target)
        codes, texts = self._ends(edges)
        self._end_type = None if edges.is_text else type_name(edges.stored_type(source), texts)
        if self.ids is None:
            ids = pc.unique(
                pa.concat_arrays([texts.sort()] if labelled is None else [labelled, texts.sort()])
            )
            self.ids, self._lister = ids.filter(pc.not_equal(ids, "")), ""
        ends, known = self._numbered(
            edges, codes, places(texts, self.ids if rows is None else rows)
        )
        if self.config.edge_time_column:
            times, is_numeric = read_times(edges, self.config.edge_time_column, True)
            self.edge_times = times[known], is_numeric
        if (column := self.config.weight_column) is None:
            return ends, None
        if column in (source, target):
            raise ValueError(f"{edges.path}: --weight-column names {column!r}, an end of the edges")
        weight = edges.numbers(column)
        if (wrong := ~((weight >= 0) & (weight < 1e30))).any():
            edges.refuse(column, wrong, "is not a weight from 0 to 1e30")
        return ends, weight[known]

    def edges_until(self, time: float) -> Edges:
        assert self._rows is not None
        (ends, weight), kept = self._rows, self.edge_times[0] <= time
        weight = None if weight is None else weight[kept]
        return edges_as_read(ends[:, kept], weight, self.config.directed, self.index_dtype)

    def read_pairs(self, source: Any) -> np.ndarray:
        """More pairs of the same nodes, in a table laid out as the edges are."""
        codes, texts = self._ends(table := Table(source, self.config, "edges"))
        return self._numbered(table, codes, places(texts, self.ids))[0]

    def _ends(self, table: Table) -> tuple[np.ndarray, Any]:
        ends = str(self.config.source), str(self.config.target)
        codes, texts = table.factorised(*ends)
        for end in ends:
            refuse_rounded_ids(table, end, texts)
        return codes, as_ids(texts, self.config)

    def _numbered(self, table: Table, codes: np.ndarray, number: Any) -> tuple[np.ndarray, Any]:
        """The ends as node numbers, and which of the table's rows those are."""
        ends = number[codes]
        if number.min() >= 0:
            return ends, slice(None)
        source, target = str(self.config.source), str(self.config.target)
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
            if not self.config.skip_unknown:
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

    def _matrix_rows(self, count: int, name: str) -> np.ndarray:
        """Each node's row in a matrix."""
        numbers, order = places(self.ids, _row_numbers(np.arange(count))), self.config.feature_rows
        if order == "id" and self._role:
            if (numbers < 0).any():
                why = f"is not a row of {name}, which has the rows 0 to {count - 1:,}"
                self.tables[self._role].refuse(self.id_column(self._role), numbers < 0, why)
            return numbers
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
        return np.arange(count)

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
        return next((t for t in self.tables.values() if self.config.label in t.columns), None)

    def as_given(self) -> tuple[pd.DataFrame, str]:
        """Each node's "id", and "label" if any, as they came. Also the type of the labels."""
        if self._role is None:
            is_kept = self._end_type in ("string", "uuid")
            texts, kind = self.ids, self._end_type if is_kept else type_name(None, self.ids)
        else:
            table, column = self.tables[self._role], self.id_column(self._role)
            kind = table.type_name(column, texts := table.strings(column))
        given = pd.DataFrame({"id": typed(texts, str(kind))})
        if (labels := self.label_table()) is None:
            return given, "string"
        texts = pa.array(present(labels, str(self.config.label)))
        kind = labels.type_name(str(self.config.label), texts)
        return given.assign(label=typed(texts, kind)), kind
