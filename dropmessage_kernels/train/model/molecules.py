"""A `Network` between the atoms' embeddings and each molecule's mean."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import Linear, MessagePassing

from ... import Graph, drop_message, drop_scatter, nn
from ...mask import Rate
from ..config import Config
from .network import Network
from .whole import Whole

ATOM_CATEGORIES = 119  # the most that a feature of OGB's atoms has
BOND_CATEGORIES, BOND_FEATURES = 6, 3  # likewise, and how many features a bond has


def _linear(inputs: int, outputs: int) -> Linear:
    return Linear(inputs, outputs, weight_initializer="glorot", bias_initializer="zeros")


class WithBonds(Whole):
    """`bonds` is the graph with self-loops, which are of no kind, GCN's weights, and the kinds."""

    def __init__(self, network: Network, x: Tensor, graph: Graph, kinds: Tensor) -> None:
        super().__init__(network, x, graph)
        self.kinds = F.one_hot(kinds.long(), BOND_CATEGORIES).flatten(1).to(x.dtype)
        self.bonds: Any = None

    def begin_layer(self) -> None:
        if self.bonds is not None and not self.drops_edges:
            return
        keep = self.kept_edges(self.graph) if self.drops_edges else slice(None)
        kinds, atoms = self.kinds[keep], self.graph.size[0]
        loops = torch.arange(atoms, device=kinds.device).expand(2, -1)
        source, target = edge_index = torch.cat([self.graph.edge_index[:, keep], loops], dim=1)
        scale = target.bincount().to(kinds.dtype).rsqrt()
        weight = (scale[source] * scale[target])[:, None]
        self.bonds = Graph(edge_index, atoms), weight, F.pad(kinds, (0, 0, 0, atoms))


class _BondConv(MessagePassing):
    """GCN on the messages `relu(x_j + bond)`, which `convert` fuses."""

    def __init__(self, inputs: int, outputs: int, aggregate_first: bool) -> None:
        super().__init__(aggr="sum")
        self.lin, self.maps_last = _linear(inputs, outputs), aggregate_first
        self.bond = _linear(BOND_FEATURES * BOND_CATEGORIES, inputs if aggregate_first else outputs)

    def __call__(self, walk: WithBonds, x: Tensor, first: None) -> Tensor:
        return super().__call__(x, *walk.bonds)

    def forward(self, x: Tensor, graph: Graph, weight: Tensor, kinds: Tensor) -> Tensor:
        x = x if self.maps_last else self.lin(x)
        out = self.propagate(graph, x=x, weight=weight, kinds=kinds)
        return self.lin(out) if self.maps_last else out

    def message(self, x_j: Tensor, weight: Tensor, kinds: Tensor) -> Tensor:
        return weight * (x_j + self.bond(kinds).to(x_j.dtype)).relu()


class _BondNetwork(Network):
    def _layers(self, inputs: int, outputs: int) -> list[Any]:
        c, rate, self.sender = (
            self.config,
            self.sender.message_dropout,
            None,
        )  # they send themselves
        layers = [_BondConv(*size, c.aggregate_first) for size in self._sizes(inputs, outputs)]
        return [nn.convert(layer, rate, backend=c.backend, verbose=False) for layer in layers]


class MoleculeNetwork(torch.nn.Module):
    def __init__(self, inputs: int, outputs: int, config: Config, p: Rate = 0.0) -> None:
        super().__init__()
        self.atoms = torch.nn.Parameter(torch.empty(inputs * ATOM_CATEGORIES, config.hidden))
        torch.nn.init.normal_(self.atoms, std=inputs**-0.5)
        network = _BondNetwork if config.bond_features else Network
        self.network = network(config.hidden, config.hidden, config, p)
        self.head, self.config = _linear(config.hidden, outputs), config

    def forward(
        self, x: Tensor, edge_index: Tensor, molecule: Tensor, bonds: Tensor | None = None
    ) -> Tensor:
        """`bonds` has each edge's categories, for a model with bond features."""
        if self.config.bond_features != (bonds is not None):
            raise ValueError("pass bonds to a model with bond features, and to no other")
        (atoms, features), backend = x.shape, self.config.backend
        category = x + ATOM_CATEGORIES * torch.arange(features, device=x.device)
        ptr = features * torch.arange(atoms + 1, device=x.device)
        bags = Graph.from_csr(ptr, category.flatten(), (len(self.atoms), atoms))
        x, graph = drop_message(self.atoms, bags, p=0.0, backend=backend), Graph(edge_index, atoms)
        walk = graph if bonds is None else WithBonds(self.network, x, graph, bonds)
        x = drop_scatter(self.network(x, walk), molecule, p=0.0, reduce="mean", backend=backend)
        return self.head(x)
