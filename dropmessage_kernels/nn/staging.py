"""Chooses the stages of a `propagate`: for a shard, for a small graph, or the usual ones."""

from typing import Any

import torch
from torch import Tensor

from ..backends.interface import REAL
from ..lazy import calling
from ..lazy.ends import Ends
from ..lazy.lowering import extremum
from ..lazy.sizes import is_small
from ..mask import Mask
from ..torch_internals import count_writes
from . import aggregation, pyg_internals
from .context import context
from .propagation import Stages, Ungathered, known_edges
from .sharded import OnShard, refusal


class ShardStages(Stages):
    """PyG sees this rank's nodes at both ends, and each `x_j` borrows the others' rows."""

    def __init__(self, layer: Any, graph: Any, mask: Mask, watch: OnShard) -> None:
        super().__init__(layer, graph, mask)
        if not self.defers_gathers:
            raise refusal(layer, self.reason or "it overrides propagate, or a part of it")
        self.shard, identity = watch.shard, watch.identity(graph, mask.seed is not None)
        if graph is watch.edge_index and not count_writes(graph):
            identity = identity._replace(plan=self.shard.graph._plan)
        self.own = Ends(graph, False, layer.backend, identity)
        self.own.nodes = {"source": len(self.shard.sources), "target": len(self.shard.nodes)}

    def ends(self, propagates: bool = True) -> Ends:
        return self.own

    def _keywords(self, kwargs: dict[str, Any], scores: bool = False) -> dict[str, Any]:
        found, dim = dict(kwargs), self.layer.node_dim
        for name, value in kwargs.items():
            if name in ("edge_index", "edge_index_j", "size_j"):
                raise refusal(self.layer, f"it takes {name}, and so may work by source")
            if isinstance(value, Ungathered) and name[-1] == "j":
                nodes = self.shard.gather(value.nodes.movedim(dim, 0)).movedim(0, dim)
                found[name] = Ungathered(nodes, count_writes(nodes))
        return super()._keywords(found, scores)


class OneTile:
    """Stands in for Stages on a small graph: PyG builds the messages, and one kernel ends them."""

    def __init__(self, layer: Any, edge_index: Tensor, mask: Mask, how: str) -> None:
        self.layer, self.edge_index, self.mask, self.how = layer, edge_index, mask, how

    def aggregate(self, args: Any, kwargs: dict[str, Any]) -> Any:
        layer, (messages,), targets = self.layer, args, kwargs["dim_size"]
        fits = type(messages) is Tensor and messages.dtype in REAL and targets is not None
        if not (
            fits
            and (layer.node_dim == 0 or layer.node_dim == -messages.dim())
            and len(messages) == self.edge_index.shape[1]
        ):
            stages = Stages(layer, self.edge_index, self.mask)
            return stages.aggregate(args, kwargs)
        ends = Ends(self.edge_index, layer.flow == "target_to_source", layer.backend)
        ends.nodes["target"] = targets
        return ends.reduce(messages, self.mask, extremum(self.how, self.mask))


def run_stages(
    layer: Any, name: str, graph: Any, mask: Mask, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Runs the layer's stock "propagate" or "edge_updater"."""
    known = known_edges(graph) if context.known else None
    method = pyg_internals.stock_method(layer, name, known is not None and known.mask is not None)
    if (watch := context.on_shard) is not None:
        watch.is_paused = True
        try:
            return ShardStages(layer, graph, mask, watch).run(method, name, args, kwargs)
        finally:
            watch.is_paused = False
    is_plain = type(graph) is Tensor and graph.dtype == torch.int64 and graph.dim() == 2
    if (
        is_plain
        and known is None
        and context.log is None
        and is_small(graph, (*args, *kwargs.values()), layer.node_dim)
        and calling.listening_session() is None
    ):
        if name == "edge_updater":
            return method(layer, graph, *args, **kwargs)
        if how := aggregation.REDUCTIONS.get(type(pyg_internals.plain_aggregation(layer))):
            proxy = pyg_internals.AggregateProxy(layer, OneTile(layer, graph, mask, how))
            return method(proxy, graph, *args, **kwargs)
    return Stages(layer, graph, mask).run(method, name, args, kwargs)
