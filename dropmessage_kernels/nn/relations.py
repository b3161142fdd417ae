"""R-GCN with several relations in one hop.

A target gets one row for each relation of a group, side by side. So the group needs one sort, one
kernel and one matrix product, where PyG's layer takes those for each relation.
"""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
import torch_geometric
import torch_geometric.nn as pyg
from torch import Tensor

from ..backends.interface import REAL, Call
from ..graph import Graph
from ..graph.cache import plan_for
from ..graph.edges import Edges, RawEdges
from ..graph.inputs import INDEX_DTYPES, is_edge_index, is_sparse
from ..graph.plan import Plan
from ..graph.streams import outside_inference
from ..lazy.lowering import extremum
from ..mask import Seed
from ..ops.tiles import tile_bytes
from ..torch_internals import count_writes, is_traced
from .dropping import Dropping
from .entry import other_forward
from .hop import Hop, send
from .layer_graph import both_sides
from .shortcut import OTHER, shortcut


def _is_matrix(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and x.dim() == 2 and x.dtype in REAL


def _are_below(index: Tensor, limit: int) -> bool:
    """Whether all are in [0, limit), so that no two rows of a group can coincide."""
    least, most = torch.stack(index.aminmax()).tolist() if len(index) else (-1, -1)
    return least >= 0 and most < limit


class _Layout(NamedTuple):
    sources: int
    targets: int
    relations: int
    together: int  # relations in one group


class _Kept(NamedTuple):
    """The groups of a Graph's last edge types."""

    state: Hashable  # of the caller's tensor
    given: "weakref.ref[Tensor]"
    edge_type: Tensor  # a private copy
    plans: list[Plan]


_kept: "weakref.WeakKeyDictionary[Edges, dict[_Layout, _Kept]]" = weakref.WeakKeyDictionary()


def _group(edges: RawEdges, edge_type: Tensor, first: int, layout: _Layout, backend: str) -> Plan:
    """The edges of some relations, each with the id that it has among all."""
    edge_index, _, edge_id, source_id = edges
    count = min(layout.together, layout.relations - first)
    if count < layout.relations or is_traced():
        chosen = ((edge_type >= first) & (edge_type < first + count)).nonzero()[:, 0]
        edge_index, edge_type = edge_index[:, chosen], edge_type[chosen] - first
        edge_id = chosen if edge_id is None else edge_id[chosen]
    if count > 1:
        source, target = edge_index
        edge_index = torch.stack([source, edge_type.add(target, alpha=count)])
    group = RawEdges(edge_index, None, edge_id, source_id)
    return plan_for(group, layout.sources, layout.targets * count, backend)


def _groups(
    edges: RawEdges, edge_type: Tensor, layout: _Layout, backend: str
) -> Iterable[Plan] | None:
    """None for indices out of range. A traced group is one relation, and needs no such check."""
    firsts = range(0, layout.relations, layout.together)
    if is_traced():
        return [_group(edges, edge_type, first, layout, backend) for first in firsts]
    if _are_below(edge_type, layout.relations) and _are_below(edges.edge_index[1], layout.targets):
        return (_group(edges, edge_type, first, layout, backend) for first in firsts)
    return None


def _kept_groups(
    graph: Graph, edges: RawEdges, edge_type: Tensor, layout: _Layout, backend: str
) -> tuple[list[Plan] | None, Tensor | None]:
    """A GPU is not waited for while autograd has seen no write to the types. Then this also gives
    a number to add to the result: NaN if they have changed all the same, and else 0."""
    by_layout = _kept.setdefault(graph._plan.edges, {})
    kept, state = by_layout.get(layout), (edge_type.data_ptr(), count_writes(edge_type))
    if kept is not None:
        is_same = (kept.edge_type == edge_type).all()
        is_known = kept.given() is edge_type and kept.state == state
        if is_known and not (edge_type.is_cpu or edge_type.is_inference()):
            return kept.plans, torch.where(is_same, 0.0, torch.nan)
    if kept is not None and is_same:
        plans = kept.plans
    elif (groups := _groups(edges, edge_type, layout, backend)) is not None:
        plans = list(groups)
    else:
        return None, None
    own = outside_inference(edge_type.clone)
    by_layout[layout] = _Kept(state, weakref.ref(edge_type), own, plans)
    return plans, None


class RGCNConv(Dropping, pyg.RGCNConv):
    """PyG's `RGCNConv`, with the keywords `message_dropout`, `drop_mode` and `backend`.

    From `x` of `[nodes, in_channels]` and `edge_type` of `[E]` to `[nodes, out_channels]`.

    Example:
        >>> conv = RGCNConv(16, 4, num_relations=2, message_dropout=0.2)
        >>> conv(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]]), torch.tensor([1, 0])).shape
        torch.Size([3, 4])
    """

    _weight_name = "edge_type_ptr"  # no weight, but `message` wants it, as None

    def _edges(self, x: Any, graph: Any, edge_type: Any) -> RawEdges | None:
        """None leaves the call to PyG: node indices for features, pyg-lib's kernel, bad input."""
        sides: Any = both_sides(x) or (None, None)
        sources, targets = sides
        segments = torch_geometric.typing.WITH_SEGMM and self.num_bases is self.num_blocks is None
        segments = segments and torch_geometric.backend.use_segment_matmul is not False
        if segments or self.flow != "source_to_target":
            return None
        graph = graph.as_tensor() if is_edge_index(graph) else graph
        if type(graph) is Graph:
            own = graph._plan.edges
            edges = RawEdges(graph.edge_index, None, own.edge_id, own.source_id)
        elif isinstance(graph, Tensor) and not is_sparse(graph) and graph.shape[:-1] == (2,):
            edges = RawEdges(graph, None, None, None)
        else:
            return None
        fits = _is_matrix(sources) and _is_matrix(targets) and isinstance(edge_type, Tensor)
        fits = fits and sources.device == edges.edge_index.device == edge_type.device
        fits = fits and edge_type.dtype in INDEX_DTYPES
        return edges if fits and edge_type.shape == edges.edge_index.shape[1:] else None

    def forward(
        self, x: Any, edge_index: Any, edge_type: Tensor | None = None, seed: Seed = None
    ) -> Tensor:
        edges = self._edges(x, edge_index, edge_type)
        if edges is None or edge_type is None or (reduce := shortcut(self, x, edge_index)) == OTHER:
            return other_forward(self, seed, x, edge_index, edge_type)
        (sources, targets), relations, weight = both_sides(x), self.num_relations, self.weight
        # A group's rows fit into a tile. A `propagate` that is watched gets one relation at a time,
        # and so does a tracer, whose code must serve every size.
        nodes, most = targets.shape[0], 1
        if reduce is not None and not is_traced():
            group_bytes = nodes * sources.shape[1] * sources.itemsize
            most = min(tile_bytes(sources.device) // max(group_bytes, 1) or 1, relations)
        layout = _Layout(sources.shape[0], nodes, relations, most)
        plans: Iterable[Plan] | None
        if type(edge_index) is Graph and not is_traced():
            plans, alarm = _kept_groups(edge_index, edges, edge_type, layout, self.backend)
        else:
            plans, alarm = _groups(edges, edge_type, layout, self.backend), None
        if plans is None:
            return other_forward(self, seed, x, edge_index, edge_type)

        if self.num_bases is not None:
            weight = (self.comp @ weight.flatten(1)).view(relations, *weight.shape[1:])
        mask = self._draw_mask(seed, sources.shape[0], sources.device)
        out = targets.new_zeros(nodes, self.out_channels, dtype=torch.get_default_dtype())
        out = out if alarm is None else out.add_(alarm)
        for first, plan in zip(range(0, relations, most), plans, strict=True):
            maps = weight if most == relations else weight[first : first + most]
            how = reduce and extremum(reduce, mask)
            hop = Hop(self, Call(plan, mask, self.backend), how)
            sources = sources if first else hop.safe_to_send(sources)
            sent = send(hop, sources)
            if self.num_blocks is None:
                out = out + sent.reshape(nodes, -1) @ maps.flatten(0, 1)
            else:
                sent = sent.reshape(nodes, *maps.shape[:-1])
                out = out + torch.einsum("nrbi,rbio->nbo", sent, maps).flatten(1)
        out = out if self.root is None else out + targets @ self.root
        return out if self.bias is None else out + self.bias
