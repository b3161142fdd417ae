"""R-GCN with several relations in one hop.

A target gets one row for each relation of a group, side by side. So the group needs one sort, one
kernel and one matrix product, where PyG's layer takes those for each relation.
"""

from typing import Any

import torch
import torch_geometric
import torch_geometric.nn as pyg
from torch import Tensor

from ..backends.interface import REAL, Call
from ..graph import Graph
from ..graph.cache import plan_for
from ..graph.edges import RawEdges
from ..graph.inputs import INDEX_DTYPES, is_edge_index, is_sparse
from ..lazy.lowering import extremum
from ..mask import Seed
from ..ops.tiles import tile_bytes
from .dropping import Dropping
from .entry import other_forward
from .hop import Hop, send
from .layer_graph import both_sides
from .shortcut import OTHER, shortcut


def _is_matrix(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and x.dim() == 2 and x.dtype in REAL


def _are_below(index: Any, edges: int, limit: int) -> bool:
    """Whether it has an integer in [0, limit) for each edge, so that no two rows can coincide."""
    if not (isinstance(index, Tensor) and index.dtype in INDEX_DTYPES and index.shape == (edges,)):
        return False
    least, most = torch.stack(index.aminmax()).tolist() if edges else (-1, -1)
    return least >= 0 and most < limit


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
        count = edges.edge_index.shape[1]
        fits = _is_matrix(sources) and _is_matrix(targets)
        fits = fits and sources.device == edges.edge_index.device
        fits = fits and _are_below(edge_type, count, self.num_relations)
        return edges if fits and _are_below(edges.edge_index[1], count, len(targets)) else None

    def _group(self, edges: RawEdges, edge_type: Tensor, first: int, count: int) -> RawEdges:
        """The edges of `count` relations, each with the id that it has among all."""
        edge_index, _, edge_id, source_id = edges
        if count < self.num_relations:
            chosen = ((edge_type >= first) & (edge_type < first + count)).nonzero()[:, 0]
            edge_index, edge_type = edge_index[:, chosen], edge_type[chosen] - first
            edge_id = chosen if edge_id is None else edge_id[chosen]
        if count > 1:
            source, target = edge_index
            edge_index = torch.stack([source, edge_type.add(target, alpha=count)])
        return RawEdges(edge_index, None, edge_id, source_id)

    def forward(
        self, x: Any, edge_index: Any, edge_type: Tensor | None = None, seed: Seed = None
    ) -> Tensor:
        edges = self._edges(x, edge_index, edge_type)
        if edges is None or edge_type is None or (reduce := shortcut(self, x, edge_index)) == OTHER:
            return other_forward(self, seed, x, edge_index, edge_type)
        (sources, targets), relations, weight = both_sides(x), self.num_relations, self.weight
        if self.num_bases is not None:
            weight = (self.comp @ weight.flatten(1)).view(relations, *weight.shape[1:])
        mask = self._draw_mask(seed, len(sources), sources.device)
        # A group's rows fit into a tile. A `propagate` that is watched gets one relation at a time.
        nodes, row_bytes = len(targets), sources.shape[1] * sources.itemsize
        most = 1 if reduce is None else tile_bytes(sources.device) // max(nodes * row_bytes, 1) or 1

        out = targets.new_zeros(nodes, self.out_channels, dtype=torch.get_default_dtype())
        for first in range(0, relations, most):
            maps = weight if most >= relations else weight[first : first + most]
            group = self._group(edges, edge_type, first, len(maps))
            plan = plan_for(group, len(sources), nodes * len(maps), self.backend)
            how = reduce and extremum(reduce, mask)
            sent = send(Hop(self, Call(plan, mask, self.backend), how), sources)
            if self.num_blocks is None:
                out = out + sent.reshape(nodes, -1) @ maps.flatten(0, 1)
            else:
                sent = sent.reshape(nodes, *maps.shape[:-1])
                out = out + torch.einsum("nrbi,rbio->nbo", sent, maps).flatten(1)
        out = out if self.root is None else out + targets @ self.root
        return out if self.bias is None else out + self.bias
