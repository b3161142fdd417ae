"""What a layer may do with a graph. Each way of holding a graph carries it out differently."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ... import drop_attention, drop_rows
from ...distributed import Shard

Rows = Any
"""A value for each node, in whatever form the walk has it."""
SLOPE = 0.2  # of the leaky ReLU in attention


class Walk:
    backend: str
    masks = False  # whether it drops messages
    shard: Shard | None = None

    def each(self, step: Callable[..., Tensor], *rows: Rows) -> Rows:
        """A step that takes each node by itself."""
        return step(*rows)

    def kept(self, x: Rows) -> Rows:
        """The same, for more than one use."""
        return x

    def linear(self, x: Rows, weight: Tensor, bias: Tensor | None = None) -> Rows:
        return self.each(lambda x: F.linear(x, weight, bias), x)

    def dropped(self, x: Tensor, p: Any, whole_rows: bool = False) -> Tensor:
        """Dropout, within a step. A shard draws the mask that the whole graph would have."""
        if not p:
            return x
        shared: dict[str, Any] = {"backend": self.backend}
        if self.shard is not None:
            shared |= {"seed": self.shard.shared_seed(), "edge_id": self.shard.sources[: len(x)]}
        return drop_rows(x, p, mode="edge" if whole_rows else "message", **shared)

    def degrees(self) -> Rows:
        """`[nodes, 1]`, the sum of the weights into each node of the whole graph."""
        raise NotImplementedError

    def begin_layer(self) -> None:
        """Comes before the hops of each layer."""

    def send(self, x: Rows) -> Rows:
        """One hop: GCN's normalised sum, or for a model that averages, the neighbours' mean."""
        raise NotImplementedError

    def teleport(self, x: Rows, start: Rows, alpha: float) -> Rows:
        """One hop, mixed with `start`."""
        return self.each(lambda x, start: x.lerp(start.to(x.dtype), alpha), self.send(x), start)

    def attend(self, x: Rows, source_score: Rows, target_score: Rows) -> Rows:
        """One hop of attention, with the heads side by side. They share an `x` of `[nodes, F]`."""
        raise NotImplementedError


def for_heads(x: Tensor, score: Tensor) -> Tensor:
    return x if x.dim() == 3 else x[:, None].expand(-1, score.shape[1], -1)


def attention(x: Tensor, graph: Any, source: Tensor, target: Tensor, **options: Any) -> Tensor:
    options["negative_slope"] = SLOPE
    return drop_attention(for_heads(x, source), graph, source, target, **options).flatten(1)
