"""Which columns mattered: the validation score that is lost when each is shuffled among nodes."""

import time
import warnings
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from torch import Tensor

from .. import ranks, stopping
from ..data.inputs import Coded, SparseRows
from ..data.record import NodeData
from ..report import printable
from ..tasks.node import Classification

FILES = ("importance.csv", "importance.svg")
EDGES = "(the edges)"
_MOST_BARS = 20


@dataclass(frozen=True)
class _Shuffled:
    """Inputs of which some columns come from other rows."""

    x: Tensor | SparseRows
    order: Tensor
    columns: Tensor  # whether each does

    def __getitem__(self, rows: slice) -> Tensor:
        others = self.x[self.order[rows]]
        return torch.where(self.columns, others, self.x[rows], out=others)


def _columns_of_inputs(data: NodeData, width: int) -> pd.Index:
    """In the order of `encode`. The summaries of one column of the edges count as one."""
    features = sorted(data.features, key=lambda feature: not feature.is_coded)
    names = [f.summarises or f.column for f in features for _ in range(f.width)]
    return pd.Index(names + [f"matrix column {place}" for place in range(width - len(names))])


def measure(task: Classification, model: Any, score: float, seconds: float) -> pd.DataFrame:
    """Each loss takes a pass over the graph. If there is no time for a pass for each column,
    groups are shuffled, the worst is halved while time lasts, and a group's columns share its loss.
    """
    start, data, val = time.perf_counter(), task.seen["val"], task.split.val
    x: Any = data.x.rows if isinstance(data.x, Coded) else data.x
    inputs, order = _columns_of_inputs(data, x.shape[1]), torch.arange(data.nodes)
    columns = tuple(inputs.unique())
    # Nodes of a later period have no edge yet, so they stay out.
    degrees = data.edge_index.flatten().bincount(minlength=data.nodes)
    pool = degrees.index_fill(0, val, 1).nonzero().flatten()
    order[pool] = pool[torch.randperm(len(pool), generator=torch.Generator().manual_seed(0))]

    def loss(names: tuple[str, ...], places: Tensor = val) -> float:
        stopping.poll()
        mixed: Any = _Shuffled(x, order, torch.from_numpy(inputs.isin(names)))
        mixed = replace(data.x, rows=mixed) if isinstance(data.x, Coded) else mixed
        return score - task.score_of(task.val_logits(model, mixed)[places], data.y[val])

    # A node that takes all its columns to another's place has had its edges shuffled.
    table = [(EDGES, loss(columns, order.argsort()[val]), 1)]
    passes = ranks.from_first(int(seconds / (time.perf_counter() - start)) - 1)
    count = len(columns) if passes >= len(columns) else (passes + 1) // 2
    groups = [columns[first::count] for first in range(count)]
    losses = {group: loss(group) for group in groups} or {columns: np.nan}
    for _ in range((passes - count) // 2):
        if worst := max((g for g in losses if len(g) > 1), key=losses.__getitem__, default=None):
            del losses[worst]
            losses |= {half: loss(half) for half in (worst[::2], worst[1::2])}
    table += [(name, lost / len(g), len(g)) for g, lost in losses.items() for name in g]
    losses_of = pd.DataFrame(table, columns=["column", "loss", "group_size"])
    return losses_of.sort_values("loss", ascending=False, kind="stable")


def line(table: pd.DataFrame, metric: str) -> str:
    rows = table.dropna()[:5].to_numpy()
    first = (f"{name!r} {'about ' * (size > 1)}{loss:.4f}" for name, loss, size in rows)
    return f"validation {metric} lost when shuffled: {', '.join(first)}"


def plot(table: pd.DataFrame, metric: str, file: BinaryIO) -> None:
    first = table.dropna()[:_MOST_BARS][::-1]
    figure = Figure(figsize=(7, 1 + 0.3 * len(first)), layout="constrained")
    axes = figure.subplots()
    axes.barh(
        range(len(first)), first["loss"], color=np.where(first["group_size"] > 1, "0.7", "C0")
    )
    labels = [printable(name[:40]) for name in first["column"]]
    axes.set_yticks(range(len(first)), labels, parse_math=False)
    axes.set_xlabel(f"validation {metric} lost when shuffled (grey: share of a group)")
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # names stay text, so the viewer's fonts count
        figure.savefig(file, format="svg")
