"""Exact outputs for all nodes, hop by hop and a range of nodes at a time.

The host holds what one hop sends and what the next will send, and the device holds one range.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import Graph, drop_message
from .. import ranks, stopping
from ..data.inputs import Features, feature_rows
from ..report import progress_bar
from .adjacency import Adjacency
from .network import Network
from .walk import Walk, attention

RANGE_EDGES = 1 << 21
RANGE_ELEMENTS = 1 << 23
_CACHE_LINE = 64


class _Lazy:
    """Rows that are computed when a range of them is asked for, until they are stored."""

    def __init__(self, compute: Callable[[slice], Tensor], is_input: bool = False) -> None:
        self.compute, self.is_input = compute, is_input
        self.stored: Tensor | None = None


def _rows_like(part: Tensor, count: int) -> Tensor:
    """From NumPy, which asks for huge pages. Without them each gathered row misses the TLB."""
    size = count * part[0].nbytes
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    aligned = memory[-memory.ctypes.data % _CACHE_LINE :][:size]
    return torch.from_numpy(aligned).view(part.dtype).view(count, *part.shape[1:])


class _ByRanges(Walk):
    def __init__(self, adjacency: Adjacency, width: int, backend: str) -> None:
        self.adjacency, self.backend, self.passes = adjacency, backend, 0
        ptr = adjacency.ptr.cpu()
        by_edges = torch.searchsorted(ptr, torch.arange(0, int(ptr[-1]), RANGE_EDGES)).tolist()
        by_rows = range(0, adjacency.nodes, max(RANGE_ELEMENTS // width, 1))
        bounds = sorted({*by_edges, *by_rows, adjacency.nodes})
        self.ranges = [slice(*pair) for pair in itertools.pairwise(bounds)]

    def store(self, x: _Lazy) -> Tensor:
        """All rows, on the host. The ranks take turns at the ranges."""
        if x.stored is not None:
            return x.stored
        stored: Any = None
        self.passes += 1
        with progress_bar(f"all nodes, pass {self.passes}", len(self.ranges), delay=1) as bar:
            for first in range(0, len(self.ranges), ranks.count()):
                stopping.poll()
                turn = self.ranges[first : first + ranks.count()]
                own = x.compute(turn[ranks.rank()]).cpu() if ranks.rank() < len(turn) else None
                for rows, part in zip(turn, ranks.gathered(own), strict=False):
                    stored = _rows_like(part, self.adjacency.nodes) if stored is None else stored
                    stored[rows] = part
                bar.update(len(turn))
        # The old function held the hop before, which is now freed.
        device = self.adjacency.device
        x.stored, x.compute = stored, lambda rows: stored[rows].to(device)
        return stored

    def each(self, step: Callable[..., Tensor], *rows: _Lazy) -> _Lazy:
        return _Lazy(lambda part: step(*(x.compute(part) for x in rows)))

    def kept(self, x: _Lazy) -> _Lazy:
        if not x.is_input:
            self.store(x)
        return x

    def degrees(self) -> _Lazy:
        return _Lazy(lambda rows: self.adjacency.degree[rows, None])

    def _hop(self, aggregate: Callable[..., Tensor], *sent: _Lazy) -> _Lazy:
        adjacency, stored = self.adjacency, [self.store(x) for x in sent]

        def compute(rows: slice) -> Tensor:
            if _reads_host_memory(adjacency.device):
                return aggregate(rows, adjacency.rows(rows), *stored)
            targets = torch.arange(rows.start, rows.stop, device=adjacency.device)
            graph, sources, _ = adjacency.sample(targets, -1)
            needed = sources.cpu()
            return aggregate(rows, graph, *(x[needed].to(adjacency.device) for x in stored))

        return _Lazy(compute)

    def send(self, x: _Lazy) -> _Lazy:
        return self._hop(lambda _, graph, x: drop_message(x, graph, p=0.0, backend=self.backend), x)

    def attend(self, x: _Lazy, source_score: _Lazy, target_score: _Lazy) -> _Lazy:
        def aggregate(rows: slice, graph: Graph, x: Tensor, score: Tensor) -> Tensor:
            scores = score, target_score.compute(rows)
            return attention(x, graph, *scores, p=0.0, backend=self.backend)

        return self._hop(aggregate, x, source_score)


def _reads_host_memory(device: torch.device) -> bool:
    return device.type == "cpu"


@torch.no_grad()
def infer(
    network: Network, x: Features, adjacency: Adjacency, hidden: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The outputs in eval mode, and with `hidden` the last hidden state. Both are on the host."""
    dtype = getattr(torch, network.config.dtype)
    inputs = _Lazy(lambda rows: feature_rows(x, rows, adjacency.device, dtype), is_input=True)
    if isinstance(x, Tensor) and x.dtype == dtype:
        inputs.stored = x
    weights = [p for name, p in network.layers.named_parameters() if name.endswith("weight")]
    width = max(size for weight in weights for size in weight.shape)
    by_ranges = _ByRanges(adjacency, width, network.config.backend)
    out, last = network.eval().states(by_ranges, inputs)
    states = by_ranges.store(last) if hidden else None
    return by_ranges.store(out), states
