"""Measurements on a trained model: over-smoothing (Figure 2) and an attack (Figure 3)."""

import warnings
from typing import Any

import numpy as np
import torch
from scipy.sparse.csgraph import shortest_path
from torch_geometric.utils import to_scipy_sparse_matrix

from dropmessage_kernels.train.run.loop import Run

BUDGETS = (0.05, 0.1)
"""The attack's edge flips, as a share of the edges."""
ATTACK = {"block_size": 50_000, "epochs": 50, "epochs_resampling": 40}
_SAMPLED_NODES = 3000


def mad_gap(run: Run) -> dict[str, Any]:
    """Mean cosine distance of the outputs of nodes 8 or more hops apart, less that within 3 hops.

    The measure is that of Chen et al. (AAAI 2020).
    """
    task: Any = run.task
    with torch.no_grad():
        states = torch.nn.functional.normalize(run.model(task.x, task.graph).cpu())
    chosen = torch.randperm(len(states))[:_SAMPLED_NODES]
    adjacency = to_scipy_sparse_matrix(task.data.edge_index, num_nodes=len(states)).tocsr()
    hops = shortest_path(adjacency, unweighted=True, indices=chosen.numpy())
    distance = (1 - states[chosen] @ states.t()).numpy()

    def mean(pairs: np.ndarray) -> float:
        counts = pairs.sum(axis=1)
        return float(((distance * pairs).sum(axis=1)[counts > 0] / counts[counts > 0]).mean())

    return {"mad_gap": mean(hops >= 8) - mean((hops > 0) & (hops <= 3))}


def attacked(run: Run) -> dict[str, Any]:
    """Test accuracy after projected gradient descent has flipped edges against the trained model.

    PyG's PRBCD is PGD on a random block of the possible edges, redrawn as it goes.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyG calls its contrib package experimental
        from torch_geometric.contrib.nn import PRBCDAttack

    task: Any = run.task
    x, edge_index, test = getattr(task.x, "dense", task.x), task.graph.edge_index, task.own.test

    class Victim(torch.nn.Module):
        def forward(self, _: torch.Tensor, *graph: torch.Tensor) -> torch.Tensor:
            return run.model(task.x, *graph)

    accuracies = {}
    for budget in BUDGETS:
        attack = PRBCDAttack(Victim(), log=False, **ATTACK)
        flips = round(budget * edge_index.shape[1] / 2)
        perturbed, _ = attack.attack(x, edge_index, task.y, flips, test)
        right = run.model(task.x, perturbed).argmax(dim=1) == task.y
        accuracies[f"{budget:.0%}"] = float(right[test].double().mean())
    return {"attacked": accuracies}
