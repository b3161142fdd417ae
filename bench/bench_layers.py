"""Converted layers that drop messages, against stock PyG that drops nothing."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

import dropmessage_kernels as dm

from .bench_op import Load
from .race import Race, Step

WIDTH = 64
SMALL_NODES, SMALL_EDGES, BATCHES, MOLECULES, RELATIONS = 250, 1000, 30, 32, 4
UNIFORM = {"uniform": 1, "larger": 10}  # times the nodes and edges; the larger is followed
LAYERS: dict[str, Callable[[], Any]] = {
    "GATv2Conv": lambda: pyg.GATv2Conv(WIDTH, WIDTH // 4, heads=4),
    "TransformerConv": lambda: pyg.TransformerConv(WIDTH, WIDTH // 4, heads=4),
    "LGConv": pyg.LGConv,
    "LGConv on adj_t": pyg.LGConv,
    "GINEConv": lambda: pyg.GINEConv(torch.nn.Linear(WIDTH, WIDTH)),
}
SMALL_LAYERS: dict[str, Callable[[], Any]] = {
    "GCN": lambda: pyg.GCNConv(WIDTH, WIDTH),
    "GraphSAGE": lambda: pyg.SAGEConv(WIDTH, WIDTH),
    "GIN": lambda: pyg.GINConv(pyg.MLP([WIDTH] * 3, norm=None)),
    "GAT": lambda: pyg.GATConv(WIDTH, WIDTH // 4, heads=4),
    "GATv2": LAYERS["GATv2Conv"],
    "Transformer": LAYERS["TransformerConv"],
    "GINE": lambda: pyg.GINEConv(pyg.MLP([WIDTH] * 3, norm=None)),
    "ResGatedGraphConv": lambda: pyg.ResGatedGraphConv(WIDTH, WIDTH),
    "EdgeConv": lambda: pyg.EdgeConv(pyg.MLP([2 * WIDTH, WIDTH, WIDTH], norm=None)),
    "SGConv": lambda: pyg.SGConv(WIDTH, WIDTH, K=2),
    "LGConv": pyg.LGConv,
    "RGCN": lambda: pyg.RGCNConv(WIDTH, WIDTH, RELATIONS),
}


class TwoLayers(torch.nn.Module):
    def __init__(self, make: Callable[[], Any]) -> None:
        super().__init__()
        self.first, self.second = make(), make()

    def forward(self, x: Tensor, *edges: Tensor) -> Tensor:
        return self.second(self.first(x, *edges).relu(), *edges)


def _pair(stock: Any, p: float, *inputs: Any) -> dict[str, Any]:
    models = {"fused": dm.convert(copy.deepcopy(stock), p, verbose=False), "no dropout": stock}
    with torch.no_grad():
        fused, plain = (model.eval()(*inputs) for model in models.values())
    torch.testing.assert_close(fused, plain, rtol=1e-3, atol=1e-3)
    return {label: model.train() for label, model in models.items()}


@pytest.mark.parametrize("name", LAYERS)
def bench_layers(race: Race, load: Load, device: torch.device, name: str) -> None:
    work = load("flickr")
    edge_index = work.edge_index[:, work.edge_index[0] != work.edge_index[1]]
    x, grad = work.features(WIDTH).requires_grad_(), work.features(WIDTH)
    inputs: list[Tensor] = [x, edge_index]
    if name.endswith("adj_t"):
        ones, shape = x.new_ones(edge_index.shape[1]), (work.nodes, work.nodes)
        inputs[1] = torch.sparse_coo_tensor(edge_index.flip(0), ones, shape).to_sparse_csr()
    if name == "GINEConv":
        inputs.append(x.new_empty(edge_index.shape[1], WIDTH).normal_())

    def step_of(layer: Any) -> Step:
        return lambda: torch.autograd.grad(layer(*inputs), [x, *layer.parameters()], grad)

    layers = _pair(LAYERS[name]().to(device), 0.2, *inputs)
    steps = {label: step_of(layer) for label, layer in layers.items()}
    for step in steps.values():
        step()
    facts = work.facts | {"edges": edge_index.shape[1]}
    race(steps, rounds=5, memory=True, model=name, **facts)


def small_graphs(load: Load, kind: str, device: torch.device) -> list[tuple[int, Tensor]]:
    """Each with its number of nodes."""
    if kind in UNIFORM:
        nodes, shape = SMALL_NODES * UNIFORM[kind], (2, SMALL_EDGES * UNIFORM[kind])
        return [(nodes, torch.randint(nodes, shape, device=device)) for _ in range(BATCHES)]
    work = load("molecules")
    edge_index = work.edge_index[:, work.edge_index[0] != work.edge_index[1]]
    # A molecule starts at an atom that no bond passes over. Generated graphs are cut anywhere.
    atom, (first, second) = torch.arange(work.nodes, device=device), edge_index
    reach = atom.scatter_reduce(0, first, second, "amax").cummax(0).values
    starts = [0, *((reach == atom).nonzero()[:, 0] + 1).tolist()]
    cuts = starts[::MOLECULES][: BATCHES + 1] if len(starts) > MOLECULES else [0, work.nodes]
    inside = [(edge_index[0] >= a) & (edge_index[0] < b) for a, b in itertools.pairwise(cuts)]
    return [
        (b - a, edge_index[:, own] - a)
        for (a, b), own in zip(itertools.pairwise(cuts), inside, strict=True)
    ]


def fresh_steps(name: str, graphs: list[tuple[int, Tensor]]) -> dict[str, Step]:
    """Each step gets a new edge_index, as from a loader."""
    batches = []
    for nodes, edge_index in graphs:
        like, edges = edge_index.new_empty(0, dtype=torch.float32), edge_index.shape[1]
        features = {
            "GINE": [like.new_empty(edges, WIDTH).normal_()],
            "RGCN": [torch.randint_like(edge_index[0], RELATIONS)],
        }
        x, y = like.new_empty(nodes, WIDTH).normal_(), edge_index.new_empty(nodes).random_(WIDTH)
        batches.append((y, x.requires_grad_(), edge_index, *features.get(name, [])))

    def step_of(model: Any) -> Step:
        unseen, parameters = itertools.cycle(batches), list(model.parameters())

        def step() -> Any:
            y, x, edge_index, *rest = next(unseen)
            loss = F.cross_entropy(model(x, edge_index.clone(), *rest), y)
            return torch.autograd.grad(loss, [x, *parameters])

        step()
        return step

    stock = TwoLayers(SMALL_LAYERS[name]).to(graphs[0][1].device)
    return {label: step_of(model) for label, model in _pair(stock, 0.3, *batches[0][1:]).items()}


@pytest.mark.parametrize("name", SMALL_LAYERS)
@pytest.mark.parametrize("kind", ["uniform", "molecules", "larger"])
def bench_fresh(race: Race, load: Load, device: torch.device, kind: str, name: str) -> None:
    graphs = small_graphs(load, kind, device)
    edges = sum(edge_index.shape[1] for _, edge_index in graphs) // len(graphs)
    steps, graph = fresh_steps(name, graphs), "uniform" if kind in UNIFORM else kind
    race(steps, rounds=9, repeats=BATCHES, graph=graph, model=name, edges=edges)
