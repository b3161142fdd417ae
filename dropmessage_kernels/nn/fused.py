"""The base of the fused layers: decides whether a call can be fused, and sends its messages."""

import inspect
from typing import Any

from torch import Tensor
from torch_geometric.nn import MessagePassing, aggr

from ..distributed import seed_for
from ..graph.cache import Edges
from ..mask import Seed
from ..ops.arguments import check_features
from ..ops.message import reduce_messages
from ..ops.registry import Call
from .masked import Masked, Rows, warn
from .route import Given, Route, list_edges, sent

_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}
_STAGES = ("message", "aggregate", "message_and_aggregate", "edge_update")
_HOOKS = tuple(
    f"_{stage}_forward{when}_hooks" for stage in (*_STAGES, "propagate") for when in ("_pre", "")
)


def reduction_of(layer: MessagePassing) -> str | None:
    """The kernels' name for a layer's aggregation, if they have it."""
    return _REDUCTIONS.get(type(layer.aggr_module))


class Fused(Masked):
    """Its `forward` makes a Route, and `propagate` sends messages along that."""

    _replaced: str | None = None  # a method that the kernels stand for, and a subclass overrides
    _warned: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        ours = next(base for base in cls.__mro__ if base.__module__.startswith(f"{__package__}."))
        for name in (*_STAGES, "update"):
            if inspect.unwrap(getattr(cls, name)) is not inspect.unwrap(getattr(ours, name)):
                cls._replaced = name

    def why_unfused(self) -> str | None:
        """What keeps this layer on PyG's path, whatever its input."""
        if self.explain:
            return "explain is on"
        if self._replaced is not None:
            return f"it overrides {self._replaced}"
        if reduction_of(self) is None:
            return f"the kernels do not have aggr={self.aggr}"
        if any([len(getattr(self, hooks)) > 0 for hooks in _HOOKS]):  # noqa: C419
            return "it has message-passing hooks"
        return None

    def _can_fuse(self, x: Any, given: Given) -> bool:
        x, reason = sent(x), self.why_unfused()
        if reason is None and (x.dim() != 2 or self.node_dim not in (0, -2)):
            reason = "x is not one matrix of nodes by features"
        if reason is None and not x.is_floating_point():
            reason = "x is not floating-point"
        if reason is None:
            return True
        name = type(self).__name__
        if given.shard is not None:
            raise NotImplementedError(f"{name} cannot run on a Shard, because {reason}")
        if reason not in self._warned:
            warn(f"{name} builds its message matrix on PyG's slower path, because {reason}")
            self._warned = (*self._warned, reason)
        return False

    def _route(
        self, given: Given, edges: Edges, weight: Tensor | None, fused: bool, seed: Seed
    ) -> Route:
        if given.shard is not None:
            seed = seed_for(given.shard, seed, self._rate, self.training)
        mask = self._draw_mask(seed, edges.sources, edges.edge_index.device)
        return Route(Call(edges, mask, self.backend), weight, fused, given.shard)

    def propagate(self, edge_index: Any, size: Any = None, **kwargs: Any) -> Tensor:
        if not isinstance(edge_index, Route):  # from a subclass's own forward
            if "own forward" not in self._warned:
                warn(f"{type(self).__name__}.propagate was called directly, so it is not fused")
                self._warned = (*self._warned, "own forward")
            return super().propagate(edge_index, size=size, **kwargs)
        return self._send(edge_index, kwargs["x"])

    def _send(self, route: Route, x: Any, weight_name: str | None = "edge_weight") -> Tensor:
        """`weight_name` is the argument through which PyG's `message` applies weights."""
        rows, flipped = sent(x), self.flow == "target_to_source"
        if route.fused:
            check_features(rows)
            return reduce_messages(route.call, route.gather(rows), route.weight, self._reduction())

        (edges, mask, _), weight = route.call, route.weight
        edge_index, edge_id, position = list_edges(edges)
        if weight is not None:
            weight = weight if position is None else weight[position]
            weight = weight.to(rows.dtype) if rows.is_floating_point() else weight
        named = {} if weight_name is None else {weight_name: weight}
        source = edge_index[int(flipped)]
        pending = Rows(mask, source, edges.source_id, edge_id, None if named else weight)
        size = (edges.targets, edges.sources) if flipped else (edges.sources, edges.targets)
        named["x"] = self._by_row(x)
        return self._with_mask(pending, MessagePassing.propagate, self, edge_index, size, **named)

    def _by_row(self, sides: Any) -> Any:
        """PyG's generated code reads a pair as (sources, targets), and its plain code, which the
        unfused path calls, in the order of edge_index's rows."""
        flips = self.flow == "target_to_source" and isinstance(sides, (tuple, list))
        return (sides[1], sides[0]) if flips else sides

    def _reduction(self) -> str:
        reduction = reduction_of(self)
        assert reduction is not None
        return reduction


class TwoOrders(Fused):
    """A layer that can apply its linear map before or after it aggregates."""

    def __init__(self, *args: Any, aggregate_first: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if aggregate_first:
            check_linear(self)
        self.aggregate_first = aggregate_first


def check_linear(layer: MessagePassing) -> None:
    if reduction_of(layer) not in ("sum", "mean"):
        raise ValueError(
            f"aggregate_first would change the result of {type(layer).__name__} with "
            f"aggr={layer.aggr}; it needs a sum or a mean"
        )
