"""A layer that someone has changed, or that stores its results, is still the same model."""

import copy
import functools
import pickle
import subprocess
import sys
import types

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex

import dropmessage_kernels as dm
from dropmessage_kernels.nn import pyg_versions

from .test_same_model import INPUTS, NODES, WIDTH, assert_same, case, step

pytestmark = pytest.mark.filterwarnings(
    "ignore:dm.convert", "ignore:.*builds its message matrix", "ignore:Converting sparse"
)
OURS = ["GCN", "GAT", "SAGE", "GraphConv", "APPNP"]


def bent(method):
    @functools.wraps(method)
    def changed(*args, **kwargs):
        return method(*args, **kwargs).tanh()

    return changed


@pytest.mark.parametrize("name", [*OURS, "GATv2"])
@pytest.mark.parametrize(
    "method",
    [
        "message",
        "aggregate",
        "update",
        "forward",
        "propagate",
        "message_and_aggregate",
        "edge_update",
    ],
)
@pytest.mark.parametrize("where", ["class", "base", "instance"])
def test_a_patched_method_counts(monkeypatch, name, method, where):
    stock, ours, x, edges = case(name)
    if where == "instance":
        for layer in (stock, ours):
            own = bent(lambda self, *a, **k: getattr(type(self), method)(self, *a, **k))
            setattr(layer, method, types.MethodType(own, layer))
    else:
        kind = type(stock) if where == "class" else pyg.MessagePassing
        monkeypatch.setattr(kind, method, bent(getattr(kind, method)))
    for graph in (edges, INPUTS["CSR"](edges)):
        assert_same(ours(x, graph), stock(x, graph))


@pytest.mark.parametrize("name", ["GCN", "GAT", "SAGE", "GraphConv"])
@pytest.mark.parametrize("how", ["forward", "class", "hook", "global hook"])
@pytest.mark.parametrize("first", [False, True])
def test_a_changed_child_counts(monkeypatch, request, name, how, first):
    stock, ours, x, edges = case(name)
    dm.convert(ours, aggregate_first=first, verbose=False)
    children = [m for m in (*stock.modules(), *ours.modules()) if isinstance(m, pyg.Linear)]
    before = stock(x, edges)
    if how == "class":
        monkeypatch.setattr(pyg.Linear, "forward", bent(pyg.Linear.forward))
    elif how == "global hook":
        register = torch.nn.modules.module.register_module_forward_hook
        request.addfinalizer(
            register(lambda m, _, out: out.tanh() if m in children else out).remove
        )
    for child in children:
        if how == "forward":
            child.forward = bent(child.forward)
        elif how == "hook":
            child.register_forward_hook(lambda _, __, out: out.tanh())
    assert not torch.allclose(stock(x, edges), before)
    assert_same(ours(x, edges), stock(x, edges))


def test_a_propagate_that_goes_around_ours_is_refused():
    layer, _, x, edges = case("LG")
    layer.propagate = bent(layer.propagate)
    with pytest.raises(RuntimeError, match="propagate of its own"):
        dm.convert(layer, 0.5, verbose=False)(x, edges)


@pytest.mark.usefixtures("any_tiles")
@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("rate", [0.0, torch.zeros(NODES)], ids=["float", "per node"])
@pytest.mark.parametrize("kind", ["GraphConv", "SimpleConv", "GCNConv"])
def test_weighted_ties_share_their_gradient(kind, reduce, rate):
    stock = getattr(pyg, kind)(*[WIDTH] * 2 * (kind != "SimpleConv"), aggr=reduce)
    (_, _, x, edges), found = case("GCN"), []
    for layer in (dm.convert(copy.deepcopy(stock), rate, verbose=False), stock):
        weight, leaf = torch.ones(edges.shape[1], requires_grad=True), x.sign().requires_grad_()
        found.append(torch.autograd.grad(layer(leaf, edges, weight).sum(), [leaf, weight]))
    assert_same(*found)


def test_every_weighted_self_loop_gets_pygs_gradient():
    stock, ours, x, _ = case("GCN")
    edges, weight = torch.tensor([[0, 0, 1], [0, 0, 0]]), torch.rand(3, requires_grad=True)
    assert_same(*[torch.autograd.grad(m(x, edges, weight).sum(), weight) for m in (ours, stock)])


@pytest.mark.parametrize("kind", [pyg.SAGEConv, pyg.GraphConv])
def test_pygs_quirks_under_target_to_source(kind):
    stock, (_, _, x, edges) = (
        kind(WIDTH, 4, flow="target_to_source", root_weight=False)
        if kind is pyg.SAGEConv
        else kind(WIDTH, 4, flow="target_to_source"),
        case("GCN"),
    )
    ours = dm.convert(copy.deepcopy(stock), verbose=False)
    by_column = EdgeIndex(edges, sparse_size=(NODES, NODES)).sort_by("col")[0]
    pair = (x, x[:-1] if kind is pyg.SAGEConv else x.flip(0))
    assert_same(ours(pair, edges), stock(pair, edges))
    assert_same(step(ours, x, by_column), step(stock, x, by_column))


def test_a_sorted_edge_index_is_dropped_in_pygs_product_too():
    _, ours, x, edges = case("GraphConv")
    own = dm.convert(type("Own", (pyg.GraphConv,), {})(WIDTH, WIDTH), 0.5, verbose=False)
    own.load_state_dict(ours.state_dict())
    graph, ours.message_dropout, found = INPUTS["by column"](edges), 0.5, []
    for layer in (own, ours):
        torch.manual_seed(1)
        found.append(step(layer, x, graph))
    assert_same(*found)


class Memo(pyg.MessagePassing):
    smoothed = None

    def forward(self, x, edge_index):
        if self.smoothed is None:
            self.smoothed = self.propagate(edge_index, x=x)
        return self.smoothed


class MemoModel(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.first, self.last, self.store = kind(), pyg.GCNConv(WIDTH, 4), {}

    def forward(self, x, edge_index):
        if not self.store:
            self.store["x"] = self.first(x, edge_index).tanh()
        return self.last(self.store["x"], edge_index)


MEMOS = {
    "smoothed": Memo,
    "store": lambda: MemoModel(pyg.LGConv),
    "store ": lambda: MemoModel(lambda: pyg.APPNP(2, 0.1)),
}


@pytest.mark.parametrize("name", MEMOS)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("copied", [False, True])
def test_a_memoised_mask_is_never_used_again(name, training, copied):
    (_, _, x, edges), model = case("GCN"), dm.convert(MEMOS[name](), 0.5, verbose=False)
    model(x, edges)
    model = pickle.loads(pickle.dumps(model)) if copied else model
    with pytest.raises(RuntimeError, match=f"its attribute {name.strip()} "):
        model.train(training)(x, edges)


def test_a_memo_that_no_mask_made_is_fine():
    (_, _, x, edges), stock = case("GCN"), MemoModel(pyg.LGConv)
    ours = dm.convert(copy.deepcopy(stock), {"last": 0.5}, verbose=False)
    ours(x, edges)
    assert_same(ours.eval()(x, edges), stock(x, edges))
    assert b"dropmessage_kernels" not in pickle.dumps(dm.revert(ours))


class Recurrent(torch.nn.Module):
    """Carries a state, logs in training, and has a head for training alone."""

    def __init__(self):
        super().__init__()
        self.conv, self.head, self.state = pyg.LGConv(), pyg.LGConv(), 0

    def forward(self, x, edge_index):
        self.state = self.conv(x + self.state, edge_index)
        if self.training:
            self.logged = self.head(x, edge_index)
        return self.state


class Recording(pyg.MessagePassing):
    cached_out = None

    def forward(self, x, edge_index):
        self.cached_out = self.propagate(edge_index, x=x)
        return self.cached_out.relu()


def test_states_and_logs_stay():
    (_, _, x, edges), model = case("GCN"), dm.convert(Recurrent(), 0.5, verbose=False)
    state = model(x, edges)
    assert_close(model.eval()(x, edges), pyg.LGConv()(x + state, edges))
    assert type(model.logged) is torch.Tensor
    layer = dm.convert(Recording(), 0.5, verbose=False)
    for training in (False, True, True):
        assert_close(layer.train(training)(x, edges), layer.cached_out.relu())


class Weighted(pyg.MessagePassing):
    def forward(self, x, edge_index, norm=None):
        return self.propagate(edge_index, x=x, norm=norm)

    def message(self, x_j, norm):
        return x_j if norm is None else norm[:, None] * x_j


def test_a_graphs_weights_are_not_lost():
    (_, _, x, edges), layer = case("GCN"), dm.convert(Weighted(), verbose=False)
    graph = dm.Graph(edges, NODES, edge_weight=torch.rand(edges.shape[1]))
    with pytest.raises(ValueError, match=r"pass graph\.edge_weight as norm"):
        layer(x, graph)
    assert_close(layer(x, graph, graph.edge_weight), Weighted()(x, edges, graph.edge_weight))


def test_settings_stay_unless_they_are_given_and_print():
    first = dm.nn.GCNConv(2, 2, aggregate_first=True, drop_mode="edge", backend="reference")
    model = torch.nn.ModuleDict({"first": first, "coordinates": pyg.LGConv(), "last": pyg.LGConv()})
    dm.convert(model, 0.25, drop_mode={"coord*": "node"}, verbose=False)
    assert [layer.drop_mode for layer in model.values()] == ["edge", "node", "message"]
    assert (first.aggregate_first, first.backend) == (True, "reference")
    assert repr(first) == "GCNConv(2, 2, message_dropout=0.25, drop_mode=edge)"
    dm.convert(model, aggregate_first=False, drop_mode=lambda *_: "feature", verbose=False)
    assert (first.aggregate_first, first.drop_mode) == (False, "feature")


class Coordinates(pyg.MessagePassing):
    def forward(self, pos, edge_index):
        return self.propagate(edge_index, pos=pos)

    def message(self, pos_i, pos_j):
        return (pos_i - pos_j) * (pos_i - pos_j).norm(dim=1, keepdim=True)


@pytest.mark.parametrize(("mode", "equivariant"), [("edge", True), ("message", False)])
def test_whole_edges_keep_rotation_equivariance(mode, equivariant):
    layer, edges = dm.convert(Coordinates(), 0.5, drop_mode=mode, verbose=False), case("GCN")[3]
    pos, turn, outs = torch.randn(NODES, 3), torch.linalg.qr(torch.randn(3, 3))[0], []
    for given in (pos, pos @ turn):
        torch.manual_seed(1)
        outs.append(layer(given, edges))
    assert torch.allclose(outs[0] @ turn, outs[1], atol=1e-4) == equivariant


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            "import torch_geometric as p; del p.nn.MessagePassing._lift",
            "lacks MessagePassing._lift",
        ),
        ("import torch; torch.__version__ = type(torch.__version__)('2.10.0')", "2.11 or newer"),
        ("import torch_geometric as p; p.__version__ = '3.1.0'", ""),
    ],
)
def test_a_version_is_refused_only_for_what_it_lacks(change, message):
    code = f"{change}\nimport dropmessage_kernels as dm; dm.nn.GCNConv"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert message in done.stderr
    assert done.returncode == bool(message)


def test_a_forward_that_we_do_not_mirror_is_run(monkeypatch):
    stock, ours, x, edges = case("GCN")
    monkeypatch.setitem(pyg_versions._FINGERPRINTS, "GCNConv", ())
    monkeypatch.setattr(pyg_versions, "_is_mirrored", pyg_versions._is_mirrored.__wrapped__)
    calls, norm = [], pyg.conv.gcn_conv.gcn_norm
    monkeypatch.setattr(pyg.conv.gcn_conv, "gcn_norm", lambda *a: calls.append(1) or norm(*a))
    with pytest.warns(RuntimeWarning, match="its own forward runs"):
        out = ours.eval()(x, edges)
    assert calls
    assert_same(out, stock(x, edges))


@pytest.mark.parametrize("flag", [None, False, True])
def test_gat_returns_its_weights_when_this_pyg_does(flag):
    stock, ours, x, edges = case("GAT")
    assert_same(*[layer.eval()(x, edges, return_attention_weights=flag) for layer in (ours, stock)])


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pyg.GCNConv(WIDTH, WIDTH), pyg.CGConv(WIDTH)

    def forward(self, x, edge_index):
        x = x + checkpoint(self.first, x, edge_index, use_reentrant=False)
        return self.second(x, edge_index)


def test_a_model_with_our_hooks_compiles_whole():
    (_, _, x, edges), stock = case("GCN"), Residual()
    torch.compiler.reset()
    ours = dm.convert(copy.deepcopy(stock), verbose=False)
    assert_same(
        step(torch.compile(ours, backend="aot_eager", fullgraph=True), x, edges),
        step(stock, x, edges),
    )
