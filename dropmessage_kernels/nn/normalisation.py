"""PyG's gcn_norm, and the cache in which a layer keeps its first graph."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..backends.interface import Call, real_dtype
from ..graph.cache import plan_for
from ..graph.edges import RawEdges
from ..graph.form import Form, Loops, check_degree, inverse_root, with_loop_weights
from ..graph.plan import Plan
from ..graph.topology import own_copy
from ..mask import KEEP_ALL
from ..ops.linear import dot_messages, sum_edges
from ..torch_internals import is_eager
from .layer_graph import LayerGraph, list_edges

_RULES = {"edges": Loops.KEEP, "torch.sparse": Loops.ADD, "torch_sparse": Loops.SET}


def normalise(
    graph: LayerGraph, fill: float | None, x: Tensor, backend: str, as_tensor: bool
) -> tuple[Plan, Tensor | None]:
    """With self-loops of weight `fill`, unless that is None.

    Constant weights become a form of the graph, which is worked out once. Others, and all with
    `as_tensor`, are returned as a differentiable tensor.
    """
    plan, weight, kind, _, shard = graph
    if shard is None and plan.sources != plan.targets:
        raise ValueError(
            f"normalize=True needs a square graph, got {plan.sources} sources and "
            f"{plan.targets} targets"
        )
    if fill is not None and plan.edges.weight is None and weight is None:
        if kind == "edges":
            fill = 1.0  # PyG's `improved` has no effect on an edge_index without weights
        elif fill != 1.0:
            as_tensor = True  # a matrix without values: the loops are its only weights
    loops = Loops.NONE if fill is None else _RULES[kind]
    if weight is None and shard is None and not as_tensor:
        return plan.in_form(Form(plan.form.flipped, True, loops, fill or 1.0, True)), None

    dtype, looped = real_dtype(x.dtype), plan.in_form(Form(plan.form.flipped, False, loops))
    shared = shard._normalised if shard is not None and weight is None else {}
    if (fill, dtype) in shared:
        return looped, shared[fill, dtype]
    weight = graph.weights_as_tensor(dtype).weight
    if weight is None:
        weight = torch.ones(plan.positions, dtype=dtype, device=x.device)
    if fill is not None:
        weight = with_loop_weights(plan.edges.edge_index, weight, plan.targets, loops, fill)
    call = Call(looped, KEEP_ALL, backend)
    degree = sum_edges(call, weight[:, None])
    if degree.is_cpu and shard is None and is_eager(degree):  # elsewhere, looking would be a wait
        check_degree(degree.detach()[:, 0])
    factor = inverse_root(degree)
    weight = weight * dot_messages(call, factor if shard is None else shard.gather(factor), factor)
    if not torch.is_inference_mode_enabled():
        shared[fill, dtype] = weight
    return looped, weight


def _copy(edges: Any) -> RawEdges:
    tensors = (edges.weight, edges.edge_id, edges.source_id)
    return RawEdges(edges.edge_index.clone(), *[own_copy(tensor) for tensor in tensors])


class FirstGraph:
    """What `cached=True` keeps, where PyG keeps its normalised `(edge_index, edge_weight)`.

    It unpacks to that pair too.
    """

    def __init__(self, graph: LayerGraph, fill: float | None, dtype: torch.dtype | None) -> None:
        plan = graph.plan
        if isinstance(plan.edges, RawEdges):  # a tracer has left them the caller's
            plan = Plan(_copy(plan.edges), *plan[1:])
        weight = None if graph.weight is None else graph.weight.clone()
        self.graph, self.fill, self.dtype = graph.with_edges(plan, weight), fill, dtype

    def read(self, x: Tensor, node_dim: int) -> LayerGraph:
        plan = self.graph.plan
        rows, device = x.size(node_dim), plan.edges.edge_index.device
        if plan.sources != rows or device != x.device:
            raise ValueError(
                f"x has {rows} rows on {x.device}, but cached=True keeps the first graph, with "
                f"{plan.sources} nodes on {device}"
            )
        if isinstance(plan.edges, RawEdges) and is_eager():
            plan = plan_for(plan.edges, rows, rows).in_form(plan.form)
            self.graph = self.graph.with_edges(plan, self.graph.weight)
        if x.is_cuda and not isinstance(plan.edges, RawEdges) and not torch.compiler.is_compiling():
            plan.edges.fence.wait()
        return self.graph

    def __iter__(self) -> Iterator[Tensor]:
        dtype = self.dtype or torch.get_default_dtype()
        like = self.graph.plan.edges.edge_index.new_empty(0, dtype=dtype)
        plan, weight = normalise(self.graph, self.fill, like, "auto", as_tensor=True)
        edge_index, _, position = list_edges(plan)
        assert weight is not None
        yield edge_index
        yield (weight if position is None else weight[position]).to(dtype)

    def __getitem__(self, index: int) -> Tensor:
        return tuple(self)[index]

    def __getstate__(self) -> dict[str, Any]:
        """Plain values, so that a pickle depends on no other class."""
        plan, weight, kind, _, _ = self.graph
        graph = (*_copy(plan.edges), plan.sources, plan.form.flipped, own_copy(weight), kind)
        return {"graph": graph, "fill": self.fill, "dtype": self.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        *tensors, nodes, flipped, weight, kind = state["graph"]
        plan = Plan(RawEdges(*tensors), Form(flipped), nodes, nodes, tensors[0].shape[1])
        self.graph = LayerGraph(plan, weight, kind)
        self.fill, self.dtype = state["fill"], state["dtype"]
