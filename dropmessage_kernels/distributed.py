"""One graph across torch.distributed: each rank owns a range of nodes and the edges into them."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import ops
from .graph import Graph
from .graph.inputs import (
    FLOAT_DTYPES,
    check_ids,
    check_shape,
    check_tensor,
    read_adjacency,
    read_count,
)
from .graph.planner import survey
from .graph.topology import check_range
from .mask import Rate, Seed
from .seeds import draw_seed_tensor

__all__ = ["Shard", "balanced_bounds", "drop_attention", "drop_message"]


def _check_range(edge_index: Tensor, nodes: int) -> None:
    ends, _ = survey(edge_index, edge_index.new_empty(edge_index.shape, dtype=torch.int32), None)
    for row, end in enumerate(ends):
        check_range(end, nodes, f"edge_index[{row}]")


def balanced_bounds(in_degree: Tensor, ranks: int) -> list[int]:
    """Cuts the nodes into ranges with nearly equal numbers of incoming edges.

    From the degrees, `[nodes]`, to `ranks + 1` bounds.

    Example:
        >>> balanced_bounds(torch.tensor([6, 2, 2, 2]), 2)
        [0, 1, 4]
    """
    before = torch.cat([in_degree.new_zeros(1), in_degree.cumsum(0)]).long().cpu()
    cuts = (int(before[-1]) * rank // ranks for rank in range(1, ranks))
    return [0, *(int((before - cut).abs().argmin()) for cut in cuts), len(in_degree)]


def _exchange(rows: Tensor, sent: list[int], into: Tensor, received: list[int], group: Any) -> None:
    dist.all_to_all_single(into, rows.contiguous(), received, sent, group=group)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shard: "Shard") -> Tensor:
        ctx.shard = shard
        out = x.new_empty((len(shard.sources), *x.shape[1:]))
        out[: len(x)] = x
        _exchange(x[shard._wanted], shard._sent, out[len(x) :], shard._received, shard.group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Return.apply(grad, ctx.shard), None


class _Return(torch.autograd.Function):
    """The transpose of _Gather: adds each borrowed row to its owner's."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, shard: "Shard") -> Tensor:
        ctx.shard, own = shard, len(shard.nodes)
        returned = grad.new_empty((len(shard._wanted), *grad.shape[1:]))
        _exchange(grad[own:], shard._received, returned, shard._sent, shard.group)
        out = grad[:own].clone()
        # One rank's rows are distinct, so adding rank by rank fixes the order of every sum.
        parts = zip(shard._wanted.split(shard._sent), returned.split(shard._sent), strict=True)
        for index, rows in parts:
            out.index_add_(0, index, rows)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Gather.apply(grad, ctx.shard), None


class Shard:
    """This rank's part of a graph. All ranks of the group build theirs, and use it, together.

    Layers and `map_messages` take one in place of a graph, with the features of its own nodes.

    Args:
        edge_index: `[2, E]` in global node ids. It must hold the edges into this rank's nodes, and
            any others are left out. Without `bounds`, it is the whole graph on every rank.
        size: The node count of the whole graph.
        edge_weight: `[E]` constants.
        edge_id: `[E]` identities for the mask. Default: the position, which is global only if
            every rank passes the whole graph.
        bounds: Rank r owns the nodes `bounds[r]` to `bounds[r + 1]`. Default: balanced by edges.
        device: Where the shard lives. Default: with `edge_index`.

    Attributes:
        nodes: The range of nodes that this rank owns.
        sources: The global ids of the rows that `gather` returns: `nodes`, then the borrowed ones.
        edges: The positions in `edge_index` of this rank's edges.
        graph: Those edges, from `sources` to `nodes`.

    Example:
        >>> shard = Shard(edge_index, num_nodes)  # doctest: +SKIP
        >>> x = features[shard.nodes.start : shard.nodes.stop]  # doctest: +SKIP
    """

    def __init__(
        self,
        edge_index: Tensor,
        size: int,
        *,
        edge_weight: Tensor | None = None,
        edge_id: Tensor | None = None,
        bounds: list[int] | None = None,
        device: torch.device | str | None = None,
        group: Any = None,
    ) -> None:
        edge_index, values, _ = read_adjacency(edge_index, size := read_count(size, "size"))
        _check_range(edge_index, size)
        check_ids(edge_id, "edge_id", edge_index.shape[1], edge_index.device)
        if edge_weight is not None:
            check_tensor(edge_weight, "edge_weight", FLOAT_DTYPES, edge_index.device)
            check_shape(edge_weight, "edge_weight", (edge_index.shape[1],))
        if values is not None:
            edge_weight = values if edge_weight is None else edge_weight * values
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        if bounds is None:
            bounds = balanced_bounds(edge_index[1].bincount(minlength=size), ranks)
        if len(bounds) != ranks + 1 or [0, *sorted(bounds)[1:-1], size] != list(bounds):
            raise ValueError(f"bounds must rise from 0 to {size} in {ranks} steps, got {bounds}")
        self.group, self.bounds = group, bounds
        self.nodes = range(bounds[rank], bounds[rank + 1])
        start, stop, device = self.nodes.start, self.nodes.stop, device or edge_index.device

        self.edges = ((edge_index[1] >= start) & (edge_index[1] < stop)).nonzero().flatten()
        source, target = edge_index[:, self.edges].to(device, torch.int64)
        is_borrowed = (source < start) | (source >= stop)
        borrowed, place = source[is_borrowed].unique(return_inverse=True)
        self.sources = torch.cat([torch.arange(start, stop, device=device), borrowed])
        source = (source - start).masked_scatter_(is_borrowed, place + len(self.nodes))
        self.graph = Graph(
            torch.stack([source, target - start]),
            (len(self.sources), len(self.nodes)),
            edge_weight=None if edge_weight is None else edge_weight[self.edges].to(device),
            edge_id=(self.edges if edge_id is None else edge_id[self.edges]).to(device),
            source_id=self.sources,
        )

        # Tells each rank which of its rows this one borrows.
        received = torch.searchsorted(borrowed, torch.tensor(bounds, device=device)).diff()
        sent = torch.empty_like(received)
        dist.all_to_all_single(sent, received, group=group)
        self._sent, self._received = sent.tolist(), received.tolist()
        self._wanted = borrowed.new_empty(sum(self._sent))
        _exchange(borrowed, self._received, self._wanted, self._sent, group)
        self._wanted -= start
        self._loops: tuple[int, Tensor] | None = None
        self._normalised: dict[Hashable, Tensor] = {}

    def gather(self, x: Tensor) -> Tensor:
        """From the rows of `nodes` to the rows of `sources`. Differentiable."""
        if x.dim() == 0 or len(x) != len(self.nodes):
            raise ValueError(
                f"x has shape {list(x.shape)}, but this rank owns {len(self.nodes)} nodes"
            )
        return _Gather.apply(x, self)

    def select_edges(self, keep: Tensor) -> "Shard":
        """With only the edges where a bool tensor is true. Needs no communication."""
        own = self.graph._plan.edges
        edge_index, weight, edge_id = own.edge_index, own.weight, own.edge_id
        assert edge_id is not None
        part = copy.copy(self)
        part.edges, part._normalised = self.edges[keep.to(self.edges.device)], {}
        part._loops = None
        part.graph = Graph(
            edge_index[:, keep],
            self.graph.size,
            edge_weight=None if weight is None else weight[keep],
            edge_id=edge_id[keep],
            source_id=self.sources,
        )
        return part

    def survey_loops(self) -> tuple[int, Tensor]:
        """The whole graph's number of edges, and the sorted ids of its self-loops."""
        if self._loops is None:
            own = self.graph._plan.edges
            found: list[Any] = [None] * dist.get_world_size(self.group)
            loops = own.edge_id[own.edge_index[0] == own.edge_index[1]].cpu()
            dist.all_gather_object(found, (self.graph.num_edges, loops), self.group)
            counts, ids = zip(*found, strict=True)
            self._loops = sum(counts), torch.cat(ids).sort().values.to(self.graph.device)
        return self._loops

    def shared_seed(self) -> Tensor:
        """A fresh seed from the first rank's generator."""
        seed = draw_seed_tensor(self.graph.device)
        dist.broadcast(seed, group=self.group, group_src=0)
        return seed

    def __repr__(self) -> str:
        return (
            f"Shard(nodes={self.nodes}, edges={self.graph.num_edges}, "
            f"borrowed={len(self.sources) - len(self.nodes)})"
        )


def seed_for(shard: Shard, seed: Seed, p: Rate, training: bool) -> Seed:
    drops = training and not (isinstance(p, (int, float)) and p == 0)
    return shard.shared_seed() if seed is None and drops else seed


def drop_message(
    x: Tensor,
    shard: Shard,
    edge_weight: Tensor | None = None,
    p: Rate = 0.5,
    training: bool = True,
    *,
    seed: Seed = None,
    **options: Any,
) -> Tensor:
    """`dm.drop_message` on the whole graph, from and to the rows of `shard.nodes`.

    `edge_weight` is for `shard.edges`, and per-node rates are for `shard.sources`. `x` and the
    result are `[len(shard.nodes), F]`.

    Example:
        >>> out = drop_message(x, shard, p=0.2)  # doctest: +SKIP
    """
    seed = seed_for(shard, seed, p, training)
    x = shard.gather(x)
    return ops.drop_message(x, shard.graph, edge_weight, p, training, seed=seed, **options)


def drop_attention(
    x: Tensor,
    shard: Shard,
    score_src: Tensor,
    score_dst: Tensor,
    p: Rate = 0.5,
    training: bool = True,
    *,
    seed: Seed = None,
    **options: Any,
) -> Tensor:
    """`dm.drop_attention` on the whole graph. All tensors hold the rows of `shard.nodes`.

    `x` and the result are `[len(shard.nodes), H, F]`, and the scores `[len(shard.nodes), H]`.

    Example:
        >>> out = drop_attention(x, shard, score_src, score_dst, p=0.2)  # doctest: +SKIP
    """
    seed = seed_for(shard, seed, p, training)
    x, score_src = shard.gather(x), shard.gather(score_src)
    return ops.drop_attention(
        x, shard.graph, score_src, score_dst, p, training, seed=seed, **options
    )
