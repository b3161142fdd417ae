"""Attention layers."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import coalesce, scatter, to_torch_sparse_tensor

from ..graph.form import Form, Loops
from ..graph.inputs import check_shape, is_edge_index, is_sparse, read_adjacency
from ..graph.plan import Plan
from ..lazy.ends import ANONYMOUS
from ..mask import KEEP_ALL, Seed
from ..ops.arguments import check_features
from ..torch_internals import exporter, is_eager
from .aggregation import is_plain
from .context import KnownEdges, setting
from .dropping import Dropping
from .entry import other_forward
from .hop import Attended, Hop, by_row, send
from .layer_graph import EdgeList, list_edges, read_layer_graph
from .pyg_versions import gat_takes_false_for_true
from .settings import needs_revert
from .shortcut import OTHER, check_linear, hop_along, minding_ties, promoted, shortcut

_MOST_BLOCKS = 16  # beyond that, multiplying the zeros costs more than it saves


def _looped(plan: Plan, add_self_loops: bool) -> Plan:
    return plan.in_form(Form(plan.form.flipped, False, Loops.SET)) if add_self_loops else plan


def attention_hop(layer: Any, x: Tensor, edge_index: Any, seed: Seed) -> Hop:
    """Along the edges of a square graph, without their weights."""
    graph = read_layer_graph(
        edge_index, (x, x), None, None, False, 0, layer.backend, weighted=False
    )
    plan = _looped(graph.plan, layer.add_self_loops)
    check_shape(x, "x", (plan.targets, *x.shape[1:]))
    return hop_along(layer, graph, plan, None, "sum", seed, x.device)


def _project(x: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    """`(x * vector).sum(-1)` for each `[1, H, C]` vector.

    One product with a block-diagonal matrix reads `x` once and needs no temporary of its size.
    Autocast would round that product, which it does not do to PyG's scores.
    """
    heads = x.shape[1]
    if heads > _MOST_BLOCKS or torch.is_autocast_enabled(x.device.type):
        return tuple([(x * vector).sum(dim=-1) for vector in vectors])
    blocks = (
        torch.cat(vectors).unsqueeze(1)
        * torch.eye(heads, dtype=x.dtype, device=x.device)[..., None]
    )
    return F.linear(x.flatten(1), blocks.flatten(2).flatten(0, 1)).split(heads, dim=1)


class GATConv(Dropping, pyg.GATConv):
    """PyG's `GATConv`, with the keywords `message_dropout`, `drop_mode` and `backend`.

    From `x` of `[nodes, in_channels]` to `[nodes, heads * out_channels]`.

    Scores, softmax, mask and sum take one pass. With attention dropout, edge features or
    `return_attention_weights`, PyG computes the `[E, H]` weights and the rest stays fused.

    Args:
        aggregate_first: Each head sends and masks the input features, and applies its linear map
            afterwards. The parameters, and the result without dropping, stay the same.

    Example:
        >>> conv = GATConv(16, 4, heads=2, message_dropout=0.2)
        >>> conv(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 8])
    """

    _weight_name = "alpha"

    def __init__(self, *args: Any, aggregate_first: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if aggregate_first:
            check_linear(self)
        self.aggregate_first = aggregate_first

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: Any = None,
        return_attention_weights: bool | None = None,
        seed: Seed = None,
    ) -> Any:
        differs = return_attention_weights is False and gat_takes_false_for_true()
        if (reduce := shortcut(self, x, edge_index)) == OTHER or differs:
            arguments = (x, edge_index, edge_attr, size, return_attention_weights)
            return other_forward(self, seed, *arguments)
        inputs, own = (x, x) if isinstance(x, Tensor) else x
        if inputs.dim() != 2:
            raise ValueError(f"GATConv takes x of shape [N, F], got {list(inputs.shape)}")
        if own is None and size is None and self.add_self_loops and is_edge_index(edge_index):
            size = (len(inputs), max(len(inputs), edge_index.num_cols or 0))  # loops add targets
        flipped = self.flow != "source_to_target"
        graph = read_layer_graph(
            edge_index, (inputs, own), None, size, flipped, 0, self.backend, weighted=False
        )
        plan, reduce = (
            _looped(graph.plan, self.add_self_loops),
            minding_ties(self, reduce, graph, True),
        )
        hop = hop_along(self, graph, plan, None, reduce, seed, inputs.device)
        if self.lin_edge is None:
            edge_attr = None
        elif graph.kind == "torch_sparse" and self.add_self_loops:
            raise NotImplementedError(
                "like PyG's, GATConv cannot add self-loops to a SparseTensor with edge features"
            )
        elif edge_attr is None and is_sparse(edge_index):
            values = read_adjacency(edge_index, None).values  # PyG takes rows as edge features
            edge_attr = values if values is not None and values.dim() > 1 else None

        sent, received, score_src, score_dst = self._score(inputs, own, plan.targets)
        late = self.aggregate_first and hop.call.mask.seed is not None
        if late:
            sent = inputs.to(sent.dtype)[:, None].expand(-1, self.heads, -1)
        listed = alpha = None
        needs_weights = return_attention_weights or (self.training and self.dropout > 0)
        if hop.reduce == "sum" and edge_attr is None and not needs_weights:
            out = send(hop, Attended(promoted(sent, score_src.dtype), score_src, score_dst))
        else:
            # Leaving out the replaced self-loops is a read, and a shape that no tracer knows.
            compact = return_attention_weights or hop.reduce is None or (sent.is_cpu and is_eager())
            listed = list_edges(plan, bool(compact))
            alpha = self._weigh_edges(hop, listed, score_src, score_dst, edge_attr)
            weight = alpha
            if listed.position is not None:
                weight = alpha.new_zeros(plan.positions, self.heads)
                weight = weight.index_copy(0, listed.position, alpha)
            out = send(hop.weighted(weight), (promoted(sent, alpha.dtype), received))

        out = self._combine(out, own, late)
        if not return_attention_weights:
            return out
        assert listed is not None
        return out, _as_given(graph.kind, edge_index, plan, listed.edge_index, alpha)

    def _score(self, inputs: Tensor, own: Tensor | None, targets: int) -> tuple[Any, ...]:
        """Both ends' features `[N, H, C]`, and their scores `[N, H]`."""
        lin, shape = self.lin, (-1, self.heads, self.out_channels)
        att_src, att_dst = self.att_src, self.att_dst
        sent = promoted((lin or self.lin_src)(inputs).view(shape), att_src.dtype)
        if own is inputs and lin is not None:
            return sent, sent, *_project(sent, att_src, att_dst)
        if own is None:
            return sent, None, *_project(sent, att_src), sent.new_zeros(targets, self.heads)
        received = promoted((lin or self.lin_dst)(own).view(shape), att_dst.dtype)
        return sent, received, *_project(sent, att_src), *_project(received, att_dst)

    def _weigh_edges(
        self, hop: Hop, listed: EdgeList, src: Tensor, dst: Tensor, edge_attr: Tensor | None
    ) -> Tensor:
        """PyG's `[E, H]` attention weights of the listed edges."""
        plan, src = hop.call.plan, hop.sources(src)
        if edge_attr is not None and plan.form.loops:
            edge_attr = _with_loop_features(plan, edge_attr, self.fill_value)
            edge_attr = edge_attr if listed.position is None else edge_attr[listed.position]
        if hop.reduce is None:
            scores = by_row(self, (src, dst))
            with setting("known", (KnownEdges(listed.edge_index, ANONYMOUS, KEEP_ALL),)):
                return self.edge_updater(listed.edge_index, alpha=scores, edge_attr=edge_attr)
        source, target = listed.edge_index.flip(0) if plan.form.flipped else listed.edge_index
        group = target
        if plan.form.loops and listed.position is None:  # replaced loops get a softmax of their own
            old = torch.arange(plan.positions, device=dst.device) < plan.edges.edge_index.shape[1]
            group = target.masked_fill(old & (source == target), plan.targets)
        ends = src.index_select(0, source), dst.index_select(0, target)
        lin = self.lin_edge
        if edge_attr is not None and is_plain(lin) and lin.bias is None:
            # One matrix from an edge's features to its scores, so that nothing wider is built.
            folded = (
                lin.weight.unflatten(0, (self.heads, -1)) * self.att_edge.permute(1, 2, 0)
            ).sum(1)
            with torch.autocast(dst.device.type, enabled=False):
                scores = F.linear(
                    edge_attr.reshape(source.shape[0], lin.in_channels).to(folded.dtype), folded
                )
            ends, edge_attr = (ends[0] + ends[1], scores), None
        return self.edge_update(*ends, edge_attr, group, None, plan.targets + 1)

    def _combine(self, heads: Tensor, own: Tensor | None, late: bool) -> Tensor:
        lin = self.lin or self.lin_src
        if late and is_plain(lin):
            weight = lin.weight.view(self.heads, self.out_channels, -1)
            heads = promoted(torch.einsum("nhf,hcf->nhc", heads, weight), heads.dtype)
        elif late:  # each head takes its part of the whole map
            mapped = lin(heads).unflatten(2, (self.heads, -1))
            heads = promoted(mapped.diagonal(0, 1, 2).transpose(1, 2), heads.dtype)
        out = heads.flatten(1) if self.concat else heads.mean(dim=1)
        res, bias = self.res, self.bias
        if res is not None and own is not None:
            out = out + res(own)
        elif bias is None and self.concat and out.requires_grad:
            return out.clone()  # backward needs the kernel's output, and the caller may change ours
        return out if bias is None else out + bias


def _with_loop_features(plan: Plan, edge_attr: Tensor, fill: Any) -> Tensor:
    """Appends the new self-loops' features: a value, or a reduction of each node's other edges."""
    first, second = plan.edges.edge_index.long()
    loops = plan.positions - first.shape[0]
    if isinstance(fill, str):
        node = second.masked_fill((first == second) | (second >= loops), loops)
        new = scatter(edge_attr, node, 0, loops + 1, fill)[:loops]
    else:
        new = torch.as_tensor(1.0 if fill is None else fill, dtype=edge_attr.dtype)
        new = new.to(edge_attr.device).expand(loops, *edge_attr.shape[1:])
    return torch.cat([edge_attr, new])


def _as_given(kind: str, graph: Any, plan: Plan, edge_index: Tensor, alpha: Any) -> Any:
    """The attention weights, in the form that PyG returns for that kind of graph."""
    if kind == "edges":
        return edge_index, alpha
    (source, target), shape = edge_index, (plan.targets, plan.sources)
    if kind == "torch_sparse":
        return SparseTensor(row=target, col=source, value=alpha, sparse_sizes=shape)
    indices, alpha = coalesce(torch.stack([target, source]), alpha, max(shape))
    return to_torch_sparse_tensor(indices, alpha, shape, True, graph.layout), alpha


class InputGATConv(Dropping, torch.nn.Module):
    """GAT as the DropMessage paper's code has it, with other parameters than PyG's.

    One attention vector for each head scores the untransformed input at both ends of an edge. The
    heads aggregate that input, are concatenated, and then go through one linear map. Also takes
    `message_dropout`, `drop_mode` and `backend`.

    From `x` of `[nodes, in_channels]` to `[nodes, out_channels]`.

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
        if (name := exporter()) is not None:
            raise needs_revert(self, name)
        check_features(x)
        check_shape(x, "x", (x.shape[0], self.in_channels))
        hop, score = attention_hop(self, x, edge_index, seed), x @ self.att.t()
        if (
            hop.call.mask.seed is not None
            or self.in_channels <= self.out_channels
            or not is_plain(self.lin)
        ):
            inputs = x[:, None].expand(-1, self.heads, -1)
            return self.lin(send(hop, Attended(inputs, score, score)).flatten(1))
        # Without a mask the linear map can come first, and the messages are narrower.
        weight = self.lin.weight.unflatten(1, (self.heads, -1)).transpose(0, 1).flatten(0, 1)
        mapped = F.linear(x, weight).unflatten(1, (self.heads, -1))
        out = send(hop, Attended(mapped, score, score)).sum(dim=1)
        return out if self.lin.bias is None else out + self.lin.bias
