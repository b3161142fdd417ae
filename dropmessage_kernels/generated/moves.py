"""A move's index as a few strided copies."""

from typing import NamedTuple

import numpy as np

from .job import UnsupportedError
from .values import Index, Value

MOST_COPIES = 64


class Axis(NamedTuple):
    count: int  # type: ignore[assignment]
    to_step: int  # positive
    from_step: int


class Copy(NamedTuple):
    """result[to + i * outer.to_step + j * inner.to_step] is the source's element at
    start + i * outer.from_step + j * inner.from_step."""

    source: Value
    to: int
    start: int
    outer: Axis
    inner: Axis


def _runs(to: Index, start: Index) -> list[tuple[int, int, Axis]]:
    """Cuts two sequences into stretches in which both take even steps."""
    steps = np.stack([np.diff(to), np.diff(start)], 1)
    changes = np.flatnonzero((steps[1:] != steps[:-1]).any(1)) + 1
    runs, first = [], 0
    while first < len(to):
        later = changes[np.searchsorted(changes, first, "right") :]
        last = int(later[0]) if len(later) else len(to) - 1
        to_step, from_step = steps[first].tolist() if last > first else (1, 1)
        runs.append((int(to[first]), int(start[first]), Axis(last - first + 1, to_step, from_step)))
        first = last + 1
    return runs


def copies_of(move: Value) -> list[Copy]:
    copies, offset = [], 0
    for source in move.args:
        to = np.flatnonzero((move.detail >= offset) & (move.detail < offset + source.size))
        runs = _runs(to, move.detail[to] - offset)
        for inner in dict.fromkeys(axis for *_, axis in runs):
            firsts = np.array([run[:2] for run in runs if run[2] == inner])
            copies += [Copy(source, *outer, inner) for outer in _runs(*firsts.T)]
        offset += source.size
    if len(copies) > MOST_COPIES:
        raise UnsupportedError(f"it rearranges its columns in over {MOST_COPIES} pieces")
    return copies
