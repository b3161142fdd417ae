import copy
import pickle

import pytest
import torch
import torch_geometric
import torch_geometric.nn as pyg
from torch_geometric.utils import to_torch_csr_tensor

import dropmessage_kernels as dm

from .. import oracle
from .test_layers import EDGES, NODES, WIDTH, edges, leaf, run

pytestmark = pytest.mark.filterwarnings("ignore:dm.convert", "ignore:.*builds its message matrix")
HETERO = [("user", "follows", "user"), ("user", "buys", "item"), ("item", "sold_to", "user")]


class Difference(pyg.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return (x_j - x_i).tanh()


class Squared(pyg.GCNConv):
    """On a sparse matrix, PyG would skip this `message`."""

    def message(self, x_j, edge_weight):
        return x_j**2


@pytest.mark.parametrize("name", ["GCN", "GAT", "GraphSAGE", "GIN"])
def test_ready_made_models(name, capsys):
    theirs = getattr(pyg, name)(WIDTH, 8, 2).double()
    ours = copy.deepcopy(theirs)
    parameters, optimiser = list(ours.parameters()), torch.optim.SGD(ours.parameters(), 0.1)
    assert dm.convert(ours, 0.5) is ours
    assert "converted convs.0" in capsys.readouterr().err
    assert all(a is b for a, b in zip(parameters, ours.parameters(), strict=True))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert isinstance(ours.convs[0], type(theirs.convs[0]))

    x, edge_index = leaf(NODES, WIDTH), edges()
    torch.testing.assert_close(run(ours.eval(), x, edge_index), run(theirs.eval(), x, edge_index))
    out = ours.train()(x, edge_index)
    assert not torch.allclose(out, theirs.train()(x, edge_index))
    out.sum().backward()
    optimiser.step()
    assert not torch.equal(parameters[-1], list(theirs.parameters())[-1])


def hetero_input():
    x = {"user": torch.randn(NODES, WIDTH), "item": torch.randn(20, 3)}
    return x, {key: edges("cpu", len(x[key[0]]), len(x[key[2]])) for key in HETERO}


@pytest.mark.parametrize("kind", ["HeteroConv", "to_hetero", "converted first"])
def test_heterogeneous_models(kind):
    if kind != "HeteroConv" and torch_geometric.__version__.startswith("2.6."):
        pytest.skip("its own to_hetero fails on this torch")
    x, edge_index = hetero_input()
    if kind == "HeteroConv":
        gat = pyg.GATConv((-1, -1), 4, add_self_loops=False)
        layers = [pyg.GCNConv(-1, 4), pyg.SAGEConv((-1, -1), 4), gat]
        model = pyg.HeteroConv(dict(zip(HETERO, layers, strict=True)))
    else:
        model = pyg.GraphSAGE((-1, -1), 4, 2)
        model = pyg.to_hetero(
            dm.convert(model) if kind != "to_hetero" else model, (list(x), HETERO)
        )
    expected = model(x, edge_index)
    dm.convert(model, 0.5)
    torch.testing.assert_close(model.eval()(x, edge_index), expected)
    dropped = model.train()(x, edge_index)
    assert not any(torch.allclose(dropped[key], expected[key]) for key in x)


@pytest.mark.parametrize("layer", [dm.nn.GCNConv, dm.nn.GATConv, dm.nn.InputGATConv])
def test_self_loops_between_two_node_types_raise(layer):
    with pytest.raises(ValueError, match="add_self_loops"):
        pyg.HeteroConv({HETERO[1]: layer(4, 4)})


def drawn_seed():
    """The seed that the next layer will draw."""
    with torch.random.fork_rng():
        return int(torch.randint(-(2**63), 2**63 - 1, (1,)))


@pytest.mark.parametrize("mode", ["message", "node"])
@pytest.mark.parametrize("per_node", [False, True])
@pytest.mark.parametrize("form", ["edge_index", "adj_t", "compiled"])
@pytest.mark.usefixtures("any_tiles")
def test_any_other_layer_is_masked(mode, per_node, form):
    p = torch.rand(NODES) / 2 if per_node else 0.5
    layer = dm.convert(Difference(), p, drop_mode=mode)
    x, graph = leaf(NODES, WIDTH), edges()
    source, target = graph
    if form == "adj_t":
        graph = to_torch_csr_tensor(graph, size=NODES)
        target, source = graph.to_sparse_coo().indices()
    if form == "compiled":
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    factors = oracle.factors(source, WIDTH, p, drawn_seed(), mode=mode)
    expected = oracle.reduce_rows((x[source] - x[target]).tanh() * factors, target, NODES, "sum")
    torch.testing.assert_close(layer(x, graph), expected)


def test_a_sparse_matrix_takes_pygs_product_in_training_too():
    layer = dm.convert(Squared(WIDTH, 4, normalize=False, bias=False).double(), 0.5)
    x, adj_t = leaf(NODES, WIDTH), to_torch_csr_tensor(edges(), leaf(EDGES).detach(), NODES)
    target, source = adj_t.to_sparse_coo().indices()
    factors = oracle.factors(source, 4, 0.5, drawn_seed())
    messages = adj_t.values()[:, None] * layer.lin(x)[source] * factors
    torch.testing.assert_close(layer(x, adj_t), oracle.reduce_rows(messages, target, NODES, "sum"))
    torch.testing.assert_close(layer.eval()(x, adj_t), adj_t @ layer.lin(x))


@pytest.mark.parametrize("name", ["GATv2Conv", "TransformerConv", "TAGConv", "ResGatedGraphConv"])
def test_pygs_other_layers_drop_copy_and_pickle(name):
    theirs, x, edge_index = getattr(pyg, name)(WIDTH, 4).double(), leaf(NODES, WIDTH), edges()
    ours = pickle.loads(pickle.dumps(copy.deepcopy(dm.convert(copy.deepcopy(theirs), 0.5))))
    assert repr(ours) == f"{repr(theirs)[:-1]}, message_dropout=0.5)"
    assert not torch.allclose(ours(x, edge_index), theirs(x, edge_index))
    ours.explain = True
    ours.explain = None
    assert not torch.allclose(ours(x, edge_index), theirs(x, edge_index))
    torch.testing.assert_close(run(ours.eval(), x, edge_index), run(theirs, x, edge_index))


def test_chunks_of_columns_get_different_masks():
    layer = dm.convert(pyg.SGConv(16, 16, decomposed_layers=2), 0.5)
    layer.lin = torch.nn.Identity()
    assert not torch.equal(*layer(torch.ones(NODES, 16), edges()).chunk(2, dim=1))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (torch.nn.Linear(2, 2), "no MessagePassing layer"),
        (torch.nn.ModuleList([pyg.DenseGCNConv(2, 2)]), r"0 \(DenseGCNConv\) drops nothing"),
        (pyg.SAGEConv(2, 2, aggr="lstm"), "not fused: it aggregates with LSTMAggregation"),
    ],
)
def test_nothing_is_skipped_in_silence(model, message):
    with pytest.warns(RuntimeWarning, match=message):
        dm.convert(model, 0.5)


def test_a_refused_conversion_changes_nothing():
    model = torch.nn.ModuleList([pyg.GCNConv(2, 2), pyg.GCNConv(2, 2, aggr="max")])
    for options in ({"aggregate_first": True}, {"message_dropout": 2.0}, {"drop_mode": "edges"}):
        with pytest.raises(ValueError, match=r"aggr=max|got 2\.0|'edges'"):
            dm.convert(model, **options)
    assert type(model[0]) is pyg.GCNConv


def three_layers():
    convs = torch.nn.ModuleList([pyg.GCNConv(2, 2), pyg.LGConv()])
    return torch.nn.ModuleDict({"encoder": convs, "head": pyg.SAGEConv(2, 2)})


def rates_of(model):
    return [getattr(m, "message_dropout", None) for m in (*model["encoder"], model["head"])]


@pytest.mark.parametrize(
    ("rates", "layers", "expected"),
    [
        (0.5, "encoder", [0.5, 0.5, None]),
        (0.5, ["*.1", "head"], [None, 0.5, 0.5]),
        (0.5, lambda _, layer: isinstance(layer, pyg.GCNConv), [0.5, None, None]),
        ({"encoder.0": 0.1, "encoder": 0.2}, None, [0.1, 0.2, 0.0]),
        (lambda name, _: 0.3 * (name == "head"), None, [0.0, 0.0, 0.3]),
    ],
)
def test_which_layers_and_at_which_rate(rates, layers, expected):
    assert rates_of(dm.convert(three_layers(), rates, layers=layers)) == expected


@pytest.mark.parametrize(
    "options",
    [{"layers": "encode"}, {"message_dropout": {"tail": 0.1}}, {"message_dropout": {"head": 2}}],
)
def test_a_wrong_choice_of_layers_changes_nothing(options):
    model = three_layers()
    with pytest.raises(ValueError, match=r"matches no layer; there are 'encoder\.0'|got 2"):
        dm.convert(model, **options)
    assert rates_of(model) == [None] * 3


def test_explain():
    cached, norm = pyg.SGConv(WIDTH, 4, cached=True), torch.nn.BatchNorm1d(4)
    steps = [cached, pyg.GATv2Conv(4, 2, 2, add_self_loops=False), Difference(), pyg.LGConv()]
    model = pyg.Sequential("x, edge_index", [*((s, "x, edge_index -> x") for s in steps), norm])
    dm.convert(model.double(), {"module_[12]": 0.5}, layers="module_[012]")
    x, edge_index = leaf(NODES, WIDTH), edges()
    state, saved = torch.get_rng_state(), copy.deepcopy(model.state_dict())
    report = dm.explain(model, x, edge_index)
    assert [row[1:6] for row in report] == [
        ("SGConv", True, None, (EDGES - 5 + NODES) * WIDTH * 8, "kernel"),
        ("GATv2Conv", True, None, 2 * EDGES * 4 * 8, "generated"),
        ("Difference", True, None, EDGES * 4 * 8, "generated"),
        ("LGConv", False, "it is not converted", 0, None),
    ]
    assert report[2].bytes_kept == NODES * 4 * 8 + 8  # a copy of its input, and the seed
    assert len(str(report).splitlines()) == 5
    assert torch.get_rng_state().equal(state)
    assert cached._cached_x is None
    torch.testing.assert_close(model.state_dict(), saved)


def test_a_name_stays_in_its_row():
    model = torch.nn.ModuleDict({"a\nb": dm.nn.APPNP(1, 0.1)})
    model.forward = lambda: None
    assert str(dm.explain(model)).splitlines()[1].startswith("'a\\nb'")


def test_a_graph_that_forward_was_not_given_is_refused_by_name():
    layer = dm.convert(pyg.LGConv(), verbose=False)
    with pytest.raises(TypeError, match="no argument of its forward"):
        layer.propagate(dm.Graph(torch.tensor([[0], [1]])), x=torch.ones(2, 1), edge_weight=None)
