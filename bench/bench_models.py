"""A whole training step of a converted PyG model, against it unfused, and without dropout."""

import copy
from typing import Any

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.utils import to_torch_csr_tensor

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


def _trainer(model: Any, x: Tensor, graph: Tensor, y: Tensor) -> Step:
    optimiser = torch.optim.Adam(model.train().parameters())

    def step() -> None:
        optimiser.zero_grad()
        F.cross_entropy(model(x, graph), y).backward()
        optimiser.step()

    return step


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

    steps = {label: _trainer(model, x, edge_index, y) for label, model in models.items()}
    steps["fused"]()  # builds the transpose
    race(steps, rounds=3, memory=True, model=name, **work.facts)


@pytest.mark.parametrize("name", ["GCN", "GraphSAGE"])
def bench_steps(race: Race, load: Load, device: torch.device, pytestconfig: Any, name: str) -> None:
    """As OGB's examples: three layers of 256 with batch norm, on a CSR `adj_t`."""
    work = load("ogbn-arxiv")
    x, y = work.features(INPUTS), torch.randint(CLASSES, (work.nodes,), device=device)
    edge_index = work.edge_index[:, work.edge_index[0] != work.edge_index[1]]
    adj_t = to_torch_csr_tensor(edge_index.flip(0), size=work.nodes)
    options = {"cached": True} if name == "GCN" else {}
    stock = getattr(pyg, name)(INPUTS, 256, 3, CLASSES, norm="batch_norm", **options).to(device)
    models = {"fused": dm.convert(copy.deepcopy(stock), P, verbose=False), "no dropout": stock}
    copies = copy.deepcopy(models)  # now, since torch cannot copy a cached CSR matrix
    with torch.no_grad():
        # This also fills the caches, without which stock GCN does not compile on a CSR matrix.
        for pair in (models, copies):
            actual, expected = (model.eval()(x, adj_t) for model in pair.values())
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    torch.compiler.reset()
    backend = "inductor" if pytestconfig.getoption("shrink") == 1 else "eager"
    for label, model in copies.items():
        models[f"{label}, compiled"] = torch.compile(model, backend=backend)
    steps = {label: _trainer(model, x, adj_t, y) for label, model in models.items()}
    for step in steps.values():
        step()
    race(steps, rounds=9, memory=True, model=name, **work.facts)
