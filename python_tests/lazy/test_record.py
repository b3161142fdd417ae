"""A converted layer does whatever stock's does, and takes no more time or memory for it."""

import copy
import gc
import itertools
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch.testing import assert_close

import dropmessage_kernels as dm
from bench import bench_whole, whole_models

from ..nn import test_own_aggregate as own
from ..nn import zoo

pytestmark = [
    pytest.mark.filterwarnings("ignore:dm.convert"),
    pytest.mark.usefixtures("tiny_tiles"),
]
NODES, EDGES, WIDTH = 10, 50, 12


class Sending(pyg.MessagePassing):
    def __init__(self, body, aggr="sum"):
        super().__init__(aggr, node_dim=0)
        self.body = body

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_j, x_i):
        return self.body(x_j, x_i)


def graph(nodes=NODES):
    return torch.randn(nodes, WIDTH, dtype=float).requires_grad_(), torch.randint(nodes, (2, EDGES))


def both(layer):
    return dm.convert(copy.deepcopy(layer.double()), verbose=False), layer


def tanh(x):
    """Not torch's, though it follows the protocol for overrides."""
    if torch.overrides.has_torch_function_unary(x):
        return torch.overrides.handle_torch_function(tanh, (x,), x)
    return x.cumsum(0)


@pytest.mark.filterwarnings("ignore:.*builds its message matrix")
def test_a_function_is_known_by_its_identity(monkeypatch):
    given, sine = graph(), torch.sin
    assert_close(*[layer(*given) for layer in both(Sending(lambda j, i: tanh(j * i)))])
    monkeypatch.setattr(torch, "sin", lambda x: 2 * sine(x))
    assert_close(*[layer(*given) for layer in both(Sending(lambda j, i: torch.sin(j * i)))])


@pytest.mark.parametrize(
    "function",
    [torch.special.expit, torch.sinc, F.mish, F.hardswish, F.logsigmoid, torch.Tensor.erfc],
)
def test_what_torch_tags_as_pointwise_builds_nothing(function):
    given, (ours, stock) = graph(), both(Sending(lambda j, i: function(j * i)))
    assert dm.explain(ours, *given)[0].fused
    assert_close(ours(*given), stock(*given))


@pytest.mark.parametrize(
    "body",
    [
        lambda j, i: F.layer_norm(j * i, [np.int64(WIDTH)]),
        lambda j, i: (j * i).view(-1, np.int32(2), 6)[:, : np.int64(1)] * np.float64(2),
        lambda j, i: (j * i).sum(np.int64(1), keepdim=True).tanh() * j,
    ],
)
def test_numpys_numbers_are_numbers(body):
    given, (ours, stock) = graph(), both(Sending(body))
    assert dm.explain(ours, *given)[0].fused
    assert_close(ours(*given), stock(*given))


WEIGHT = torch.rand(EDGES, dtype=float).requires_grad_()
IN_PLACE = {
    "EdgeConv": (pyg.EdgeConv(nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.Tanh())), ()),
    "of the source": (Sending(lambda j, i: j.square()), ()),
    "LGConv": (pyg.LGConv(), (WEIGHT,)),
    "APPNP": (pyg.APPNP(2, 0.1), (WEIGHT,)),
    "GINConv": (pyg.GINConv(nn.Tanh(), aggr="max"), ()),
    "SAGEConv": (pyg.SAGEConv(WIDTH, WIDTH, "min", root_weight=False), ()),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_the_result_may_be_added_to_the_input_in_place(name):
    (x, edge_index), (stock, weights), found = graph(), IN_PLACE[name], []
    for layer in both(stock):
        h = x * 2
        h += layer(h, edge_index, *weights)
        found.append(torch.autograd.grad(h.square().sum(), [x, *weights]))
    assert_close(*found)


@pytest.mark.parametrize("make", [pyg.GATConv, pyg.SAGEConv])
@pytest.mark.parametrize("last_target", [4, 8])
def test_against_the_flow_it_is_pygs_where_that_works(make, last_target):
    """Otherwise each target gets a row."""
    options = {} if make is pyg.GATConv else {"root_weight": False}
    plain, stock = make((4, 4), 3, **options), make((4, 4), 3, flow="target_to_source", **options)
    stock.load_state_dict(plain.state_dict())
    x, edge = (torch.randn(5, 4), torch.randn(9, 4)), torch.arange(30)
    edge_index = torch.stack([edge % (last_target + 1), edge // 6])
    expected = stock(x, edge_index) if last_target < 5 else plain(x, edge_index.flip(0))
    assert_close(dm.convert(stock, verbose=False)(x, edge_index), expected)


def test_few_edges_among_many_nodes_are_computed_on_the_edges():
    lin, shapes = nn.Linear(WIDTH, 30).double(), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: shapes.append(t.shape) or t, lambda t: t
    ):
        both(Sending(lambda j, i: lin(j).tanh()))[0](*graph(5000))
    assert shapes
    assert (5000, 30) not in shapes


def test_recording_is_linear_and_needs_no_deep_stack():
    def calls(rounds):
        def body(j, i):
            for _ in range(rounds):
                j, i = (j + i) * 0.5, (j - i) * 0.5
            return j

        layer, counter = both(Sending(body))[0], itertools.count()
        sys.setprofile(lambda frame, *_: "lazy" in frame.f_code.co_filename and next(counter))
        try:
            with torch.no_grad(), dm.set_tile_bytes(4096):
                layer(*graph())
        finally:
            sys.setprofile(None)
        return next(counter)

    assert calls(400) < 22 * calls(20)


def test_too_many_rows_are_refused_at_once():
    rows = torch.ones(1, 4).expand(2**31, 4)
    with pytest.raises(ValueError, match="at most"):
        dm.map_messages(torch.tanh, torch.tensor([[0, 1], [1, 2]]), source=rows)


def kind_of_layer(name):
    if name in own.CASES:
        return own.converted(name, own.CASES[name][0](own.CASES[name][1])), own.inputs()
    if name in bench_whole.RATES:
        model = dm.convert(getattr(whole_models, name)(WIDTH, 2), {"*#*": 0.2}, verbose=False)
        return model, bench_whole.inputs_of(name, 2000)
    layer = dm.convert(zoo.make_layer(name, WIDTH), {"*#*": 0.2}, verbose=False)
    return layer, zoo.make_inputs(name, WIDTH)


@pytest.mark.filterwarnings("ignore:.*builds its message matrix")
@pytest.mark.parametrize(
    "name",
    [*own.CASES, *bench_whole.RATES, *[name for name in zoo.CLASSES if name not in zoo.NEEDS]],
)
def test_a_step_leaves_no_tensor_to_the_collector(name):
    layer, inputs = kind_of_layer(name)

    def step():
        out = layer(**inputs) if isinstance(inputs, dict) else layer(*inputs)
        total = sum(t.sum() for t in torch.utils._pytree.tree_leaves(out) if torch.is_tensor(t))
        if total.requires_grad:
            total.backward()

    with dm.set_tile_bytes(2048):
        step()
        while gc.collect():  # an earlier test's garbage may take several rounds
            pass
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            step()
            gc.collect()
            left = [weakref.ref(value) for value in gc.garbage if isinstance(value, torch.Tensor)]
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
    assert not left
