"""The layers against PyG's: as they are without dropping, and with the oracle's mask on top."""

import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric import EdgeIndex
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.utils import to_torch_coo_tensor, to_torch_csr_tensor

import dropmessage_kernels as dm

from .. import oracle
from ..cases import MODES

pytestmark = pytest.mark.filterwarnings(
    "ignore:Converting sparse", "ignore:.*builds its message matrix"
)
NODES, WIDTH, EDGES = 30, 6, 150
FLIP = {"flow": "target_to_source"}
OPTIONS = {
    "GCNConv": [
        {}, {"improved": True}, {"cached": True}, {"add_self_loops": False}, {"normalize": False},
        {"bias": False}, {"aggr": "mean"}, {"aggr": "max"}, {"aggr": "std"}, FLIP,
    ],
    "APPNP": [
        {}, {"cached": True}, {"add_self_loops": False}, {"normalize": False}, {"aggr": "mean"},
        {"aggr": "min"}, FLIP,
    ],
    "GCN2Conv": [{}, {"shared_weights": False}, {"theta": 0.5, "layer": 2}, {"normalize": False}],
    "SAGEConv": [
        {}, {"aggr": "max"}, {"aggr": "sum"}, {"aggr": ["mean", "max"]}, {"normalize": True},
        {"root_weight": False}, {"project": True}, FLIP,
    ],
    "GINConv": [{}, {"eps": 0.3, "train_eps": True}],
    "GraphConv": [{}, {"aggr": "mean"}, {"aggr": "min"}, {"bias": False}, FLIP],
    "GATConv": [
        {}, {"heads": 3}, {"heads": 3, "concat": False}, {"negative_slope": 0.5},
        {"add_self_loops": False}, {"residual": True, "bias": False}, {"aggr": "mean", "heads": 2},
        {"edge_dim": 2, "heads": 2}, {"edge_dim": 2, "fill_value": 0.5},
        {"edge_dim": 2, "add_self_loops": False}, FLIP,
    ],
}  # fmt: skip
LAYERS = [pytest.param(n, o, id=f"{n}{o}") for n, options in OPTIONS.items() for o in options]
WEIGHTED = ("GCNConv", "APPNP", "GCN2Conv", "GraphConv")


pyg.SAGEConv(1, 1)  # PyG generates code from a class's first instance, which must have a plain aggr


def pair_of_layers(name, options, device="cpu", channels=WIDTH, **own):
    def arguments():
        special = {"APPNP": (3, 0.2), "GCN2Conv": (WIDTH, 0.2), "GINConv": (pyg.MLP([WIDTH, 4]),)}
        return special.get(name, (channels, 4))

    theirs = getattr(pyg, name)(*arguments(), **options).double().to(device)
    ours = getattr(dm.nn, name)(*arguments(), **options, **own).double().to(device)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def edges(device="cpu", sources=NODES, targets=NODES):
    """Distinct edges in no order, with self-loops, and without any for the last three nodes."""
    pairs = torch.cartesian_prod(torch.arange(sources - 3), torch.arange(targets - 3))
    loops, others = pairs[pairs[:, 0] == pairs[:, 1]][:5], pairs[pairs[:, 0] != pairs[:, 1]]
    chosen = torch.cat([loops, others[torch.randperm(len(others))[: EDGES - 5]]])
    return chosen[torch.randperm(EDGES)].t().contiguous().to(device)


def leaf(*shape, device="cpu"):
    return (torch.rand(shape, dtype=float, device=device) + 0.1).requires_grad_()


def run(layer, x, *arguments, **keywords):
    """The output, and the gradients of all parameters and of all inputs that want one."""
    inputs = [*(x if isinstance(x, tuple) else [x]), *arguments, *keywords.values()]
    leaves = [t for t in inputs if torch.is_tensor(t) and t.requires_grad]
    x_0 = [x.flip(-1)] if isinstance(layer, pyg.GCN2Conv) else []
    out = layer(x, *x_0, *arguments, **keywords)
    loss = (out * torch.arange(out.numel(), device=out.device).view_as(out).cos()).sum()
    return out, torch.autograd.grad(loss, [*leaves, *layer.parameters()], materialize_grads=True)


def edge_features(options, device="cpu"):
    return [leaf(EDGES, 2, device=device)] if "edge_dim" in options else []


@pytest.mark.parametrize(("name", "options"), LAYERS)
@pytest.mark.parametrize("form", ["edge_index", "EdgeIndex", "Graph", "constant", "learned"])
def test_equals_pyg_without_dropping(device, name, options, form):
    ours, theirs = pair_of_layers(name, options, device)
    x, edge_index = leaf(NODES, WIDTH, device=device), edges(device)
    rest = edge_features(options, device)
    if name in WEIGHTED and form != "edge_index":
        rest = [leaf(EDGES, device=device).requires_grad_(form == "learned")]
    graph, own_rest = edge_index, rest
    if form == "EdgeIndex":
        graph = EdgeIndex(edge_index, sparse_size=(NODES, NODES))
    if form == "Graph":  # layers that take no edge_weight ignore a Graph's
        weight = rest[0] if name in WEIGHTED else leaf(EDGES, device=device).detach()
        graph = dm.Graph(edge_index, NODES, edge_weight=weight)
        own_rest = [] if name in WEIGHTED else rest
    expected = run(theirs, x, edge_index, *rest)
    torch.testing.assert_close(run(ours, x, graph, *own_rest), expected)
    ours.message_dropout = 0.7
    torch.testing.assert_close(run(ours.eval(), x, graph, *own_rest), expected)


@pytest.mark.parametrize(("name", "options"), [p for p in LAYERS if p.values[1] != FLIP])
@pytest.mark.parametrize("to_sparse", [to_torch_csr_tensor, to_torch_coo_tensor])
def test_equals_pyg_on_a_sparse_matrix(name, options, to_sparse):
    ours, theirs = pair_of_layers(name, options)
    shape = (EDGES, 2) if "edge_dim" in options else (EDGES,)
    adj_t, x = to_sparse(edges(), leaf(*shape).detach(), NODES), leaf(NODES, WIDTH)
    torch.testing.assert_close(run(ours, x, adj_t), run(theirs, x, adj_t))


@pytest.mark.parametrize("name", ["SAGEConv", "GraphConv", "GATConv"])
@pytest.mark.parametrize("with_targets", [True, False])
def test_equals_pyg_on_bipartite_input(name, with_targets):
    ours, theirs = pair_of_layers(name, {}, channels=(WIDTH, 3))
    x, edge_index = (leaf(NODES, WIDTH), leaf(20, 3) if with_targets else None), edges(targets=20)
    size = None if with_targets else (NODES, 20)
    expected = run(theirs, x, edge_index, size=size)
    torch.testing.assert_close(run(ours, x, edge_index, size=size), expected)
    torch.testing.assert_close(run(ours, x, dm.Graph(edge_index, (NODES, 20))), expected)


def mask_pyg(layer, edge_index, p, seed, mode):
    """Hooks the oracle's mask onto a PyG layer. Each call of `message` is the next step."""
    source, ids = edge_index[int(layer.flow != "source_to_target")], torch.arange(EDGES)
    if getattr(layer, "add_self_loops", False) and getattr(layer, "normalize", True):
        others, node = edge_index[0] != edge_index[1], torch.arange(NODES)
        source, ids = torch.cat([source[others], node]), torch.cat([ids[others], -1 - node])
    steps = iter(range(100))

    def hook(_, __, messages):
        factors = oracle.factors(source, messages[0].numel(), p, seed, next(steps), mode, ids)
        return messages * factors.view_as(messages)

    layer.register_message_forward_hook(hook)


@pytest.mark.parametrize(("name", "options"), LAYERS)
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.usefixtures("any_tiles")
def test_equals_pyg_with_the_same_mask(name, options, hooked):
    number = OPTIONS[name].index(options)
    p, mode = torch.rand(NODES) * 0.9 if number % 3 == 1 else 0.4, MODES[number % 5 % 4]
    ours, theirs = pair_of_layers(name, options, message_dropout=p, drop_mode=mode)
    x, edge_index = leaf(NODES, WIDTH), edges()
    rest = [leaf(EDGES)] if name in WEIGHTED else edge_features(options)
    mask_pyg(theirs, edge_index, p, 5, mode)
    if hooked:  # which forces PyG's path
        ours.register_message_forward_hook(lambda *_: None)
    actual, expected = run(ours, x, edge_index, *rest, seed=5), run(theirs, x, edge_index, *rest)
    ties = options.get("aggr") in ("max", "min", ["mean", "max"])  # among the dropped zeros
    torch.testing.assert_close(actual[0] if ties else actual, expected[0] if ties else expected)


@pytest.mark.parametrize("training", [True, False])
def test_gcn_aggregates_first(training):
    ours, theirs = pair_of_layers("GCNConv", {}, message_dropout=0.4, aggregate_first=True)
    x, edge_index, hop = leaf(NODES, WIDTH), edges(), pyg.APPNP(1, 0.0)
    mask_pyg(hop, edge_index, 0.4 * training, 5, "message")
    expected = theirs.lin(hop(x, edge_index)) + theirs.bias
    torch.testing.assert_close(ours.train(training)(x, edge_index, seed=5), expected)
    with pytest.raises(ValueError, match="needs a sum or a mean"):
        dm.nn.GCNConv(3, 3, aggr="max", aggregate_first=True)


def heads_of_input(x, edge_index, score_src, score_dst, p):
    graph = dm.Graph(edge_index, NODES).with_self_loops()
    alpha = oracle.attention_weights(graph.edge_index, score_src, score_dst, 0.2)
    factors = dm.message_mask(graph, 3 * WIDTH, p, seed=5).double() / (1 - p)
    return oracle.aggregate(x[:, None].expand(-1, 3, -1), graph.edge_index, NODES, factors, alpha)


def test_gat_aggregates_first():
    ours, _ = pair_of_layers("GATConv", {"heads": 3}, message_dropout=0.5, aggregate_first=True)
    x, edge_index = leaf(NODES, WIDTH), edges()
    scores = [(ours.lin(x).view(-1, 3, 4) * att).sum(2) for att in (ours.att_src, ours.att_dst)]
    heads = heads_of_input(x, edge_index, *scores, 0.5).unbind(1)
    expected = torch.cat(
        [h @ w.t() for h, w in zip(heads, ours.lin.weight.chunk(3), strict=True)], 1
    )
    torch.testing.assert_close(ours(x, edge_index, seed=5), expected + ours.bias)


@pytest.mark.parametrize("p", [0.0, 0.5])
def test_the_papers_gat(p):
    layer = dm.nn.InputGATConv(WIDTH, 4, heads=3, message_dropout=p).double()
    x, edge_index = leaf(NODES, WIDTH), edges()
    heads = heads_of_input(x, edge_index, x @ layer.att.t(), x @ layer.att.t(), p)
    torch.testing.assert_close(layer(x, edge_index, seed=5), layer.lin(heads.flatten(1)))


def test_dagnn():
    layer, hop = dm.nn.DAGNN(WIDTH, K=3, message_dropout=0.4).double(), pyg.APPNP(1, 0.0)
    states, edge_index = [leaf(NODES, WIDTH)], edges()
    mask_pyg(hop, edge_index, 0.4, 5, "message")
    for _ in range(3):
        states.append(hop(states[-1], edge_index))
    expected = sum(layer.gate(state).sigmoid() * state for state in states)
    torch.testing.assert_close(layer(states[0], edge_index, seed=5), expected)


@pytest.mark.parametrize("sparse", [False, True])
def test_gat_returns_pygs_attention_weights(sparse):
    ours, theirs = pair_of_layers("GATConv", {"heads": 2})
    x, graph = leaf(NODES, WIDTH), to_torch_csr_tensor(edges(), size=NODES) if sparse else edges()
    expected = theirs(x, graph, return_attention_weights=True)
    torch.testing.assert_close(ours(x, graph, return_attention_weights=True), expected)


@pytest.mark.parametrize("name", ["GATConv", "APPNP"])
def test_pygs_own_dropout_keeps_its_meaning(name):
    edge_index, x = edges(), leaf(NODES, WIDTH)
    edge_index = edge_index[:, edge_index[0] != edge_index[1]]
    results = []
    for layer in pair_of_layers(name, {"dropout": 0.4}):
        torch.manual_seed(1)
        results.append(run(layer, x, edge_index))
    torch.testing.assert_close(*results)


def test_batched_input_is_fused_too(recwarn):
    ours, theirs = pair_of_layers("GCNConv", {})
    x, edge_index = leaf(2, NODES, WIDTH), edges()
    torch.testing.assert_close(run(ours, x, edge_index), run(theirs, x, edge_index))
    ours.message_dropout = 0.5
    torch.testing.assert_close(ours(x, edge_index, seed=1)[0], ours(x[0], edge_index, seed=1))
    assert not recwarn


def test_a_subclass_keeps_its_message_and_is_masked_once():
    class Doubled(dm.nn.GCNConv):
        def message(self, x_j, edge_weight):
            return 2 * super().message(x_j, edge_weight)

    plain, doubled = (
        cls(WIDTH, 4, message_dropout=0.5).double() for cls in (dm.nn.GCNConv, Doubled)
    )
    doubled.load_state_dict(plain.state_dict())
    x, edge_index = leaf(NODES, WIDTH), edges()
    torch.testing.assert_close(doubled(x, edge_index, seed=1), 2 * plain(x, edge_index, seed=1))
    assert dm.explain(doubled, x, edge_index)[0].fused
    doubled.register_message_forward_hook(lambda *_: None)
    with pytest.warns(RuntimeWarning, match="hooks"):
        torch.testing.assert_close(doubled(x, edge_index, seed=1), 2 * plain(x, edge_index, seed=1))


def test_cached_keeps_the_first_graph_until_a_reset():
    layer, x, first, second = dm.nn.APPNP(2, 0.1, cached=True), leaf(NODES, 3), edges(), edges()
    expected = layer(x, first)
    assert torch.equal(layer(x, second), expected)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x, second), expected)
    with pytest.raises(ValueError, match="cached=True keeps the first graph"):
        layer(x[:5], second)
    layer.reset_parameters()
    assert not torch.equal(layer(x, second), expected)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_keep_their_rates(name, clone):
    layer, theirs = pair_of_layers(name, {}, message_dropout=torch.rand(NODES), drop_mode="edge")
    assert layer.state_dict().keys() == theirs.state_dict().keys()
    x, edge_index = leaf(NODES, WIDTH), edges()
    expected = run(layer, x, edge_index, seed=1)
    torch.testing.assert_close(run(clone(layer), x, edge_index, seed=1), expected)


def test_rates_survive_half_and_can_change(device):
    rates = torch.rand(NODES)
    layer = dm.nn.APPNP(1, 0.0, message_dropout=rates).to(device).half()
    x, edge_index = torch.ones(NODES, 64, device=device), edges(device)
    before = layer(x, edge_index, seed=1)
    layer.message_dropout = 1.0
    assert not layer(x, edge_index).any()
    layer.message_dropout = rates.to(device)
    assert torch.equal(layer(x, edge_index, seed=1), before)
    with pytest.raises(ValueError, match=r"got 1\.5"):
        layer.message_dropout = 1.5


@pytest.mark.parametrize("name", ["GCN", "GAT", "GraphSAGE"])
def test_gnn_explainer_gives_pygs_explanation(name):
    theirs = getattr(pyg, name)(WIDTH, 8, 2, 3).double()
    ours, x, edge_index = (
        dm.convert(copy.deepcopy(theirs), 0.5),
        leaf(NODES, WIDTH).detach(),
        edges(),
    )
    task = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    masks = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        explainer = Explainer(model, GNNExplainer(5), "model", task, edge_mask_type="object")
        masks.append(explainer(x, edge_index, index=1).edge_mask)
    torch.testing.assert_close(*masks)
    assert dm.explain(ours, x, edge_index)[0].way == "kernel"


def test_appnp_saves_nothing_for_backward():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        dm.nn.APPNP(10, 0.1, message_dropout=0.5)(leaf(NODES, WIDTH), edges())
    assert saved == []


def test_layers_share_one_sort_and_one_normalisation(monkeypatch):
    from dropmessage_kernels.graph import edges as derived
    from dropmessage_kernels.graph import topology

    calls = []
    for module, name in ((topology, "sort_edges"), (derived, "weigh_slots")):
        function = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *a, f=function: (calls.append(f.__name__), f(*a))[1]
        )
    model, edge_index = (
        dm.convert(pyg.GCN(WIDTH, 8, 3), 0.5),
        edges().repeat(1, 60),
    )  # not a small one
    for _ in range(2):
        model(torch.randn(NODES, WIDTH), edge_index).sum().backward()
    assert sorted(calls) == ["sort_edges"] * 2 + ["weigh_slots"] * 2  # one for each direction
