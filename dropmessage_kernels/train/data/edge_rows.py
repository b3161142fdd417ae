"""Every row of the table of edges, repeats included, from which each period's graph is made."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..config import Config
from . import kinds
from .edges import Period, edges_as_read
from .features import Feature
from .nodes import Rows
from .summaries import EdgeColumn, read_column, summarise
from .table import Table


@dataclass(frozen=True)
class EdgeRows:
    path: Path
    unused: list[str]  # columns
    ends: np.ndarray  # [2, rows], node numbers
    weight: np.ndarray | None
    times: tuple[str, np.ndarray] | None  # with their kind
    columns: list[EdgeColumn]
    config: Config

    def fitted(self, rows: Rows) -> "EdgeRows":
        return replace(self, columns=[column.fitted(rows) for column in self.columns])

    def period(self, nodes: int, rows: Rows = slice(None)) -> tuple[Period, list[Feature]]:
        """What these rows alone show, and what its summaries are."""
        ends, weight = self.ends[:, rows], None if self.weight is None else self.weight[rows]
        columns = [EdgeColumn(feature, values[rows]) for feature, values in self.columns]
        summaries = list(summarise(columns, ends, nodes))
        period = Period(*edges_as_read(ends, weight, self.config), [own for _, own in summaries])
        return period, [feature for feature, _ in summaries]


def read_times(table: Table, column: str, needed: np.ndarray | bool) -> tuple[str, np.ndarray]:
    """Their kind, and NaN for none."""
    kind = kinds.kind_of(table, column).replace("categories", "dates")
    times = kinds.read(table, column, kind)[1]
    if (wrong := np.isnan(times) & needed).any():
        table.refuse(column, wrong, "is no time, and a split by time needs one here")
    return kind, times


def read_edge_rows(
    table: Table, ends: np.ndarray, known: Rows, config: Config, saved: Mapping[str, Feature]
) -> EdgeRows:
    """Of the table's rows `known`."""
    weight = times = None
    if column := config.edge_time_column:
        kind, values = read_times(table, column, True)
        times = kind, values[known]
    if column := config.weight_column:
        if column in (config.source, config.target):
            raise ValueError(f"{table.path}: --weight-column names {column!r}, an end of the edges")
        weight = kinds.read(table, column, "numbers")[1]
        if (wrong := ~((weight >= 0) & (weight < 1e30))).any():
            table.refuse(column, wrong, "is not a weight from 0 to 1e30")
        weight = weight[known]
    columns = []
    for column in sorted(set(config.edge_features)):
        feature, values = read_column(table, column, saved.get(column))
        columns.append(EdgeColumn(feature, values[known]))
    unused = [c for c in table.columns if c not in (*config.edge_roles, *table.unnamed)]
    return EdgeRows(table.path, unused, ends[:, known], weight, times, columns, config)
