"""Layers that aggregate their neighbours' features as they are."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from ..backends.interface import real_dtype
from ..graph.inputs import is_torch_sparse
from ..mask import Seed
from ..torch_internals import is_eager
from .aggregation import is_plain
from .dropping import Dropping
from .entry import stock_forward
from .hop import Hop, Mixed, send
from .layer_graph import read_layer_graph
from .shortcut import STOCK, hop_along, minding_ties, promoted, shortcut


def _plan_hop(
    layer: Any, reduce: str | None, x: Any, graph: Any, weight: Tensor | None, size: Any, seed: Seed
) -> tuple[Hop, Any]:
    """Also the features in the dtype of PyG's messages."""
    # PyG's sparse product weighs by a torch.sparse matrix's values, even where `message` does not.
    weighted = layer._weight_name is not None or (is_torch_sparse(graph) and layer.fuse)
    flipped = layer.flow == "target_to_source"
    read = read_layer_graph(
        graph, x, weight, size, flipped, layer.node_dim, layer.backend, weighted
    )
    x = (promoted(x[0], read.weight_dtype), x[1])
    if reduce in ("max", "min"):
        reduce = minding_ties(layer, reduce, read, weighted and read.is_weighted)
    if reduce is None or read.weight is not None:
        read = read.weights_as_tensor(real_dtype(x[0].dtype))
    return hop_along(layer, read, read.plan, read.weight, reduce, seed, x[0].device), x


def _add_linear(out: Tensor, lin: Any, x: Tensor) -> Tensor:
    """out + lin(x), in one product if `lin` is a bare matrix that no one has touched."""
    if type(lin) is pyg.Linear and is_plain(lin) and lin.bias is None and x.layout == torch.strided:
        weight = lin.weight
        plain = out.dim() == x.dim() == 2 and out.dtype == x.dtype == weight.dtype
        if plain and out.shape[0] == x.shape[0] and type(weight) is torch.nn.Parameter:
            return torch.addmm(out, x, weight.t())
    return out + lin(x)


def _both_sides(x: Any) -> Any:
    return (x, x) if isinstance(x, Tensor) else x


class SAGEConv(Dropping, pyg.SAGEConv):
    """PyG's `SAGEConv`, with the keywords `message_dropout`, `drop_mode` and `backend`."""

    _weight_name = None

    def forward(self, x: Any, edge_index: Any, size: Any = None, seed: Seed = None) -> Tensor:
        if (reduce := shortcut(self, x, edge_index)) == STOCK:
            return stock_forward(self, seed, x, edge_index, size)
        sources, targets = _both_sides(x)
        sides = (self.lin(sources).relu() if self.project else sources, targets)
        out = self.lin_l(send(*_plan_hop(self, reduce, sides, edge_index, None, size, seed)))
        if targets is not None and self.root_weight:
            out = _add_linear(out, self.lin_r, targets)
        return F.normalize(out, dim=-1) if self.normalize else out


class GINConv(Dropping, pyg.GINConv):
    """PyG's `GINConv`, with the keywords `message_dropout`, `drop_mode` and `backend`."""

    _weight_name = None

    def forward(self, x: Any, edge_index: Any, size: Any = None, seed: Seed = None) -> Tensor:
        if (reduce := shortcut(self, x, edge_index)) == STOCK:
            return stock_forward(self, seed, x, edge_index, size)
        hop, (sources, own) = _plan_hop(self, reduce, _both_sides(x), edge_index, None, size, seed)
        eps = self.eps
        # Reading a constant is free on the CPU, and lets the kernel add the node's own features.
        constant = eps.is_cpu and not eps.requires_grad and eps.dtype == sources.dtype
        if own is not None and constant and hop.takes_residual(sources, own) and is_eager(eps):
            return self.nn(send(hop, Mixed(sources, 1.0, own, 1.0 + eps.item())))
        out = send(hop, (sources, own))
        return self.nn(out if own is None else out + (1 + eps) * own)


class GraphConv(Dropping, pyg.GraphConv):
    """PyG's `GraphConv`, with the keywords `message_dropout`, `drop_mode` and `backend`."""

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_weight: Tensor | None = None,
        size: Any = None,
        seed: Seed = None,
    ) -> Tensor:
        if (reduce := shortcut(self, x, edge_index, edge_weight)) == STOCK:
            return stock_forward(self, seed, x, edge_index, edge_weight, size)
        sides = _both_sides(x)
        out = self.lin_rel(
            send(*_plan_hop(self, reduce, sides, edge_index, edge_weight, size, seed))
        )
        return out if sides[1] is None else _add_linear(out, self.lin_root, sides[1])
