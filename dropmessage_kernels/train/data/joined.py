"""A user's tables joined by node id: the edges as numbers, and each table with one row a node."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
import torch

from .. import checks
from ..config import Config
from ..options import flag
from ..report import listed
from . import columns
from .edge_rows import EdgeRows, read_edge_rows
from .features import Feature
from .inputs import SparseRows
from .matrix import is_matrix, name_of, read_matrix
from .nodes import Nodes, places, read_ends, read_ids, row_numbers
from .parquet import is_parquet
from .table import LAYOUT, Table
from .types import type_name, typed

FEATURE_ROLES = ("nodes", "features")
ID_FIELDS = {"nodes": "id", "features": "feature_id", "labels": "label_id"}


@dataclass(frozen=True)
class Joined:
    config: Config  # with the columns that were found
    nodes: Nodes
    tables: dict[str, Table]  # by role, each with the rows of `nodes`
    edges: EdgeRows
    matrix: torch.Tensor | SparseRows  # the features of an .npy or .npz file, or none

    def holder(self, column: str, roles: Sequence[str] = tuple(ID_FIELDS)) -> Table:
        """The one table, of those with these roles, that has a column."""
        tables = [table for role, table in self.tables.items() if role in roles]
        holders = [table for table in tables if column in table.columns]
        if len(holders) > 1:
            raise ValueError(
                f"{holders[0].path} and {holders[1].path} both have the column {column!r}; "
                "rename one, or list it after --ignore"
            )
        if not holders and len(tables) == 1:
            tables[0].cells(column)  # raises
        if not holders:
            where = listed(str(table.path) for table in tables) or "no table of nodes is given"
            raise ValueError(f"the column {column!r} is in none of the tables ({where})")
        return holders[0]

    def label_table(self) -> Table | None:
        """The table of labels, else the one that has the label's column, if any does."""
        holders = (table for table in self.tables.values() if self.config.label in table.columns)
        return self.tables.get("labels") or next(holders, None)

    def as_given(self) -> tuple[pd.DataFrame, str]:
        """Each node's "id", and "label" if any, as they came. Also the type of the labels."""
        given, column = pd.DataFrame({"id": self.nodes.given}), str(self.config.label)
        if (labels := self.label_table()) is None:
            return given, "string"
        texts = pa.array(labels.present(column))
        kind = labels.type_name(column, texts)
        return given.assign(label=typed(texts, kind)), kind


def _open_tables(config: Config) -> dict[str, Table]:
    """The nodes' tables by role. Refuses the options that are about one which is not there."""
    either = {"edges": config.edges, "features": config.feature_file}
    sources = {role: own for role, own in either.items() if not is_matrix(own)}
    has_matrix = len(sources) < len(either)
    sources |= {"nodes": config.nodes, "labels": config.labels}
    sources = {role: own for role, own in sources.items() if own is not None}
    texts = [role for role, source in sources.items() if not is_parquet(source)]
    for role in ID_FIELDS.keys() - sources.keys():
        checks.refuse(config, [ID_FIELDS[role]], f"there is no table of {role}")
    if not (has_matrix and sources.keys() & FEATURE_ROLES):
        checks.refuse(config, ["feature_rows"], "only for --nodes with an .npy or .npz file")
    for role in set(config.no_header) - {*texts, "none"}:
        checks.refuse(config, ["no_header"], f"no text file of {role} is given")
    if not texts:
        checks.warn(config, ["sep", "encoding", "quotes", "comment"], "no table is a text file")
    tables = {role: Table(sources[role], config, role) for role in ID_FIELDS if role in sources}
    named = [*config.node_roles, *config.features, *config.ignore, *config.categorical]
    absent = set(named).difference(*(table.columns for table in tables.values()))
    for role, table in tables.items():
        table.spell_as([*absent, *filter(None, [getattr(config, ID_FIELDS[role]) or config.id])])
    return tables


def _open_edges(config: Config) -> tuple[Table, int]:
    """For a matrix, a table of its entries, and its side."""
    if not is_matrix(config.edges):
        edges = Table(config.edges, config, "edges")
        if len(edges.columns) < 2:
            raise ValueError(f"{edges.path} has only the column {listed(edges.columns)}. {LAYOUT}")
        edges.spell_as(config.edge_roles)
        return edges, 0
    name = name_of(config.edges, "edges")
    matrix = scipy.sparse.coo_array(read_matrix(config.edges, name))
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name} has shape {list(matrix.shape)}; edges need a square matrix")
    entries = pd.DataFrame({"source": matrix.row, "target": matrix.col, "value": matrix.data})
    edges = Table(entries[matrix.data != 0].set_index("source"), config, "edges")
    edges.path = Path(name)
    return edges, matrix.shape[0]


def _with_id_columns(config: Config, tables: dict[str, Table], edges: Table) -> Config:
    for role, table in tables.items():
        column = getattr(config, field := ID_FIELDS[role])
        if column is None and table.has_header_line and config.id in table.columns:
            column = config.id
        if column is None:
            column = columns.id_column(table, flag(field), edges, config)
        config = replace(config, **cast(dict, {field: column}))
    return config


def _listed_nodes(config: Config, tables: dict[str, Table], rows: int, name: str) -> Nodes | None:
    """The rows of the node table, else of the features, else of a matrix, if there is one."""
    for role in FEATURE_ROLES:
        if table := tables.get(role):
            column = getattr(config, ID_FIELDS[role])
            texts = table.strings(column)
            return Nodes(
                read_ids(table, column),
                typed(texts, table.type_name(column, texts)),
                str(table.path),
            )
    return (
        Nodes(row_numbers(rows), np.arange(rows), f"{name}, whose rows count from 0")
        if rows
        else None
    )


def _nodes_among(texts: pa.Array, edges: Table, labels: Table | None, config: Config) -> Nodes:
    """The labelled ids, and then the others among the edges' ends."""
    labelled = [] if labels is None else [read_ids(labels, str(config.label_id))]
    ids = pc.unique(pa.concat_arrays([*labelled, pc.unique(texts).sort()]))
    ids = ids.filter(pc.not_equal(ids, ""))
    kind = edges.type_name(str(config.source), ids)  # whose numbers may not hold the labels' ids
    kind = kind if kind in ("string", "uuid") else type_name(None, ids)
    return Nodes(ids, typed(ids, kind), str(edges.path))


def join(config: Config, saved: Sequence[Feature] = ()) -> Joined:
    """`saved` are the columns of the edges, as training read them."""
    tables, (edges, side) = _open_tables(config), _open_edges(config)
    config, name = _with_id_columns(config, tables, edges), name_of(config.feature_file, "features")
    matrix = read_matrix(config.feature_file, name) if is_matrix(config.feature_file) else None
    size = (side, str(edges.path)) if matrix is None else (matrix.shape[0], name)
    nodes = _listed_nodes(config, tables, *size)

    ends = ("source", "target") if side else columns.end_columns(edges, nodes and nodes.ids, config)
    config = replace(config, source=ends[0], target=ends[1])
    codes, texts = read_ends(edges, ends)
    nodes = nodes or _nodes_among(texts, edges, tables.get("labels"), config)
    called = nodes.ids
    if side:  # a matrix calls the nodes by their rows
        called = row_numbers(side).take(nodes.matrix_rows(side, str(edges.path), config))
    numbers = places(texts, called)[codes]
    known = nodes.known_rows(edges, ends, numbers)
    rows = read_edge_rows(edges, numbers, known, config, {own.column: own for own in saved})

    for role, table in tables.items():
        if role == "labels" or (role == "features" and "nodes" in tables):
            tables[role] = nodes.aligned(table, getattr(config, ID_FIELDS[role]), role)
    if matrix is None:
        return Joined(config, nodes, tables, rows, torch.empty(len(nodes.ids), 0))
    order = nodes.matrix_rows(matrix.shape[0], name, config)
    matrix = matrix if np.array_equal(order, range(matrix.shape[0])) else matrix[order]
    x = SparseRows(matrix) if scipy.sparse.issparse(matrix) else torch.from_numpy(matrix)
    return Joined(config, nodes, tables, rows, x)
