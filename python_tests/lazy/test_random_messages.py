"""Random `message` functions, on inputs that show a digit lost or an unread row touched.

The truth is stock PyG in float64. The converted layer may be off by twice what stock PyG is off by
at the same precision. Where terms cancel, that depends on the edges' order, so stock runs on three.
"""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch_geometric.utils import scatter

import dropmessage_kernels as dm

from .. import oracle
from ..nn.test_convert import drawn_seed

NODES, UNREAD, EDGES, WIDTH = 9, 2, 40, 12


def heads(value):
    return value.view(-1, 2, WIDTH // 2)


STEPS = [
    lambda a, b, m, e, w: a + b, lambda a, b, m, e, w: a - b, lambda a, b, m, e, w: a * b,
    lambda a, b, m, e, w: a + e, lambda a, b, m, e, w: e - a, lambda a, b, m, e, w: a * e,
    lambda a, b, m, e, w: a * w[:, None], lambda a, b, m, e, w: a / (w[:, None].abs() + 0.5),
    lambda a, b, m, e, w: a.relu(), lambda a, b, m, e, w: F.leaky_relu(a, -0.5),
    lambda a, b, m, e, w: 0.3 - a * -1.7, lambda a, b, m, e, w: a * m.gain,
    lambda a, b, m, e, w: a + m.gain, lambda a, b, m, e, w: m.lin(a),
    lambda a, b, m, e, w: m.of_both(torch.cat([a, b], -1)), lambda a, b, m, e, w: a + m.of_edge(e),
    lambda a, b, m, e, w: (heads(a) * heads(e)[:, :, :1]).flatten(1),
    lambda a, b, m, e, w: (heads(e) * (heads(a) * heads(b)).sum(-1, True)).flatten(1),
    lambda a, b, m, e, w: e * (a * m.gain).sum(1)[:, None], lambda a, b, m, e, w: a.sigmoid(),
    lambda a, b, m, e, w: F.layer_norm(a, [WIDTH]),
    lambda a, b, m, e, w: a / a.norm(2, 1, True).clamp(min=0.1),
    lambda a, b, m, e, w: a.float().to(a.dtype), lambda a, b, m, e, w: (a * 1).relu_(),
    lambda a, b, m, e, w: F.dropout(a, m.rate),
    lambda a, b, m, e, w: (m.lin(e) * w[:, None])[:, 3:9].repeat(1, 2) * a,
]  # fmt: skip
AGGREGATIONS = ["sum", "mean", "var", "max", "softmax", ["min", "mean"], "sum", "min", "std"]
PRECISIONS = {  # the dtype, the offset of the features, and autocast
    "times": (torch.float64, 1.7e9, False),
    "offset": (torch.float32, 1e4, False),
    "plain": (torch.float32, 0.0, False),
    "autocast": (torch.float32, 1e3, True),
    "float16": (torch.float16, 0.0, False),
    "bfloat16": (torch.bfloat16, 8.0, False),
}


class Random(pyg.MessagePassing):
    def __init__(self, seed, starts_with_difference):
        super().__init__(AGGREGATIONS[seed % len(AGGREGATIONS)])
        self.seed, self.starts_with_difference, self.rate = seed, starts_with_difference, 0.0
        self.lin, self.of_both = pyg.Linear(-1, WIDTH), torch.nn.LazyLinear(WIDTH)
        self.of_edge, self.gain = pyg.Linear(-1, WIDTH), torch.nn.Parameter(torch.randn(WIDTH))

    def forward(self, x, edge_index, e, w):
        return self.propagate(edge_index, x=x, e=e, w=w)

    def message(self, x_j, x_i, e, w):
        choice = random.Random(self.seed).choice
        values = [x_j - x_i] if self.starts_with_difference else [x_i, x_j]
        for _ in range(1 + self.seed % 4):
            values.append(choice(STEPS)(values[-1], choice(values), self, e, w))
        return values[-1]


def results(layer, inputs, dtype, autocast=False, order=slice(None)):
    """The output, and the gradients of the inputs and of the parameters that have been made."""
    x, e, w = (t.to(dtype).requires_grad_() for t in inputs[1:])
    torch.manual_seed(1)  # for the lazy parameters
    with torch.autocast("cpu", enabled=autocast):
        out = layer(x, inputs[0][:, order], e[order], w[order])
    made = [p for p in layer.parameters() if not torch.nn.parameter.is_lazy(p)]
    grad = torch.arange(out.numel()).cos().view_as(out).to(out.dtype)
    return [out, *torch.autograd.grad(out, [x, e, w, *made], grad, materialize_grads=True)]


def inputs_for(dtype, offset):
    edge_index = torch.randint(NODES - UNREAD, (2, EDGES))
    edge_index[1, :12] = 3  # more than a tile has
    x, e, w = (torch.randn(s, dtype=float) for s in ((NODES, WIDTH), (EDGES, WIDTH), (EDGES,)))
    x[-1], x[-2] = torch.inf, torch.nan
    return [edge_index, *[t.to(dtype).detach() for t in (x + offset, e, w)]]


@pytest.mark.filterwarnings("error:.*builds its message matrix")
@pytest.mark.parametrize("seed", range(70))
@pytest.mark.parametrize("precision", PRECISIONS)
def test_it_keeps_what_stock_keeps(seed, precision):
    torch.manual_seed(seed)
    dtype, offset, autocast = PRECISIONS[precision]
    stock, inputs = Random(seed, offset > 0).to(dtype), inputs_for(dtype, offset)
    twin = copy.deepcopy(stock).to(dtype)  # PyG 2.6 copies a lazy weight as float32
    ours = dm.convert(twin, 0.0, verbose=False)
    orders = (slice(None), inputs[0][1].argsort(stable=True), torch.randperm(EDGES))
    expected = zip(
        *[results(stock, inputs, dtype, autocast, order) for order in orders], strict=True
    )
    with dm.set_tile_bytes(8 * WIDTH * dtype.itemsize):
        actual = results(ours, inputs, dtype, autocast)
    truth = results(copy.deepcopy(stock).double(), inputs, torch.float64)
    rounding = torch.finfo(torch.bfloat16 if autocast else dtype).eps
    rounding = max(rounding, 1e-7)  # one of the steps goes through float32
    for place, (got, want, true) in enumerate(zip(actual, expected, truth, strict=True)):
        assert got.dtype == want[0].dtype
        error = (torch.stack(want) - true).abs().max()
        allowed = 2 * error + 8 * rounding * true.abs().max().clamp(min=1)
        assert allowed.isfinite(), "the case itself overflows"
        assert (got - true).abs().max() <= allowed, f"result {place}"


@pytest.mark.filterwarnings("ignore:.*builds its message matrix")
@pytest.mark.parametrize("seed", sorted({*range(70)} - {46, 57}))  # those send only zeros
def test_the_mask_is_that_of_the_built_matrix(seed):
    torch.manual_seed(seed)
    stock, inputs = Random(seed, False).double(), inputs_for(torch.float64, 0)
    results(stock, inputs, torch.float64)
    rate, mode = (
        [0.3, torch.rand(NODES) / 2][seed % 2],
        ["message", "edge", "feature", "node", "message"][seed % 5],
    )
    ours, built = (
        dm.convert(copy.deepcopy(stock), rate, drop_mode=mode, verbose=False) for _ in range(2)
    )
    built.register_message_forward_hook(lambda *_: None)
    with dm.set_tile_bytes(8 * WIDTH * 8):
        actual, expected = (results(layer, inputs, torch.float64) for layer in (ours, built))
    count = (
        1 if isinstance(stock.aggr, list) else None
    )  # PyG breaks ties among dropped zeros its way
    assert_close(actual[:count], expected[:count], atol=1e-5, rtol=1e-5)

    # Both could be wrong alike, so the oracle's mask goes on stock's messages too.
    torch.manual_seed(1)
    keep = oracle.factors(inputs[0][0], WIDTH, rate, drawn_seed(), mode=mode)
    stock.register_message_forward_hook(lambda _, __, messages: messages * keep)
    masked = results(stock, inputs, torch.float64)[0]
    assert_close(actual[0], masked, atol=1e-5, rtol=1e-5)
    assert masked.any()


@pytest.mark.filterwarnings("error:.*builds its message matrix")
@pytest.mark.parametrize("seed", range(36))
def test_with_random_dropout_the_gradient_is_the_finite_difference(seed):
    class Noisy(Random):
        def message(self, x_j, x_i, e, w):
            return F.dropout(super().message(x_j, x_i, e, w), 0.3)

    torch.manual_seed(seed)
    layer, (edge_index, *leaves) = Noisy(seed, False).double(), inputs_for(torch.float64, 0)
    results(layer, [edge_index, *leaves], torch.float64)
    layer, leaves = (
        dm.convert(layer, 0.2 * (seed % 2), verbose=False),
        [t.nan_to_num(0, 0) for t in leaves],
    )
    layer.rate, directions = 0.2, [torch.randn_like(leaf) for leaf in leaves]

    def moved(by):
        torch.manual_seed(1)
        x, e, w = (leaf + by * way for leaf, way in zip(leaves, directions, strict=True))
        return layer(x, edge_index, e, w).sin().sum()

    with dm.set_tile_bytes(8 * WIDTH * 8):
        zero = torch.zeros((), dtype=float, requires_grad=True)
        (slope,) = torch.autograd.grad(moved(zero), zero)
        expected = (moved(zero + 3e-5) - moved(zero - 3e-5)) / 6e-5
    assert slope.item() == pytest.approx(expected.item(), rel=0.02, abs=0.05)


GATHERS = [
    lambda x, index: x[index],
    lambda x, index: x.index_select(0, index),
    lambda x, index: torch.index_select(x, -2, index),
    lambda x, index: x.gather(0, index[:, None].expand(-1, WIDTH)),
    lambda x, index: F.embedding(index, x),
    lambda x, index: x[index, :],
    lambda x, index: x.take_along_dim(index[:, None].repeat(1, WIDTH), 0),
]
SUMS = [
    lambda out, i, rows: out.index_add(0, i, rows),
    lambda out, i, rows: out.index_add_(0, i.int(), rows),
    lambda out, i, rows: out.scatter_add_(0, i[:, None].expand_as(rows), rows),
    lambda out, i, rows: torch.scatter_add(out, 0, i.view(-1, 1).repeat(1, WIDTH), rows),
    lambda out, i, rows: out.index_put_((i,), rows, accumulate=True),
    lambda out, i, rows: out.scatter_reduce(0, i[:, None].expand_as(rows), rows, "sum"),
    lambda out, i, rows: scatter(rows, i, 0, NODES, "mean"),
    lambda out, i, rows: scatter(rows, i, 0, NODES, "max"),
    lambda out, i, rows: out.index_reduce(0, i, rows, "amin", include_self=False),
]


class ByHand(torch.nn.Module):
    """Random's message, gathered and summed in one of the idioms of published code."""

    def __init__(self, seed):
        super().__init__()
        self.seed, self.starts_with_difference, self.rate, self.keep = seed, seed % 2, 0.0, 1.0
        self.lin, self.of_edge = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH)
        self.of_both = torch.nn.Linear(2 * WIDTH, WIDTH)
        self.gain = torch.nn.Parameter(torch.randn(WIDTH))

    def forward(self, x, edge_index, e, w):
        source, target = [
            lambda: edge_index,
            lambda: (edge_index[0], edge_index[1]),
            lambda: edge_index.flip(0).unbind()[::-1],
            lambda: [row.clone() for row in edge_index],
            lambda: edge_index.t().contiguous().t(),
        ][self.seed % 5]()
        gather, total = GATHERS[self.seed % len(GATHERS)], SUMS[self.seed % len(SUMS)]
        messages = Random.message(self, gather(x, source), gather(x, target), e, w)
        messages = messages + gather(x, source).tanh()
        return total(x.new_zeros(NODES, WIDTH), target, messages * self.keep)


@pytest.mark.filterwarnings("error:.*builds its message matrix", "ignore:index_reduce")
@pytest.mark.parametrize("seed", range(63))
def test_by_hand_in_each_idiom(seed):
    torch.manual_seed(seed)
    stock, inputs = ByHand(seed).double(), inputs_for(torch.float64, 0)
    mode = ["message", "edge", "feature", "node"][seed % 4]
    ours = dm.convert(copy.deepcopy(stock), 0.3, drop_mode=mode, verbose=False)
    with dm.set_tile_bytes(8 * WIDTH * 8):
        (row,) = dm.explain(ours, inputs[1], inputs[0], *inputs[2:])
        assert row.bytes_avoided >= EDGES * WIDTH * 8
        expected = results(stock, inputs, torch.float64)
        assert_close(results(ours.eval(), inputs, torch.float64), expected, atol=1e-5, rtol=1e-5)
        actual = results(ours.train(), inputs, torch.float64)
    torch.manual_seed(1)
    stock.keep = oracle.factors(inputs[0][0], WIDTH, 0.3, drawn_seed(), mode=mode)
    count = 1 if seed % len(SUMS) > 6 else None  # torch shares a tie among dropped zeros
    assert_close(
        actual[:count], results(stock, inputs, torch.float64)[:count], atol=1e-5, rtol=1e-5
    )
