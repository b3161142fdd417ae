"""Seeded random inputs, and the comparison of a result with the oracle's."""

import random
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dropmessage_kernels as dm

from . import oracle

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
MODES = ("message", "feature", "edge", "node")
REDUCTIONS = ("sum", "mean", "max", "min")
GRAPHS = ("uniform", "hubs", "duplicates", "sparse", "bipartite", "no edges", "hubs")


def random_edges(kind, edges, rng):
    """edge_index, sources, targets."""
    sources = targets = rng.randint(2, max(edges // 6, 3))
    if kind == "bipartite":
        targets = rng.randint(1, max(edges // 10, 2))
    if kind == "sparse":  # most nodes are isolated
        sources = targets = edges
        edges //= 8
    edges *= kind != "no edges"
    edge_index = torch.stack([torch.randint(sources, (edges,)), torch.randint(targets, (edges,))])
    if kind == "hubs":
        for ends, nodes in zip(edge_index, (sources, targets), strict=True):
            ends[torch.rand(edges) < 0.9] = rng.randrange(nodes)
    if kind == "duplicates":
        edge_index = edge_index[:, torch.randint(edges // 4 + 1, (edges,))]
    return edge_index, sources, targets


@dataclass
class Case:
    edge_index: torch.Tensor
    size: tuple
    shape: tuple
    dtype: torch.dtype
    p: object
    mask: dict
    ids: dict
    constant: torch.Tensor | None

    @property
    def edges(self):
        return self.edge_index.shape[1]

    def graph(self, device):
        ids = {name: value.to(device) for name, value in self.ids.items()}
        weight = None if self.constant is None else self.constant.to(device)
        return dm.Graph(self.edge_index.to(device), self.size, edge_weight=weight, **ids)

    def rate(self, device):
        return self.p.to(device) if torch.is_tensor(self.p) else self.p

    def factors(self):
        width = torch.Size(self.shape).numel()
        return oracle.factors(self.edge_index[0].long(), width, self.p, **self.mask, **self.ids)

    def features(self, rows):
        return torch.randn(rows, *self.shape, dtype=torch.float64).to(self.dtype)


def random_case(number, shape, target):
    """Case `number` is the same on every run. The options cycle with different periods."""
    rng = random.Random(number)
    torch.manual_seed(number)
    # Enough for hubs that span several CPU tasks and GPU pieces. The interpreter's are smaller.
    edges = min(max(300_000 // torch.Size(shape).numel(), 700), 9500)
    kind = GRAPHS[number % len(GRAPHS)]
    edge_index, sources, targets = random_edges(kind, 40 if target.interpreted else edges, rng)
    edges = edge_index.shape[1]
    ids = {}
    if rng.random() < 0.5:
        bits = rng.choice([31, 63])
        for name, count in (("edge_id", edges), ("source_id", sources)):
            ids[name] = torch.randint(-(2**bits), 2**bits - 1, (count,))
            ids[name] = ids[name].int() if bits == 31 else ids[name]
    p = rng.choice([0.0, 0.1, 0.3, 0.5, 0.9, None, None])
    if p is None:
        p = (1.2 * torch.rand(sources) - 0.1).clamp(0, 1)
        p = p.where((p < 0.9) | (p == 1), 0.5)  # scales that float16 can hold
    mask = {
        "seed": rng.randrange(-(2**63), 2**64),
        "step": rng.choice([0, 1, 2**32 - 1]),
        "mode": rng.choice([*MODES, "message", "message"]),
    }
    constant = torch.randn(edges) if rng.random() < 0.5 else None
    edge_index = edge_index.to(rng.choice([torch.int32, torch.int64]))
    dtype = rng.choice([*DTYPES, torch.float32])
    return Case(edge_index, (sources, targets), shape, dtype, p, mask, ids, constant)


def with_gradients(function, inputs, grad, convert):
    leaves = [convert(tensor).detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    return [out, *torch.autograd.grad(out, leaves, convert(grad))]


def assert_matches(function, materialised, inputs, grad, device, slack=0.0):
    """Output and gradients have their inputs' dtypes, and one rounding's error beyond the sums'.

    `slack` is a further absolute error in the gradients of all inputs but the first.
    """
    actual = with_gradients(function, inputs, grad, lambda tensor: tensor.to(device))
    expected = with_gradients(materialised, inputs, grad, torch.Tensor.double)
    sums = 1e-13 if inputs[0].dtype == torch.float64 else 1e-5
    for i, like in enumerate([inputs[0], *inputs]):
        assert actual[i].dtype == like.dtype
        largest = max(expected[i].abs().max().item(), 1) if expected[i].numel() else 1
        torch.testing.assert_close(
            actual[i].cpu().double(),
            expected[i],
            rtol=torch.finfo(like.dtype).eps / 2,
            atol=sums * largest + slack * (i > 1),
            msg=lambda text, i=i: f"{f'gradient {i - 1}' if i else 'output'}: {text}",
        )


class Allocations(TorchDispatchMode):
    """The sizes of the float tensors that operations return in memory of their own."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        given = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)]
        for made in filter(torch.is_tensor, tree_leaves(out)):
            if made.is_floating_point() and made.layout == torch.strided:
                self.sizes += [made.numel()] * (
                    not any(torch._C._is_alias_of(made, t) for t in given)
                )
        return out
