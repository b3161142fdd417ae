"""One hop along a graph's edges, by a layer of ours or in the place of a sparse product."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.interface import Call, real_dtype
from ..distributed import Shard
from ..lazy.ends import Identity
from ..lazy.sums import Sum
from ..ops.attention import attend
from ..ops.dispatch import run
from ..ops.message import reduce_messages
from .context import KnownEdges, context, setting
from .layer_graph import list_edges, source_side


class Hop(NamedTuple):
    """All that is settled about sending a layer's messages."""

    layer: Any
    call: Call  # the edges, the mask and the back end
    reduce: str | None  # a kernel's reduction; None for the layer's own aggregation
    weight: Tensor | None = None  # [positions] or [positions, heads]
    shard: Shard | None = None

    def at_step(self, step: int) -> "Hop":
        plan, mask, backend = self.call
        return Hop(self.layer, Call(plan, mask.at_step(step), backend), *self[2:])

    def weighted(self, weight: Tensor | None) -> "Hop":
        return Hop(self.layer, self.call, self.reduce, weight, self.shard)

    def sources(self, x: Tensor) -> Tensor:
        """The rows that the edges come from, with those of other ranks."""
        return x if self.shard is None else self.shard.gather(x)

    def safe_to_send(self, x: Tensor) -> Tensor:
        """A copy of the caller's `x`, if backward reads it. Stock code allows `x += conv(x)`."""
        learns = self.weight is not None and self.weight.requires_grad
        is_read = (learns or self.reduce in ("amax", "amin")) and torch.is_grad_enabled()
        return x.clone() if is_read and not (x.is_leaf and x.requires_grad) else x

    def takes_residual(self, x: Tensor, residual: Tensor) -> bool:
        """Whether the kernel that sends `x` can add this as it writes each row."""
        fits = residual.dtype == x.dtype and residual.shape == (self.call.plan.targets, x.shape[-1])
        dense = x.layout == residual.layout == torch.strided
        return fits and dense and self.reduce in ("sum", "mean")


class Attended(NamedTuple):
    """The sources' features, weighted by the softmax of both ends' scores."""

    x: Tensor
    score_src: Tensor
    score_dst: Tensor


class Mixed(NamedTuple):
    """Stands for gain * the result of sending x + residual_gain * residual."""

    x: Tensor
    gain: float
    residual: Tensor
    residual_gain: float


_UNMIXED = (None, 1.0, None, 0.0)


def send(hop: Hop, messages: Any) -> Tensor:
    """Masks the messages and reduces them by target. They are one of the two records above, or
    the sources' features, alone or in a pair with the targets'."""
    layer, call, reduce, weight, shard = hop
    if reduce is None:
        return _through_propagate(hop, messages)

    x = messages if isinstance(messages, Tensor) else messages[0]
    if context.log is not None:
        found = Sum(layer)
        found.edges, found.row_bytes = call.plan.positions, x.shape[1:].numel() * x.itemsize
        found.nodes = call.plan.sources, call.plan.targets
        context.log.sums.append(found)
    x = x if shard is None else shard.gather(x)
    weight = None if weight is None else weight.to(real_dtype(x.dtype))
    if isinstance(messages, Attended):
        scores = hop.sources(messages.score_src), messages.score_dst
        return attend(call, x, *scores, layer.negative_slope)
    if reduce in ("sum", "mean") and x.layout == torch.strided:
        _, gain, residual, residual_gain = messages if type(messages) is Mixed else _UNMIXED
        options = (gain, residual_gain, reduce == "mean", False, call)
        return run("gather_reduce", x, weight, residual, None, *options)
    return reduce_messages(call, x, weight, reduce.removeprefix("a"), reduce[0] == "a")


def by_row(layer: Any, sides: Any) -> Any:
    """From (sources, targets) to the order of edge_index's rows."""
    flips = layer.flow == "target_to_source" and isinstance(sides, (tuple, list))
    return (sides[1], sides[0]) if flips else sides


def _through_propagate(hop: Hop, x: Any) -> Tensor:
    layer, (plan, mask, _), weight, rows = hop.layer, hop.call, hop.weight, source_side(x)
    edge_index, edge_id, position = list_edges(plan)
    if weight is not None:
        weight = weight if position is None else weight[position]
        weight = weight.to(rows.dtype) if rows.is_floating_point() else weight
    if hop.shard is not None:
        x = (hop.sources(rows), x[1]) if isinstance(x, tuple) else hop.sources(x)
    named = {} if layer._weight_name is None else {layer._weight_name: weight}
    size = by_row(layer, (plan.sources, plan.targets))
    known = KnownEdges(edge_index, Identity(None, edge_id, plan.edges.source_id), mask)
    with setting("known", (known,)):
        return layer.propagate(edge_index, size=size, x=by_row(layer, x), **named)
