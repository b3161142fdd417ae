"""Node features that are mostly zero, such as bags of words."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..graph import Graph
from ..ops import drop_message, drop_rows

MAX_DENSITY = 0.05


class SparseFeatures(NamedTuple):
    """As a graph from columns to nodes, a linear map of them is one gather-reduce."""

    dense: Tensor
    nonzeros: Graph
    node: Tensor  # of each non-zero
    factor: Tensor | None = None  # of each non-zero, after dropping; `dense` does not have it

    def times(self, weight: Tensor, backend: str) -> Tensor:
        """x @ weight.T"""
        return drop_message(weight.t(), self.nonzeros, self.factor, p=0.0, backend=backend)

    def dropped(self, p: float, whole_rows: bool, backend: str) -> "SparseFeatures":
        ones = torch.ones(len(self.dense if whole_rows else self.node), device=self.node.device)
        factor = drop_rows(ones, p, backend=backend)
        return self._replace(factor=factor[self.node] if whole_rows else factor)


def sparse_if_it_pays(x: Tensor) -> Tensor | SparseFeatures:
    if x.count_nonzero() > MAX_DENSITY * x.numel():
        return x
    node, column = x.nonzero().t()
    graph = Graph(torch.stack([column, node]), (x.shape[1], len(x)), edge_weight=x[node, column])
    return SparseFeatures(x, graph, node)
