"""A user's tables as a graph for training, and the lines that say how they were understood."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from ..config import Config, Layout
from ..migrations import readers
from ..report import listed, note
from . import dates, kinds, screening
from .features import Feature, asked_kind, recognise
from .joined import FEATURE_ROLES, ID_FIELDS, Joined, join
from .record import MAX_CLASSES, UNLABELLED, NodeData, Tables
from .spelling import codes_among, distinct_names
from .splits import split_by_name, split_by_time
from .table import Table

_LISTED_FEATURES = 200
_MARKS = {"-1", "-1.0", "?", "-", "unknown", "none", "unlabelled", "unlabeled", "missing"}
_AN_ID = "it looks like an id"
Lines = list[tuple[str, str]]


def _read_labels(joined: Joined, lines: Lines) -> tuple[Tensor, list[str]]:
    if (column := joined.config.label) is None:
        return torch.full((len(joined.nodes.ids),), UNLABELLED), []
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


def _feature_columns(joined: Joined) -> list[str]:
    """Sorted, so that their order in the file changes no score."""
    c = joined.config
    for column in set(c.ignore).difference(*(table.columns for table in joined.tables.values())):
        joined.holder(column)  # raises
    if c.label in c.features:
        raise ValueError(f"the label {c.label!r} cannot also be a feature")
    columns = c.features or [
        column
        for role, table in joined.tables.items()
        for column in table.columns
        if role in FEATURE_ROLES
        and column not in (getattr(c, ID_FIELDS[role]), *table.unnamed, *c.node_roles)
    ]
    columns = [column for column in dict.fromkeys(columns) if column not in c.ignore]
    for column in set(c.categorical) - {*columns, *c.edge_features}:
        joined.holder(column)
        raise ValueError(f"--categorical names {column!r}, which is not a feature")
    return sorted(columns, key=str.casefold) if c.reader > 2 else columns


def _split_columns(joined: Joined) -> list[str]:
    """Those of train, val and test that no option has given another use."""
    c = joined.config
    taken = {*c.node_roles, *c.features, *c.ignore, *c.categorical}
    return [
        column
        for table in joined.tables.values()
        for column in table.columns
        if column not in taken and screening.is_split(table, column)
    ]


def _read_rates(table: Table, column: str) -> Tensor:
    rates = kinds.read(table, column, "numbers")[1]
    if (wrong := ~((rates >= 0) & (rates <= 1))).any():
        table.refuse(column, wrong, "is not a rate in [0, 1]")
    return torch.tensor(rates)


def _why_useless(feature: Feature, values: np.ndarray, data: NodeData, reader: int) -> str | None:
    is_number = feature.kind == "numbers"
    if reader < 3:
        return _AN_ID if is_number and readers.is_id(feature.column, values) else None
    if len(pd.unique(np.delete(values, [] if data.held_out is None else data.held_out))) == 1:
        return "it has only one value to learn from"
    return _AN_ID if is_number and screening.counts_rows(values) else None


def _read_features(joined: Joined, data: NodeData, splits: list[str]) -> dict[str, str]:
    """Adds them to `data`. Gives the reason for each column that it leaves out."""
    c, reasons = joined.config, dict.fromkeys(splits, "it is a split")
    for column in (column for column in _feature_columns(joined) if column not in splits):
        kind = asked_kind(table := joined.holder(column, FEATURE_ROLES), column)
        screens = c.reader > 1 and not c.features and column not in c.categorical
        if screens and kind == "categories" and screening.text_is_an_id(table, column):
            reasons[column] = _AN_ID
            continue
        feature, values = recognise(table, column, kind)
        if screens and (why := _why_useless(feature, values, data, c.reader)):
            reasons[column] = why
        else:
            data.features.insert(len(data.values), feature)  # the summaries stay last
            data.values.append(values)
    return reasons


def _screen_for_label(data: NodeData, config: Config) -> dict[str, str]:
    """Leaves out the copies of the label, unless features were named, and warns of near ones."""
    if config.task != "node" or config.reader == 1 or (data.y >= 0).sum() < screening.LEAST_ROWS:
        return {}
    train, reasons, near = data.split(config.seed).train.numpy(), {}, list[str]()
    summaries = data.earlier.get("train", data.whole).summaries
    for place, values in reversed(list(enumerate(data.values + summaries))):
        counts = screening.class_counts(values[train], data.y.numpy()[train])
        is_asked = config.features or data.features[place].summarises
        if screening.gives_label_away(counts) and not is_asked:
            reasons[data.features.pop(place).column] = "it gives the label away"
            del data.values[place]
        elif screening.nearly_decides(counts):
            near.insert(0, data.features[place].summarises or data.features[place].column)
    if near:
        note(
            f"warning: a value of {listed(dict.fromkeys(near))}, or its being set, nearly decides "
            "the label. If it is known only once the label is, list the column after --ignore"
        )
    return reasons


def _describe(feature: Feature, values: np.ndarray) -> str:
    kind, missing = feature.kind, feature.is_missing(values)
    if feature.categories is not None:
        kind = f"{len(feature.categories):,} categories"
        kind += ", each a learned vector" * (len(feature.categories) > kinds.MAX_ONE_HOT)
    elif kind == "dates" and feature.form != dates.ISO:
        kind += f" as {feature.form}"
    return f"{kind}, some missing" if missing.any() else kind


def _feature_lines(joined: Joined, data: NodeData, reasons: dict[str, str]) -> Lines:
    c, edges, own = joined.config, joined.edges, data.features[: len(data.values)]
    shown = zip(own[:_LISTED_FEATURES], data.values, strict=False)
    lines = [("feature", f"{f.column!r}: {_describe(f, values)}") for f, values in shown]
    if rest := Counter(feature.kind for feature in own[_LISTED_FEATURES:]):
        lines.append(("features", ", ".join(f"{n:,} more of {kind}" for kind, n in rest.items())))
    lines += [("edges", f"{f.column!r}: {_describe(f, values)}") for f, values in edges.columns]
    if width := joined.matrix.shape[1]:
        lines.append(("features", f"{width:,} columns of a matrix, as they are"))
    if data.featureless:
        lines.append(("features", f"none, so {data.featureless}"))
    if edges.unused:
        remedy = "to learn from a column, list it after --edge-features"
        lines.append(("left out", f"{listed(edges.unused)} in {edges.path}; {remedy}"))
    for role, table in joined.tables.items():
        taken = {getattr(c, ID_FIELDS[role]), *c.node_roles, *reasons}
        taken |= {feature.column for feature in data.features if role in FEATURE_ROLES}
        if unused := [column for column in table.columns if column not in taken]:
            lines.append(("left out", f"{listed(unused)} in {table.path}"))
    remedy = "to use it, list it after --features"
    return lines + [
        ("left out", f"{name!r}, because {why}; {remedy}") for name, why in reasons.items()
    ]


def _note_loose_rows(table: Table, column: str, data: NodeData) -> None:
    """A row of totals would pass for a node, and skew the features' scales."""
    degrees = data.edge_index.flatten().bincount(minlength=data.nodes)
    if (loose := (data.y == UNLABELLED) & (degrees == 0)).any():
        ids = table.text(column)[loose.numpy()]
        note(
            f"{table.path}: {len(ids):,} row(s) have no edge and no label, the last being row "
            f"{ids.index[-1]} ({ids.iloc[-1]!r}); remove any that are not nodes"
        )


def load_own_graph(config: Config) -> NodeData:
    joined = join(config)
    pa.default_memory_pool().release_unused()
    c, splits = joined.config, _split_columns(joined)
    if splits and not (c.split_column or c.splits_by_time) and c.task == "node":
        if len(splits) > 1:
            raise ValueError(f"the split could be {listed(splits)}; choose with --split-column")
        joined = replace(joined, config=(c := replace(c, split_column=splits.pop())))
    ids = [f"{getattr(c, ID_FIELDS[role])!r} in {t.path}" for role, t in joined.tables.items()]
    ends = f"{c.source!r} {'to' if c.directed else 'and'} {c.target!r} in {joined.edges.path}, "
    ends += "directed" if c.directed else "undirected"
    ends += f", weighted by {c.weight_column!r}" if c.weight_column else ""
    lines = [("ids", ", ".join(ids) or "the ends of the edges"), ("ends", ends)]

    y, classes = _read_labels(joined, lines)
    name = joined.tables.get("nodes", joined.edges).path.name
    metric, no_edges = "roc_auc" if len(classes) == 2 else "f1", torch.empty(2, 0)
    data = NodeData(name, "tables", no_edges, joined.matrix, y, [], metric, classes)
    seen: list[np.ndarray] = []
    if c.split_column:
        split_by_name(data, joined.holder(c.split_column), c.split_column)
        lines.append(("split", repr(c.split_column)))
    elif c.splits_by_time:
        line, seen = split_by_time(data, joined)
        lines.append(("split", line))
    joined = replace(joined, edges=(edges := joined.edges.fitted(seen[0] if seen else slice(None))))
    (data.edge_index, data.edge_weight, data.summaries), data.features = edges.period(data.nodes)
    for part, rows in zip(("train", "val"), seen, strict=False):
        data.earlier[part] = edges.period(data.nodes, rows)[0]
        lines.append(("split", f"{part} sees {data.earlier[part].edge_index.shape[1]:,} edges"))
    width, edge_columns = joined.matrix.shape[1], [feature for feature, _ in edges.columns]
    data.tables = Tables(joined.nodes.ids, *joined.as_given(), c.part(Layout), width, edge_columns)
    if c.rate_column:
        data.rates = _read_rates(joined.holder(c.rate_column), c.rate_column)
        lines.append(("rates", repr(c.rate_column)))
    reasons = (
        {} if c.stand_in else _read_features(joined, data, splits) | _screen_for_label(data, c)
    )
    data.featureless = c.stand_in or (None if data.features or width else "degrees")
    lines += _feature_lines(joined, data, reasons)
    note("\n".join(f"{title:10}{text}" for title, text in lines))
    if "nodes" in joined.tables:
        _note_loose_rows(joined.tables["nodes"], str(c.id), data)
    return data
