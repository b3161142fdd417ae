"""Decides whether a layer of ours may call the kernels from its own `forward`.

That spares it PyG's `propagate`, and lets layers share self-loops and normalisation.
"""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from ..backends.interface import REAL, Call
from ..distributed import seed_for
from ..graph import Graph
from ..graph.inputs import is_sparse
from ..graph.plan import Plan
from ..mask import Seed
from ..torch_internals import exporter, is_under_dynamo
from .aggregation import REDUCTIONS
from .context import context
from .hop import Hop
from .layer_graph import LayerGraph
from .pyg_internals import are_stock, is_converted, untouched_aggregation
from .pyg_versions import is_mirrored
from .selection import for_sum
from .settings import needs_revert

OTHER = "entry.other_forward"


def shortcut(layer: Any, x: Any, graph: Any, weight: Tensor | None = None) -> str | None:
    """The kernels' reduction, if nobody has touched the class, the instance or what they skip.

    Otherwise None, if the layer's `propagate` can do what PyG's `forward` would have it do, and
    OTHER if not even that, or if the compiler cannot take the graph.
    """
    if (name := exporter()) is not None:
        raise needs_revert(layer, name)
    rows, other = x if isinstance(x, (tuple, list)) else (x, x)
    is_matrix = multiplies = False
    if type(graph) is not Graph:
        is_matrix = is_sparse(graph)
        is_sorted = layer.SUPPORTS_FUSED_EDGE_INDEX and isinstance(graph, EdgeIndex)
        multiplies = layer.fuse and (is_matrix or (is_sorted and graph.is_sorted_by_col))
    # Under target_to_source, PyG's product ignores the flow.
    is_quirk = layer.flow != "source_to_target" and (multiplies or _pads(layer, rows, other, graph))
    # Where PyG calls `message`, an edge_weight takes the place of a matrix's values.
    replaces = is_matrix and weight is not None and not multiplies
    if is_quirk or replaces or (is_matrix and is_under_dynamo()):
        return OTHER
    if not is_mirrored(layer._stock_class):
        return OTHER
    if multiplies and context.log is not None:
        context.log.multiplying.add(layer)
    reduce = REDUCTIONS.get(type(untouched_aggregation(layer)))
    usual = rows is None or (rows.dim() == 2 and layer.node_dim in (0, -2) and rows.dtype in REAL)
    if reduce is not None and usual:
        return reduce
    return OTHER if multiplies or not are_stock(layer._stock_class.forward) else None


def _pads(layer: Any, sources: Tensor, targets: Tensor | None, graph: Any) -> bool:
    """Under target_to_source, PyG gives a pair's result a row for each source. That fails with a
    root term, or an edge to a later target, and there we keep to one row for each target."""
    if targets is sources or not is_converted(layer):
        return False
    if targets is None:
        return True
    has_root = getattr(layer, "root_weight", getattr(layer, "res", True)) not in (False, None)
    is_listed = isinstance(graph, (Tensor, Graph)) and not is_sparse(graph)
    if has_root or targets.shape[0] <= sources.shape[0] or not is_listed:
        return targets.shape[0] != sources.shape[0] and not has_root
    edge_index = graph if isinstance(graph, Tensor) else graph.edge_index
    return bool((edge_index[0] < sources.shape[0]).all())


def hop_along(
    layer: Any,
    graph: LayerGraph,
    plan: Plan,
    weight: Tensor | None,
    reduce: str | None,
    seed: Seed,
    device: torch.device,
) -> Hop:
    """Draws the mask."""
    if graph.shard is not None:
        seed = seed_for(graph.shard, seed, for_sum(layer._rate, 0, 0.0), layer.training)
    mask = layer._draw_mask(seed, plan.sources, device)
    return Hop(layer, Call(plan, mask, layer.backend), reduce, weight, graph.shard)


def minding_ties(
    layer: Any, reduce: str | None, graph: LayerGraph, is_weighted: bool
) -> str | None:
    """With nothing dropped, PyG's scatter shares the gradient of a tie, and its product does not.
    The kernels cannot share it among weighted messages."""
    if reduce not in ("max", "min") or layer._drops() or (graph.kind != "edges" and layer.fuse):
        return reduce
    if not is_weighted:
        return f"a{reduce}"
    return None if torch.is_grad_enabled() else reduce


def promoted(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """As PyG's product with a weight of that dtype would be, under autocast for one."""
    return x if dtype is None or dtype == x.dtype else x.to(torch.promote_types(x.dtype, dtype))


def check_linear(layer: Any) -> None:
    if REDUCTIONS.get(type(layer.aggr_module)) not in ("sum", "mean"):
        raise ValueError(
            f"aggregate_first would change the result of {type(layer).__name__} with "
            f"aggr={layer.aggr}; it needs a sum or a mean"
        )
