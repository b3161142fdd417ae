"""Every row of the table of edges, repeats included, from which each period's graph is made."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..config import Config
from . import kinds
from .edges import Edges, edges_as_read
from .nodes import Rows
from .table import Table


class Times(NamedTuple):
    kind: str
    values: np.ndarray  # NaN for none


@dataclass(frozen=True)
class EdgeRows:
    path: Path
    unused: list[str]  # columns
    ends: np.ndarray  # [2, rows], node numbers
    weight: np.ndarray | None
    times: Times | None
    config: Config

    def graph(self, kept: Rows = slice(None)) -> Edges:
        weight = None if self.weight is None else self.weight[kept]
        return edges_as_read(self.ends[:, kept], weight, self.config)


def read_times(table: Table, column: str, needed: np.ndarray | bool) -> Times:
    kind = kinds.kind_of(table, column).replace("categories", "dates")
    times = kinds.read(table, column, kind)[1]
    if (wrong := np.isnan(times) & needed).any():
        table.refuse(column, wrong, "is no time, and a split by time needs one here")
    return Times(kind, times)


def read_edge_rows(table: Table, ends: np.ndarray, known: Rows, config: Config) -> EdgeRows:
    """Of the table's rows `known`."""
    weight = times = None
    if column := config.edge_time_column:
        kind, values = read_times(table, column, True)
        times = Times(kind, values[known])
    if column := config.weight_column:
        if column in (config.source, config.target):
            raise ValueError(f"{table.path}: --weight-column names {column!r}, an end of the edges")
        weight = kinds.read(table, column, "numbers")[1]
        if (wrong := ~((weight >= 0) & (weight < 1e30))).any():
            table.refuse(column, wrong, "is not a weight from 0 to 1e30")
        weight = weight[known]
    unused = [c for c in table.columns if c not in (*config.edge_roles, *table.unnamed)]
    return EdgeRows(table.path, unused, ends[:, known], weight, times, config)
