"""Layers that send features along the symmetrically normalised graph."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import Parameter
from torch_geometric.typing import OptTensor

from ..backends.interface import real_dtype
from ..graph.inputs import is_sparse_class
from ..mask import Seed
from ..torch_internals import is_eager, is_under_dynamo
from .aggregation import is_plain
from .dropping import Dropping
from .entry import other_forward
from .hop import Hop, Mixed, send
from .layer_graph import LayerGraph, list_edges, read_layer_graph
from .normalisation import FirstGraph, normalise
from .pyg_attributes import CACHED_EDGES, CACHED_MATRIX
from .shortcut import OTHER, check_linear, hop_along, minding_ties, promoted, shortcut


def _read_cached(
    layer: Any, x: Tensor, graph: Any, weight: Tensor | None, fill: float | None
) -> tuple[LayerGraph, bool]:
    """The graph to use, and whether it is yet to be normalised.

    With `cached=True` a layer keeps its first graph in PyG's attributes, so that clearing those
    clears it, and a cache that PyG has filled is used.
    """
    name = CACHED_MATRIX if is_sparse_class(graph) else CACHED_EDGES
    cache, flipped = getattr(layer, name, None), layer.flow == "target_to_source"
    if isinstance(cache, FirstGraph):
        return cache.read(x, layer.node_dim), True
    if cache is not None:
        graph, weight = cache if isinstance(cache, (tuple, list)) else (cache, None)
    sides = (x, x) if layer.add_self_loops else x
    read = read_layer_graph(graph, sides, weight, None, flipped, layer.node_dim, None)
    if cache is None and layer.cached and read.shard is None:
        setattr(layer, name, FirstGraph(read, fill, read.weight_dtype or x.dtype))
    return read, cache is None


def normalised_hop(
    layer: Any, x: Tensor, graph: Any, weight: Tensor | None, seed: Seed, as_tensor: bool = False
) -> tuple[Any, torch.dtype | None]:
    """The hop, or OTHER. Also the dtype of PyG's weights, to which the messages are promoted."""
    if isinstance(x, (tuple, list)):
        raise ValueError(
            f"{type(layer).__name__} does not support bipartite input, but x is a pair; "
            "use SAGEConv or GraphConv"
        )
    reduce = shortcut(layer, x, graph, None if layer.normalize else weight)
    if reduce == OTHER and (is_under_dynamo() or not isinstance(layer, DAGNN)):  # PyG has no DAGNN
        return OTHER, None
    fill = (2.0 if layer.__dict__.get("improved") else 1.0) if layer.add_self_loops else None
    is_raw = layer.normalize
    if is_raw and (layer.cached or layer.__dict__.get(CACHED_EDGES) is not None):
        read, is_raw = _read_cached(layer, x, graph, weight, fill)
    else:
        sides = (x, x) if is_raw and layer.add_self_loops else x  # loops make any graph square
        flipped = layer.flow == "target_to_source"
        read = read_layer_graph(graph, sides, weight, None, flipped, layer.node_dim, layer.backend)
    dtype = read.weight_dtype
    if reduce not in ("sum", "mean"):
        reduce = (
            None
            if reduce == OTHER
            else minding_ties(layer, reduce, read, is_raw or read.is_weighted)
        )
    if is_raw:
        plan, weight = normalise(read, fill, x, layer.backend, as_tensor or reduce is None)
        dtype = dtype or (x.dtype if read.kind == "edges" else None)
    elif as_tensor or reduce is None or read.weight is not None:
        plan, weight = read.weights_as_tensor(real_dtype(x.dtype))[:2]
    else:
        plan, weight = read.plan, None
    return hop_along(layer, read, plan, weight, reduce, seed, x.device), dtype


def teleport(hop: Hop, x: Tensor, start: Tensor, alpha: Any) -> Tensor:
    """One hop, mixed with the input. The kernel does the mixing where it can."""
    if isinstance(alpha, Tensor) or not hop.takes_residual(x, start):
        return send(hop, x) * (1 - alpha) + alpha * start
    return send(hop, Mixed(x, 1.0 - float(alpha), start, float(alpha)))


class GCNConv(Dropping, pyg.GCNConv):
    """PyG's `GCNConv`, with the keywords `message_dropout`, `drop_mode` and `backend`.

    From `x` of `[nodes, in_channels]` to `[nodes, out_channels]`.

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
        hop, dtype = normalised_hop(self, x, edge_index, edge_weight, seed)
        if hop is OTHER:
            return other_forward(self, seed, x, edge_index, edge_weight)
        bias = self.bias
        # Without a mask both orders give the same result, and the narrower messages are faster.
        if self.aggregate_first and (
            hop.call.mask.seed is not None
            or (hop.reduce and x.shape[-1] <= self.out_channels and is_plain(self.lin))
        ):
            out = promoted(self.lin(send(hop, x)), dtype)
            return out if bias is None else out + bias
        x = self.lin(x)
        out = send(hop, x if x.dtype == dtype else promoted(x, dtype))
        if bias is None:
            return out
        is_ours_alone = hop.reduce in ("sum", "mean") and out.dtype == bias.dtype
        return out.add_(bias) if is_ours_alone and type(bias) is Parameter else out + bias


class GCN2Conv(Dropping, pyg.GCN2Conv):
    """PyG's `GCN2Conv`, with the keywords `message_dropout`, `drop_mode` and `backend`.

    `x`, `x_0` and the result are `[nodes, channels]`.

    Example:
        >>> conv = GCN2Conv(16, alpha=0.1, message_dropout=0.2)
        >>> conv(torch.randn(3, 16), torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 16])
    """

    def forward(
        self,
        x: Tensor,
        x_0: Tensor,
        edge_index: Any,
        edge_weight: Tensor | None = None,
        seed: Seed = None,
    ) -> Tensor:
        hop, dtype = normalised_hop(self, x, edge_index, edge_weight, seed)
        if hop is OTHER:
            return other_forward(self, seed, x, x_0, edge_index, edge_weight)
        x, alpha = hop.safe_to_send(promoted(x, dtype)), self.alpha
        if self.weight2 is None and not isinstance(alpha, Tensor) and hop.takes_residual(x, x_0):
            return self._mix(teleport(hop, x, x_0, alpha), self.weight1)
        sent = (1 - alpha) * send(hop, x)
        start = alpha * x_0[: sent.shape[0]]
        if self.weight2 is None:
            return self._mix((sent + start).to(sent.dtype), self.weight1)
        return self._mix(sent, self.weight1) + self._mix(start, self.weight2)

    def _mix(self, x: Tensor, weight: Tensor) -> Tensor:
        """The identity mapping: (1 - beta) * x + beta * x @ weight."""
        return torch.addmm(x, x, weight, beta=1 - self.beta, alpha=self.beta)


class APPNP(Dropping, pyg.APPNP):
    """PyG's `APPNP`, with the keywords `message_dropout`, `drop_mode` and `backend`.

    Hop k uses `step=k`. With constant weights, nothing is saved for backward, whatever K is.
    `x` and the result are `[nodes, F]`.

    Example:
        >>> conv = APPNP(K=10, alpha=0.1, message_dropout=0.2)
        >>> conv(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 16])
    """

    def forward(
        self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None, seed: Seed = None
    ) -> Tensor:
        drops_weights = self.training and self.dropout > 0
        hop, dtype = normalised_hop(self, x, edge_index, edge_weight, seed, drops_weights)
        if hop is OTHER:
            return other_forward(self, seed, x, edge_index, edge_weight)
        start = x = hop.safe_to_send(promoted(x, dtype)) if self.K else x
        for step in range(self.K):
            if drops_weights:  # as in PyG, each hop drops from what the last one left
                hop = hop.weighted(self._drop_weights(hop))
            x = teleport(hop.at_step(step), x, start, self.alpha)
        return x

    def _drop_weights(self, hop: Hop) -> Tensor:
        if hop.weight is None:
            raise ValueError("dropout acts on edge weights; pass some, or normalize=True")
        # PyG's draws skip the self-loops that new ones replaced. Finding those is free on the CPU.
        position = list_edges(hop.call.plan, hop.weight.is_cpu and is_eager()).position
        if position is None:
            return F.dropout(hop.weight, self.dropout)
        return hop.weight.index_copy(0, position, F.dropout(hop.weight[position], self.dropout))


class DAGNN(Dropping, pyg.MessagePassing):
    """The propagation of Liu, Gao and Ji, "Towards Deeper Graph Neural Networks" (2020).

    Sends `x` over K hops of the normalised graph, and sums all K + 1 states, each weighted by a
    learned gate for each node. Hop k uses `step=k`. `x` and the result are `[nodes, channels]`.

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
        for name in (CACHED_EDGES, CACHED_MATRIX):
            setattr(self, name, None)

    def forward(
        self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None, seed: Seed = None
    ) -> Tensor:
        hop, _ = normalised_hop(self, x, edge_index, edge_weight, seed)
        if hop is OTHER:
            return other_forward(self, seed, x, edge_index, edge_weight)
        out = self.gate(x).sigmoid() * x
        for step in range(self.K):
            x = send(hop.at_step(step), x)
            out = out + self.gate(x).sigmoid() * x
        return out

    def message(self, x_j: Tensor, edge_weight: OptTensor) -> Tensor:  # PyG cannot read `| None`
        return x_j if edge_weight is None else edge_weight[:, None] * x_j
