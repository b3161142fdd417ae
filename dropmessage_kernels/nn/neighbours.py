"""Layers that aggregate their neighbours' features as they are."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from ..backends.interface import real_dtype
from ..eager import is_eager
from ..graph.inputs import is_torch_sparse
from ..mask import Seed
from .fused import Fused, Hop, promoted
from .layer_graph import read_layer_graph


def _plan_hop(
    layer: Fused, x: Any, graph: Any, weight: Tensor | None, size: Any, seed: Seed
) -> tuple[Hop, Any]:
    """Also the features in the dtype of PyG's messages."""
    layer._refuse_tracing()
    # PyG's sparse product weighs by a torch.sparse matrix's values, even where `message` does not.
    weighted = layer._weight_name is not None or (
        is_torch_sparse(graph) and layer.fuse and not layer._explain
    )
    if weight is not None:
        graph, size = layer._with_edge_weight(graph, size)
    flipped = layer.flow == "target_to_source"
    read = read_layer_graph(
        graph, x, weight, size, flipped, layer.node_dim, layer.backend, weighted
    )
    x = (promoted(x[0], read.weight_dtype), x[1])
    reduce = layer._reduction(x[0], read)
    if reduce is None or read.weight is not None:
        read = read.weights_as_tensor(real_dtype(x[0].dtype))
    return layer._hop_along(read, read.plan, read.weight, reduce, seed, x[0]), x


def _add_linear(out: Tensor, lin: Any, x: Tensor) -> Tensor:
    """out + lin(x), in one product if `lin` is a bare matrix that no one is watching."""
    watched = lin._forward_hooks or lin._forward_pre_hooks
    watched = watched or lin._backward_hooks or lin._backward_pre_hooks
    if type(lin) is pyg.Linear and not watched and lin.bias is None and x.layout == torch.strided:
        weight = lin.weight
        plain = out.dim() == x.dim() == 2 and out.dtype == x.dtype == weight.dtype
        if plain and out.shape[0] == x.shape[0]:
            return torch.addmm(out, x, weight.t())
    return out + lin(x)


def _both_sides(x: Any) -> Any:
    return (x, x) if isinstance(x, Tensor) else x


class SAGEConv(Fused, pyg.SAGEConv):
    """PyG's `SAGEConv`, with the keywords `message_dropout`, `drop_mode` and `backend`."""

    _weight_name = None

    def forward(self, x: Any, edge_index: Any, size: Any = None, seed: Seed = None) -> Tensor:
        sources, targets = _both_sides(x)
        if self.project:
            sources = self.lin(sources).relu()
        out = self.lin_l(
            self._send(*_plan_hop(self, (sources, targets), edge_index, None, size, seed))
        )
        if targets is not None and self.root_weight:
            out = _add_linear(out, self.lin_r, targets)
        return F.normalize(out, dim=-1) if self.normalize else out


class GINConv(Fused, pyg.GINConv):
    """PyG's `GINConv`, with the keywords `message_dropout`, `drop_mode` and `backend`."""

    _weight_name = None

    def forward(self, x: Any, edge_index: Any, size: Any = None, seed: Seed = None) -> Tensor:
        hop, (sources, own) = _plan_hop(self, _both_sides(x), edge_index, None, size, seed)
        eps = self.eps
        # Reading a constant is free on the CPU, and lets the kernel add the node's own features.
        constant = eps.is_cpu and not eps.requires_grad and eps.dtype == sources.dtype
        if own is not None and constant and hop.takes_residual(sources, own) and is_eager(eps):
            return self.nn(self._send_onto(hop, sources, 1.0, own, 1.0 + eps.item()))
        out = self._send(hop, (sources, own))
        return self.nn(out if own is None else out + (1 + eps) * own)


class GraphConv(Fused, pyg.GraphConv):
    """PyG's `GraphConv`, with the keywords `message_dropout`, `drop_mode` and `backend`."""

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_weight: Tensor | None = None,
        size: Any = None,
        seed: Seed = None,
    ) -> Tensor:
        sides = _both_sides(x)
        out = self.lin_rel(self._send(*_plan_hop(self, sides, edge_index, edge_weight, size, seed)))
        return out if sides[1] is None else _add_linear(out, self.lin_root, sides[1])
