"""The five backbones, each with any of the five ways of dropping."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import Linear, MessagePassing

from .. import nn
from ..backends import select
from ..backends.interface import Nonzeros
from ..backends.native import Cpu
from ..distributed import Shard
from ..graph import Graph
from ..mask import Rate
from ..nn.gcn import normalised_hop, teleport
from ..nn.hop import send
from ..ops import drop_message, drop_rows, drop_scatter
from ..ops.attention import attention_weights
from . import sparse
from .ranks import BatchNorm
from .settings import Settings
from .sparse import SparseFeatures

ATOM_CATEGORIES = 119  # the most that a feature of OGB's atoms has
BOND_CATEGORIES, BOND_FEATURES = 6, 3  # likewise, and how many features a bond has


def _masks_input(layer: Any, aggregate_first: bool) -> bool:
    return aggregate_first and layer.training and layer.message_dropout != 0


def _project(x: Tensor | SparseFeatures, weight: Tensor, backend: str) -> Tensor:
    return x.times(weight, backend) if isinstance(x, SparseFeatures) else F.linear(x, weight)


def _dense(x: Tensor | SparseFeatures) -> Tensor:
    return x.dense if isinstance(x, SparseFeatures) else x


def _rows_to_send(x: Tensor | SparseFeatures, backend: str) -> Nonzeros | None:
    """The non-zeros, if the back end has a kernel for their messages."""
    if isinstance(x, Tensor) or not isinstance(select(backend, x.dense.device), Cpu):
        return None
    return x.by_row


class _GCN(nn.GCNConv):
    def forward(self, x: Any, graph: Any, weight: Tensor | None = None, seed: Any = None) -> Tensor:
        masks, rows = _masks_input(self, self.aggregate_first), _rows_to_send(x, self.backend)
        if isinstance(x, Tensor) or (masks and rows is None):
            return super().forward(_dense(x), graph, weight, seed)
        if masks and rows is not None:
            hop, _ = normalised_hop(self, x.dense, graph, weight, seed)
            sums = sparse.send(hop.call, rows, hop.weight)
            return sparse.times(sums, self.lin.weight, self.backend) + self.bias
        x = _project(x, self.lin.weight, self.backend)
        return send(normalised_hop(self, x, graph, weight, seed)[0], x) + self.bias


class _InputGAT(nn.InputGATConv):
    def forward(self, x: Any, graph: Any, seed: Any = None) -> Tensor:
        masks, rows = _masks_input(self, True), _rows_to_send(x, self.backend)
        if isinstance(x, Tensor) or (masks and rows is None):
            return super().forward(_dense(x), graph, seed)
        hop, score = self._hop(x.dense, graph, seed), x.times(self.att, self.backend)
        if masks and rows is not None:
            weight = attention_weights(hop.call, score, score, self.negative_slope)
            sums = sparse.send(hop.call, rows, weight)
            return sparse.times(sums, self.lin.weight, self.backend) + self.lin.bias
        return self._attend_to_mapped(hop, x.times(self._map_of_each_head(), self.backend), score)


class _Propagated(torch.nn.Module):
    """K hops of APPNP and a linear map. The paper's code runs the hops on the layer's input."""

    def __init__(self, inputs: int, outputs: int, settings: Settings, **drop: Any) -> None:
        super().__init__()
        self.hops, self.lin = (
            nn.APPNP(settings.hops, settings.alpha, **drop),
            _linear(inputs, outputs),
        )
        self.aggregate_first = settings.aggregate_first

    def forward(self, x: Tensor | SparseFeatures, graph: Any) -> Tensor:
        hops = self.hops
        if not _masks_input(hops, self.aggregate_first):
            return hops(_project(x, self.lin.weight, hops.backend), graph) + self.lin.bias
        if (start := _rows_to_send(x, hops.backend)) is None:
            return self.lin(hops(_dense(x), graph))

        # Each hop fills in more of the matrix.
        hop, _ = normalised_hop(hops, _dense(x), graph, None, None)
        sums, done = start, 0
        while done < hops.K and sparse.density(sums) <= sparse.MAX_SENT_DENSITY:
            call = hop.at_step(done).call
            sums = sparse.send(call, sums, hop.weight, 1 - hops.alpha, start, hops.alpha)
            done += 1
        if done == hops.K:
            return sparse.times(sums, self.lin.weight, hops.backend) + self.lin.bias
        dense = sparse.to_dense(sums).to(_dense(x).dtype)
        for step in range(done, hops.K):
            dense = teleport(hop.at_step(step), dense, _dense(x), hops.alpha)
        return self.lin(dense)


class _BondConv(MessagePassing):
    """GCN on the messages `relu(x_j + bond)`, which `convert` fuses."""

    def __init__(self, inputs: int, outputs: int, aggregate_first: bool) -> None:
        super().__init__(aggr="sum")
        self.lin, self.maps_last = _linear(inputs, outputs), aggregate_first
        self.bond = _linear(BOND_FEATURES * BOND_CATEGORIES, inputs if aggregate_first else outputs)

    def forward(self, x: Tensor, graph: Graph, weight: Tensor, kinds: Tensor) -> Tensor:
        x = x if self.maps_last else self.lin(x)
        out = self.propagate(graph, x=x, weight=weight, kinds=kinds)
        return self.lin(out) if self.maps_last else out

    def message(self, x_j: Tensor, weight: Tensor, kinds: Tensor) -> Tensor:
        return weight * (x_j + self.bond(kinds).to(x_j.dtype)).relu()


def _linear(inputs: int, outputs: int) -> Linear:
    return Linear(inputs, outputs, weight_initializer="glorot", bias_initializer="zeros")


def _layers(inputs: int, outputs: int, s: Settings, **drop: Any) -> list[torch.nn.Module]:
    sizes = list(itertools.pairwise([inputs, *[s.hidden] * (s.layers - 1), outputs]))
    heads = [s.heads] * (s.layers - 1) + [1]
    match s.model:
        case "gcn" if s.bond_features:
            return [
                nn.convert(_BondConv(*size, s.aggregate_first), verbose=False, **drop)
                for size in sizes
            ]
        case "gcn":
            return [_GCN(*size, aggregate_first=s.aggregate_first, **drop) for size in sizes]
        case "gat" if s.aggregate_first:
            return [_InputGAT(*size, h, **drop) for size, h in zip(sizes, heads, strict=True)]
        case "gat":
            return [
                nn.GATConv(i, o // h, h, **drop) for (i, o), h in zip(sizes, heads, strict=True)
            ]
        case "appnp":
            return [_Propagated(*size, s, **drop) for size in sizes]
        case "dagnn":
            return [*(_linear(*size) for size in sizes), nn.DAGNN(outputs, s.hops, **drop)]
    deep = [nn.GCN2Conv(s.hidden, s.alpha, s.theta, i + 1, **drop) for i in range(s.layers)]
    return [_linear(inputs, s.hidden), *deep, _linear(s.hidden, outputs)]


class Network(torch.nn.Module):
    """From node features to node outputs, on a `Graph` or a `Shard`.

    The baselines act on each layer's input. Dropout and DropNode rescale; DropEdge removes edges
    before they are normalised, and does not.
    """

    activation, drop_linear_inputs = "relu", False  # for a pickle that lacks them

    def __init__(self, inputs: int, outputs: int, settings: Settings, p: Rate = 0.0) -> None:
        super().__init__()
        self.drop, self.p, self.backend = settings.drop, p, settings.backend
        self.activation, self.drop_linear_inputs = settings.activation, settings.drop_linear_inputs
        rate = p if settings.drop == "message" else 0.0
        layers = _layers(inputs, outputs, settings, message_dropout=rate, backend=settings.backend)
        self.layers = torch.nn.ModuleList(layers)
        hidden = len(layers) - 1 - (settings.model == "dagnn")
        norm = BatchNorm if settings.batch_norm else torch.nn.Identity
        self.norms = torch.nn.ModuleList(norm(settings.hidden) for _ in range(hidden))

    @property
    def embedding(self) -> torch.nn.Module | None:
        """With one, the input is each node's row number in it."""
        return getattr(self, "embedded", None)

    def activate(self, number: int, x: Tensor) -> Tensor:
        return getattr(F, self.activation)(self.norms[number](x))

    def drop_features(self, x: Any, shard: Shard | None = None, layer: Any = None) -> Any:
        """Dropout and DropNode. In a layer without edges, DropMessage is Dropout."""
        as_dropout = self.drop == "message" and self.drop_linear_inputs and type(layer) is Linear
        if not self.training or not (as_dropout or self.drop in ("dropout", "node")):
            return x
        if isinstance(x, SparseFeatures):
            return x.dropped(self.p, self.drop == "node", self.backend)  # type: ignore[arg-type]
        shared: dict[str, Any] = {"backend": self.backend}
        if shard is not None:
            shared |= {"seed": shard.shared_seed(), "edge_id": shard.sources[: len(x)]}
        mode = "edge" if self.drop == "node" else "message"  # whole rows, or single elements
        return drop_rows(x, self.p, mode=mode, **shared)

    def _drop_edges(self, graph: Graph | Shard) -> Graph | Shard:
        if not self.training or self.drop != "edge":
            return graph
        shared: dict[str, Any] = {"backend": self.backend}
        edges = graph.graph if isinstance(graph, Shard) else graph
        if isinstance(graph, Shard):
            shared |= {"seed": graph.shared_seed(), "edge_id": graph.edges.to(edges.device)}
        keep = drop_rows(torch.ones(edges.num_edges, device=edges.device), self.p, **shared) > 0
        if isinstance(graph, Shard):
            return graph.select_edges(keep)
        weight = None if (weights := graph.edge_weight) is None else weights[keep]
        return Graph(graph.edge_index[:, keep], graph.size, edge_weight=weight)

    def forward(self, x: Any, graph: Any, edge_weight: Tensor | None = None) -> Tensor:
        layer: Any
        x = x if self.embedding is None else self.embedding(x)
        first, weight = x, () if edge_weight is None else (edge_weight,)
        for number, layer in enumerate(self.layers):
            x = self.drop_features(x, graph if isinstance(graph, Shard) else None, layer)
            kept = graph if isinstance(layer, Linear) else self._drop_edges(graph)
            if isinstance(layer, nn.GCN2Conv):
                x = layer(x, first, kept, *weight)
            elif isinstance(layer, Linear):
                x = _project(x, layer.weight, self.backend) + layer.bias
            else:
                x = layer(x, kept, *weight)
            if number < len(self.norms):
                x = self.activate(number, x)
            first = x if number == 0 else first
        return x


def parameter_groups(model: torch.nn.Module, settings: Settings) -> list[dict[str, Any]]:
    """For the optimiser. GCNII's convolutions may decay at a rate of their own."""
    if settings.conv_weight_decay is None:
        return [{"params": list(model.parameters())}]
    convolutions = [layer for layer in model.modules() if isinstance(layer, nn.GCN2Conv)]
    own = dict.fromkeys(weight for layer in convolutions for weight in layer.parameters())
    return [
        {"params": [weight for weight in model.parameters() if weight not in own]},
        {"params": list(own), "weight_decay": settings.conv_weight_decay},
    ]


class _BondNetwork(Network):
    def forward(self, x: Tensor, edge_index: Tensor, bonds: Tensor) -> Tensor:  # type: ignore[override]
        kinds = F.one_hot(bonds.long(), BOND_CATEGORIES).flatten(1).to(x.dtype)
        drops_edges, edges = self.training and self.drop == "edge", None
        for number, layer in enumerate(self.layers):
            x = self.drop_features(x)
            if drops_edges:
                keep = drop_rows(x.new_ones(len(kinds)), self.p, backend=self.backend) > 0
                edges = _with_loops(edge_index[:, keep], kinds[keep], len(x))
            edges = edges or _with_loops(edge_index, kinds, len(x))
            x = layer(x, *edges)
            x = self.activate(number, x) if number < len(self.norms) else x
        return x


def _with_loops(edge_index: Tensor, kinds: Tensor, atoms: int) -> tuple[Graph, Tensor, Tensor]:
    """The graph, GCN's weights and each edge's kinds. A self-loop is of no kind."""
    loops = torch.arange(atoms, device=kinds.device).expand(2, -1)
    source, target = edge_index = torch.cat([edge_index, loops], dim=1)
    scale = target.bincount().to(kinds.dtype).rsqrt()
    weight = (scale[source] * scale[target])[:, None]
    return Graph(edge_index, atoms), weight, F.pad(kinds, (0, 0, 0, atoms))


class MoleculeNetwork(torch.nn.Module):
    """Embeds the atoms, runs a `Network`, and predicts from each molecule's mean."""

    def __init__(self, inputs: int, outputs: int, settings: Settings, p: Rate = 0.0) -> None:
        super().__init__()
        self.atoms = torch.nn.Parameter(torch.empty(inputs * ATOM_CATEGORIES, settings.hidden))
        torch.nn.init.normal_(self.atoms, std=inputs**-0.5)
        network = _BondNetwork if settings.bond_features else Network
        self.network = network(settings.hidden, settings.hidden, settings, p)
        self.head, self.backend = _linear(settings.hidden, outputs), settings.backend

    def forward(
        self, x: Tensor, edge_index: Tensor, molecule: Tensor, bonds: Tensor | None = None
    ) -> Tensor:
        """`bonds` has each edge's categories, for a model with bond features."""
        atoms, features = x.shape
        category = x + ATOM_CATEGORIES * torch.arange(features, device=x.device)
        ptr = features * torch.arange(atoms + 1, device=x.device)
        bags = Graph.from_csr(ptr, category.flatten(), (len(self.atoms), atoms))
        embedded = drop_message(self.atoms, bags, p=0.0, backend=self.backend)
        if isinstance(self.network, _BondNetwork) != (bonds is not None):
            raise ValueError("pass bonds to a model with bond features, and to no other")
        edges = (Graph(edge_index, atoms),) if bonds is None else (edge_index, bonds)
        states = self.network(embedded, *edges)
        return self.head(drop_scatter(states, molecule, p=0.0, reduce="mean", backend=self.backend))


def build_model(
    inputs: int, outputs: int, settings: Settings, p: Rate = 0.0, embedded: int = 0
) -> torch.nn.Module:
    """For `embedded` nodes it learns the inputs. One more row, of zeros, is for all other nodes."""
    model = (MoleculeNetwork if settings.task == "graph" else Network)(inputs, outputs, settings, p)
    if embedded:
        model.embedded = torch.nn.Embedding(embedded + 1, inputs, padding_idx=embedded)
    return model.to(
        settings.device, torch.float64 if settings.dtype == "float64" else torch.float32
    )
