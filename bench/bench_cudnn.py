"""Converted attention layers against cuDNN's GNN attention, where that is installed."""

import copy
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

import dropmessage_kernels as dm

from .bench_layers import LAYERS, WIDTH
from .bench_op import Load
from .cudnn_peer import cudnn_gnn, on_cudnn
from .race import Race, Step


@pytest.mark.usefixtures("gpu_or_trial")
@pytest.mark.parametrize("name", ["GATv2Conv", "TransformerConv"])
@pytest.mark.parametrize("graph", ["flickr", "ogbn-arxiv"])
def bench_cudnn(race: Race, load: Load, device: torch.device, graph: str, name: str) -> None:
    """cuDNN gets a prebuilt graph, so the converted layer is timed on a `Graph` too."""
    work, stock = load(graph), LAYERS[name]().to(device)
    x, grad = work.features(WIDTH).requires_grad_(), work.features(WIDTH)
    fused = dm.convert(copy.deepcopy(stock), 0.2, verbose=False)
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
    if x.is_cuda and (gnn := cudnn_gnn()):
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
