"""Reads the graph that a layer is given, as PyG would."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.interface import real_dtype
from ..distributed import Shard
from ..graph import Graph
from ..graph.cache import plan_for
from ..graph.edges import RawEdges
from ..graph.form import Form
from ..graph.inputs import (
    FLOAT_DTYPES,
    check_shape,
    check_tensor,
    is_edge_index,
    is_sparse,
    other_side,
    read_adjacency,
    read_size,
)
from ..graph.plan import Plan
from ..graph.topology import looped_ids
from ..torch_internals import is_transformed


class LayerGraph(NamedTuple):
    """A layer's graph, directed as its messages flow."""

    plan: Plan
    weight: Tensor | None  # [positions], the per-call factor of the plan's own weights
    kind: str  # "edges", "torch.sparse" or "torch_sparse", which PyG treats differently
    weight_dtype: torch.dtype | None = None  # of an `edge_weight`, which promotes PyG's messages
    shard: Shard | None = None

    @property
    def is_weighted(self) -> bool:
        own = self.plan.form.weighted and self.plan.edges.weight is not None
        return own or self.weight is not None

    def with_edges(self, plan: Plan, weight: Tensor | None) -> "LayerGraph":
        return LayerGraph(plan, weight, self.kind, self.weight_dtype, self.shard)

    def weights_as_tensor(self, dtype: torch.dtype) -> "LayerGraph":
        """Moves the plan's own weights into the per-call ones."""
        plan, weight = self.plan, None if self.weight is None else self.weight.to(dtype)
        if plan.form.weighted and plan.edges.weight is not None:
            constant = plan.edges.weight.to(dtype)
            weight = constant if weight is None else constant * weight
        return self.with_edges(plan.unweighted(), weight)


def source_side(x: Any) -> Tensor:
    return x[0] if isinstance(x, (tuple, list)) else x


def both_sides(x: Any) -> Any:
    return (x, x) if isinstance(x, Tensor) else x


def _read_weight(weight: Tensor, x: Tensor, count: int) -> Tensor:
    if isinstance(weight, Tensor) and not weight.is_floating_point():
        weight = weight.to(real_dtype(x.dtype))
    check_tensor(weight, "edge_weight", FLOAT_DTYPES, x.device)
    check_shape(weight, "edge_weight", (count,), (count, 1))
    return weight.reshape(count)


def _settle_size(rows: list[Any], *stated: Any) -> list[Any]:
    """The node counts of both rows of edge_index, from all that speaks of them."""
    counts = list(rows)
    for size in stated:
        for end in (0, 1) if size is not None else ():
            if counts[end] is not None and size[end] is not None and counts[end] != size[end]:
                raise ValueError(
                    f"x and size give {counts[end]} {('sources', 'targets')[end]}, but the graph "
                    f"has {size[end]}; give it the right size="
                )
            counts[end] = size[end] if counts[end] is None else counts[end]
    return counts


def _read_tensors(
    graph: Any,
    like: Tensor,
    rows: list[Any],
    weight: Tensor | None,
    size: Any,
    weighted: bool,
    backend: str | None,
) -> LayerGraph:
    kind, dtype = "edges", getattr(weight, "dtype", None)
    if size is not None:
        rows = _settle_size(rows, size)
    if type(graph) is not Tensor and is_edge_index(graph):
        if None in rows:  # otherwise the features speak for both sides
            end = 0 if rows[1] is None else 1
            other = other_side(graph.sparse_size(), end, rows[end])
            rows = [other if count is None else count for count in rows]
        graph = graph.as_tensor()
    edge_index, values, own = read_adjacency(graph, None)
    if own is not None:
        kind = "torch.sparse" if isinstance(graph, Tensor) else "torch_sparse"
        rows, weight, dtype = _settle_size(rows, own), values if weighted else None, None
    if edge_index.device != like.device:
        raise ValueError(f"the graph is on device {edge_index.device}, but x on {like.device}")

    constant = None
    if weight is not None:
        weight = _read_weight(weight, like, edge_index.shape[1])
        if not (weight.requires_grad or is_transformed()):  # normalised once, for all layers
            constant, weight = weight, None
    first, second = rows
    pair = (second if first is None else first, first if second is None else second)
    sources, targets = pair if size is None else read_size(pair) or pair
    plan = plan_for(RawEdges(edge_index, constant, None, None), sources, targets, backend)
    return LayerGraph(plan, weight, kind, dtype)


def read_layer_graph(
    graph: Any,
    x: Any,
    weight: Tensor | None,
    size: Any,
    flipped: bool,
    node_dim: int,
    backend: str | None,
    weighted: bool = True,
) -> LayerGraph:
    """Without `weighted`, the graph's own weights and values are not read."""
    if flipped and (is_sparse(graph) or isinstance(graph, Shard)):
        raise ValueError('flow="target_to_source" needs an edge_index; transpose the graph instead')
    like, other = x if isinstance(x, (tuple, list)) else (x, None)
    if like is None:
        raise ValueError("x has no features for the sources")
    rows = [like.size(node_dim), None if other is None else other.size(node_dim)]
    rows = rows[::-1] if flipped else rows  # in the order of edge_index's rows

    if not isinstance(graph, (Graph, Shard)):
        read = _read_tensors(graph, like, rows, weight, size, weighted, backend)
        return read.with_edges(read.plan.in_form(Form(True)), read.weight) if flipped else read

    shard = None
    if isinstance(graph, Shard):
        shard, graph, rows = graph, graph.graph, [None, rows[0]]
    plan = graph._plan
    if size is not None or rows[0] != plan.sources or rows[1] not in (None, plan.targets):
        _settle_size(rows, size, (plan.sources, plan.targets))
    if (device := plan.edges.edge_index.device) != like.device:
        raise ValueError(f"the graph is on device {device}, but x on {like.device}")
    dtype = like.dtype if weighted and plan.edges.weight is not None else None
    if weight is not None:
        dtype, weight = getattr(weight, "dtype", None), _read_weight(weight, like, plan.positions)
    if flipped or not weighted:
        plan = plan.in_form(Form(flipped, weighted))
    return LayerGraph(plan, weight, "edges", dtype, shard)


class EdgeList(NamedTuple):
    """A plan's edges as PyG has them."""

    edge_index: Tensor  # int64, in the caller's direction
    edge_id: Tensor | None
    position: Tensor | None  # of each in a per-edge tensor; None if they are all there


def list_edges(plan: Plan, compact: bool = True) -> EdgeList:
    """`compact` leaves out the self-loops that new ones replaced, which takes a read."""
    edges = plan.edges
    edge_index, ids = edges.edge_index.long(), edges.edge_id
    if not plan.form.loops:
        return EdgeList(edge_index, ids, None)
    count = edge_index.shape[1]
    node = torch.arange(plan.positions - count, device=edge_index.device)
    ids = looped_ids(edge_index, node.shape[0], ids, edges.source_id)
    looped = torch.cat([edge_index, node.expand(2, -1)], dim=1)
    if not compact:
        return EdgeList(looped, ids, None)
    position = torch.cat([(edge_index[0] != edge_index[1]).nonzero().flatten(), count + node])
    return EdgeList(looped[:, position], ids[position], position)
