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
LAYERS: dict[str, Callable[[], Any]] = {
    "GATv2Conv": lambda: pyg.GATv2Conv(WIDTH, WIDTH // 4, heads=4),
    "TransformerConv": lambda: pyg.TransformerConv(WIDTH, WIDTH // 4, heads=4),
    "LGConv": pyg.LGConv,
    "LGConv on adj_t": pyg.LGConv,
    "GINEConv": lambda: pyg.GINEConv(torch.nn.Linear(WIDTH, WIDTH)),
}
SMALL_MODELS: dict[str, Callable[[], Any]] = {
    "GCN": lambda: pyg.GCN(WIDTH, WIDTH, 2),
    "GraphSAGE": lambda: pyg.GraphSAGE(WIDTH, WIDTH, 2),
    "GIN": lambda: pyg.GIN(WIDTH, WIDTH, 2),
    "GAT": lambda: pyg.GAT(WIDTH, WIDTH, 2, heads=4),
    "GATv2": lambda: pyg.GAT(WIDTH, WIDTH, 2, heads=4, v2=True),
    "TransformerConv": LAYERS["TransformerConv"],
    "SGConv": lambda: pyg.SGConv(WIDTH, WIDTH, K=2),
    "LGConv": pyg.LGConv,
}
SMALL_NODES, SMALL_EDGES, BATCHES = 250, 1000, 50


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


@pytest.mark.parametrize("name", SMALL_MODELS)
def bench_fresh(race: Race, device: torch.device, name: str) -> None:
    """Each step gets a new edge_index, as from a loader."""
    graphs = [torch.randint(SMALL_NODES, (2, SMALL_EDGES), device=device) for _ in range(BATCHES)]
    x = torch.randn(SMALL_NODES, WIDTH, device=device, requires_grad=True)
    y = torch.randint(WIDTH, (SMALL_NODES,), device=device)

    def step_of(model: Any) -> Step:
        batches, leaves = itertools.cycle(graphs), [x, *model.parameters()]
        return lambda: torch.autograd.grad(
            F.cross_entropy(model(x, next(batches).clone()), y), leaves
        )

    models = _pair(SMALL_MODELS[name]().to(device), 0.3, x, graphs[0])
    steps = {label: step_of(model) for label, model in models.items()}
    for step in steps.values():
        step()
    facts: dict[str, Any] = {"graph": "uniform", "nodes": SMALL_NODES, "edges": SMALL_EDGES}
    race(steps, rounds=15, repeats=BATCHES, model=name, **facts)
