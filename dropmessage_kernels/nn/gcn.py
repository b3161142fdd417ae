"""Layers that send features along the symmetrically normalised graph."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.typing import OptTensor

from ..backends.interface import real_dtype
from ..graph.cache import Edges, own_copy
from ..mask import Seed
from ..ops.arguments import check_features
from ..ops.primitives import gather_reduce
from ..ops.registry import refuse_forward_ad
from .fused import Fused, TwoOrders
from .route import Given, Route, normalise, read_given, weights_as_tensor


class _Normalised(Fused):
    _first_graph: tuple[Any, ...] | None = None  # with cached=True: Edges' fields, weight and kind

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._first_graph = None

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self._first_graph is not None:  # copies, which do not drag their plan along
            copies = (own_copy(v) if isinstance(v, Tensor) else v for v in self._first_graph)
            state["_first_graph"] = tuple(copies)
        return state

    def _read(self, x: Tensor, graph: Any, weight: Tensor | None) -> Given:
        if isinstance(x, (tuple, list)):
            raise ValueError(
                f"{type(self).__name__} does not support bipartite input, but x is a pair; "
                "use SAGEConv or GraphConv"
            )
        if self._first_graph is None or not self.normalize:
            given = read_given(graph, x, weight, None, self.flow, self.node_dim)
            if self.cached and self.normalize and given.shard is None:
                self._first_graph = (*given.edges, given.weight, given.kind)
            return given
        edges = Edges(*self._first_graph[:-2])
        if (edges.sources, edges.edge_index.device) != (x.size(self.node_dim), x.device):
            raise ValueError(
                f"x has {x.size(self.node_dim)} rows on {x.device}, but cached=True keeps the "
                f"first graph, with {edges.sources} nodes on {edges.edge_index.device}"
            )
        return Given(edges, *self._first_graph[-2:])

    def _normalised_route(
        self, x: Tensor, graph: Any, weight: Tensor | None, seed: Seed, as_tensor: bool = False
    ) -> Route:
        given = self._read(x, graph, weight)
        fused, dtype = self._can_fuse(x, given), real_dtype(x.dtype)
        as_tensor = as_tensor or not fused
        if self.normalize:
            fill = 2.0 if getattr(self, "improved", False) else 1.0
            loops = fill if self.add_self_loops else None
            edges, weight = normalise(given, loops, dtype, self.backend, as_tensor=as_tensor)
        elif as_tensor or given.weight is not None:
            edges, weight = weights_as_tensor(given, dtype)
        else:
            edges, weight = given.edges, None
        return self._route(given, edges, weight, fused, seed)


class GCNConv(_Normalised, TwoOrders, pyg.GCNConv):
    """PyG's `GCNConv`, with the keywords `message_dropout`, `drop_mode` and `backend`.

    Args:
        aggregate_first: Send and mask the input features, and apply the linear map afterwards, as
            the DropMessage paper does. PyG's order masks the transformed features.

    Example:
        >>> conv = GCNConv(16, 4, message_dropout=0.2)
        >>> conv(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 4])
    """

    def forward(
        self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None, seed: Seed = None
    ) -> Tensor:
        route = self._normalised_route(x, edge_index, edge_weight, seed)
        # Without a mask both orders give the same result, and the narrower messages are faster.
        same = route.fused and route.call.mask.seed is None
        if not self.aggregate_first or (same and x.shape[-1] > self.out_channels):
            return super().forward(x, route)
        out = self.lin(self._send(route, x))
        return out if self.bias is None else out + self.bias

    def _hop(self, x: Tensor, graph: Any, weight: Tensor | None, seed: Seed) -> Tensor:
        """The layer without its linear map and its bias."""
        return self._send(self._normalised_route(x, graph, weight, seed), x)


class GCN2Conv(_Normalised, pyg.GCN2Conv):
    """PyG's `GCN2Conv`, with the keywords `message_dropout`, `drop_mode` and `backend`."""

    def forward(
        self,
        x: Tensor,
        x_0: Tensor,
        edge_index: Any,
        edge_weight: Tensor | None = None,
        seed: Seed = None,
    ) -> Tensor:
        return super().forward(x, x_0, self._normalised_route(x, edge_index, edge_weight, seed))


class APPNP(_Normalised, pyg.APPNP):
    """PyG's `APPNP`, with the keywords `message_dropout`, `drop_mode` and `backend`.

    Hop k uses `step=k`. With constant weights, nothing is saved for backward, whatever K is.
    """

    def forward(
        self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None, seed: Seed = None
    ) -> Tensor:
        drops_weights = self.training and self.dropout > 0
        route, start = self._normalised_route(x, edge_index, edge_weight, seed, drops_weights), x
        for step in range(self.K):
            if drops_weights:  # as in PyG, each hop drops from what the last one left
                if route.weight is None:
                    raise ValueError("dropout acts on edge weights; pass some, or normalize=True")
                route = route.weighted(F.dropout(route.weight, self.dropout))
            x = self._hop(route.at_step(step), x, start)
        return x

    def _hop(self, route: Route, x: Tensor, start: Tensor) -> Tensor:
        edges = route.call.edges
        linear = route.fused and self._reduction() in ("sum", "mean")
        if not linear or isinstance(self.alpha, Tensor) or start.shape[0] != edges.targets:
            return self._send(route, x) * (1 - self.alpha) + self.alpha * start
        check_features(x)
        refuse_forward_ad(x)
        gains: dict[str, Any] = {
            "gain": 1.0 - float(self.alpha),
            "residual_gain": float(self.alpha),
        }
        mean = self._reduction() == "mean"
        return gather_reduce(
            route.call, route.gather(x), route.weight, None, start, mean=mean, **gains
        )


class DAGNN(_Normalised):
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
        route = self._normalised_route(x, edge_index, edge_weight, seed)
        out = self.gate(x).sigmoid() * x
        for step in range(self.K):
            x = self._send(route.at_step(step), x)
            out = out + self.gate(x).sigmoid() * x
        return out

    def message(self, x_j: Tensor, edge_weight: OptTensor) -> Tensor:  # PyG cannot read `| None`
        return x_j if edge_weight is None else edge_weight[:, None] * x_j
