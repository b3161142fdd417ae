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
from .entry import other_forward
from .hop import Hop, Mixed, send
from .layer_graph import both_sides, read_layer_graph
from .shortcut import OTHER, hop_along, minding_ties, promoted, shortcut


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
    hop = hop_along(layer, read, read.plan, read.weight, reduce, seed, x[0].device)
    return hop, (hop.safe_to_send(x[0]), x[1])


def _both_maps(first: Any, sent: Tensor, second: Any, x: Tensor | None) -> Tensor:
    """first(sent) + second(x). If no one has touched them, the second product adds to the first."""
    out = first(sent)
    if x is None:
        return out
    if type(first) is type(second) is pyg.Linear and is_plain(first) and is_plain(second):
        weight, dense = second.weight, x.layout == torch.strided and out.dim() == x.dim() == 2
        fits = dense and out.dtype == x.dtype == weight.dtype and out.shape[0] == x.shape[0]
        if fits and second.bias is None and type(weight) is torch.nn.Parameter:
            return out.addmm_(x, weight.t()) if is_eager() else torch.addmm(out, x, weight.t())
    return out + second(x)


class SAGEConv(Dropping, pyg.SAGEConv):
    """PyG's `SAGEConv`, with the keywords `message_dropout`, `drop_mode` and `backend`.

    From `x` of `[nodes, in_channels]` to `[nodes, out_channels]`.

    Example:
        >>> conv = SAGEConv(16, 4, message_dropout=0.2)
        >>> conv(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 4])
    """

    _weight_name = None

    def forward(self, x: Any, edge_index: Any, size: Any = None, seed: Seed = None) -> Tensor:
        if (reduce := shortcut(self, x, edge_index)) == OTHER:
            return other_forward(self, seed, x, edge_index, size)
        sources, targets = both_sides(x)
        sides = (self.lin(sources).relu() if self.project else sources, targets)
        sent = send(*_plan_hop(self, reduce, sides, edge_index, None, size, seed))
        root = (self.lin_r, targets) if self.root_weight else (None, None)
        out = _both_maps(self.lin_l, sent, *root)
        return F.normalize(out, dim=-1) if self.normalize else out


class GINConv(Dropping, pyg.GINConv):
    """PyG's `GINConv`, with the keywords `message_dropout`, `drop_mode` and `backend`.

    From `x` of `[nodes, F]` to what `nn` makes of that.

    Example:
        >>> conv = GINConv(torch.nn.Linear(16, 4), message_dropout=0.2)
        >>> conv(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 4])
    """

    _weight_name = None

    def forward(self, x: Any, edge_index: Any, size: Any = None, seed: Seed = None) -> Tensor:
        if (reduce := shortcut(self, x, edge_index)) == OTHER:
            return other_forward(self, seed, x, edge_index, size)
        hop, (sources, own) = _plan_hop(self, reduce, both_sides(x), edge_index, None, size, seed)
        eps = self.eps
        # Reading a constant is free on the CPU, and lets the kernel add the node's own features.
        constant = eps.is_cpu and not eps.requires_grad and eps.dtype == sources.dtype
        if own is not None and constant and hop.takes_residual(sources, own) and is_eager(eps):
            return self.nn(send(hop, Mixed(sources, 1.0, own, 1.0 + eps.item())))
        out = send(hop, (sources, own))
        return self.nn(out if own is None else out + (1 + eps) * own)


class GraphConv(Dropping, pyg.GraphConv):
    """PyG's `GraphConv`, with the keywords `message_dropout`, `drop_mode` and `backend`.

    From `x` of `[nodes, in_channels]` to `[nodes, out_channels]`.

    Example:
        >>> conv = GraphConv(16, 4, message_dropout=0.2)
        >>> conv(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 4])
    """

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_weight: Tensor | None = None,
        size: Any = None,
        seed: Seed = None,
    ) -> Tensor:
        if (reduce := shortcut(self, x, edge_index, edge_weight)) == OTHER:
            return other_forward(self, seed, x, edge_index, edge_weight, size)
        sides = both_sides(x)
        sent = send(*_plan_hop(self, reduce, sides, edge_index, edge_weight, size, seed))
        return _both_maps(self.lin_rel, sent, self.lin_root, sides[1])
