"""Attention layers."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import add_self_loops, to_torch_sparse_tensor

from ..backends.interface import real_dtype
from ..distributed import seed_for
from ..graph.inputs import check_shape, is_sparse, read_adjacency
from ..mask import Seed
from ..ops.arguments import check_features
from ..ops.attention import attend
from ..ops.registry import Call
from .dropping import Dropping
from .fused import TwoOrders
from .route import Route, list_edges, read_given, sent

_LOOPS = "loops:set:1"


def _attend(route: Route, x: Tensor, src: Tensor, dst: Tensor | None, slope: float) -> Tensor:
    check_features(x)
    shape = (route.call.edges.targets, x.shape[1])
    dst = src.new_zeros(shape) if dst is None else dst
    check_shape(dst, "the targets' scores", shape)
    return attend(route.call, route.gather(x), route.gather(src), dst, slope)


class _Attention:
    """Goes through PyG's `forward` in place of `edge_index`, and brings back the weights."""

    def __init__(self, route: Route, x: Any, one_pass: bool) -> None:
        self.route, self.x, self.one_pass = route, x, one_pass
        self.weights: tuple[Tensor, Tensor] | None = None  # edge_index and alpha


class GATConv(TwoOrders, pyg.GATConv):
    """PyG's `GATConv`, with the keywords `message_dropout`, `drop_mode` and `backend`.

    Scores, softmax, mask and sum take one pass. With attention dropout, edge features or
    `return_attention_weights`, PyG computes the `[E, H]` weights and the rest stays fused.

    Args:
        aggregate_first: Each head sends and masks the input features, and applies its linear map
            afterwards. The parameters, and the result without dropping, stay the same.
    """

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: Any = None,
        return_attention_weights: bool | None = None,
        seed: Seed = None,
    ) -> Any:
        given = read_given(edge_index, x, None, size, self.flow, 0, weighted=False)
        if edge_attr is None and self.lin_edge is not None and is_sparse(edge_index):
            values = read_adjacency(edge_index, None).values  # PyG takes rows as edge features
            edge_attr = values if values is not None and values.dim() > 1 else None
        edge_attr = None if self.lin_edge is None else edge_attr
        edges = given.edges.then(_LOOPS) if self.add_self_loops else given.edges
        route = self._route(given, edges, None, self._can_fuse(x, given), seed)
        one_pass = (
            route.fused
            and self._reduction() == "sum"
            and edge_attr is None
            and not return_attention_weights
            and not (self.training and self.dropout > 0)
        )
        attention = _Attention(route, x, one_pass)
        out = super().forward(x, attention, edge_attr)
        if not return_attention_weights:
            return out
        assert attention.weights is not None
        if given.kind == "edges":
            return out, attention.weights
        (source, target), alpha = attention.weights
        shape = (edges.targets, edges.sources)
        if given.kind == "torch_sparse":
            return out, SparseTensor(row=target, col=source, value=alpha, sparse_sizes=shape)
        indices = torch.stack([target, source])
        adj_t = to_torch_sparse_tensor(indices, alpha, shape, layout=edge_index.layout)
        return out, (adj_t, adj_t.values())

    def edge_updater(self, edge_index: Any, size: Any = None, **kwargs: Any) -> Any:
        """The scores of both ends for the one-pass kernel, or else `[positions, H]` weights."""
        if not isinstance(edge_index, _Attention):
            return pyg.MessagePassing.edge_updater(self, edge_index, size, **kwargs)
        attention, (src, dst), edge_attr = edge_index, kwargs["alpha"], kwargs["edge_attr"]
        if attention.one_pass:
            return src, dst

        edges = attention.route.call.edges
        listed, _, position = list_edges(edges)
        if edge_attr is not None and position is not None:
            loops = edges.positions - edges.edge_index.shape[1]
            others = position.shape[0] - loops
            _, edge_attr = add_self_loops(
                listed[:, :others], edge_attr[position[:others]], self.fill_value, loops
            )
        dst = src.new_zeros(edges.targets, self.heads) if dst is None else dst
        scores = self._by_row((attention.route.gather(src), dst))
        alpha = pyg.MessagePassing.edge_updater(self, listed, alpha=scores, edge_attr=edge_attr)
        attention.weights = (listed, alpha)
        if position is None:
            return alpha
        return alpha.new_zeros(edges.positions, self.heads).index_copy(0, position, alpha)

    def propagate(self, edge_index: Any, size: Any = None, **kwargs: Any) -> Tensor:
        if not isinstance(edge_index, _Attention):
            return super().propagate(edge_index, size, **kwargs)
        attention, x, alpha = edge_index, kwargs["x"], kwargs["alpha"]
        route = attention.route
        late = self.aggregate_first and route.call.mask.seed is not None
        if late:
            x = (sent(attention.x).to(x[0].dtype)[:, None].expand(-1, self.heads, -1), None)
        if attention.one_pass:
            out = _attend(route, x[0], alpha[0], alpha[1], self.negative_slope)
        else:
            out = self._send(route.weighted(alpha.to(real_dtype(x[0].dtype))), x, "alpha")
        if not late:
            return out
        weight = (self.lin or self.lin_src).weight.view(self.heads, self.out_channels, -1)
        return torch.einsum("nhf,hcf->nhc", out, weight).contiguous()


class InputGATConv(Dropping):
    """GAT as the DropMessage paper's code has it, with other parameters than PyG's.

    One attention vector for each head scores the untransformed input at both ends of an edge. The
    heads aggregate that input, are concatenated, and then go through one linear map. Also takes
    `message_dropout`, `drop_mode` and `backend`.

    Example:
        >>> InputGATConv(16, 4, heads=8)(torch.randn(3, 16), torch.tensor([[0], [1]])).shape
        torch.Size([3, 4])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        heads: int = 1,
        negative_slope: float = 0.2,
        add_self_loops: bool = True,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.in_channels, self.out_channels, self.heads = in_channels, out_channels, heads
        self.negative_slope, self.add_self_loops = negative_slope, add_self_loops
        self.att = torch.nn.Parameter(torch.empty(heads, in_channels))
        self.lin = pyg.Linear(heads * in_channels, out_channels, bias, "glorot", "zeros")
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.xavier_uniform_(self.att)
        self.lin.reset_parameters()

    def forward(self, x: Tensor, edge_index: Any, seed: Seed = None) -> Tensor:
        check_features(x)
        check_shape(x, "x", (x.shape[0], self.in_channels))
        given = read_given(edge_index, x, None, None, "source_to_target", 0, weighted=False)
        edges = given.edges.then(_LOOPS) if self.add_self_loops else given.edges
        if given.shard is not None:
            seed = seed_for(given.shard, seed, self._rate, self.training)
        mask = self._draw_mask(seed, edges.sources, x.device)
        route, score = (
            Route(Call(edges, mask, self.backend), None, True, given.shard),
            x @ self.att.t(),
        )
        if mask.seed is not None or self.in_channels <= self.out_channels:
            inputs = x[:, None].expand(-1, self.heads, -1)
            return self.lin(_attend(route, inputs, score, score, self.negative_slope).flatten(1))
        # Without a mask the linear map can come first, and the messages are narrower.
        weight = self.lin.weight.view(self.out_channels, self.heads, self.in_channels)
        mapped = torch.einsum("nf,chf->nhc", x, weight)
        out = _attend(route, mapped, score, score, self.negative_slope).sum(dim=1)
        return out if self.lin.bias is None else out + self.lin.bias
