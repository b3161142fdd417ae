"""The base of the layers that call the kernels from a `forward` of their own.

That spares them PyG's `propagate`, and lets them share self-loops and normalisation.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from ..backends.interface import REAL, Call, real_dtype
from ..distributed import Shard, seed_for
from ..graph.inputs import is_sparse, read_adjacency
from ..graph.plan import Plan
from ..mask import Seed
from ..ops.dispatch import run
from ..ops.message import reduce_messages
from .context import KnownEdges, context
from .layer_graph import LayerGraph, list_edges, source_side
from .masked import CHUNKED, Masked
from .propagation import REDUCTIONS

_STAGES = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update", "update")


class Hop(NamedTuple):
    """All that `forward` has settled about sending its messages."""

    call: Call
    weight: Tensor | None  # [positions] or [positions, heads]
    reduce: str | None  # None if the layer's own `propagate` must do it; `call` then has no weights
    shard: Shard | None

    def at_step(self, step: int) -> "Hop":
        plan, mask, backend = self.call
        return Hop(Call(plan, mask.at_step(step), backend), *self[1:])

    def weighted(self, weight: Tensor | None) -> "Hop":
        return Hop(self.call, weight, *self[2:])

    def takes_residual(self, x: Tensor, residual: Tensor) -> bool:
        """Whether the kernel that sends `x` can add this as it writes each row."""
        fits = residual.dtype == x.dtype and residual.shape == (self.call.plan.targets, x.shape[-1])
        return (
            fits and self.reduce in ("sum", "mean") and x.layout == residual.layout == torch.strided
        )

    def sources(self, x: Tensor) -> Tensor:
        """The rows that the edges come from, with those of other ranks."""
        return x if self.shard is None else self.shard.gather(x)


def promoted(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """As PyG's product with a weight of that dtype would be, under autocast for one."""
    return x if dtype is None or dtype == x.dtype else x.to(torch.promote_types(x.dtype, dtype))


def check_linear(layer: MessagePassing) -> None:
    if REDUCTIONS.get(type(layer.aggr_module)) not in ("sum", "mean"):
        raise ValueError(
            f"aggregate_first would change the result of {type(layer).__name__} with "
            f"aggr={layer.aggr}; it needs a sum or a mean"
        )


class Fused(Masked):
    _templated = False
    _replaced: str | None = None  # a method that the kernels stand for, and a subclass overrides
    _weight_name: str | None = "edge_weight"  # the argument through which `message` takes weights

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        ours = next(base for base in cls.__mro__ if base.__module__.startswith(f"{__package__}."))
        for name in _STAGES:
            if inspect.unwrap(getattr(cls, name)) is not inspect.unwrap(getattr(ours, name)):
                cls._replaced = name

    def _reduction(self, x: Tensor, graph: LayerGraph) -> str | None:
        """The kernels' name for the aggregation, if they can stand for all of `propagate`."""
        aggregation: Any = self._modules.get("aggr_module")
        reduce = REDUCTIONS.get(type(aggregation))
        usual = x.dim() == 2 and self.node_dim in (0, -2) and x.dtype in REAL
        road, own = self._why_pygs_road(), self.__dict__
        # Chunks of columns only save memory, unless each has its mask. PyG's product has none.
        if road == CHUNKED and (not self._drops() or (graph.kind != "edges" and self.fuse)):
            road = None
        patched = "message" in own or "aggregate" in own or "update" in own or "edge_update" in own
        unchanged = self._replaced is None and road is None and not patched
        if (
            reduce
            and usual
            and unchanged
            and not (aggregation._forward_hooks or aggregation._forward_pre_hooks)
        ):
            return reduce
        if graph.shard is not None:
            reason = self.why_unfused() or (
                f"it overrides {self._replaced}" if usual else "x is not one matrix of floats"
            )
            raise NotImplementedError(f"{type(self).__name__} cannot run on a Shard: {reason}")
        return None

    def _with_edge_weight(self, graph: Any, size: Any) -> tuple[Any, Any]:
        """Where PyG calls `message`, an `edge_weight` takes the place of a matrix's values."""
        if not is_sparse(graph) or (self.fuse and not self._explain):
            return graph, size
        edge_index, _, size = read_adjacency(graph, None)
        return edge_index, size

    def _hop_along(
        self,
        graph: LayerGraph,
        plan: Plan,
        weight: Tensor | None,
        reduce: str | None,
        seed: Seed,
        x: Tensor,
    ) -> Hop:
        if graph.shard is not None:
            seed = seed_for(graph.shard, seed, self._rate, self.training)
        mask = self._draw_mask(seed, plan.sources, x.device)
        return Hop(Call(plan, mask, self.backend), weight, reduce, graph.shard)

    def _send(self, hop: Hop, x: Any) -> Tensor:
        call, weight, reduce, shard = hop
        if reduce is None:
            return self._send_through_propagate(hop, x)
        rows = x if isinstance(x, Tensor) else x[0]
        if context.log is not None:
            self._note_fused(call.plan.positions, rows)
        if weight is not None:
            weight = weight.to(real_dtype(rows.dtype))
        shares_ties = reduce in ("max", "min") and not (_is_weighted(hop) or self._drops())
        rows = rows if shard is None else shard.gather(rows)
        return reduce_messages(call, rows, weight, reduce, shares_ties)

    def _send_onto(
        self, hop: Hop, x: Tensor, gain: float, residual: Tensor, residual_gain: float
    ) -> Tensor:
        """gain * the aggregated messages + residual_gain * residual, in one kernel."""
        call, weight, reduce, _ = hop
        self._note_fused(call.plan.positions, x)
        weight = None if weight is None else weight.to(real_dtype(x.dtype))
        options = (gain, residual_gain, reduce == "mean", False, call)
        return run("gather_reduce", hop.sources(x), weight, residual, None, *options)

    def _send_through_propagate(self, hop: Hop, x: Any) -> Tensor:
        (plan, mask, _), weight, rows = hop.call, hop.weight, source_side(x)
        edge_index, edge_id, position = list_edges(plan)
        if weight is not None:
            weight = weight if position is None else weight[position]
            weight = weight.to(rows.dtype) if rows.is_floating_point() else weight
        named = {} if self._weight_name is None else {self._weight_name: weight}
        size = (plan.targets, plan.sources) if plan.form.flipped else (plan.sources, plan.targets)
        extra = None if named else weight
        known = KnownEdges(edge_index, None, edge_id, plan.edges.source_id, mask, extra)
        outer, context.known = context.known, known
        try:
            return self.propagate(edge_index, size=size, x=self._by_row(x), **named)
        finally:
            context.known = outer

    def _by_row(self, sides: Any) -> Any:
        """From (sources, targets) to the order of edge_index's rows."""
        flips = self.flow == "target_to_source" and isinstance(sides, (tuple, list))
        return (sides[1], sides[0]) if flips else sides


def _is_weighted(hop: Hop) -> bool:
    edges, form = hop.call.plan[:2]
    return hop.weight is not None or form.gcn or (form.weighted and edges.weight is not None)
