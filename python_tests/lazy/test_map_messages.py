"""map_messages against the matrix, and tiles with the rest of PyTorch."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn import BatchNorm1d, Dropout, Linear, Sequential, Tanh
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dropmessage_kernels as dm
from examples import mesh_graph_net

from .. import oracle
from ..cases import MODES, REDUCTIONS, Allocations

pytestmark = [
    pytest.mark.filterwarnings("error:.*builds its message matrix"),
    pytest.mark.usefixtures("tiles_of_8_edges"),
]
SOURCES, TARGETS, EDGES, WIDTH = 7, 11, 60, 10


@pytest.fixture
def tiles_of_8_edges():
    with dm.set_tile_bytes(8 * WIDTH * 8):
        yield


def case(*middle, device="cpu"):
    """A bipartite graph with a hub, a node without edges on each side, and an MLP."""
    edge_index = torch.stack([torch.randint(n - 1, (EDGES,)) for n in (SOURCES, TARGETS)])
    edge_index[1, torch.rand(EDGES) < 0.4] = 2
    shapes = ((SOURCES, WIDTH), (TARGETS, WIDTH), (EDGES, 3))
    rows = [torch.randn(shape, dtype=float, device=device, requires_grad=True) for shape in shapes]
    mlp = Sequential(Linear(2 * WIDTH + 3, WIDTH), *middle, Tanh(), Linear(WIDTH, 6))
    return edge_index.to(device), rows, mlp.double().to(device)


def mapped(mlp, graph, rows, **options):
    keywords = dict(zip(("source", "target", "edge"), rows, strict=True))
    return dm.map_messages(lambda *parts: mlp(torch.cat(parts, 1)), graph, **keywords | options)


def built(mlp, edge_index, rows, factors=1.0, reduce="sum"):
    messages = mlp(torch.cat([rows[0][edge_index[0]], rows[1][edge_index[1]], rows[2]], 1))
    return oracle.reduce_rows(messages.cpu() * factors, edge_index[1].cpu(), TARGETS, reduce)


def with_gradients(out, rows, mlp, **options):
    return [out.cpu(), *torch.autograd.grad(out.sin().sum(), [*rows, *mlp.parameters()], **options)]


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("mode", MODES)
def test_it_equals_the_masked_matrix(target, reduce, mode):
    if (
        target.backend in ("triton", "emulated-cuda")
        and target.device == "cpu"
        and MODES.index(mode) != REDUCTIONS.index(reduce)
    ):
        pytest.skip("slow here, so each mode and reduction comes once")
    edge_index, rows, mlp = case(device=target.device)
    p = torch.rand(SOURCES) / 2 if mode in ("message", "node") else 0.3
    ids = {"edge_id": torch.randperm(EDGES) << 33, "source_id": torch.randperm(SOURCES)}
    weight, mask = torch.rand(EDGES, dtype=float), {"seed": 5, "step": 2, "mode": mode}
    moved = {name: t.to(target.device) for name, t in {"edge_weight": weight, **ids}.items()}
    graph = dm.Graph(edge_index, (SOURCES, TARGETS), **moved)
    rate = p.to(target.device) if torch.is_tensor(p) else p
    out = mapped(mlp, graph, rows, p=rate, reduce=reduce, backend=target.backend, **mask)
    factors = oracle.factors(edge_index[0].cpu(), 6, p, **mask, **ids) * weight[:, None]
    expected = built(mlp, edge_index, rows, factors, reduce)
    assert_close(with_gradients(out, rows, mlp), with_gradients(expected, rows, mlp))


@pytest.mark.parametrize("size", [1, 300, 5000, None])
def test_the_size_of_a_tile_changes_nothing(size):
    edge_index, rows, mlp = case()
    expected = with_gradients(mapped(mlp, edge_index, rows, seed=1), rows, mlp)
    with dm.set_tile_bytes(size):
        assert_close(with_gradients(mapped(mlp, edge_index, rows, seed=1), rows, mlp), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_batch_norm_sees_all_edges_and_updates_once(compiled):
    edge_index, rows, mlp = case(BatchNorm1d(WIDTH))
    stock = copy.deepcopy(mlp)
    torch.compiler.reset()
    function = torch.compile(mapped, fullgraph=True, backend="aot_eager") if compiled else mapped
    for training in (True, True, False):
        out = function(mlp.train(training), edge_index, rows, p=0.0)
        expected = built(stock.train(training), edge_index, rows)
        assert_close(with_gradients(out, rows, mlp), with_gradients(expected, rows, stock))
        assert_close(mlp.state_dict(), stock.state_dict())


def test_batch_norm_loses_no_digits_to_an_offset():
    edge_index, e = torch.randint(5, (2, 400)), torch.randn(400, 16) + 1e3
    norm = BatchNorm1d(16)
    out = dm.map_messages(lambda e: norm(e * 2), edge_index, edge=e, size=5, p=0.0)
    expected = oracle.reduce_rows(norm.double()(e.double() * 2), edge_index[1], 5, "sum")
    assert_close(out.double(), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_dropout_draws_the_same_in_backward(compiled):
    loops, x, drop = (
        torch.arange(300).repeat(2, 1),
        torch.ones(300, 16).requires_grad_(),
        Dropout(0.25),
    )

    def function(x):
        return dm.map_messages(lambda j, i: drop(j * i.detach()), loops, source=x, target=x, p=0.0)

    torch.compiler.reset()
    function = (
        torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    )
    out = function(x)
    assert_close(torch.autograd.grad(out.sum(), x)[0], out)
    assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert not out.equal(function(x))


@pytest.mark.parametrize("middle", [[], [BatchNorm1d(WIDTH)]], ids=["plain", "batch norm"])
@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize("registered", [False, True])
def test_forces_have_gradients(middle, reduce, registered):
    edge_index, rows, mlp = case(*middle)
    with Allocations() if registered else torch.enable_grad():  # a mode gets the registered op
        ours = mapped(mlp, edge_index, rows, p=0.3, seed=1, reduce=reduce)
    found = []
    for out in (
        ours,
        built(mlp, edge_index, rows, oracle.factors(edge_index[0], 6, 0.3, 1), reduce),
    ):
        force = with_gradients(out, rows, mlp, create_graph=True)[1]
        found.append(with_gradients(force, rows, mlp, materialize_grads=True))
    assert_close(*found)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_sees_the_same(reentrant):
    (edge_index, rows, mlp), found = case(Dropout(0.3)), []
    for wrap in (lambda f, *a: f(*a), lambda f, *a: checkpoint(f, *a, use_reentrant=reentrant)):
        torch.manual_seed(1)
        leaves = [tensor.detach().requires_grad_() for tensor in rows]
        wrap(lambda *given: mapped(mlp, edge_index, given), *leaves).sin().sum().backward()
        found.append([leaf.grad for leaf in leaves])
    assert_close(*found, rtol=0, atol=0)


@pytest.mark.slow
def test_inductor_compiles_it_once_for_all_sizes():
    layer = dm.convert(pyg.EdgeConv(pyg.MLP([2 * WIDTH, 16, 4]), aggr="mean"), 0.0, verbose=False)
    stock = dm.revert(copy.deepcopy(layer))
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for nodes in (13, 17, 30):
        x, edges = (
            torch.randn(nodes, WIDTH, requires_grad=True),
            torch.randint(nodes, (2, 9 * nodes)),
        )
        with torch.compiler.set_stance("fail_on_recompile" if nodes > 13 else "default"):
            found = [with_gradients(m(x, edges), [x], m) for m in (compiled, stock)]
        assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("aggr", "options"),
    [
        *[(name, {}) for name in ("max", "min", "var", "std", "softmax")],
        ("std", {"semi_grad": True}),
        ("softmax", {"semi_grad": True, "t": 2.0}),
        ("softmax", {"learn": True, "channels": 6}),
        (["mean", "std", "max", "softmax"], {}),
        (["sum", "var"], {"mode": "proj", "mode_kwargs": {"in_channels": 6, "out_channels": 3}}),
    ],
    ids=str,
)
def test_aggregations_over_a_hub_with_ties(aggr, options):
    stock = pyg.EdgeConv(Linear(2 * WIDTH, 6), aggr, aggr_kwargs=options).double()
    edge_index, (x, y, _), _ = case()
    x, stock.nn.bias.data[:] = x.detach()[torch.arange(SOURCES) % 3].requires_grad_(), 0
    ours = dm.convert(copy.deepcopy(stock), verbose=False)
    assert dm.explain(ours, (x, y), edge_index)[0].way == "generated"
    assert_close(*[with_gradients(m((x, y), edge_index), [x, y], m) for m in (ours, stock)])


@pytest.mark.parametrize(
    "fn",
    [lambda j, i, e: (j, i, e), lambda j, i, e: (j + 0 * i, i, e)],
    ids=["on nodes", "in tiles"],
)
def test_the_nodes_may_change_before_backward(fn):
    edge_index, rows, mlp = case()
    edge_index[0, 0] = SOURCES - 1  # all are read
    expected, source = with_gradients(built(mlp, edge_index, rows), rows, mlp), rows[0] * 1
    out = dm.map_messages(
        lambda *parts: mlp(torch.cat(fn(*parts), 1)),
        edge_index,
        source=source,
        target=rows[1],
        edge=rows[2],
        p=0.0,
    )
    source += 1
    assert_close(with_gradients(out, rows, mlp), expected)


def test_a_function_that_mixes_edges_warns_and_is_right():
    edge_index, (x, _, _), _ = case()
    with pytest.warns(RuntimeWarning, match="because it calls cumsum"):
        out = dm.map_messages(
            lambda j: j.cumsum(0), edge_index, source=x, size=(SOURCES, TARGETS), p=0.0
        )
    assert_close(out, oracle.reduce_rows(x[edge_index[0]].cumsum(0), edge_index[1], TARGETS, "sum"))


@pytest.mark.parametrize("way", ["tiles", "small", "compiled"])
def test_each_result_has_its_rate_mode_and_reduction(way):
    edge_index, rows, mlp = case()
    (source, target), weight = edge_index, torch.rand(EDGES, dtype=float)

    def fn(j, i, e):
        state = mlp(torch.cat([j, i, e], 1))
        return state, state, (j - i)[:, :3] * state[:, :1], j

    def ours(graph):
        options = {"p": (0.0, 0.3, 0.5, 0.2), "mode": ("message", "message", "edge", "message")}
        keywords = dict(zip(("source", "target", "edge"), rows, strict=True))
        reduce = ["none", "sum", "mean", "max"]
        return dm.map_messages(fn, graph, **keywords, **options, reduce=reduce, seed=4)

    torch.compiler.reset()
    function = (
        torch.compile(ours, fullgraph=True, backend="aot_eager") if way == "compiled" else ours
    )
    with dm.set_tile_bytes(None if way == "small" else 640):
        actual = function(dm.Graph(edge_index, (SOURCES, TARGETS), edge_weight=weight))
    expected = list(fn(rows[0][source], rows[1][target], rows[2]))
    for k, p, mode, how in [
        (1, 0.3, "message", "sum"),
        (2, 0.5, "edge", "mean"),
        (3, 0.2, "message", "max"),
    ]:
        keep = oracle.factors(source, expected[k].shape[1], p, 4, step=k << 16, mode=mode)
        expected[k] = oracle.reduce_rows(expected[k] * keep * weight[:, None], target, TARGETS, how)
    flat = [torch.cat([out.flatten() for out in outs]) for outs in (actual, expected)]
    assert_close(*[with_gradients(out, rows, mlp) for out in flat])


def test_no_edges():
    x, none = torch.ones(3, 2), torch.zeros(2, 0, dtype=int)
    assert dm.map_messages(torch.mul, none, source=x, target=x).equal(0 * x)


X, LOOPS = torch.ones(3, 40), torch.arange(3).repeat(2, 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"source": X, "edge": X}, ValueError, "edge has 3 rows, but the graph has 6 edges"),
        ({"source": (X, X[:2])}, ValueError, "source has 2 rows"),
        ({"source": X[:2]}, IndexError, "the index 2"),
        ({"target": [X, None]}, TypeError, "target must be a dense tensor.*NoneType"),
        ({"edge": X.repeat(2, 1)}, ValueError, "needs its size="),
        ({"source": X, "reduce": "std"}, ValueError, "'std'"),
        ({"source": X, "p": (0.1, 0.2)}, ValueError, "must return 2 results, got 1"),
        ({"source": X, "p": [0.1], "mode": ["edge"] * 2}, ValueError, r"have \[1, 2\] entries"),
        ({"source": X, "p": [0.1], "reduce": "none"}, ValueError, r"p\[0\] must be 0"),
        ({"source": X, "fn": lambda j: j > 0}, TypeError, "torch.bool"),
        ({"source": X, "fn": lambda j: j.sum(0)}, ValueError, r"6 edges, got shape \[40\]"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        dm.map_messages(**{"fn": lambda *rows: rows[0], "graph": LOOPS} | options)


class ByHand(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GATConv(WIDTH, 8, heads=2, edge_dim=3)

    def forward(self, x, edge_index, e):
        x = self.conv(x, edge_index, e)
        x = torch.zeros_like(x).index_add(0, edge_index[1], x[edge_index[0]])
        return pyg.global_add_pool(x, torch.zeros(len(x), dtype=int))


def test_explain_names_what_is_done_by_hand():
    edge_index, (_, x, e), _ = case()
    report = dm.explain(dm.convert(ByHand().double(), 0.3, verbose=False), x, edge_index, e)
    assert report.by_hand == {"": [f"{__file__}:{ByHand.forward.__code__.co_firstlineno + 2}"]}
    assert "by_hand=True" in str(report).splitlines()[-1]
    assert report[0].way == "kernel"


def test_the_example_learns():
    with dm.set_tile_bytes(1 << 16):
        losses = mesh_graph_net.main(["--side", "12", "--steps", "30"])
    assert losses[-1] < losses[0] / 5
