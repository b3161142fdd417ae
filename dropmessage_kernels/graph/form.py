"""The forms in which layers use a graph, and the weights that go with them."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor


class Loops(enum.IntEnum):
    """Gives each node exactly one self-loop. It weighs `fill` if the node had none, and else:"""

    NONE = 0  # the loops stay as they are
    KEEP = 1  # what the old one weighed
    ADD = 2  # the sum of both
    SET = 3  # `fill` too


class Form(NamedTuple):
    """Applied in this order."""

    flipped: bool = False  # messages go from row 1 of edge_index to row 0
    weighted: bool = True  # the graph's own weights count
    loops: int = Loops.NONE
    fill: float = 1.0
    gcn: bool = False  # each weight is divided by the root of both ends' weighted in-degree


PLAIN = Form()
UNWEIGHTED = Form(weighted=False)
PREPARED: tuple[Form, ...] = (
    PLAIN,
    UNWEIGHTED,
    Form(weighted=False, loops=Loops.SET),
    Form(loops=Loops.KEEP, gcn=True),
)
"""What `Graph.prepare` builds: the forms of GraphConv, SAGEConv, GATConv and GCNConv."""


def prepared_place(form: Form) -> int | None:
    """Where a form is in PREPARED. Spelled out, so that the compiler guards on little."""
    if form.flipped or form.fill != 1:
        return None
    if form.gcn:
        return 3 if form.weighted and form.loops == Loops.KEEP else None
    if form.loops != Loops.NONE:
        return None if form.weighted else 2
    return 0 if form.weighted else 1


def with_loop_weights(
    edge_index: Tensor, weight: Tensor, nodes: int, loops: int, fill: float
) -> Tensor:
    """Appends the weights of the new self-loops. Differentiable, and in static shapes."""
    new = weight.new_full((nodes,), fill)
    if loops != Loops.SET and nodes > 0:
        # Of several loops on one node the last one counts, as in PyG. Position -1 stands for none.
        source, target = edge_index[0].long(), edge_index[1]
        position = torch.arange(weight.shape[0], device=weight.device).where(source == target, -1)
        last = source.new_full((nodes,), -1).scatter_reduce(
            0, source.clamp(0, nodes - 1), position, "amax"
        )
        existing = torch.cat([weight, weight.new_zeros(1)])[last]
        if weight.requires_grad:  # PyG gives each of them the gradient
            zeros = (weight - weight.detach()).where(position >= 0, 0)
            existing = existing.detach().index_add(0, source.clamp(0, nodes - 1), zeros)
        new = existing + fill if loops == Loops.ADD else existing.where(last >= 0, fill)
    return torch.cat([weight, new])


def inverse_root(degree: Tensor) -> Tensor:
    """degree ** -0.5, and 0 with a zero gradient where the degree is 0."""
    return degree.where(degree != 0, 1).rsqrt() * (degree != 0)


def check_degree(degree: Tensor) -> None:
    if (negative := degree < 0).any():
        node = int(negative.nonzero()[0, 0])
        raise ValueError(
            f"the weights of the edges into node {node} sum to {float(degree[node]):g}, and GCN's "
            "normalisation would take the root of that; use normalize=False for signed weights"
        )
