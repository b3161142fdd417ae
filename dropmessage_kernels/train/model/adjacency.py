"""A whole graph as rows of sources, from which blocks are cut or sampled."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import Graph
from ..config import Config
from ..data.edges import pack, sort

_NOT_SEEN = torch.iinfo(torch.int64).max


class Block(NamedTuple):
    """One hop, with the weights of GCN or of a mean on its edges."""

    graph: Graph
    sources: Tensor  # the node of each source; the first ones are the targets
    degrees: Tensor  # of each source, in the whole graph


def _sorted_rows(
    edge_index: np.ndarray, weight: np.ndarray | None, nodes: int, averages: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """ptr, sources and weights. Each row starts with one self-loop, in place of those it had.

    In a mean, that loop counts for nothing, and the others are edges like any.
    """
    source, target = edge_index
    count, old_loops = len(source), np.flatnonzero(not averages and source == target)
    keys, rows = np.empty(count + nodes, np.int64), np.arange(nodes + 1) << 32
    pack(target, source, keys[:count])
    keys[:count] += 1  # which leaves 0, the first place, to the loop
    keys[count:], keys[old_loops] = rows[:-1], rows[-1]
    if weight is not None:
        weight = np.concatenate([weight, np.full(nodes, not averages, weight.dtype)])
        weight[count + target[old_loops]] = weight[old_loops]
    keys, weight = sort(keys, weight)
    ptr = keys.searchsorted(rows)
    sources = keys[: ptr[-1]].astype(np.int32)
    sources -= 1
    sources[ptr[:-1]] = np.arange(nodes)
    return ptr, sources, None if weight is None else weight[: ptr[-1]]


def _ptr(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])


class Adjacency:
    """Takes 4 bytes an edge, or 8 with weights. Blocks are normalised by the whole graph's degrees.

    Args:
        edge_index: On the CPU, and within range.
    """

    def __init__(
        self, edge_index: Tensor, nodes: int, weight: Tensor | None, config: Config
    ) -> None:
        device, dtype = config.device, config.weight_dtype
        ptr, source, weights = _sorted_rows(
            edge_index.numpy(), None if weight is None else weight.numpy(), nodes, config.averages
        )
        self.loop = int(not config.averages)
        degree = (
            np.diff(ptr) - 1 + self.loop if weights is None else np.add.reduceat(weights, ptr[:-1])
        )
        self.nodes, self.device = nodes, torch.device(device)
        self.ptr, self.source = (torch.from_numpy(part).to(device) for part in (ptr, source))
        self.weight = None if weights is None else torch.from_numpy(weights).to(device, dtype)
        self.degree = torch.from_numpy(degree).to(device, dtype)
        self._first_slot = torch.from_numpy(np.full(nodes, _NOT_SEEN)).to(device)
        self._scales: dict[float, Tensor] = {}

    def _scale(self, edge_dropout: float) -> Tensor:
        """The targets' factors, from their degrees as those are expected to be after DropEdge."""
        if edge_dropout not in self._scales:
            loop = self.loop if self.weight is None else self.weight[self.ptr[:-1]]
            degree = self.degree - edge_dropout * (self.degree - loop)
            self._scales[edge_dropout] = (degree.rsqrt() if self.loop else 1 / degree).nan_to_num(
                posinf=0
            )
        return self._scales[edge_dropout]

    def _renumbered(self, targets: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct nodes, targets first, and each source's place among them. Needs no sort."""
        listed = torch.cat([targets, source.long()])
        slot = torch.arange(len(listed), device=self.device)
        first = self._first_slot.scatter_reduce_(0, listed, slot, "amin").index_select(0, listed)
        is_first = first == slot
        nodes = listed[is_first]
        self._first_slot.index_fill_(0, nodes, _NOT_SEEN)
        return nodes, is_first.cumsum(0).index_select(0, first[len(targets) :]) - 1

    def sample(self, targets: Tensor, fanout: int, edge_dropout: float = 0.0) -> Block:
        """Each target's self-loop and `fanout` of its other edges, or all of them for -1.

        A row is turned by a random amount and cut into `fanout` even strata, and each stratum gives
        one edge. So no edge comes twice, all are equally likely, and a hub costs no more than any
        other node. The weights are scaled to make the sum over a row unbiased.
        """
        start = self.ptr.index_select(0, targets)
        edges = self.ptr.index_select(0, targets + 1) - start - 1
        taken = edges if fanout < 0 else edges.clamp(max=fanout)
        ptr = _ptr(taken + 1)
        row = torch.repeat_interleave(taken + 1)
        stratum = torch.arange(len(row), device=self.device) - (ptr + 1).index_select(0, row)

        edges, taken = edges.clamp(min=1), taken.clamp(min=1)
        length, strata = edges.index_select(0, row), taken.index_select(0, row)
        place = stratum
        if fanout >= 0:
            low, high = stratum * length // strata, (stratum + 1) * length // strata
            turn = torch.randint_like(edges, 2**62) % edges
            place = low + torch.randint_like(low, 2**62) % (high - low) + turn.index_select(0, row)
        position = place % length + (start + 1).index_select(0, row)
        position[ptr[:-1]] = start

        if edge_dropout:
            keep = (torch.rand(len(row), device=self.device) >= edge_dropout) | (stratum < 0)
            position, row, ptr = position[keep], row[keep], _ptr(keep.long())[ptr]
        sources, index = self._renumbered(targets, self.source.index_select(0, position))
        scale = self._scale(edge_dropout).index_select(0, sources)
        own = scale[: len(targets)]
        weight = (own * edges / taken).index_select(0, row)
        weight = weight * scale.index_select(0, index) if self.loop else weight
        weight[ptr[:-1]] = own * own * self.loop
        if self.weight is not None:
            weight *= self.weight.index_select(0, position)
        graph = Graph.from_csr(ptr, index, (len(sources), len(targets)), edge_weight=weight)
        return Block(graph, sources, self.degree.index_select(0, sources))

    def rows(self, targets: slice) -> Graph:
        """All edges into a range of nodes. The sources keep their numbers."""
        ptr = self.ptr[targets.start : targets.stop + 1]
        slots = slice(int(ptr[0]), int(ptr[-1]))
        source, scale = self.source[slots], self._scale(0.0)
        weight = scale[targets].repeat_interleave(ptr.diff())
        if self.loop:
            weight *= scale.index_select(0, source)
        else:
            weight.index_fill_(0, ptr[:-1] - ptr[0], 0)
        if self.weight is not None:
            weight *= self.weight[slots]
        return Graph.from_csr(ptr - ptr[0], source, (self.nodes, len(ptr) - 1), edge_weight=weight)
