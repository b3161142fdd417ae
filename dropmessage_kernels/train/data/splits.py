"""The split that a column gives: by naming the parts, or by time."""

import numpy as np
import torch

from .edge_rows import read_times
from .joined import Joined
from .kinds import shown
from .record import UNLABELLED, NodeData, Split
from .screening import PARTS
from .table import Table


def _set_split(data: NodeData, part: np.ndarray) -> None:
    """From each node's part, which is NaN for none."""
    parts = torch.tensor(part)
    data.splits = [Split.of_masks(*((parts == own) & (data.y != UNLABELLED) for own in range(3)))]
    data.held_out = (parts > 0).nonzero().flatten()


def split_by_name(data: NodeData, table: Table, column: str) -> None:
    words, otherwise = table.present(column), "list it after --ignore and not after --split-column"
    part = words.str.lower().map(PARTS).astype("float64")
    if (wrong := part.isna() & words.notna()).any():
        table.refuse(column, wrong, f"is not train, val or test; if this is no split, {otherwise}")
    _set_split(data, part.to_numpy())
    if empty := [name for name, rows in data.splits[0]._asdict().items() if not len(rows)]:
        raise ValueError(
            f"{table.path}: the split in {column!r} has no labelled node in {empty[0]}; add some, "
            f"or {otherwise}"
        )


def period_ends(times: np.ndarray, shares: tuple[float, float], column: str) -> np.ndarray:
    """Where training and validation end, as near to these shares as keeps equal times together."""
    moments, counts = np.unique(times, return_counts=True)
    if len(moments) < 3:
        raise ValueError(f"a split by {column!r} needs labels, or links, at 3 different times")
    share = counts.cumsum() / counts.sum()
    first = abs(share[:-2] - shares[0]).argmin()
    return moments[[first, first + 1 + abs(share[first + 1 : -1] - shares[1]).argmin()]]


def split_by_time(data: NodeData, joined: Joined) -> list[str]:
    """A period sees no later edge, and no edge of a later node. Gives lines that say so."""
    c, edges, is_labelled = joined.config, joined.edges, data.y.numpy() != UNLABELLED
    column = str(c.time_column)
    kind, times = read_times(joined.holder(column), column, is_labelled)
    ends = period_ends(times[is_labelled], (0.6, 0.8), column)
    _set_split(data, np.searchsorted(ends, times))  # a node without a time comes last
    seen_from = times[edges.ends].max(axis=0) if c.reader > 2 else None
    if edges.times is not None:
        own = edges.times.values
        is_apart = kind == "numbers" and c.reader > 2 and not own.min() <= ends[0] < own.max()
        if edges.times.kind != kind or is_apart:
            raise ValueError(
                f"training ends at {shown(ends[0], kind)} in {column!r}, but {c.edge_time_column!r}"
                f" runs from {shown(own.min(), edges.times.kind)} to "
                f"{shown(own.max(), edges.times.kind)}; give both times in the same unit"
            )
        seen_from = own if seen_from is None else np.maximum(own, seen_from)
    first, second = (shown(end, kind) for end in ends)
    counts = ", ".join(f"{len(rows):,}" for rows in data.splits[0])
    lines = [f"{column!r}: train until {first}, val until {second}, then test ({counts} nodes)"]
    if seen_from is not None:
        data.earlier = {
            "train": edges.graph(seen_from <= ends[0]),
            "val": edges.graph(seen_from <= ends[1]),
        }
        train, val = (edge_index.shape[1] for edge_index, _ in data.earlier.values())
        lines.append(f"train sees {train:,} edges, and val {val:,}")
    return lines
