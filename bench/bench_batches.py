"""A training step on a sampled batch that the model has never seen, so that planning counts."""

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
from .sampling import BATCHES, sample

WIDTH, CLASSES = 128, 40
MODELS = {"GCN": {}, "GraphSAGE": {}, "GIN": {}, "GAT": {"heads": 4}}
ROUNDS, REPEATS, WARM_UP = 5, 4, 2


@pytest.mark.parametrize("size", BATCHES)
@pytest.mark.parametrize("name", MODELS)
def bench_batches(race: Race, load: Load, device: torch.device, name: str, size: str) -> None:
    """Sampling is done beforehand, as by a loader's workers. Gathering features is in the step."""
    work = load("ogbn-arxiv")
    x, y = work.features(WIDTH), torch.randint(CLASSES, (work.nodes,), device=device)
    stock = getattr(pyg, name)(WIDTH, WIDTH, 2, CLASSES, **MODELS[name]).to(device)
    models = {
        "fused": dm.convert(copy.deepcopy(stock), P, verbose=False),
        "unfused": with_unfused_dropout(copy.deepcopy(stock), P),
        "no dropout": stock,
    }
    nodes, edge_index = sample(work, size)
    with torch.no_grad():
        outputs = [model.eval()(x[nodes], edge_index) for model in models.values()]
    for out in outputs[:-1]:
        torch.testing.assert_close(out, outputs[-1], rtol=1e-3, atol=1e-3)
    batches = [sample(work, size) for _ in range(WARM_UP + (race.rounds or ROUNDS) * REPEATS)]
    seeds = BATCHES[size][0]

    def trainer(model: Any) -> Step:
        optimiser, unseen = torch.optim.Adam(model.train().parameters()), iter(batches)

        def step() -> None:
            nodes, edge_index = next(unseen)
            optimiser.zero_grad()
            F.cross_entropy(model(x[nodes], edge_index)[:seeds], y[nodes[:seeds]]).backward()
            optimiser.step()

        for _ in range(WARM_UP):
            step()
        return step

    steps = {label: trainer(model) for label, model in models.items()}
    edges = sum(edge_index.shape[1] for _, edge_index in batches) // len(batches)
    race(steps, rounds=ROUNDS, repeats=REPEATS, graph=work.name, model=name, edges=edges)
