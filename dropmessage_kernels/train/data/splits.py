"""The split that a column gives: by naming the parts, or by time."""

import numpy as np
import torch

from .features import kind_of
from .record import UNLABELLED, NodeData, Split
from .screening import PARTS
from .table import Table


def _set_split(data: NodeData, part: np.ndarray) -> None:
    """From each node's part, which is NaN for none."""
    parts = torch.tensor(part)
    data.splits = [Split.of_masks(*((parts == own) & (data.y != UNLABELLED) for own in range(3)))]
    data.held_out = (parts > 0).nonzero().flatten()


def split_by_name(data: NodeData, table: Table, column: str) -> None:
    part = table.text(column).str.lower().map(PARTS).astype("float64")
    if (wrong := part.isna() & ~table.is_missing(column)).any():
        table.refuse(column, wrong, "is not train, val or test")
    _set_split(data, part.to_numpy())
    if empty := [name for name, rows in data.splits[0]._asdict().items() if not len(rows)]:
        raise ValueError(
            f"{table.path}: the split in {column!r} has no labelled node in {empty[0]}; add some, "
            "or list the column after --ignore and not after --split-column"
        )


def read_times(table: Table, column: str, needed: np.ndarray | bool) -> tuple[np.ndarray, bool]:
    """Days, or the column's own numbers. Also whether they are numbers."""
    is_numeric = table.layout.date_format is None and kind_of(table, column) == "numbers"
    times = table.numbers(column) if is_numeric else table.days(column)
    if (wrong := np.isnan(times) & needed).any():
        table.refuse(column, wrong, "is no time, and a split by time needs one here")
    return times, is_numeric


def split_by_time(data: NodeData, table: Table, column: str, times: np.ndarray) -> np.ndarray:
    """As near to 60%, 20% and 20% as keeps equal times together. Gives where the first two end."""
    moments, counts = np.unique(times[data.y.numpy() != UNLABELLED], return_counts=True)
    if len(moments) < 3:
        raise ValueError(f"{table.path}: a split by {column!r} needs labels at 3 different times")
    share = counts.cumsum() / counts.sum()
    first = abs(share[:-2] - 0.6).argmin()
    ends = moments[[first, first + 1 + abs(share[first + 1 : -1] - 0.8).argmin()]]
    _set_split(data, np.searchsorted(ends, times))  # a node without a time comes last
    return ends
