"""Graph in all its forms, and the cache behind raw graphs."""

import copy
import gc
import io
import pickle
import weakref
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.utils import add_remaining_self_loops

import dropmessage_kernels as dm
from dropmessage_kernels.graph import cache, topology
from dropmessage_kernels.graph.small import SmallEdges
from dropmessage_kernels.ops.arguments import read_graph

from .. import oracle
from ..cases import MODES

SAVED = Path(__file__).parents[1] / "saved"


def unmasked(x, edge_index, weight=None, targets=None):
    factor = torch.ones(edge_index.shape[1], x.shape[1], dtype=x.dtype)
    return oracle.aggregate(x, edge_index, targets or len(x), factor, weight)


@pytest.fixture
def sorts(monkeypatch):
    """Grows by one with each sort. No graph counts as small meanwhile."""
    monkeypatch.setattr(cache, "MOST_EDGES", 0)
    calls, sort = [], topology.sort_edges
    monkeypatch.setattr(topology, "sort_edges", lambda *a: calls.append(1) or sort(*a))
    return calls


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
@pytest.mark.parametrize("wrap", [lambda adj_t: adj_t, dm.Graph])
def test_sparse_matrices(device, layout, wrap):
    dense = torch.randn(5, 7, device=device).relu()
    x = torch.randn(7, 3, device=device)
    torch.testing.assert_close(
        dm.drop_message(x, wrap(dense.to_sparse(layout=layout)), p=0.0), dense @ x
    )


def test_a_sparse_matrixs_values_are_differentiable():
    edge_index, x = torch.tensor([[0, 0, 2], [1, 2, 0]]), torch.randn(3, 4)
    values = torch.randn(3, requires_grad=True)
    dm.drop_message(
        x, torch.sparse_coo_tensor(edge_index, values).coalesce(), p=0.0
    ).sum().backward()
    torch.testing.assert_close(values.grad, x[edge_index[1]].sum(1))


def test_edge_index_brings_its_size():
    graph = EdgeIndex([[0, 1], [1, 0]], sparse_size=(3, 5))
    assert dm.Graph(graph).size == (3, 5)
    assert dm.drop_message(torch.ones(3, 1), graph, p=0.0).flatten().tolist() == [1, 1, 0, 0, 0]


def test_from_csr_does_not_sort(sorts):
    ptr, index, x = torch.tensor([0, 2, 2, 3]), torch.tensor([3, 1, 0]), torch.randn(4, 9)
    out = dm.drop_message(x, dm.Graph.from_csr(ptr, index, (4, 3)), seed=2)
    assert not sorts
    assert out.equal(dm.drop_message(x, torch.tensor([[3, 1, 0], [0, 0, 2]]), seed=2, size=(4, 3)))


@pytest.mark.parametrize("wrap", [lambda edges: edges, dm.Graph, EdgeIndex])
def test_edges_that_come_in_order_are_not_sorted(sorts, wrap):
    edge_index, x = torch.randint(9, (2, 30)), torch.randn(9, 4)
    edge_index[1], edge_index[0, 0] = edge_index[1].sort().values, 8
    torch.testing.assert_close(dm.drop_message(x, wrap(edge_index), p=0.0), unmasked(x, edge_index))
    assert not sorts


@pytest.mark.parametrize("own", [(None, 7), (5, None), (3, 3), (5, 7)])
def test_an_edge_indexs_size_may_be_half_known_or_inferred(own):
    graph = EdgeIndex([[0, 2], [2, 0]], sparse_size=own)
    assert len(dm.drop_message(torch.ones(5, 1), graph, p=0.0)) == (7 if own[1] == 7 else 5)
    assert dm.Graph(graph).size == tuple(n or own[0] or own[1] for n in own)


@pytest.mark.parametrize(
    "move",
    [
        lambda graph: graph,
        lambda graph: graph._map(torch.clone),  # what `to` and `pin_memory` do
        lambda graph: pickle.loads(ForkingPickler.dumps(graph)),
    ],
    ids=["as it is", "moved", "from a worker"],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_a_prepared_graph_needs_no_planning(monkeypatch, move, weighted):
    edge_index, x = torch.randint(9, (2, 30)), torch.randn(9, 4, requires_grad=True)
    options = (
        {"edge_weight": torch.rand(30), "edge_id": torch.randperm(30) << 33} if weighted else {}
    )
    layers = [getattr(dm.nn, f"{name}Conv")(4, 4) for name in ("GCN", "GAT", "SAGE", "Graph")]

    def step(graph):
        outs = [dm.convert(layer, 0.5, verbose=False)(x, graph, seed=1) for layer in layers]
        return outs, torch.autograd.grad(outs, x, outs)

    expected = step(dm.Graph(edge_index, 9, **options))
    graph = move(dm.Graph(edge_index, 9, **options).prepare())
    for name in ("topology.sort_edges", "topology.compress_edges", "edges.weigh_slots"):
        monkeypatch.setattr(f"dropmessage_kernels.graph.{name}", None)
    torch.testing.assert_close(step(graph), expected, rtol=0, atol=0)


def test_self_loops_leave_the_other_edges_masks_alone():
    edge_index, weight = torch.tensor([[0, 1, 2], [1, 1, 0]]), torch.tensor([2.0, 3.0, 4.0])
    graph = dm.Graph(edge_index, edge_weight=weight, source_id=torch.tensor([10, 20, 30]))
    looped = graph.with_self_loops()
    expected = add_remaining_self_loops(edge_index, weight)
    torch.testing.assert_close((looped.edge_index, looped.edge_weight), expected)
    keep = oracle.draws(torch.tensor([0, 2, -11, -21, -31]), range(40), 1, 0) >= 2**15
    assert dm.message_mask(looped, 40, 0.5, seed=1).equal(keep)


def test_a_graph_keeps_its_own_copies():
    given = {
        "edge_index": torch.randint(9, (2, 30), dtype=torch.int32),
        "edge_weight": torch.randn(30),
    }
    given |= {"edge_id": torch.randperm(30), "source_id": torch.randperm(9)}
    graph, same = (dm.Graph(size=9, **g) for g in (given, copy.deepcopy(given)))
    for tensor in (*given.values(), graph.edge_index, graph.edge_weight):
        tensor.zero_()
    x = torch.randn(9, 4, requires_grad=True)
    for mode in ("message", "node"):
        outs = [dm.drop_message(x, g, seed=0, mode=mode).square().sum() for g in (graph, same)]
        assert torch.equal(*(torch.autograd.grad(out, x)[0] for out in outs))


def test_the_transpose_is_built_for_the_first_gradient(sorts):
    graph, x = dm.Graph(torch.randint(9, (2, 30)), 9), torch.randn(9, 4, requires_grad=True)
    outs = [dm.drop_message(x, graph) for _ in range(2)]
    assert len(sorts) == 1
    sum(outs).sum().backward()
    assert len(sorts) == 2


def saved_graph():
    ids = {"edge_id": torch.tensor([7, -(2**40), 9]), "source_id": torch.tensor([5, 6, 2**50])}
    return dm.Graph(
        torch.tensor([[0, 2, 1], [1, 3, 1]]), (3, 4), edge_weight=torch.arange(3.0), **ids
    )


def through_torch_save(graph):
    torch.save(graph, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "restore",
    [
        lambda graph: pickle.loads(pickle.dumps(graph)),
        through_torch_save,
        lambda _: torch.load(SAVED / "graph_format_1.pt"),
    ],
    ids=["pickle", "torch.save", "format 1"],
)
@pytest.mark.parametrize("mode", ["message", "feature"])
def test_a_saved_graph_opens_whole(restore, mode):
    graph, x = saved_graph(), torch.randn(3, 40)
    assert torch.equal(*(dm.drop_message(x, g, seed=1, mode=mode) for g in (graph, restore(graph))))


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="format 99"):
        dm.Graph.__new__(dm.Graph).__setstate__(saved_graph().__getstate__() | {"format": 99})


def test_an_unchanged_raw_graph_is_sorted_once(sorts):
    x, edge_index = torch.randn(9, 4, requires_grad=True), torch.randint(9, (2, 30))
    for _ in range(3):
        dm.drop_message(x, edge_index).sum().backward()
    assert len(sorts) == 2


@pytest.mark.parametrize("seed", range(24))
def test_a_small_graph_gives_what_any_other_would(monkeypatch, seed):
    torch.manual_seed(seed)
    options = {"flow": ("source_to_target", "target_to_source")[seed % 2], "message_dropout": 0.3}
    options |= {"aggr": ("sum", "mean", "max")[seed % 3], "drop_mode": MODES[seed // 20 * 3]}
    layers = [
        dm.nn.GCNConv(4, 4, add_self_loops=seed % 5 > 0, **options),
        dm.nn.GATConv(4, 2, 2, **options),
        dm.nn.SAGEConv(4, 4, **options),
    ]
    x, rows = torch.randn(9, 4, requires_grad=True), 5 + seed % 5
    edge_index = torch.randint(
        5, (1 + 3 * seed, 2), dtype=(torch.int32, torch.int64)[seed // 12]
    ).t()
    results = []
    for most in (cache.MOST_EDGES, 0):
        monkeypatch.setattr(cache, "MOST_EDGES", most)
        inputs = [x, (x, x[:rows]), (x, x[:rows])]
        outs = [layer(i, edge_index, seed=1) for layer, i in zip(layers, inputs, strict=True)]
        assert isinstance(read_graph(edge_index, 9, x, "cpu")[0].edges, SmallEdges) == (most > 0)
        results.append([outs, torch.autograd.grad(outs, x, outs)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("most_edges", [0, cache.MOST_EDGES])
def test_a_raw_graph_changed_through_numpy_is_never_stale(monkeypatch, most_edges, inference):
    monkeypatch.setattr(cache, "MOST_EDGES", most_edges)
    array, weight, x = np.array([[0, 1, 2], [1, 2, 0]]), np.ones(3, "float32"), torch.randn(3, 4)
    conv = dm.nn.APPNP(1, 0.0, normalize=False)
    with torch.inference_mode(inference):
        edge_index, edge_weight = torch.from_numpy(array), torch.from_numpy(weight)
        for step in range(6):
            array[step % 2, 0], weight[1] = step % 3, step // 2
            torch.testing.assert_close(
                dm.drop_message(x, edge_index, p=0.0), unmasked(x, edge_index)
            )
            torch.testing.assert_close(
                conv(x, edge_index, edge_weight), unmasked(x, edge_index, edge_weight)
            )


def test_backward_uses_the_graph_and_seed_that_forward_saw():
    edge_index, seed = torch.arange(5).repeat(2, 1), torch.tensor([3])
    x = torch.ones(5, 16, requires_grad=True)
    out = dm.drop_message(x, edge_index, seed=seed)
    edge_index.zero_(), seed.zero_()
    out.sum().backward()
    assert x.grad.equal(out)


@pytest.mark.parametrize("wrap", [lambda edge_index: edge_index, dm.Graph])
def test_dropped_graphs_are_freed_without_the_garbage_collector(monkeypatch, wrap):
    monkeypatch.setattr(cache, "MOST_EDGES", 0)
    alive, init = weakref.WeakSet(), topology.Topology.__init__
    monkeypatch.setattr(topology.Topology, "__init__", lambda t, *a: alive.add(t) or init(t, *a))
    conv, x = dm.nn.GCNConv(4, 4, message_dropout=0.5), torch.randn(9, 4)
    gc.collect()
    gc.disable()
    try:
        for edges in range(20, 120):
            graph = wrap(torch.cat([torch.randint(9, (2, edges)), torch.full((2, 1), 8)], 1))
            conv(x, graph).sum().backward()
            assert len(alive) == 1
        del graph
        assert not alive
    finally:
        gc.enable()


def test_diversity_rates():
    source = torch.tensor([0] * 9 + [1] * 2 + [2])
    graph = dm.Graph(torch.stack([source, 0 * source]), 4)
    assert dm.diversity_rates(graph, 4).tolist() == [0.75, 0.5, 0, 0]
