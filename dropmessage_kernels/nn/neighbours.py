"""Layers that aggregate their neighbours' features as they are. PyG's `forward` does the rest."""

from typing import Any

import torch_geometric.nn as pyg
from torch import Tensor

from ..backends.interface import real_dtype
from ..graph.inputs import is_torch_sparse
from ..mask import Seed
from .fused import Fused
from .route import Route, read_given, sent, weights_as_tensor


class _Plain(Fused):
    def _plain_route(
        self, x: Any, graph: Any, weight: Tensor | None, size: Any, seed: Seed, weighted: bool
    ) -> Route:
        given = read_given(graph, x, weight, size, self.flow, self.node_dim, weighted=weighted)
        fused = self._can_fuse(x, given)
        if fused and given.weight is None:
            return self._route(given, given.edges, None, fused, seed)
        return self._route(given, *weights_as_tensor(given, real_dtype(sent(x).dtype)), fused, seed)


class _Unweighted(_Plain):
    def forward(self, x: Any, edge_index: Any, size: Any = None, seed: Seed = None) -> Tensor:
        # PyG's sparse product weighs by a torch.sparse matrix's values, but its `message` does not.
        weighted = is_torch_sparse(edge_index) and self.fuse and not self.explain
        return super().forward(x, self._plain_route(x, edge_index, None, size, seed, weighted))

    def _send(self, route: Route, x: Any, weight_name: str | None = None) -> Tensor:
        return super()._send(route, x, None)


class SAGEConv(_Unweighted, pyg.SAGEConv):
    """PyG's `SAGEConv`, with the keywords `message_dropout`, `drop_mode` and `backend`."""


class GINConv(_Unweighted, pyg.GINConv):
    """PyG's `GINConv`, with the keywords `message_dropout`, `drop_mode` and `backend`."""


class GraphConv(_Plain, pyg.GraphConv):
    """PyG's `GraphConv`, with the keywords `message_dropout`, `drop_mode` and `backend`."""

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_weight: Tensor | None = None,
        size: Any = None,
        seed: Seed = None,
    ) -> Tensor:
        return super().forward(x, self._plain_route(x, edge_index, edge_weight, size, seed, True))
