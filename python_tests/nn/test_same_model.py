"""Where nothing is dropped, a converted model is stock PyG's: over layers, inputs and modes."""

import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.nn.models import GroupAddRev
from torch_geometric.utils import coalesce, to_torch_coo_tensor, to_torch_csr_tensor, trim_to_layer

import dropmessage_kernels as dm

from .test_zoo import ALMOST_NONE

pytestmark = pytest.mark.filterwarnings(
    "ignore:dm.convert", "ignore:.*builds its message matrix", "ignore:Converting sparse"
)
NODES, WIDTH = 14, 8


class OwnSage(pyg.SAGEConv):
    pass


LAYERS = {
    "GCN": lambda: pyg.GCNConv(WIDTH, WIDTH, bias=False),
    "GAT": lambda: pyg.GATConv(WIDTH, 4, heads=2, bias=False),
    "SAGE": lambda: pyg.SAGEConv(WIDTH, WIDTH),
    "SAGE max": lambda: pyg.SAGEConv(WIDTH, WIDTH, "max"),
    "GraphConv": lambda: pyg.GraphConv(WIDTH, WIDTH),
    "APPNP": lambda: pyg.APPNP(2, 0.1),
    "own SAGE": lambda: OwnSage(WIDTH, WIDTH),
    "own min": lambda: OwnSage(WIDTH, WIDTH, "min"),
    "LG": pyg.LGConv,
    "SG": lambda: pyg.SGConv(WIDTH, WIDTH, 2),
    "EG": lambda: pyg.EGConv(WIDTH, WIDTH, ["symnorm", "mean"], num_heads=2),
    "GATv2": lambda: pyg.GATv2Conv(WIDTH, 4, heads=2, bias=False),
    "Transformer": lambda: pyg.TransformerConv(WIDTH, 4, heads=2),
    "Edge": lambda: pyg.EdgeConv(torch.nn.Linear(2 * WIDTH, WIDTH)),
}
MODES = {"rate 0": (0.0, True), "eval": (0.5, False), "rounds to 0": (ALMOST_NONE, True)}


def inferred(edges):
    return EdgeIndex(edges.clone(), sort_order="row").fill_cache_()


INPUTS = {
    "edge_index": lambda edges: edges,
    "int32": lambda edges: edges.int(),
    "Graph": lambda edges: edges,
    "half-known": lambda edges: EdgeIndex(edges, sparse_size=(None, NODES)),
    "inferred": inferred,
    "by column": lambda edges: EdgeIndex(
        edges.flip(0), sparse_size=(NODES, NODES), sort_order="col"
    ),
    "CSR": lambda edges: to_torch_csr_tensor(edges, torch.rand(edges.shape[1]), NODES),
    "COO": lambda edges: to_torch_coo_tensor(edges, torch.rand(edges.shape[1]), NODES),
}


def case(name, mode="rounds to 0"):
    """A stock layer, its converted copy, features with ties, and edges that miss the last nodes."""
    stock, (rate, training) = LAYERS[name](), MODES[mode]
    ours = dm.convert(copy.deepcopy(stock), rate, verbose=False)
    x = torch.randint(-2, 3, (NODES, WIDTH)).float()
    return (
        stock.train(training),
        ours.train(training),
        x,
        coalesce(torch.randint(NODES - 2, (2, 60))),
    )


def step(layer, x, graph):
    """Changes the output in place, as a ReLU may."""
    x = x.clone().requires_grad_()
    out = layer(x, graph)
    out = out if isinstance(layer, pyg.EdgeConv) else out.add_(0.01).relu_()  # a maximum is saved
    return out, torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])


def assert_same(actual, expected):
    assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.usefixtures("any_tiles")
def test_outputs_and_gradients(name, kind):
    for mode in MODES:
        stock, ours, x, edges = case(name, mode)
        graph = INPUTS[kind](edges)
        if kind == "inferred" and name not in ("GCN", "GAT", "APPNP", "SG", "EG", "GATv2"):
            pytest.skip("stock PyG holds x to the inferred size")
        # With int32 indices, torch's scatter has a wrong gradient.
        expected = step(stock, x, edges if kind == "int32" else graph)
        assert_same(step(ours, x, dm.Graph(graph, NODES) if kind == "Graph" else graph), expected)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.usefixtures("any_tiles")
def test_dtypes_under_autocast(name, mode, dtype):
    stock, ours, x, edges = case(name, mode)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(ours(x.to(dtype), edges), stock(x.to(dtype), edges), atol=0.1, rtol=0.05)


@pytest.mark.parametrize("name", ["GCN", "GraphConv", "APPNP", "LG"])
def test_a_weight_promotes_the_messages_and_a_graph_brings_its_own(name):
    stock, ours, x, edges = case(name)
    weight = torch.rand(edges.shape[1])
    assert_same(ours(x, dm.Graph(edges, NODES, edge_weight=weight)), stock(x, edges, weight))
    if name != "GraphConv":
        assert_same(ours(x, edges, weight.double()), stock(x, edges, weight.double()))


@pytest.mark.parametrize("name", ["SAGE", "GAT", "GraphConv", "own SAGE"])
@pytest.mark.parametrize("size", [(None, NODES + 3), (NODES, NODES + 3), (NODES, None)])
def test_an_edge_index_sizes_the_targets(name, size):
    stock, ours, x, edges = case(name)
    stock.add_self_loops = ours.add_self_loops = False
    graph = EdgeIndex(edges, sparse_size=size)
    assert_same(ours((x, None), graph), stock((x, None), graph))


@pytest.mark.parametrize("name", ["Transformer", "Edge", "own min"])
def test_a_graphs_ids_decide_the_mask_in_any_layer(name):
    _, ours, x, edges = case(name)
    order, outs, ours.message_dropout = torch.randperm(edges.shape[1]), [], 0.5
    for graph in (edges, dm.Graph(edges[:, order], NODES, edge_id=order)):
        torch.manual_seed(1)
        outs.append(ours(x, graph))
    assert_same(*outs)


@pytest.mark.parametrize("name", LAYERS)
def test_transforms(name):
    stock, ours, x, edges = case(name)
    x, found = x + torch.rand_like(x), []
    for layer in (ours, stock):

        def on(x, layer=layer):
            return layer(x, edges)[:2]

        leaf = x.clone().requires_grad_()
        (grad,) = torch.autograd.grad(on(leaf).square().sum(), leaf, create_graph=True)
        found.append([
            torch.autograd.grad(grad.square().sum(), leaf),
            torch.func.grad(lambda x: on(x).square().sum())(x),
            torch.func.jacrev(on)(x),
            torch.func.jvp(on, (x,), (x.cos(),)),
            torch.vmap(on, randomness="same")(torch.stack([x, -x])),
        ])  # fmt: skip
    assert_same(*found)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("example", [60, 5], ids=["more edges", "more nodes"])
def test_export_with_named_dimensions(name, example):
    stock, ours, x, edges = case(name, "eval")
    shapes = ({0: torch.export.Dim("nodes")}, {1: torch.export.Dim("edges")})
    program = torch.export.export(ours, (x, edges[:, :example].clone()), dynamic_shapes=shapes)
    for fewer in (edges[:, :20] % 9, edges[:, :4] % 9):
        assert_same(program.module()(x[:9], fewer), stock(x[:9], fewer))


@pytest.mark.parametrize("name", ["GCN", "SAGE", "LG", "Transformer"])
def test_a_sparse_matrix_compiles(name):
    stock, ours, x, edges = case(name)
    torch.compiler.reset()
    graph = INPUTS["CSR"](edges)
    assert_same(step(torch.compile(ours, backend="aot_eager"), x, graph), step(stock, x, graph))


def test_attention_with_dropout_and_edge_features_compiles_on_a_graph():
    stock, (_, _, x, edges) = pyg.GATConv(WIDTH, 4, dropout=1e-9, edge_dim=2), case("GAT")
    ours, features = dm.convert(copy.deepcopy(stock), verbose=False), torch.rand(edges.shape[1], 2)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(compiled(x, dm.Graph(edges, NODES), features), stock(x, edges, features))


@pytest.mark.parametrize("make", [pyg.SGConv, lambda *a, **k: pyg.SSGConv(*a, 0.1, **k)])
@pytest.mark.parametrize(("warm", "compiled"), [(False, False), (True, False), (False, True)])
def test_cached_features_never_hold_a_mask(make, warm, compiled):
    stock, (_, _, x, edges) = make(WIDTH, 4, cached=True), case("SG")
    expected = (stock if warm else copy.deepcopy(stock))(x, edges)
    ours = dm.convert(stock, 0.5, verbose=False)
    if compiled:
        torch.compiler.reset()
        ours.compile(backend="eager", fullgraph=True)
    for _ in range(2):
        assert not torch.equal(ours.train()(x, edges), ours(x, edges))
        assert_same(ours.eval()(x, edges), expected)
    assert_same(ours(x * 0, edges), expected)  # still cached


CACHED = {
    "GCN": lambda: pyg.GCNConv(WIDTH, 4, cached=True, improved=True),
    "APPNP": lambda: pyg.APPNP(2, 0.1, cached=True, flow="target_to_source"),
    "EG": lambda: pyg.EGConv(WIDTH, WIDTH, cached=True),
}


@pytest.mark.parametrize("name", CACHED)
@pytest.mark.parametrize("start", ["cold", "warm", "compiled"])
def test_a_cached_graph_is_kept_and_cleared_as_pygs(name, start):
    stock, (_, _, x, edges) = CACHED[name](), case("GCN")
    other, cold = edges[:, :9].clone(), copy.deepcopy(stock)
    first = stock(x, edges)
    ours = dm.convert(copy.deepcopy(stock) if start == "warm" else cold, verbose=False)
    if start != "warm":
        torch.compiler.reset()
        (torch.compile(ours, backend="aot_eager", fullgraph=True) if start == "compiled" else ours)(
            x, edges
        )
    edges.zero_()
    assert_same(ours(x, other), first)
    assert_same(tuple(ours._cached_edge_index), stock._cached_edge_index)
    assert_same(dm.revert(copy.deepcopy(ours))(x, other), first)
    ours._cached_edge_index = stock._cached_edge_index = None
    assert_same(ours(x, other), stock(x, other))


@pytest.mark.parametrize("name", ["GCN", "SG", "own SAGE", "constructed"])
def test_a_reversible_block_recomputes_with_its_mask(name):
    _, _, x, edges = case("GCN")
    if name == "constructed":
        block = GroupAddRev(dm.nn.GATConv(WIDTH, WIDTH, message_dropout=0.3), num_groups=2)
    else:
        block = dm.convert(GroupAddRev(LAYERS[name](), num_groups=2), 0.3, verbose=False)
    x, results = x.repeat(1, 2).requires_grad_(), []
    for block.disable in (True, False):
        block.zero_grad()
        torch.manual_seed(2)
        results.append([(out := block(x * 1, edges)).clone()])
        out.square().sum().backward()
        results[-1] += [p.grad for p in block.parameters()]
    assert_close(*results, atol=1e-2, rtol=1e-3)
    assert not torch.allclose(block(x * 1, edges), results[0][0])


class Trimming(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GCNConv(WIDTH, 4)

    def forward(self, x, edge_index, num_sampled_nodes_per_hop, num_sampled_edges_per_hop):
        hops = num_sampled_nodes_per_hop, num_sampled_edges_per_hop
        return self.conv(*trim_to_layer(1, *hops, x, edge_index))


@pytest.mark.parametrize("make", [Trimming, lambda: pyg.GraphSAGE(WIDTH, 4, 2)])
def test_a_graph_in_a_model_that_trims(make):
    x, edges = torch.randn(8, WIDTH), torch.tensor([[2, 3, 4, 5, 6, 7, 7], [0, 0, 1, 2, 3, 4, 2]])
    hops = {"num_sampled_nodes_per_hop": [2, 3, 3], "num_sampled_edges_per_hop": [3, 4]}
    stock = make()
    ours = pickle.loads(pickle.dumps(dm.convert(copy.deepcopy(stock), verbose=False)))
    assert_same(ours(x, dm.Graph(edges, 8), **hops), stock(x, edges, **hops))
    with pytest.raises(ValueError, match="would lose this Graph's weights"):
        ours(x, dm.Graph(edges, 8, edge_weight=torch.ones(7)), **hops)
    assert b"dropmessage_kernels" not in pickle.dumps(dm.revert(ours))


@pytest.mark.parametrize("learned", [False, True])
def test_a_negative_degree_names_its_node(learned):
    weight = torch.tensor([1.0, -3.0], requires_grad=learned)
    layer, x, edges = dm.nn.GCNConv(2, 2), torch.ones(3, 2), torch.tensor([[0, 0], [1, 2]])
    with pytest.raises(ValueError, match="into node 2 sum to -2"):
        layer(x, edges, weight)
    assert layer(x, edges, weight / 6).isfinite().all()


@pytest.mark.parametrize("name", ["GCN", "GAT", "APPNP", "SG"])
def test_an_inferred_size_that_is_not_square(name):
    stock, ours, x, edges = case(name)
    edges[0, 0], edges[1] = NODES - 1, edges[1] % 5
    graph = EdgeIndex(edges).sort_by("col")[0].fill_cache_()
    assert_same(ours(x, graph), stock(x, graph))
    if name == "GAT":
        assert_same(ours((x, None), graph), stock((x, None), graph))


def test_a_rate_that_rounds_to_0_leaves_other_dropout_as_it_is():
    stock, (_, _, x, edges), outs = pyg.GAT(WIDTH, 4, 2, dropout=0.5), case("GCN"), []
    for model in (stock, dm.convert(copy.deepcopy(stock), ALMOST_NONE, verbose=False)):
        torch.manual_seed(1)
        outs.append(model(x, edges))
    assert_same(*outs)


CHANGES = {
    "update": lambda layer: setattr(layer, "update", lambda inputs: inputs.tanh()),
    "aggregation hook": lambda layer: layer.aggr_module.register_forward_pre_hook(
        lambda _, args: (args[0] * 2,)
    ),
    "parametrized": lambda layer: [
        parametrize.register_parametrization(layer, name, torch.nn.Tanh())
        for name, _ in list(layer.named_parameters(recurse=False))
    ],
}


@pytest.mark.parametrize("name", ["GCN", "GAT", "SAGE", "GATv2"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_one_instance_counts(name, change):
    stock, _, x, edges = case(name)
    ours = copy.deepcopy(stock)
    for layer in (stock, ours):
        CHANGES[change](layer)
    assert_same(dm.convert(ours, verbose=False)(x, edges), stock(x, edges))
    assert_same(dm.revert(ours)(x, edges), stock(x, edges))


@pytest.mark.parametrize("options", [{"aggr": "std"}, {"decomposed_layers": 2}], ids=str)
def test_a_matrix_with_an_edge_weight(options):
    stock, (_, _, x, edges) = pyg.GraphConv(WIDTH, 4, **options), case("GCN")
    inputs = (x, INPUTS["CSR"](edges), torch.rand(edges.shape[1]))
    assert_same(dm.convert(copy.deepcopy(stock), verbose=False)(*inputs), stock(*inputs))


class WithInput(pyg.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x + self.position_cache)

    @staticmethod
    def message(x_j):
        return x_j


def test_a_layers_own_attributes_stay():
    stock, (_, _, x, edges) = WithInput(), case("GCN")
    stock.position_cache = torch.randn_like(x)
    ours = dm.convert(copy.deepcopy(stock), 1e-4, verbose=False)
    assert_same(ours(x, edges), stock(x, edges))
    stock.message_dropout = 0.5
    with pytest.raises(ValueError, match="attribute message_dropout of its own"):
        dm.convert(stock)


def test_a_dict_of_graphs():
    (_, _, x, edges), kind = case("GCN"), ("a", "to", "a")
    stock = pyg.HGTConv(WIDTH, 4, (["a"], [kind]))
    ours = dm.convert(copy.deepcopy(stock), verbose=False)
    assert_same(ours({"a": x}, {kind: dm.Graph(edges, NODES)}), stock({"a": x}, {kind: edges}))


def test_sparse_features_on_a_graph():
    stock, (_, _, x, edges) = type("OwnGCN", (pyg.GCNConv,), {})(WIDTH, 4), case("GCN")
    ours = dm.convert(copy.deepcopy(stock), verbose=False)
    assert_same(ours(x.to_sparse(), dm.Graph(edges, NODES)), stock(x.to_sparse(), edges))
