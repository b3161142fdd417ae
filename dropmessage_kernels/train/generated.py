"""Generated graphs, for trying and measuring without a download."""

import torch
from torch import Tensor


def power_law_edges(nodes: int, edges: int, device: torch.device | str = "cpu") -> Tensor:
    """Random int32 edges whose degrees follow a power law of exponent 3 at both ends.

    Node numbers say nothing of degree or neighbours, so a gather finds no locality.
    """
    generator = torch.Generator(device).manual_seed(0)
    number = torch.randperm(nodes, generator=generator, device=device, dtype=torch.int32)
    edge_index = number.new_empty(2, edges)
    for part in edge_index.view(-1).split(1 << 22):
        rank = torch.rand(len(part), generator=generator, device=device, dtype=torch.float64) ** 2
        part.copy_(number[(rank * nodes).long()])
    return edge_index


def communities(nodes: int, edges: int, width: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """edge_index, noisy features and classes. Half of the edges are moved within a class."""
    generator = torch.Generator().manual_seed(0)
    source, target = power_law_edges(nodes - nodes % classes, edges).long()
    within = torch.rand(edges, generator=generator) < 0.5
    target = torch.where(within, target - target % classes + source % classes, target)
    y = torch.arange(nodes) % classes
    centres, noise = (torch.randn(rows, width, generator=generator) for rows in (classes, nodes))
    return torch.stack([source, target]), 0.1 * centres[y] + noise, y
