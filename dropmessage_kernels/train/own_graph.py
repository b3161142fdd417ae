"""A user's graph, from a table of nodes and a table of edges."""

import sys
from argparse import Namespace

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch_geometric.utils import to_undirected

from .data import MAX_CLASSES, UNLABELLED, NodeData, RandomFeatures, Split, standardised
from .table import Table

MAX_CATEGORIES = 256
_PARTS = {"train": 0, "val": 1, "valid": 1, "validation": 1, "test": 2}
_REMEDY = "; fix it, set --decimal, or list the column after --categorical or --ignore"


def _read_ids(nodes: Table, column: str) -> pd.Index:
    ids = nodes.text(column)
    if (ids == "").any():
        nodes.refuse(column, ids == "", "is no node id")
    if (repeated := ids.duplicated()).any():
        first = (ids == ids[repeated].iloc[0]).idxmax()
        nodes.refuse(column, repeated, f"is already the id of row {first}")
    return pd.Index(ids)


def _read_edges(edges: Table, ids: pd.Index, options: Namespace) -> Tensor:
    columns = [
        edges.choose(options.source, ("source", "src", "from"), 0),
        edges.choose(options.target, ("target", "dst", "to"), 1),
    ]
    if columns[0] == columns[1]:
        raise ValueError(f"{edges.path}: name the two ends' columns with --source and --target")
    if all(column in ids for column in columns) and not (options.source and options.target):
        raise ValueError(
            f"{edges.path} starts with the edge {columns}, not with a header; add one, "
            "or confirm these column names with --source and --target"
        )
    ends = np.stack([ids.get_indexer(pd.Index(edges.text(column))) for column in columns])
    for column, unknown in zip(columns, ends < 0, strict=True):
        if unknown.any():
            why = f"is not a node id in {options.nodes}"
            edges.refuse(column, pd.Series(unknown, edges.frame.index), why)
    edge_index = torch.from_numpy(ends)
    return edge_index if options.directed else to_undirected(edge_index, num_nodes=len(ids))


def _read_labels(nodes: Table, column: str) -> tuple[Tensor, list[str]]:
    y, classes = pd.factorize(nodes.text(column).mask(nodes.is_missing(column)), sort=True)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise ValueError(
            f"{nodes.path}: a label needs 2 to {MAX_CLASSES} classes, "
            f"but the column {column!r} has {len(classes)}"
        )
    return torch.from_numpy(y), list(classes)


def _encode(nodes: Table, column: str, categorical: bool) -> dict[str, np.ndarray]:
    """A column of words is one-hot. One of numbers gets a second that marks its missing values."""
    present = nodes.text(column).mask(nodes.is_missing(column))
    has_numbers = present.dropna().str.match(r"\W*\d").any()
    if not categorical and (has_numbers or present.isna().all()):
        numbers = nodes.numbers(column, _REMEDY)
        missing = np.isnan(numbers)
        return {column: numbers} | ({f"{column} is missing": missing} if missing.any() else {})
    codes, categories = pd.factorize(present, sort=True)
    if len(categories) > MAX_CATEGORIES:
        raise ValueError(
            f"{nodes.path}: the column {column!r} has {len(categories):,} different texts, more "
            f"than the {MAX_CATEGORIES} that are one-hot encoded; list it after --ignore"
        )
    return {f"{column} = {name}": codes == code for code, name in enumerate(categories)}


def _read_features(nodes: Table, used: list[str], options: Namespace) -> tuple[Tensor, list[str]]:
    for column in options.ignore + options.categorical:
        nodes.require(column)
    if options.label in (options.features or []):
        raise ValueError(f"the label {options.label!r} cannot also be a feature")
    columns = options.features or [c for c in nodes.columns if c not in used + options.ignore]
    if not columns:
        raise ValueError(f"{nodes.path} has no feature columns; pass --random-features N")
    encoded: dict[str, np.ndarray] = {}
    for column in columns:
        encoded |= _encode(nodes, column, column in options.categorical)
    shown = ", ".join(map(repr, columns[:20])) + (", ..." if len(columns) > 20 else "")
    print(f"{len(encoded)} features from the columns {shown}", file=sys.stderr)
    x = [standardised(torch.tensor(values)) for values in encoded.values()]
    return torch.stack(x, dim=1), list(encoded)


def _read_split(nodes: Table, column: str, y: Tensor) -> Split:
    part = nodes.text(column).str.lower().map(_PARTS).astype("float64")
    if (wrong := part.isna() & ~nodes.is_missing(column)).any():
        nodes.refuse(column, wrong, "is not train, val or test")
    parts = torch.tensor(part.to_numpy())
    return Split.of_masks(*((parts == number) & (y != UNLABELLED) for number in range(3)))


def _read_rates(nodes: Table, column: str) -> Tensor:
    rates = pd.Series(nodes.numbers(column), nodes.frame.index)
    if (wrong := ~rates.between(0, 1)).any():
        nodes.refuse(column, wrong, "is not a rate in [0, 1]")
    return torch.tensor(rates.to_numpy())


def _note_loose_rows(nodes: Table, id_column: str, edge_index: Tensor, y: Tensor) -> None:
    """A row of totals would pass for a node, and skew the features' scales."""
    loose = (y == UNLABELLED).index_fill(0, edge_index.flatten(), False)
    if len(ids := nodes.text(id_column)[loose.numpy()]):
        print(
            f"{nodes.path}: {len(ids):,} row(s) have no edge and no label, the last being row "
            f"{ids.index[-1]} ({ids.iloc[-1]!r}); remove any that are not nodes",
            file=sys.stderr,
        )


def load_own_graph(options: Namespace) -> NodeData:
    if options.edges is None or options.nodes is None:
        raise ValueError("--edges and --nodes go together")
    if options.label is None and options.task != "link":
        raise ValueError("name the column to predict with --label, or pass --task link")
    nodes, edges = (
        Table(path, options.sep, options.decimal, options.encoding)
        for path in (options.nodes, options.edges)
    )
    y, classes = torch.full((len(nodes.frame),), UNLABELLED), []  # type: ignore[var-annotated]
    if options.label is not None:
        y, classes = _read_labels(nodes, options.label)
    id_column = nodes.choose(options.id, ("id", "node_id", "node"), 0)
    ids = _read_ids(nodes, id_column)
    used = [id_column, options.label, options.split_column, options.rate_column]
    x, features = (
        (RandomFeatures((len(ids), options.random_features)), None)
        if options.random_features
        else _read_features(nodes, used, options)
    )
    edge_index = _read_edges(edges, ids, options)
    _note_loose_rows(nodes, id_column, edge_index, y)
    return NodeData(
        options.nodes.name,
        "tables",
        edge_index,
        x,
        y,
        [_read_split(nodes, options.split_column, y)] if options.split_column else [],
        "roc_auc" if len(classes) == 2 else "f1",
        list(ids),
        classes,
        features,
        _read_rates(nodes, options.rate_column) if options.rate_column else None,
    )
