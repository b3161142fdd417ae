"""Converted layers against the stock ones, which drop nothing, and against cuDNN's attention."""

import copy
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch_geometric.nn as pyg
from torch import Tensor

import dropmessage_kernels as dm

from .bench_op import Load
from .cudnn_peer import cudnn_gnn, on_cudnn
from .race import Race, Step

WIDTH, HEADS, P = 64, 4, 0.2
LAYERS = {
    "GATv2Conv": lambda: pyg.GATv2Conv(WIDTH, WIDTH // HEADS, HEADS),
    "TransformerConv": lambda: pyg.TransformerConv(WIDTH, WIDTH // HEADS, HEADS),
    "LGConv": pyg.LGConv,
}


@pytest.mark.usefixtures("gpu_or_trial")
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("graph", ["flickr", "ogbn-arxiv"])
def bench_gpu_layers(race: Race, load: Load, device: torch.device, graph: str, name: str) -> None:
    """cuDNN gets a prebuilt graph, so the converted layer is timed on a `Graph` too."""
    work, stock = load(graph), LAYERS[name]().to(device)
    x, grad = work.features(WIDTH).requires_grad_(), work.features(WIDTH)
    fused = dm.convert(copy.deepcopy(stock), P, verbose=False)
    prepared = dm.Graph(work.edge_index, work.nodes).prepare()
    assert dm.explain(fused, x, prepared)[0].fused

    def stepping(layer: torch.nn.Module, forward: Callable[[Tensor], Tensor]) -> Step:
        def step() -> tuple[Tensor, Tensor]:
            out = forward(x)
            return out, torch.autograd.grad(out, [x, *layer.parameters()], grad)[0]

        return step

    steps = {
        "fused": stepping(fused, lambda x: fused(x, work.edge_index)),
        "fused, on a Graph": stepping(fused, lambda x: fused(x, prepared)),
        "no dropout": stepping(stock, lambda x: stock(x, work.edge_index)),
    }
    facts: dict[str, Any] = dict(work.facts, model=name)
    if name != "LGConv" and x.is_cuda and (gnn := cudnn_gnn()):
        try:
            (on_it := stepping(stock, on_cudnn(gnn, stock, work)))()
            steps["cuDNN, no dropout"] = on_it
        except RuntimeError as error:  # as when torch has loaded a cuDNN without these functions
            facts["unsupported"] = [f"cuDNN ({' '.join(str(error).split()):.120})"]

    fused.eval()
    expected = steps["no dropout"]()
    for step in steps.values():
        for actual, wanted in zip(step(), expected, strict=True):
            assert (actual - wanted).norm() < 1e-3 * wanted.norm(), "a wrong result"
    fused.train()
    for step in steps.values():
        step()  # compiles the kernels that drop
    race(steps, rounds=5, memory=True, **facts)
