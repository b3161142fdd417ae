"""The mask falls on what is summed into the nodes, and on nothing else."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch_geometric.utils import scatter, softmax

import dropmessage_kernels as dm

from .. import oracle
from .test_convert import drawn_seed

pytestmark = [
    pytest.mark.filterwarnings("ignore:dm.convert", "ignore:.*builds its message matrix"),
    pytest.mark.usefixtures("any_tiles"),
]
NODES, EDGES, WIDTH, P = 10, 40, 12, 0.4


class Gates(pyg.MessagePassing):
    """`body(gate, index, keep)` is its `aggregate`. Stock, it is given the mask as `keep`."""

    def __init__(self, body):
        super().__init__()
        self.body, self.keep = body, 1.0

    def forward(self, x, edge_index, e):
        return self.propagate(edge_index, x=x, e=e)

    def message(self, x_i, x_j, e):
        return (x_i - x_j + e).sigmoid()

    def aggregate(self, inputs, index):
        return self.body(inputs, index, self.keep)


class WithSources(Gates):
    def aggregate(self, inputs, index, x_j):
        return self.body(inputs, index, self.keep, x_j)


class InUpdate(Gates):
    def update(self, inputs):
        return inputs[0] / (inputs[1] + 1)


class OwnPropagate(Gates):
    def propagate(self, edge_index, x, e):
        self.calls = 1
        gate = self.message(x[edge_index[1]], x[edge_index[0]], e)
        return self.body(gate, edge_index[1], self.keep)


class AroundPropagate(Gates):
    def propagate(self, edge_index, **kwargs):
        return 2 * super().propagate(edge_index, **kwargs)[0]


def total(rows, index, reduce="sum"):
    return scatter(rows, index, 0, NODES, reduce)


def with_state(gate, index, keep):
    return total(gate * keep, index), gate


def in_place(gate, index, keep):
    above, below = gate.new_zeros(NODES, WIDTH), gate.new_ones(NODES, WIDTH)
    above.index_add_(0, index, gate * gate * keep)
    below.index_add_(0, index, gate).clamp_(min=1.5)
    return above * below.reciprocal()


def in_groups(gate, index, keep):
    return (gate * keep).view(NODES, -1, WIDTH).sum(1)


def normalised_result(gate, index, keep):
    out = total(gate * keep, index)
    return out / (out.norm(dim=1, keepdim=True) + 1)


CASES = {
    "an edge state": (Gates, with_state),
    "a gated mean": (
        WithSources,
        lambda g, i, keep, x: total(g * x * keep, i) / (total(g, i) + 1e-6),
    ),
    "its sums apart": (WithSources, lambda g, i, keep, x: (total(g * x * keep, i), total(g, i))),
    "a quotient": (Gates, lambda g, i, keep: total(g * g * keep, i) / (total(g, i) + 1)),
    "in update": (InUpdate, lambda g, i, keep: (total(g * g * keep, i), total(g, i))),
    "in place": (Gates, in_place),
    "a softmax": (Gates, lambda g, i, keep: total(softmax(g, i, num_nodes=NODES) * g * keep, i)),
    "two sums": (Gates, lambda g, i, keep: total(g, i, "mean") + total(g * keep, i, "max")),
    "some edges": (Gates, lambda g, i, keep: total((g * keep)[i > 3], i[i > 3])),
    "groups": (Gates, in_groups),
    "a normalised result": (Gates, normalised_result),
    "its own propagate": (OwnPropagate, with_state),
    "around propagate": (AroundPropagate, with_state),
}


NAMED = {"a quotient": 0, "in update": 0, "in place": 0, "a softmax": 2, "two sums": 1}


def converted(name, stock):
    rate = {f"#{NAMED[name]}": P} if name in NAMED else P
    return dm.convert(copy.deepcopy(stock), rate, verbose=False)


def factors(name, given):
    return oracle.factors(given[1][0], WIDTH, P, drawn_seed(), step=NAMED.get(name, 0) << 16)


def inputs():
    x, e = (torch.randn(n, WIDTH, dtype=float, requires_grad=True) for n in (NODES, EDGES))
    return x, torch.randint(NODES, (2, EDGES)), e


def run(layer, given):
    outs = layer(*given)
    outs = outs if isinstance(outs, tuple) else (outs,)
    return outs, torch.autograd.grad(sum(out.sin().sum() for out in outs), given[::2])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("hooked", [False, True])
def test_the_mask_is_on_the_messages_alone(name, hooked):
    stock, given = CASES[name][0](CASES[name][1]), inputs()
    ours = converted(name, stock)
    if hooked:
        ours.register_message_forward_hook(lambda *_: None)
    assert_close(run(ours.eval(), given), run(stock, given))
    for _ in range(2):  # the second time, it knows whether the messages are handed back
        stock.keep = factors(name, given)
        assert_close(run(ours.train(), given), run(stock, given))


@pytest.mark.parametrize("name", ["an edge state", "a gated mean", "a softmax"])
def test_it_compiles_whole(name):
    stock, given = CASES[name][0](CASES[name][1]), inputs()
    torch.compiler.reset()
    ours = converted(name, stock)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    stock.keep = factors(name, given)
    assert_close(run(compiled, given), run(stock, given))


@pytest.mark.parametrize("name", ["an edge state", "a gated mean", "a softmax", "two sums"])
def test_its_sums_need_no_matrix(name):
    report = dm.explain(converted(name, CASES[name][0](CASES[name][1])), *inputs())
    assert {row.way for row in report} == {"generated"}
    assert [row.name for row in report][-1] == (f"#{NAMED[name]}" if name in NAMED else "")


@pytest.mark.parametrize("name", NAMED)
def test_several_sums_are_listed_with_their_lines(name):
    layer = dm.convert(CASES[name][0](CASES[name][1]), P, verbose=False)
    with pytest.raises(ValueError, match=r"(?s)names none.*#0  \S*test_own_aggregate.py:\d+.*#1"):
        layer(*inputs())
    layer.message_dropout = {"#*": P}
    assert not torch.allclose(layer(*(given := inputs())), layer.eval()(*given))


def test_a_rate_for_a_sum_that_does_not_exist_warns():
    with pytest.warns(RuntimeWarning, match="none of its sums has a rate"):
        dm.convert(Gates(with_state), {"#1": P}, verbose=False)(*inputs())


class AsPygWould(Gates):
    """It sends two messages through the stock aggregation."""

    aggregate = pyg.MessagePassing.aggregate

    def propagate(self, edge_index, **kwargs):
        size = self._check_input(edge_index, None)
        found = self._collect(self._user_args, edge_index, size, kwargs)
        gate = self.message(**self.inspector.collect_param_data("message", found))
        keywords = self.inspector.collect_param_data("aggregate", found)
        return self.aggregate(gate[:, :3], **keywords), self.aggregate(gate * self.keep, **keywords)


def test_an_own_propagate_is_followed_and_its_sums_are_named():
    stock, given = AsPygWould(None), inputs()
    ours = converted("two sums", stock)
    stock.keep = factors("two sums", given)
    assert_close(run(ours, given), run(stock, given))
    assert [(row.name, row.fused) for row in dm.explain(ours, *given)] == [
        ("#0", True),
        ("#1", True),
    ]


class Summing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, rows, index: total(rows, index))


@pytest.mark.parametrize(
    "body", [lambda gate, index, _: gate * 2, lambda gate, index, _: Summing.apply(gate, index)]
)
def test_where_no_rule_decides_it_refuses(body):
    layer = dm.convert(Gates(body), P, verbose=False)
    with pytest.raises(NotImplementedError, match="leave it out with layers="):
        layer(*inputs())
    layer.eval()(*inputs())
