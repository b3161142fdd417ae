"""Messages in generated kernels, with dropout, against stock code without it."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import Linear, ReLU, Sequential, SiLU
from torch_geometric.utils import scatter

import dropmessage_kernels as dm

from .bench_op import Load
from .race import Race, Step

WIDTH, EDGE_WIDTH, P = 64, 8, 0.2
NARROW_WIDTH = 16  # NNConv has a matrix for each edge
Sum = Callable[..., Tensor]


class EGNNConv(pyg.MessagePassing):
    """Satorras, Hoogeboom and Welling (2021), with the new features and positions side by side."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.edge = Sequential(Linear(2 * width + 1, width), SiLU(), Linear(width, width), SiLU())
        self.pull = Sequential(Linear(width, width), SiLU(), Linear(width, 1))
        self.node = Sequential(Linear(2 * width, width), SiLU(), Linear(width, width))

    def forward(self, x: Tensor, edge_index: Tensor, pos: Tensor) -> Tensor:
        total, move = self.propagate(edge_index, x=x, pos=pos).split([self.width, 3], dim=1)
        return torch.cat([x + self.node(torch.cat([x, total], dim=1)), pos + move], dim=1)

    def message(self, x_i: Tensor, x_j: Tensor, pos_i: Tensor, pos_j: Tensor) -> Tensor:
        offset = pos_i - pos_j
        m = self.edge(torch.cat([x_i, x_j, offset.square().sum(1, keepdim=True)], dim=1))
        return torch.cat([m, offset * self.pull(m)], dim=1)


def _pna() -> Any:
    scalers, degrees = ["identity", "amplification", "attenuation"], torch.tensor([0, 0, 1, 1])
    return pyg.PNAConv(WIDTH, WIDTH, ["mean", "min", "max", "std"], scalers, degrees)


def _nn_conv() -> Any:
    weights = Sequential(Linear(EDGE_WIDTH, 32), ReLU(), Linear(32, NARROW_WIDTH**2))
    return pyg.NNConv(NARROW_WIDTH, NARROW_WIDTH, weights)


LAYERS: dict[str, Callable[[], Any]] = {
    "EdgeConv": lambda: pyg.EdgeConv(
        Sequential(Linear(2 * WIDTH, WIDTH), ReLU(), Linear(WIDTH, WIDTH))
    ),
    "EdgeConv with BatchNorm": lambda: pyg.EdgeConv(pyg.MLP([2 * WIDTH, WIDTH, WIDTH])),
    "CGConv": lambda: pyg.CGConv(WIDTH),
    "ResGatedGraphConv": lambda: pyg.ResGatedGraphConv(WIDTH, WIDTH),
    "PNAConv": _pna,
    "GENConv": lambda: pyg.GENConv(WIDTH, WIDTH),
    "NNConv": _nn_conv,
    "EGNN": lambda: EGNNConv(WIDTH),
    "GATv2Conv": lambda: pyg.GATv2Conv(WIDTH, WIDTH // 4, heads=4, edge_dim=EDGE_WIDTH),
    "TransformerConv": lambda: pyg.TransformerConv(WIDTH, WIDTH // 4, heads=4, edge_dim=EDGE_WIDTH),
}


POINTWISE: dict[str, tuple[Callable[..., Tensor], int, int]] = {
    "sigmoid(k_i + q_j) * v_j": (lambda q, v, k: (k + q).sigmoid() * v, 2, 1),
    "CGConv's": (lambda a, b, c, d: (a + c).sigmoid() * F.softplus(b + d), 2, 2),
    "silu(a_j + b_i)": (lambda a, b: F.silu(a + b), 1, 1),
}
"""Each with the number of its tensors of the sources, and of the targets."""


def inputs_of(name: str, nodes: int, edge_index: Tensor) -> list[Tensor]:
    def features(rows: int, width: int) -> Tensor:
        return torch.randn(rows, width, device=edge_index.device)

    inputs = [
        features(nodes, NARROW_WIDTH if name == "NNConv" else WIDTH).requires_grad_(),
        edge_index,
    ]
    if name in ("NNConv", "GATv2Conv", "TransformerConv"):
        inputs.append(features(edge_index.shape[1], EDGE_WIDTH))
    return inputs + [features(nodes, 3)] * (name == "EGNN")


def step_of(layer: Any, inputs: list[Tensor]) -> Step:
    """Forward plus backward, run once."""
    grad, leaves = torch.randn_like(layer(*inputs)), [inputs[0], *layer.parameters()]

    def step() -> Any:
        return torch.autograd.grad(layer(*inputs), leaves, grad, allow_unused=True)

    step()
    return step


def _flickr(load: Load) -> tuple[Any, Tensor]:
    work = load("flickr")
    return work, work.edge_index[:, work.edge_index[0] != work.edge_index[1]]


def _compiled(function: Sum, config: pytest.Config) -> Sum:
    torch.compiler.reset()
    backend = "inductor" if config.getoption("shrink") == 1 else "eager"
    return torch.compile(function, backend=backend)


def pointwise(name: str, nodes: int, edge_index: Tensor) -> tuple[Sum, Sum, Callable[[Sum], Step]]:
    """Our sum of a message, stock code's, and what makes a step of either and runs it once."""
    (message, sources, targets), graph = POINTWISE[name], dm.Graph(edge_index, nodes)
    grad, *leaves = torch.randn(1 + sources + targets, nodes, WIDTH, device=edge_index.device)
    leaves = [leaf.clone().requires_grad_() for leaf in leaves]

    def ours(*tensors: Tensor, p: float = P) -> Tensor:
        source, target = tensors[:sources], tensors[sources:]
        return dm.map_messages(message, graph, source=source, target=target, p=p)

    def stock(*tensors: Tensor) -> Tensor:
        rows = [x.index_select(0, edge_index[int(n >= sources)]) for n, x in enumerate(tensors)]
        return scatter(message(*rows), edge_index[1], 0, nodes)

    def step_for(function: Sum) -> Step:
        def step() -> tuple[Tensor, ...]:
            return torch.autograd.grad(function(*leaves), leaves, grad)

        step()
        return step

    return ours, stock, step_for


@pytest.mark.parametrize("name", POINTWISE)
def bench_pointwise(
    race: Race, load: Load, device: torch.device, pytestconfig: pytest.Config, name: str
) -> None:
    work, edge_index = _flickr(load)
    ours, stock, step_for = pointwise(name, work.nodes, edge_index)
    functions = {"fused": ours, "no dropout": stock}
    functions["no dropout, compiled"] = _compiled(stock, pytestconfig)
    steps = {label: step_for(function) for label, function in functions.items()}
    undropped = step_for(partial(ours, p=0.0))()
    torch.testing.assert_close(undropped, steps["no dropout"](), rtol=1e-2, atol=1e-2)
    race(steps, rounds=5, memory=True, model=name, **work.facts | {"edges": edge_index.shape[1]})


@pytest.mark.parametrize("name", LAYERS)
def bench_tiles(race: Race, load: Load, device: torch.device, pytestconfig: Any, name: str) -> None:
    work, edge_index = _flickr(load)
    stock, inputs = LAYERS[name]().to(device), inputs_of(name, work.nodes, edge_index)
    ours = dm.convert(copy.deepcopy(stock), P, verbose=False)
    with torch.no_grad():
        actual, expected = ours.eval()(*inputs), stock.eval()(*inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-2)
    layers = {"fused": ours.train(), "no dropout": stock.train()}
    layers["no dropout, compiled"] = _compiled(stock, pytestconfig)
    steps = {label: step_of(layer, inputs) for label, layer in layers.items()}
    race(steps, rounds=3, memory=True, model=name, **work.facts | {"edges": edge_index.shape[1]})


@pytest.mark.parametrize("name", ["EdgeConv", "CGConv", "PNAConv", "EGNN"])
def bench_growth(race: Race, load: Load, device: torch.device, name: str) -> None:
    """Flickr's edges, and ten relabelled copies of them on the same nodes."""
    work, edge_index = _flickr(load)
    copies = [torch.randperm(work.nodes, device=device)[edge_index] for _ in range(10)]
    layer = dm.convert(LAYERS[name]().to(device), P, verbose=False)
    graphs = {"fused": edge_index, "ten times the edges": torch.cat(copies, dim=1)}
    steps = {label: step_of(layer, inputs_of(name, work.nodes, g)) for label, g in graphs.items()}
    race(steps, rounds=1, memory=True, model=name, **work.facts | {"edges": edge_index.shape[1]})
