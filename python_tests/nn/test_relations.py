"""RGCNConv against PyG's, whichever way its relations are grouped."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric import EdgeIndex

import dropmessage_kernels as dm
from dropmessage_kernels.nn import relations

from .. import oracle
from ..cases import MODES
from .test_layers import EDGES, NODES, WIDTH, edges, leaf, run

pytestmark = pytest.mark.filterwarnings("ignore:.*builds its message matrix")
RELATIONS = 5
OPTIONS = [
    {}, {"aggr": "sum", "num_bases": 2}, {"num_blocks": 2}, {"aggr": "max", "bias": False},
    {"aggr": "std", "root_weight": False},
]  # fmt: skip


def layers(p=0.0, mode="message", channels=WIDTH, **options):
    stock = pyg.RGCNConv(channels, 4, RELATIONS, **options).double()
    return dm.convert(copy.deepcopy(stock), p, drop_mode=mode, verbose=False), stock


def kinds():
    """Relation 2 has no edge."""
    return torch.tensor([0, 1, 3, 4])[torch.randint(4, (EDGES,))]


@pytest.fixture(params=[1, 2, RELATIONS])
def group(request):
    with dm.set_tile_bytes(request.param * NODES * WIDTH * 8):
        yield request.param


@pytest.mark.usefixtures("group")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_equals_pyg_without_dropping(options):
    ours, stock = layers(channels=(WIDTH, 3), **options)
    x, edge_index, kind = (
        (leaf(NODES, WIDTH).round(decimals=1), leaf(20, 3)),
        edges(targets=20),
        kinds(),
    )
    expected = run(stock, x, edge_index, kind)
    torch.testing.assert_close(run(ours, x, edge_index, kind), expected)
    torch.testing.assert_close(run(ours, x, edge_index.int(), kind.int()), expected)
    torch.testing.assert_close(run(ours, x, dm.Graph(edge_index, (NODES, 20)), kind), expected)


@pytest.mark.usefixtures("group")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("hooked", [False, True])
def test_one_mask_covers_all_relations(mode, hooked):
    p = torch.rand(NODES) * 0.9 if mode in ("message", "node") else 0.4
    ours, stock = layers(p, mode)
    x, edge_index, kind = leaf(NODES, WIDTH), edges(), kinds()
    ids, source_ids = torch.randperm(EDGES) - 7, torch.randperm(NODES)
    named = dm.Graph(edge_index, NODES, edge_id=ids, source_id=source_ids)
    if hooked:
        ours.register_message_forward_hook(lambda *_: None)
    for graph, *identity in ([edge_index], [EdgeIndex(edge_index)], [named, ids, source_ids]):
        factors = oracle.factors(edge_index[0], WIDTH, p, 5, 0, mode, *identity)
        parts = iter([factors[kind == relation] for relation in range(RELATIONS)])
        with stock.register_message_forward_hook(lambda *call, parts=parts: call[2] * next(parts)):
            expected = run(stock, x, edge_index, kind)
        torch.testing.assert_close(run(ours, x, graph, kind, seed=5), expected)


def test_a_group_is_planned_once(group, monkeypatch):
    plans, plan_for = [], relations.plan_for
    monkeypatch.setattr(relations, "plan_for", lambda *a: plans.append(a[2]) or plan_for(*a))
    layers(0.3)[0](leaf(NODES, WIDTH), edges(), kinds())
    assert plans == [NODES * count for count in {1: [1] * 5, 2: [2, 2, 1], 5: [5]}[group]]


@pytest.mark.parametrize("x", [None, torch.arange(NODES).flip(0)], ids=["none", "indices"])
def test_nodes_without_features(x):
    ours, stock = layers(channels=NODES)
    arguments = (x, edges(), kinds())
    torch.testing.assert_close(ours(*arguments), stock(*arguments))


def test_dtypes_under_autocast_are_pygs():
    ours, stock = (layer.float() for layer in layers(root_weight=False, bias=False))
    arguments = (torch.rand(NODES, WIDTH), edges(), kinds())
    with torch.autocast("cpu"):
        torch.testing.assert_close(ours(*arguments), stock(*arguments), atol=0.03, rtol=0.03)


@pytest.mark.parametrize("wrong", [-1, RELATIONS])
def test_an_unknown_relation_reaches_no_other_row(wrong):
    """PyG's layer ignores such an edge under num_blocks, and raises otherwise."""
    arguments = (leaf(NODES, WIDTH), edges(), kinds().index_fill(0, torch.arange(9), wrong))
    ours, stock = layers(num_blocks=2)
    torch.testing.assert_close(ours(*arguments), stock(*arguments))
    with pytest.raises(RuntimeError, match="out of bounds"):
        layers()[0](*arguments)


def test_a_target_out_of_range_is_named():
    edge_index = edges()
    edge_index[1, 0] = NODES + 4
    with pytest.raises(IndexError, match=rf"\b{NODES + 4}\b"):
        layers(0.3)[0](leaf(NODES, WIDTH), edge_index, kinds())


def test_a_graph_keeps_the_groups_of_its_last_types(monkeypatch):
    plans, plan_for = [], relations.plan_for
    monkeypatch.setattr(relations, "plan_for", lambda *a: plans.append(a) or plan_for(*a))
    (ours, stock), x, edge_index, kind = layers(), leaf(NODES, WIDTH), edges(), kinds()
    graph = dm.Graph(edge_index, NODES)
    for given in (kind, kind, kind.clone()):
        ours(x, graph, given)
    assert len(plans) == 1
    kind.numpy()[:20] = 2
    torch.testing.assert_close(ours(x, graph, kind), stock(x, edge_index, kind))


@pytest.mark.parametrize("options", [{"num_blocks": 2}, {"num_bases": 2}], ids=str)
def test_it_compiles_as_one_graph_for_all_sizes(options):
    (ours, _), graphs = layers(0.3, **options), []
    torch.compiler.reset()
    compiled = torch.compile(
        ours, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True
    )
    for nodes in (31, 32, 45):
        edge_index, seed = torch.randint(nodes, (2, 5 * nodes)), torch.tensor([nodes])
        arguments = (leaf(nodes, WIDTH), edge_index, edge_index[0] % RELATIONS)
        torch.testing.assert_close(compiled(*arguments, seed=seed), ours(*arguments, seed=seed))
    assert len(graphs) == 1


def test_it_exports():
    (ours, stock), arguments = layers(num_blocks=2), (leaf(NODES, WIDTH), edges(), kinds())
    exported = torch.export.export(ours.eval(), arguments).module()
    torch.testing.assert_close(exported(*arguments), stock(*arguments))


def test_its_input_may_be_written_to_afterwards():
    def residual(layer, x, *graph):
        h = x * 2
        h[:, :4] += layer(h, *graph)
        return torch.autograd.grad(h.square().sum(), x)

    arguments = (leaf(NODES, WIDTH), edges(), kinds())
    ours, stock = layers(aggr="max", root_weight=False)
    torch.testing.assert_close(residual(ours, *arguments), residual(stock, *arguments))
