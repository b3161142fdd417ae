"""The split that a column gives: by naming the parts, or by time."""

import numpy as np
import pandas as pd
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


def _first_times(keys: np.ndarray, times: np.ndarray) -> pd.Series:
    return pd.Series(times).groupby(keys, sort=False).min()


def _times(data: NodeData, joined: Joined) -> tuple[str, np.ndarray]:
    """Their kind, and each node's: that of its row, or else of its first edge."""
    if column := joined.config.time_column:
        return read_times(joined.holder(column), column, data.y.numpy() != UNLABELLED)
    assert joined.edges.times is not None
    kind, own = joined.edges.times
    first = _first_times(joined.edges.ends.flatten(), np.tile(own, 2))
    return kind, first.reindex(range(data.nodes)).to_numpy()


def split_by_time(data: NodeData, joined: Joined) -> tuple[str, list[np.ndarray]]:
    """Gives a line about it, and the rows of the edges that training and validation may see.

    A period sees no later edge, and no edge of a later node. A node without a time comes last.
    """
    c, edges, (kind, times) = joined.config, joined.edges, _times(data, joined)
    column, is_labelled = str(c.time_column or c.edge_time_column), data.y.numpy() != UNLABELLED
    if c.task == "link" and edges.times is not None:
        pairs = edges.ends.min(axis=0).astype(np.int64) << 32 | edges.ends.max(axis=0)
        ends = period_ends(_first_times(pairs, edges.times[1]).to_numpy(), (0.85, 0.9), column)
    else:
        ends = period_ends(times[is_labelled & ~np.isnan(times)], (0.6, 0.8), column)
    _set_split(data, np.searchsorted(ends, times))
    seen_from = times[edges.ends].max(axis=0) if c.reader > 2 else None
    if edges.times is not None:
        own_kind, own = edges.times
        is_apart = kind == "numbers" and c.reader > 2 and not own.min() <= ends[0] < own.max()
        if own_kind != kind or is_apart:
            raise ValueError(
                f"training ends at {shown(ends[0], kind)} in {column!r}, but {c.edge_time_column!r}"
                f" runs from {shown(own.min(), own_kind)} to {shown(own.max(), own_kind)}; give "
                "both times in the same unit"
            )
        seen_from = own if seen_from is None else np.maximum(own, seen_from)
    first, second = (shown(end, kind) for end in ends)
    line = f"{column!r}: train until {first}, val until {second}, then test"
    if c.task == "node":
        line += f" ({', '.join(f'{len(rows):,}' for rows in data.splits[0])} nodes)"
        if idle := np.count_nonzero(is_labelled & np.isnan(times)):
            line += f", which has the {idle:,} without an edge"
    return line, [] if seen_from is None else [seen_from <= end for end in ends]
