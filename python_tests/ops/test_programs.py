"""Programs with the rest of autograd, beyond one tile."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch.nn import Linear, Sequential, SiLU
from torch.testing import assert_close

import dropmessage_kernels as dm

NODES, EDGES, WIDTH = 10, 70, 12


@pytest.fixture(autouse=True)
def tiles_of_16_edges():
    with dm.set_tile_bytes(16 * WIDTH * 8):
        yield


class Layer(pyg.MessagePassing):
    def __init__(self, body, aggr="sum", part=None):
        super().__init__(aggr=aggr, node_dim=0)
        self.body, self.part = body, part

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_j, x_i):
        return self.body(x_j, x_i) if self.part is None else self.part(self.body(x_j, x_i))


def graph():
    edge_index = torch.randint(NODES - 1, (2, EDGES))
    edge_index[1, :25] = 3
    return torch.randn(NODES, WIDTH, dtype=float, requires_grad=True), edge_index


def both(layer, p=0.0):
    return layer.double(), dm.convert(copy.deepcopy(layer), p, verbose=False)


@pytest.mark.parametrize("aggr", ["max", "min", "mean", ["max", "mean", "min", "sum"]], ids=str)
@pytest.mark.parametrize("body", [lambda j, i: j, lambda j, i: j - i], ids=["kernel", "program"])
@pytest.mark.parametrize("p", [0.0, 0.3])
def test_dropout_under_any_reduction_has_its_gradient(aggr, body, p):
    """The layer is homogeneous of degree 1, so <gradient, x> is its output, whatever the mask."""
    (x, edge_index), layer = graph(), both(Layer(lambda *r: F.dropout(body(*r), 0.2), aggr), p)[1]
    out = layer(x, edge_index)
    total = (out * torch.randn_like(out)).sum()
    assert_close((torch.autograd.grad(total, x)[0] * x).sum(), total)


def test_what_forces_do_not_depend_on_has_no_gradient():
    (x, edge_index), found = graph(), []
    mlp = Sequential(Linear(WIDTH, 9), SiLU(), Linear(9, WIDTH))
    for layer in both(Layer(torch.mul, part=mlp)):
        (force,) = torch.autograd.grad(layer(x, edge_index).sum(), x, create_graph=True)
        force.square().sum().backward()
        found.append([parameter.grad for parameter in layer.parameters()])
    assert found[1][-1] is None
    assert_close(*found)


@pytest.mark.parametrize("aggr", ["sum", "max", ["mean", "softmax"]], ids=str)
def test_several_gradients_at_once(aggr):
    (x, edge_index), found = graph(), []
    for layer in both(Layer(lambda j, i: (j * i).tanh(), aggr, Linear(WIDTH, WIDTH))):
        out, leaves = layer(x, edge_index).sum(0)[:3], [x, *layer.parameters()]
        rows = torch.eye(3, dtype=float)
        found.append(torch.autograd.grad(out, leaves, rows, is_grads_batched=True))
    assert_close(*found)


@pytest.mark.parametrize("aggr", ["sum", "min", "softmax"])
@pytest.mark.parametrize("size", [256, None])
def test_a_message_may_have_no_columns(aggr, size):
    (x, edge_index), found = graph(), []
    for layer in both(Layer(lambda j, i: (j * i).view(-1, 3, 4)[:, :0], aggr)):
        with dm.set_tile_bytes(size):
            out = layer(x, edge_index)
            found.append((out, torch.autograd.grad(out.sum(), x)))
    assert_close(*found)
