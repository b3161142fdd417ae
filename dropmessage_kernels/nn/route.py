"""From the graph that a layer is given to the edges that it sends messages along, as PyG would."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.interface import real_dtype
from ..distributed import Shard
from ..graph import Graph
from ..graph.cache import Edges, pinned
from ..graph.inputs import (
    FLOAT_DTYPES,
    check_shape,
    check_tensor,
    is_sparse,
    read_adjacency,
    read_size,
)
from ..graph.plan import inverse_root, with_loop_weights
from ..mask import Mask
from ..ops.attention import sum_edges
from ..ops.primitives import edge_dot
from ..ops.registry import Call, refuse_forward_ad


class Given(NamedTuple):
    """A layer's graph, directed as its messages flow."""

    edges: Edges
    weight: Tensor | None  # the per-call factor of the weights in `edges`
    kind: str  # "edges", "torch.sparse" or "torch_sparse", which PyG treats differently
    shard: Shard | None = None


class Route(NamedTuple):
    """All that one `forward` has settled. It goes through PyG's code in place of `edge_index`."""

    call: Call
    weight: Tensor | None  # [positions]; on an unfused route, `call` has no weights of its own
    fused: bool
    shard: Shard | None

    def at_step(self, step: int) -> "Route":
        edges, mask, backend = self.call
        return Route(Call(edges, mask.at_step(step), backend), *self[1:])

    def weighted(self, weight: Tensor | None) -> "Route":
        return Route(self.call, weight, *self[2:])

    def gather(self, x: Tensor) -> Tensor:
        return x if self.shard is None else self.shard.gather(x)


def sent(x: Any) -> Tensor:
    """The sources' side of a layer's input."""
    return x[0] if isinstance(x, (tuple, list)) else x


def _read_weight(weight: Tensor, x: Tensor, count: int) -> Tensor:
    if isinstance(weight, Tensor) and not weight.is_floating_point():
        weight = weight.to(real_dtype(x.dtype))
    check_tensor(weight, "edge_weight", FLOAT_DTYPES, x.device)
    check_shape(weight, "edge_weight", (count,), (count, 1))
    refuse_forward_ad(weight)
    return weight.reshape(count)


def _settle_size(own: Any, size: Any, rows: list[int | None]) -> tuple[int, int]:
    """The node counts of both rows of edge_index, from all that speaks of them."""
    counts = list(rows)
    for stated in (size, own):
        for end in (0, 1) if stated is not None else ():
            if counts[end] is not None and stated[end] is not None and counts[end] != stated[end]:
                raise ValueError(
                    f"x and size give {counts[end]} {('sources', 'targets')[end]}, but the graph "
                    f"has {stated[end]}; give it the right size="
                )
            counts[end] = stated[end] if counts[end] is None else counts[end]
    first, second = counts
    pair = read_size((second if first is None else first, first if second is None else second))  # type: ignore[arg-type]
    assert pair is not None
    return pair


def read_given(
    graph: Any,
    x: Tensor | tuple[Tensor, Tensor | None],
    weight: Tensor | None,
    size: Any,
    flow: str,
    node_dim: int,
    *,
    weighted: bool = True,
) -> Given:
    """Without `weighted`, the graph's own weights and values are not read."""
    flipped = flow == "target_to_source"
    if flipped and (is_sparse(graph) or isinstance(graph, Shard)):
        raise ValueError('flow="target_to_source" needs an edge_index; transpose the graph instead')
    pair = x if isinstance(x, (tuple, list)) else (x, None)
    like, rows = pair[0], [None if side is None else side.size(node_dim) for side in pair]
    if like is None:
        raise ValueError("x has no features for the sources")
    rows = rows[::-1] if flipped else rows  # in the order of edge_index's rows

    shard, kind = None, "edges"
    if isinstance(graph, Shard):
        shard, graph, rows = graph, graph.graph, [None, rows[0]]
    if isinstance(graph, Graph):
        edges = graph._edges if weighted else graph._edges.then("unweighted")
        _settle_size((edges.sources, edges.targets), size, rows)
        weight = None if weight is None else _read_weight(weight, like, edges.positions)
    else:
        edge_index, values, own = read_adjacency(graph, None)
        if is_sparse(graph):
            kind = "torch.sparse" if isinstance(graph, Tensor) else "torch_sparse"
            weight = values if weighted else None
        weight = None if weight is None else _read_weight(weight, like, edge_index.shape[1])
        constant = None
        if weight is not None and not weight.requires_grad:  # normalised once, for all layers
            constant, weight = weight, None
        edges = Edges(edge_index, constant, None, None, *_settle_size(own, size, rows))
    if edges.edge_index.device != like.device:
        raise ValueError(
            f"the graph is on device {edges.edge_index.device}, but x on {like.device}"
        )
    edges = pinned(edges)
    return Given(edges.then("flip") if flipped else edges, weight, kind, shard)


def weights_as_tensor(given: Given, dtype: torch.dtype) -> tuple[Edges, Tensor | None]:
    """Moves the graph's own weights into the per-call ones."""
    edges, weight = given.edges, None if given.weight is None else given.weight.to(dtype)
    if edges.weight is None or "unweighted" in edges.form:
        return edges, weight
    constant = edges.weight.to(dtype)
    return edges.then("unweighted"), constant if weight is None else constant * weight


def normalise(
    given: Given, fill: float | None, dtype: torch.dtype, backend: str, *, as_tensor: bool
) -> tuple[Edges, Tensor | None]:
    """PyG's gcn_norm, with self-loops of weight `fill` unless that is None.

    Constant weights become a form of the graph, which is worked out once. Others, and all with
    `as_tensor`, are returned as a differentiable tensor.
    """
    edges, shard = given.edges, given.shard
    if shard is None and edges.sources != edges.targets:
        raise ValueError(
            f"normalize=True needs a square graph, got {edges.sources} sources and "
            f"{edges.targets} targets"
        )
    rule = {"edges": "keep", "torch.sparse": "add", "torch_sparse": "set"}[given.kind]
    if fill is not None and edges.weight is None and given.weight is None:
        if given.kind == "edges":
            fill = 1.0  # PyG's `improved` has no effect on an edge_index without weights
        elif fill != 1.0:
            as_tensor = True  # a matrix without values: the loops are its only weights
    loops = [] if fill is None else [f"loops:{rule}:{fill}"]
    if given.weight is None and shard is None and not as_tensor:
        return edges.then(" ".join([*loops, "gcn"])), None

    edges, weight = weights_as_tensor(given, dtype)
    looped = edges.then(loops[0]) if loops else edges
    shared = shard._normalised if shard is not None and given.weight is None else {}
    if (fill, dtype) not in shared:
        if weight is None:
            weight = edges.edge_index.new_ones(edges.positions, dtype=dtype)
        if fill is not None:
            weight = with_loop_weights(edges.edge_index, weight, edges.targets, rule, fill)
        call = Call(looped, Mask(), backend)
        factor = inverse_root(sum_edges(call, weight[:, None]))
        of_source = factor if shard is None else shard.gather(factor)
        weight = weight * edge_dot(call, of_source, factor)
        if shard is None or torch.is_inference_mode_enabled():
            return looped, weight
        shared[fill, dtype] = weight
    return looped, shared[fill, dtype]


class Listed(NamedTuple):
    """A graph's edges in PyG's order, without the self-loops that new ones replaced."""

    edge_index: Tensor  # int64, in the caller's direction
    edge_id: Tensor | None
    position: Tensor | None  # of each in a per-edge tensor; None if they are all there


def list_edges(edges: Edges) -> Listed:
    edge_index, ids = edges.edge_index.long(), edges.edge_id
    if "loops" not in edges.form:
        return Listed(edge_index, ids, None)
    count, device = edge_index.shape[1], edge_index.device
    node = torch.arange(edges.positions - count, device=device)
    ids = torch.arange(count, device=device) if ids is None else ids
    ids = torch.cat([ids, -1 - (node if edges.source_id is None else edges.source_id[node])])
    position = torch.cat([(edge_index[0] != edge_index[1]).nonzero().flatten(), count + node])
    edge_index = torch.cat([edge_index, node.expand(2, -1)], dim=1)
    return Listed(edge_index[:, position], ids[position], position)
