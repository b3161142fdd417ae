"""Layers that send features along the symmetrically normalised graph."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.typing import OptTensor

from ..backends.interface import real_dtype
from ..eager import is_eager
from ..graph.inputs import is_sparse_class
from ..mask import Seed
from .fused import Fused, Hop, check_linear, promoted
from .layer_graph import LayerGraph, list_edges, read_layer_graph
from .normalisation import FirstGraph, migrate_first_graph, normalise


class Normalising(Fused):
    """With `cached=True`, it keeps its first graph in PyG's attributes, so that clearing those
    clears it, and a cache that PyG has filled is used."""

    _cached_edge_index: Any = None
    _cached_adj_t: Any = None
    improved = False

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._cached_edge_index = self._cached_adj_t = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        first = state.pop("_first_graph", None)
        super().__setstate__(state)
        if first is not None:
            cache = "_cached_adj_t" if first[-1] == "torch_sparse" else "_cached_edge_index"
            setattr(self, cache, migrate_first_graph(first, self._fill()))

    def _fill(self) -> float | None:
        return (2.0 if self.improved else 1.0) if self.add_self_loops else None

    def _read_cached(self, x: Tensor, graph: Any, weight: Tensor | None) -> tuple[LayerGraph, bool]:
        """The graph to use, and whether PyG has normalised it already."""
        name = "_cached_adj_t" if is_sparse_class(graph) else "_cached_edge_index"
        cache, flipped = getattr(self, name), self.flow == "target_to_source"
        if isinstance(cache, FirstGraph):
            return cache.read(x, self.node_dim), False
        if cache is not None:
            graph, weight = cache if isinstance(cache, (tuple, list)) else (cache, None)
        sides = (x, x) if self.add_self_loops else x
        read = read_layer_graph(graph, sides, weight, None, flipped, self.node_dim, None)
        if cache is None and self.cached and read.shard is None:
            setattr(self, name, FirstGraph(read, self._fill(), read.weight_dtype or x.dtype))
        return read, cache is not None

    def _normalised_hop(
        self, x: Tensor, graph: Any, weight: Tensor | None, seed: Seed, as_tensor: bool = False
    ) -> tuple[Hop, torch.dtype | None]:
        """Also the dtype of PyG's weights, to which the messages are promoted."""
        self._refuse_tracing()
        if isinstance(x, (tuple, list)):
            raise ValueError(
                f"{type(self).__name__} does not support bipartite input, but x is a pair; "
                "use SAGEConv or GraphConv"
            )
        raw = self.normalize
        if raw and (self.cached or self._cached_edge_index is not None):
            read, normalised = self._read_cached(x, graph, weight)
            raw = not normalised
        else:
            flipped, size = self.flow == "target_to_source", None
            if weight is not None and not raw:
                graph, size = self._with_edge_weight(graph, None)
            sides = (x, x) if raw and self.add_self_loops else x  # loops make any graph square
            read = read_layer_graph(
                graph, sides, weight, size, flipped, self.node_dim, self.backend
            )
        reduce, dtype = self._reduction(x, read), read.weight_dtype
        as_tensor = as_tensor or reduce is None
        if raw:
            plan, weight = normalise(read, self._fill(), x, self.backend, as_tensor)
            dtype = dtype or (x.dtype if read.kind == "edges" else None)
        elif as_tensor or read.weight is not None:
            plan, weight = read.weights_as_tensor(real_dtype(x.dtype))[:2]
        else:
            plan, weight = read.plan, None
        return self._hop_along(read, plan, weight, reduce, seed, x), dtype


class GCNConv(Normalising, pyg.GCNConv):
    """PyG's `GCNConv`, with the keywords `message_dropout`, `drop_mode` and `backend`.

    Args:
        aggregate_first: Send and mask the input features, and apply the linear map afterwards, as
            the DropMessage paper does. PyG's order masks the transformed features.

    Example:
        >>> conv = GCNConv(16, 4, message_dropout=0.2)
        >>> conv(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 4])
    """

    def __init__(self, *args: Any, aggregate_first: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if aggregate_first:
            check_linear(self)
        self.aggregate_first = aggregate_first

    def forward(
        self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None, seed: Seed = None
    ) -> Tensor:
        hop, dtype = self._normalised_hop(x, edge_index, edge_weight, seed)
        # Without a mask both orders give the same result, and the narrower messages are faster.
        same = hop.reduce is not None and hop.call.mask.seed is None
        if self.aggregate_first and not (same and x.shape[-1] > self.out_channels):
            out = promoted(self.lin(self._send(hop, x)), dtype)
        else:
            out = self._send(hop, promoted(self.lin(x), dtype))
        bias = self.bias
        return out if bias is None else out + bias

    def _hop(self, x: Tensor, graph: Any, weight: Tensor | None, seed: Seed) -> Tensor:
        """The layer without its linear map and its bias."""
        return self._send(self._normalised_hop(x, graph, weight, seed)[0], x)


class GCN2Conv(Normalising, pyg.GCN2Conv):
    """PyG's `GCN2Conv`, with the keywords `message_dropout`, `drop_mode` and `backend`."""

    def forward(
        self,
        x: Tensor,
        x_0: Tensor,
        edge_index: Any,
        edge_weight: Tensor | None = None,
        seed: Seed = None,
    ) -> Tensor:
        hop, dtype = self._normalised_hop(x, edge_index, edge_weight, seed)
        x, alpha = promoted(x, dtype), self.alpha
        if self.weight2 is None and not isinstance(alpha, Tensor) and hop.takes_residual(x, x_0):
            sent = self._send_onto(hop, x, 1.0 - float(alpha), x_0, float(alpha))
            return self._mix(sent, self.weight1)
        sent = (1 - alpha) * self._send(hop, x)
        start = alpha * x_0[: sent.shape[0]]
        if self.weight2 is None:
            return self._mix((sent + start).to(sent.dtype), self.weight1)
        return self._mix(sent, self.weight1) + self._mix(start, self.weight2)

    def _mix(self, x: Tensor, weight: Tensor) -> Tensor:
        """The identity mapping: (1 - beta) * x + beta * x @ weight."""
        return torch.addmm(x, x, weight, beta=1 - self.beta, alpha=self.beta)


class APPNP(Normalising, pyg.APPNP):
    """PyG's `APPNP`, with the keywords `message_dropout`, `drop_mode` and `backend`.

    Hop k uses `step=k`. With constant weights, nothing is saved for backward, whatever K is.
    """

    def forward(
        self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None, seed: Seed = None
    ) -> Tensor:
        drops_weights = self.training and self.dropout > 0
        hop, dtype = self._normalised_hop(x, edge_index, edge_weight, seed, drops_weights)
        start = x = promoted(x, dtype) if self.K else x
        for step in range(self.K):
            if drops_weights:  # as in PyG, each hop drops from what the last one left
                hop = hop.weighted(self._drop_weights(hop))
            x = self._teleport(hop.at_step(step), x, start)
        return x

    def _drop_weights(self, hop: Hop) -> Tensor:
        if hop.weight is None:
            raise ValueError("dropout acts on edge weights; pass some, or normalize=True")
        # PyG's draws skip the self-loops that new ones replaced. Finding those is free on the CPU.
        position = list_edges(hop.call.plan, hop.weight.is_cpu and is_eager()).position
        if position is None:
            return F.dropout(hop.weight, self.dropout)
        return hop.weight.index_copy(0, position, F.dropout(hop.weight[position], self.dropout))

    def _teleport(self, hop: Hop, x: Tensor, start: Tensor) -> Tensor:
        """One hop, mixed with the input. The kernel does the mixing where it can."""
        alpha = self.alpha
        if isinstance(alpha, Tensor) or not hop.takes_residual(x, start):
            return self._send(hop, x) * (1 - alpha) + alpha * start
        return self._send_onto(hop, x, 1.0 - float(alpha), start, float(alpha))


class DAGNN(Normalising):
    """The propagation of Liu, Gao and Ji, "Towards Deeper Graph Neural Networks" (2020).

    Sends `x` over K hops of the normalised graph, and sums all K + 1 states, each weighted by a
    learned gate for each node. Hop k uses `step=k`.

    Example:
        >>> DAGNN(7, K=10)(torch.randn(3, 7), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 7])
    """

    def __init__(
        self,
        channels: int,
        K: int,
        cached: bool = False,
        add_self_loops: bool = True,
        normalize: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.channels, self.K = channels, K
        self.cached, self.add_self_loops, self.normalize = cached, add_self_loops, normalize
        self.gate = torch.nn.Linear(channels, 1)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.gate.reset_parameters()

    def forward(
        self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None, seed: Seed = None
    ) -> Tensor:
        hop, _ = self._normalised_hop(x, edge_index, edge_weight, seed)
        out = self.gate(x).sigmoid() * x
        for step in range(self.K):
            x = self._send(hop.at_step(step), x)
            out = out + self.gate(x).sigmoid() * x
        return out

    def message(self, x_j: Tensor, edge_weight: OptTensor) -> Tensor:  # PyG cannot read `| None`
        return x_j if edge_weight is None else edge_weight[:, None] * x_j
