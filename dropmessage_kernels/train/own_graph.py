"""A user's graph for training: its tables are read, and the preparation is fitted to them."""

from argparse import Namespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .data import MAX_CLASSES, UNLABELLED, NodeData, Split
from .featureless import stand_in_features
from .reading.features import Feature, recognise
from .reading.joined import FEATURE_ROLES, Joined
from .reading.layout import Files, Layout
from .reading.preparation import Preparation, encode
from .reading.spelling import codes_among, distinct_names
from .report import listed, note
from .table import Table
from .unused import check_reading_options

_PARTS = {"train": 0, "val": 1, "valid": 1, "validation": 1, "test": 2}
_LISTED_FEATURES = 200


def _read_labels(joined: Joined) -> tuple[Tensor, list[str]]:
    column, exact = joined.layout.label, joined.layout.exact_spelling
    if column is None:
        return torch.full((len(joined.ids),), UNLABELLED), []
    table = joined.label_table() or joined.holder(column)
    classes = distinct_names(table, column, exact)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise ValueError(
            f"{table.path}: a label needs 2 to {MAX_CLASSES} classes, "
            f"but the column {column!r} has {len(classes)}"
        )
    return torch.from_numpy(codes_among(table, column, classes, exact)), classes


def _feature_columns(joined: Joined, options: Namespace) -> list[str]:
    for column in options.ignore:
        if not any(column in table.columns for table in joined.tables.values()):
            joined.holder(column)  # raises
    if options.label in (options.features or []):
        raise ValueError(f"the label {options.label!r} cannot also be a feature")
    used = [options.label, options.split_column, options.rate_column]
    columns = options.features or [
        column
        for role, table in joined.tables.items()
        for column in table.columns
        if role in FEATURE_ROLES and column not in (joined.id_column(role), *table.unnamed, *used)
    ]
    columns = [column for column in dict.fromkeys(columns) if column not in options.ignore]
    for column in options.categorical:
        if column not in columns:
            joined.holder(column)
            raise ValueError(f"--categorical names {column!r}, which is not a feature")
    return columns


def _read_split(table: Table, column: str, y: Tensor) -> Split:
    part = table.text(column).str.lower().map(_PARTS).astype("float64")
    if (wrong := part.isna() & ~table.is_missing(column)).any():
        table.refuse(column, wrong, "is not train, val or test")
    parts = torch.tensor(part.to_numpy())
    return Split.of_masks(*((parts == number) & (y != UNLABELLED) for number in range(3)))


def _read_rates(table: Table, column: str) -> Tensor:
    rates = table.numbers(column)
    if (wrong := ~((rates >= 0) & (rates <= 1))).any():
        table.refuse(column, wrong, "is not a rate in [0, 1]")
    return torch.tensor(rates)


def _note_loose_rows(joined: Joined, y: Tensor) -> None:
    """A row of totals would pass for a node, and skew the features' scales."""
    loose = (y == UNLABELLED) & (joined.edge_index.flatten().bincount(minlength=len(y)) == 0)
    if "nodes" in joined.tables and loose.any():
        ids = joined.tables["nodes"].text(joined.id_column("nodes"))[loose.numpy()]
        note(
            f"{joined.tables['nodes'].path}: {len(ids):,} row(s) have no edge and no label, the "
            f"last being row {ids.index[-1]} ({ids.iloc[-1]!r}); remove any that are not nodes"
        )


def _describe(feature: Feature) -> str:
    kind = "numbers" if feature.categories is None else f"{len(feature.categories)} categories"
    if not any(feature.scales):
        return f"{kind}, all alike"
    return f"{kind}, some missing" if feature.had_missing else kind


def _note_what_was_understood(joined: Joined, data: NodeData, options: Namespace) -> None:
    assert data.preparation is not None
    layout, features = joined.layout, data.preparation.features
    ids = [f"{joined.id_column(role)!r} in {t.path}" for role, t in joined.tables.items()]
    weights = f", weighted by {layout.weight_column!r}" if layout.weight_column else ""
    lines = [
        ("ids", ", ".join(ids) or "the ends of the edges"),
        (
            "ends",
            f"{layout.source!r} {'to' if layout.directed else 'and'} {layout.target!r} in "
            f"{joined.edges_path}, {'directed' if layout.directed else 'undirected'}{weights}",
        ),
    ]
    if layout.label is not None:
        none, *counts = (data.y + 1).bincount().tolist()
        classes = [f"{name!r} {count:,}" for name, count in zip(data.classes, counts, strict=True)]
        shown = ", ".join(classes[:20]) + (", ..." if len(classes) > 20 else "")
        lines.append(("label", f"{layout.label!r}: {shown}; {none:,} without"))
    roles = {"split": options.split_column, "rates": options.rate_column}
    lines += [(role, repr(column)) for role, column in roles.items() if column]
    lines += [("feature", f"{f.column!r}: {_describe(f)}") for f in features[:_LISTED_FEATURES]]
    if rest := features[_LISTED_FEATURES:]:
        numeric = sum(feature.categories is None for feature in rest)
        lines.append(("features", f"{numeric:,} more of numbers, {len(rest) - numeric:,} of words"))
    if width := data.preparation.matrix_width:
        lines.append(("features", f"{width:,} columns of {options.feature_file}, as they are"))
    if data.preparation.featureless:
        lines.append(("features", f"none, so {data.preparation.featureless}"))

    used = {layout.label, *roles.values()}
    left = {
        joined.edges_path: (
            joined.edge_columns,
            {layout.source, layout.target, layout.weight_column},
        )
    }
    for role, table in joined.tables.items():
        read = {feature.column for feature in features if role in FEATURE_ROLES}
        left[table.path] = (table.columns, {joined.id_column(role), *used, *read})
    for path, (columns, taken) in left.items():
        if unused := [column for column in columns if column not in taken]:
            lines.append(("left out", f"{listed(unused)} in {path}"))
    note("\n".join(f"{title:10}{text}" for title, text in lines))


def load_own_graph(options: Namespace, index_dtype: Any = np.int64) -> NodeData:
    if options.edges is None:
        raise ValueError("tables of nodes, labels or features need --edges")
    if options.label is None and options.task != "link":
        raise ValueError("name the column to predict with --label, or pass --task link")
    files = Files(options.edges, options.nodes, options.labels, options.feature_file)
    not_ids = [options.split_column, options.rate_column, *options.ignore, *options.categorical]
    layout = Layout(**Layout.chosen_in(options))
    check_reading_options(set(options.given), files, layout)
    joined = Joined(files, layout, not_ids, index_dtype)
    y, classes = _read_labels(joined)

    featureless = "random" if options.random_features else options.featureless
    features: list[Feature] = []
    values: list[np.ndarray] = []
    for column in [] if featureless else _feature_columns(joined, options):
        table = joined.holder(column, FEATURE_ROLES)
        feature = recognise(table, column, column in options.categorical, options.exact_spelling)
        values.append(feature.read(table, options.exact_spelling))
        features.append(feature.fitted(values[-1]))
    x: Any
    name = (options.nodes or options.edges).name
    if features or joined.matrix is not None:
        x = encode(features, values, joined.matrix)
    else:
        featureless = featureless or "degrees"
        x, features, suffix = stand_in_features(featureless, joined.edge_index, len(y), options)
        name += suffix

    width = 0 if joined.matrix is None else joined.matrix.shape[1]
    inputs = [name for feature in features for name in feature.inputs]
    inputs += [f"matrix column {place}" for place in range(width)]
    split, rate = options.split_column, options.rate_column
    data = NodeData(
        name,
        "tables",
        joined.edge_index,
        x,
        y,
        [_read_split(joined.holder(split), split, y)] if split else [],
        "roc_auc" if len(classes) == 2 else "f1",
        joined.ids.to_pylist(),
        classes,
        inputs or None,
        _read_rates(joined.holder(rate), rate) if rate else None,
        joined.edge_weight,
        Preparation(joined.layout, features, width, featureless),
        features if featureless == "degrees" else [],
    )
    _note_what_was_understood(joined, data, options)
    _note_loose_rows(joined, y)
    return data
