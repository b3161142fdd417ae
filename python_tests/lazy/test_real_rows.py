"""Scatters and gathers of real rows by a layer's own targets, which borrow its sort."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch.profiler import profile
from torch_geometric.utils import scatter, softmax

import dropmessage_kernels as dm

from ..nn.test_zoo import ALMOST_NONE
from .test_rules import EDGES, NODES, Any, check, inputs

pytestmark = pytest.mark.usefixtures("tiny_tiles")


def onto(how, include_self):
    def reduced(rows, index):
        out = torch.linspace(-1, 1, NODES * 2, dtype=float).view(NODES, 2)
        index = index[:, None].expand(-1, 2)
        return out.scatter_reduce(0, index, rows, how, include_self=include_self)

    return reduced


def pygs(how):
    return lambda rows, index: scatter(rows, index, 0, NODES, how)


SPELLINGS = {
    **{how: pygs(how) for how in ("sum", "mean", "max", "min")},
    **{f"{how}, {own}": onto(how, own) for how in ("sum", "mean", "amax") for own in (True, False)},
    "index_add": lambda rows, index: rows.new_ones(NODES, 2).index_add_(0, index, rows),
    "a vector": lambda rows, index: pygs("sum")(rows[:, 0], index)[:, None],
    "three axes": lambda rows, index: pygs("max")(rows[:, None], index)[:, 0],
    "fewer nodes": lambda rows, index: scatter(rows, index),
}
ROWS = {
    "real": lambda j, e: e[:, :2],
    "a lazy score": lambda j, e: (j * e).view(-1, 2, 3).sum(2),
    "with ties": lambda j, e: e[:, :2] - e[:, :2].detach() + e[:, :2].detach().sign().relu(),
}


@pytest.mark.filterwarnings("ignore:.*message-passing hooks")
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_they_are_stocks(spelling, rows, flow):
    def body(m, j, i, e, w):
        back = SPELLINGS[spelling](ROWS[rows](j, e), m.index)[m.index]
        return j * back.mul_(2).sum(1, keepdim=True)

    assert check(body, flow=flow).fused


def test_a_softmax_has_a_second_derivative():
    def body(m, j, i, e, w):
        return softmax((i * j).sum(1, keepdim=True), m.index, num_nodes=NODES) * j

    layer, given = dm.convert(Any(body).double(), ALMOST_NONE, verbose=False), inputs()
    given["edge_index"][1, : EDGES // 2] = 0
    x = given.pop("x")
    assert torch.autograd.gradgradcheck(lambda x: layer(x, **given), x, fast_mode=True)


@pytest.mark.parametrize("kind", [pyg.GATv2Conv, pyg.TransformerConv])
def test_pygs_softmax_takes_no_scatter_of_floats(kind):
    def scatters(layer):
        with profile(record_shapes=True) as run:
            layer(given["x"], given["edge_index"]).sum().backward()
        names = ("aten::scatter", "aten::index_add")
        return [e for e in run.events() if e.name.startswith(names) and "double" in e.input_dtypes]

    stock, given = kind(6, 20, heads=2).double(), inputs()
    ours = dm.convert(copy.deepcopy(stock), 0.3, verbose=False)
    by_heads = [
        [e.name for e in scatters(m) if e.input_shapes[0] == [NODES, 2]] for m in (ours, stock)
    ]
    assert not by_heads[0]
    assert by_heads[1]
