"""Changes to an undirected graph: noise (Tables 8 and 12) and augmentations (Table 10)."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch_geometric.utils import add_random_edge, dropout_edge, dropout_node, subgraph

from dropmessage_kernels import Graph
from dropmessage_kernels.train.config import Config
from dropmessage_kernels.train.data.record import NodeData
from dropmessage_kernels.train.tasks import NodeTask

AUGMENTATIONS = ("node-dropping", "edge-perturbation", "subgraph")


def noisy(edge_index: Tensor, nodes: int, added: float, removed: float) -> Tensor:
    new = add_random_edge(edge_index, added, force_undirected=True, num_nodes=nodes)[1]
    return torch.cat([dropout_edge(edge_index, removed, force_undirected=True)[0], new], dim=1)


def _walked(edge_index: Tensor, nodes: int, count: int) -> Tensor:
    """The first `count` nodes that random walks of ten steps visit."""
    source, target = edge_index[:, edge_index[0].argsort()]
    degree = source.bincount(minlength=nodes)
    first, walk = degree.cumsum(0) - degree, [torch.randperm(nodes)]
    for _ in range(10):
        at = walk[-1]
        step = (first[at] + (torch.rand(nodes) * degree[at]).long()).clamp(max=len(target) - 1)
        walk.append(target[step].where(degree[at] > 0, at))
    visits = torch.stack(walk, dim=1).flatten()
    time = torch.arange(len(visits))
    first_visit = time.new_zeros(nodes).scatter_reduce(0, visits, time, "amin", include_self=False)
    return first_visit.argsort()[:count]


class AugmentedTask(NodeTask):
    """Trains each epoch on a fresh view of the graph, and scores on the graph itself."""

    def __init__(
        self, kind: str, ratio: float, data: NodeData, settings: Config, seed: int
    ) -> None:
        super().__init__(data, settings, seed)
        self.kind, self.ratio = kind, ratio

    def _view(self) -> Tensor:
        edge_index, nodes = self.data.edge_index, self.data.nodes
        if self.kind == "node-dropping":
            return dropout_node(edge_index, self.ratio, nodes)[0]
        if self.kind == "edge-perturbation":
            return noisy(edge_index, nodes, self.ratio, self.ratio)
        visited = _walked(edge_index, nodes, round((1 - self.ratio) * nodes))
        return subgraph(visited, edge_index, num_nodes=nodes)[0]

    def losses(self, model: torch.nn.Module) -> Iterator[Tensor]:
        view = Graph(self._view().to(self.graph.device), self.data.nodes)
        yield self.loss_of(model(self.x, view)[self.own.train], self.y[self.own.train])
