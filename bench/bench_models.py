"""A whole training step of a converted PyG model, against it unfused, and without dropout."""

import copy
from typing import Any

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg

import dropmessage_kernels as dm
from dropmessage_kernels.train.measure import with_unfused_dropout

from .bench_op import Load
from .contenders import P
from .race import Race, Step

INPUTS, HIDDEN, CLASSES = 128, 128, 40
MODELS = {
    "GCN": lambda: pyg.GCN(INPUTS, HIDDEN, 3, CLASSES, cached=True),
    "GAT": lambda: pyg.GAT(INPUTS, HIDDEN, 3, CLASSES, heads=4),
    "APPNP": lambda: pyg.Sequential(
        "x, edge_index",
        [
            (pyg.MLP([INPUTS, HIDDEN, CLASSES], norm=None), "x -> x"),
            (pyg.APPNP(10, 0.1, cached=True), "x, edge_index -> x"),
        ],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def bench_models(race: Race, load: Load, device: torch.device, name: str) -> None:
    work = load("ogbn-arxiv")
    x, y = work.features(INPUTS), torch.randint(CLASSES, (work.nodes,), device=device)
    edge_index = work.edge_index[:, work.edge_index[0] != work.edge_index[1]]
    stock = MODELS[name]().to(device)
    models = {
        "fused": dm.convert(copy.deepcopy(stock), P, verbose=False),
        "unfused": with_unfused_dropout(copy.deepcopy(stock), P),
        "no dropout": stock,
    }
    with torch.no_grad():
        outputs = [model.eval()(x, edge_index) for model in models.values()]
    for out in outputs[:-1]:
        torch.testing.assert_close(out, outputs[-1], rtol=1e-3, atol=1e-3)

    def trainer(model: Any) -> Step:
        optimiser = torch.optim.Adam(model.train().parameters())

        def step() -> None:
            optimiser.zero_grad()
            F.cross_entropy(model(x, edge_index), y).backward()
            optimiser.step()

        return step

    steps = {label: trainer(model) for label, model in models.items()}
    steps["fused"]()  # builds the transpose
    race(steps, rounds=3, memory=True, model=name, **work.facts)
