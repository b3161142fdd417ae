"""Mini-batches like those of PyG's NeighborLoader, which itself needs a compiled package."""

import torch
from torch import Tensor

from .graphs import Workload

# Seed nodes and each hop's fan-out. On ogbn-arxiv they give about as many edges as the name says.
BATCHES = {"1k": (40, (5, 5)), "10k": (160, (10, 10)), "100k": (1024, (25, 15))}


def sample(work: Workload, size: str) -> tuple[Tensor, Tensor]:
    """A batch's nodes, seeds first, and its edges between their places, in order of target."""
    (seeds, fan_outs), device = BATCHES[size], work.weight.device
    ptr, index = work.matrices[0].crow_indices(), work.matrices[0].col_indices()
    place = torch.full((work.nodes,), -1, device=device)
    frontier = torch.randperm(work.nodes, device=device)[:seeds]
    nodes, edges = frontier, []
    place[nodes] = torch.arange(len(nodes), device=device)
    for fan_out in fan_outs:
        # A run of each node's neighbours from a random start, so that none is taken twice.
        degree = ptr[frontier + 1] - ptr[frontier]
        start = torch.randint_like(degree, 2**31)
        row, turn = (torch.arange(fan_out, device=device) < degree[:, None]).nonzero().T
        target = frontier[row]
        source = index[ptr[target] + (start[row] + turn) % degree[row]]
        edges.append(torch.stack([source, target])[:, source != target])
        frontier = source[place[source] < 0].unique()
        place[frontier] = len(nodes) + torch.arange(len(frontier), device=device)
        nodes = torch.cat([nodes, frontier])
    return nodes, place[torch.cat(edges, dim=1)]


def small_graph(work: Workload, size: str) -> Workload:
    """One batch, to be kept, with the weights of a mean."""
    nodes, edge_index = sample(work, size)
    weight = 1 / edge_index[1].bincount()[edge_index[1]]
    return Workload(f"{len(weight):,} edges of {work.name}", edge_index, weight, len(nodes))
