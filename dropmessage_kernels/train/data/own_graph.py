"""A user's tables as a graph for training, and the lines that say how they were understood."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config import Config, Layout
from ..report import listed, note
from . import screening
from .features import MAX_ONE_HOT, Feature, kind_of, recognise
from .joined import FEATURE_ROLES, Joined
from .record import MAX_CLASSES, UNLABELLED, NodeData, Tables
from .spelling import codes_among, distinct_names
from .splits import read_times, split_by_name, split_by_time
from .table import Table

_LISTED_FEATURES = 200
_MARKS = {"-1", "-1.0", "?", "-", "unknown", "none", "unlabelled", "unlabeled", "missing"}
Lines = list[tuple[str, str]]


def _read_labels(joined: Joined, lines: Lines) -> tuple[Tensor, list[str]]:
    if (column := joined.config.label) is None:
        return torch.full((len(joined.ids),), UNLABELLED), []
    table = joined.label_table() or joined.holder(column)
    classes = distinct_names(table, column)
    y = torch.from_numpy(codes_among(table, column, classes))
    told = {word.lower() for word in ("", *joined.config.missing)}
    remarks = [
        f"{word!r} is read as no label; if it is a class, pass --not-missing {word!r}"
        for word in table.text(column)[y.numpy() == UNLABELLED].unique()
        if word.lower() not in told and word[-1].isalpha()
    ]
    if not 2 <= len(classes) <= MAX_CLASSES:
        problem = f"a label needs 2 to {MAX_CLASSES} classes, but the column {column!r} has"
        raise ValueError("; ".join([f"{table.path}: {problem} {len(classes)}", *remarks]))
    remarks += [
        f"{name!r} is read as a class; if it stands for no label, pass --missing {name!r}"
        for name in classes
        if name.lower() in _MARKS
    ]
    none, *counts = (y + 1).bincount().tolist()
    shown = [f"{name!r} {count:,}" for name, count in zip(classes, counts, strict=True)]
    shown = shown[:20] + ["..."] * (len(shown) > 20)
    lines.append(("label", f"{column!r}: {', '.join(shown)}; {none:,} without"))
    lines += [("label", remark) for remark in remarks]
    return y, classes


def _kinds(joined: Joined) -> dict[str, str]:
    """Of the columns that could be features."""
    c = joined.config
    for column in c.ignore:
        if not any(column in table.columns for table in joined.tables.values()):
            joined.holder(column)  # raises
    if c.label in c.features:
        raise ValueError(f"the label {c.label!r} cannot also be a feature")
    used = [c.label, c.split_column, c.rate_column, c.time_column]
    columns = c.features or [
        column
        for role, table in joined.tables.items()
        for column in table.columns
        if role in FEATURE_ROLES and column not in (joined.id_column(role), *table.unnamed, *used)
    ]
    columns = [column for column in dict.fromkeys(columns) if column not in c.ignore]
    for column in set(c.categorical) - set(columns):
        joined.holder(column)
        raise ValueError(f"--categorical names {column!r}, which is not a feature")
    return {
        name: "text" if name in c.categorical else kind_of(joined.holder(name, FEATURE_ROLES), name)
        for name in columns
    }


def _split_columns(joined: Joined) -> list[str]:
    """Those of train, val and test that no option has given another use."""
    c = joined.config
    taken = {c.label, *c.features, *c.ignore, *c.categorical}
    return [
        column
        for table in joined.tables.values()
        for column in table.columns
        if c.reader > 1 and column not in taken and screening.is_split(table, column)
    ]


def _split_by_time(joined: Joined, data: NodeData, column: str) -> Lines:
    table, c = joined.holder(column), joined.config
    times, is_numeric = read_times(table, column, data.y.numpy() != UNLABELLED)
    ends = split_by_time(data, table, column, times)
    first, second = (table.text(column)[times == end].iloc[0] for end in ends)
    counts = ", ".join(f"{len(rows):,}" for rows in data.splits[0])
    line = f"{column!r}: train until {first}, val until {second}, then test ({counts} nodes)"
    if c.edge_time_column is None:
        return [("split", f"{line}; all see every edge, without --edge-time-column")]
    if joined.edge_times[1] != is_numeric:
        raise ValueError(f"{column!r} and {c.edge_time_column!r} must both be dates, or numbers")
    data.earlier = {"train": joined.edges_until(ends[0]), "val": joined.edges_until(ends[1])}
    train, val = (edge_index.shape[1] for edge_index, _ in data.earlier.values())
    return [
        ("split", line),
        ("split", f"{c.edge_time_column!r}: train sees {train:,} edges, val {val:,}"),
    ]


def _read_rates(table: Table, column: str) -> Tensor:
    rates = table.numbers(column)
    if (wrong := ~((rates >= 0) & (rates <= 1))).any():
        table.refuse(column, wrong, "is not a rate in [0, 1]")
    return torch.tensor(rates)


def _read_features(joined: Joined, data: NodeData, splits: list[str]) -> dict[str, str]:
    """Adds them to `data`. Gives the reason for each column that it leaves out."""
    c, reasons = joined.config, dict.fromkeys(splits, "it is a split")
    screens = c.reader > 1 and not c.features
    has_labels = c.task == "node" and (data.y >= 0).sum() >= screening.LEAST_ROWS
    train = data.split(c.seed).train.numpy() if screens and has_labels else None
    for column, kind in _kinds(joined).items():
        table, is_asked = joined.holder(column, FEATURE_ROLES), column in c.categorical
        if column in reasons:
            continue
        if screens and not is_asked and kind == "text" and screening.text_is_an_id(table, column):
            reasons[column] = "it looks like an id"
            continue
        values = (feature := recognise(table, column, kind)).read(table)
        if screens and kind == "numbers" and screening.numbers_are_ids(column, values):
            reasons[column] = "it looks like an id"
        elif train is not None and screening.gives_label_away(values[train], data.y.numpy()[train]):
            reasons[column] = "it gives the label away"
        else:
            data.features.append(feature)
            data.values.append(values)
    return reasons


def _describe(feature: Feature, values: np.ndarray) -> str:
    kind, missing = "dates" if feature.is_date else "numbers", feature.is_missing(values)
    if feature.categories is not None:
        kind = f"{len(feature.categories):,} categories"
        kind += ", each a learned vector" * (len(feature.categories) > MAX_ONE_HOT)
    if missing.all() or (values == values[0]).all():
        return f"{kind}, all alike"
    return f"{kind}, some missing" if missing.any() else kind


def _feature_lines(joined: Joined, data: NodeData, reasons: dict[str, str]) -> Lines:
    c, shown = joined.config, zip(data.features[:_LISTED_FEATURES], data.values, strict=False)
    lines = [("feature", f"{f.column!r}: {_describe(f, values)}") for f, values in shown]
    if rest := data.features[_LISTED_FEATURES:]:
        numeric = sum(feature.categories is None for feature in rest)
        lines.append(("features", f"{numeric:,} more of numbers, {len(rest) - numeric:,} of words"))
    if width := joined.matrix.shape[1]:
        lines.append(("features", f"{width:,} columns of a matrix, as they are"))
    if data.featureless:
        lines.append(("features", f"none, so {data.featureless}"))
    left = {
        joined.edges_path: (
            joined.edge_columns,
            {c.source, c.target, c.weight_column, c.edge_time_column},
        )
    }
    for role, table in joined.tables.items():
        read = {feature.column for feature in data.features if role in FEATURE_ROLES}
        used = {joined.id_column(role), c.label, c.split_column, c.rate_column, c.time_column}
        left[table.path] = (table.columns, {*used, *read, *reasons})
    for path, (columns, taken) in left.items():
        if unused := [column for column in columns if column not in taken]:
            lines.append(("left out", f"{listed(unused)} in {path}"))
    for column, why in reasons.items():
        lines.append(
            ("left out", f"{column!r}, because {why}; to use it, list it after --features")
        )
    return lines


def _note_loose_rows(joined: Joined, y: Tensor) -> None:
    """A row of totals would pass for a node, and skew the features' scales."""
    loose = (y == UNLABELLED) & (joined.edge_index.flatten().bincount(minlength=len(y)) == 0)
    if "nodes" in joined.tables and loose.any():
        ids = joined.tables["nodes"].text(joined.id_column("nodes"))[loose.numpy()]
        note(
            f"{joined.tables['nodes'].path}: {len(ids):,} row(s) have no edge and no label, the "
            f"last being row {ids.index[-1]} ({ids.iloc[-1]!r}); remove any that are not nodes"
        )


def load_own_graph(config: Config, index_dtype: Any = np.int64) -> NodeData:
    joined = Joined(config, index_dtype)
    c, splits = joined.config, _split_columns(joined)
    if splits and not (c.split_column or c.time_column) and c.task == "node":
        if len(splits) > 1:
            raise ValueError(f"the split could be {listed(splits)}; choose with --split-column")
        c = joined.config = replace(c, split_column=splits[0])
    ids = [f"{joined.id_column(role)!r} in {table.path}" for role, table in joined.tables.items()]
    ends = f"{c.source!r} {'to' if c.directed else 'and'} {c.target!r} in {joined.edges_path}, "
    ends += "directed" if c.directed else "undirected"
    ends += f", weighted by {c.weight_column!r}" if c.weight_column else ""
    lines = [("ids", ", ".join(ids) or "the ends of the edges"), ("ends", ends)]

    y, classes = _read_labels(joined, lines)
    name = (joined.tables["nodes"].path if "nodes" in joined.tables else joined.edges_path).name
    metric = "roc_auc" if len(classes) == 2 else "f1"
    data = NodeData(name, "tables", joined.edge_index, joined.matrix, y, [], metric, classes)
    data.edge_weight, width = joined.edge_weight, joined.matrix.shape[1]
    data.tables = Tables(joined.ids, *joined.as_given(), c.part(Layout), width)
    if c.split_column:
        split_by_name(data, joined.holder(c.split_column), c.split_column)
        lines.append(("split", repr(c.split_column)))
    elif c.time_column:
        lines += _split_by_time(joined, data, c.time_column)
    if c.rate_column:
        data.rates = _read_rates(joined.holder(c.rate_column), c.rate_column)
        lines.append(("rates", repr(c.rate_column)))
    others = [column for column in splits if column != c.split_column]
    reasons = {} if c.stand_in else _read_features(joined, data, others)
    data.featureless = c.stand_in or (None if data.features or width else "degrees")
    lines += _feature_lines(joined, data, reasons)
    note("\n".join(f"{title:10}{text}" for title, text in lines))
    _note_loose_rows(joined, y)
    return data
