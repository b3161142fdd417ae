"""Whole models, converted with one line and dropping, against themselves without dropout."""

import copy

import pytest
import torch
from torch import Tensor

import dropmessage_kernels as dm

from . import whole_models
from .race import Race, Step

WIDTH, P = 64, 0.1
ATOMS, DENSITY, MESH_SIDE = 6000, 0.1, 160  # atoms in a cubic Ångström, as in water
RATES: dict[str, dict[str, float] | float] = {
    "SchNet": P,
    "PaiNN": {"layers.*#*": P},
    "EGNN": {"layers.*#1": P},  # the features, and not the positions
    "MeshGraphNet": P,
}


def atoms(count: int) -> tuple[Tensor, Tensor]:
    """Positions in a cube, and the pairs within the cutoff."""
    pos = torch.rand(count, 3) * (count / DENSITY) ** (1 / 3)
    is_near = (torch.cdist(pos, pos) < whole_models.CUTOFF).fill_diagonal_(False)
    return pos, is_near.nonzero().flip(1).t().contiguous()


def mesh(side: int) -> tuple[Tensor, Tensor]:
    """A bumpy square of triangles."""
    node = torch.arange(side * side).view(side, side)
    pairs = [(node[:-1], node[1:]), (node[:, :-1], node[:, 1:]), (node[:-1, :-1], node[1:, 1:])]
    edge_index = torch.cat([torch.stack(pair).flatten(1) for pair in pairs], dim=1)
    pos = torch.cartesian_prod(*[torch.arange(float(side))] * 2, torch.zeros(1))
    return pos + 0.2 * torch.randn_like(pos), torch.cat([edge_index, edge_index.flip(0)], dim=1)


def inputs_of(name: str, shrink: int = 1) -> list[Tensor]:
    side, count = max(int(MESH_SIDE / shrink**0.5), 4), max(ATOMS // shrink, 30)
    pos, edge_index = mesh(side) if name == "MeshGraphNet" else atoms(count)
    return [torch.randint(whole_models.ELEMENTS, (len(pos),)), pos, edge_index]


def step_of(model: torch.nn.Module, inputs: list[Tensor]) -> Step:
    """Forward plus backward, run once."""

    def step() -> object:
        loss = model(*inputs).square().mean()
        return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)

    step()
    return step


@pytest.mark.parametrize("name", RATES)
@pytest.mark.parametrize("size", ["large", "small"])
def bench_whole(
    race: Race, device: torch.device, pytestconfig: pytest.Config, size: str, name: str
) -> None:
    torch.manual_seed(0)
    shrink = max(pytestconfig.getoption("shrink"), 100 if size == "small" else 1)
    inputs = [tensor.to(device) for tensor in inputs_of(name, shrink)]
    stock = getattr(whole_models, name)(WIDTH).to(device)
    ours = dm.convert(copy.deepcopy(stock), RATES[name], verbose=False)
    actual, expected = (model.eval()(*inputs).detach() for model in (ours, stock))
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-2)
    models = {"fused": ours.train(), "no dropout": stock.train()}
    steps = {label: step_of(model, inputs) for label, model in models.items()}
    graph = f"{len(inputs[1]):,} nodes, {inputs[2].shape[1]:,} edges"
    race(steps, rounds=3 if size == "large" else 15, memory=True, graph=graph, model=name)
