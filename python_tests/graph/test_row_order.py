"""Rows that are visited by community give the same bits, and are ordered only where it pays."""

import pickle

import pytest
import torch

import dropmessage_kernels as dm
from dropmessage_kernels import backends
from dropmessage_kernels.graph import order

from ..backends.test_cpu_kernels import backend, shuffled_edges  # noqa: F401
from ..conftest import Target, usable


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    monkeypatch.setattr(order, "FAR_BYTES", 0)
    monkeypatch.setattr(order, "CACHED_ROWS", 32)


def hidden_communities(nodes=2000, size=20, edges=20_000):
    source = torch.randint(nodes, (edges,))
    target = source // size * size + torch.randint(size, (edges,))
    return torch.randperm(nodes)[torch.stack([source, target])]


def ordered(graph):
    """How many of its directions have been run in another order."""
    return sum(d.ordered is not None for d in graph._plan.edges.directions.values())


@pytest.mark.parametrize(
    ("width", "dtype", "mode"),
    [(64, torch.float32, "message"), (75, torch.float64, "node"), (520, torch.bfloat16, "edge")],
)
def test_no_bit_depends_on_the_order(backend, monkeypatch, width, dtype, mode):  # noqa: F811
    """Rows end around a batch's, a block's and a task's end, and on either side of a cut."""
    length = max(2**17 // width, 256)
    degrees = [*range(40), 0, 0, 255, 256, 257, 513, length + 1, 2 * length - 1, 2 * length + 9]
    edge_index, nodes = shuffled_edges(degrees, len(degrees)), len(degrees)
    ids = {"edge_id": torch.randint(2**40, edge_index.shape[1:])} if mode == "edge" else {}
    weight, rates = torch.rand(edge_index.shape[1]), torch.rand(nodes) * 0.7
    x = torch.randn(nodes, width).to(dtype).requires_grad_()
    layer = dm.nn.APPNP(1, 0.2, message_dropout=rates, drop_mode=mode, backend=backend)

    def results(graph):
        outs = [
            dm.drop_message(x, graph, weight, 0.0, reduce="mean", backend=backend),
            layer(x, graph, seed=1),
        ]
        return [*outs, *torch.autograd.grad(outs, x, outs)]

    monkeypatch.setattr(order, "find_order", lambda csr: (torch.randperm(csr.rows).int(), 1.0))
    plain, other = (dm.Graph(edge_index, nodes, edge_weight=weight, **ids) for _ in range(2))
    actual, expected = results(other.prepare(order_rows=True)), results(plain)
    assert (ordered(other), ordered(plain)) == (4, 0)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_other_reductions_keep_their_order():
    edge_index, x = hidden_communities(), torch.randn(2000, 2, 32, requires_grad=True)
    graph, weight = dm.Graph(edge_index).prepare(order_rows=True), torch.rand(20_000, 2)
    outs = [
        dm.drop_message(x, graph, reduce="max"),
        dm.drop_message(x, graph, weight),
        dm.drop_message(x[:, 0], graph),
        dm.drop_attention(x, graph, x[..., 0], x[..., 1]),
    ]
    torch.autograd.grad(outs, x, outs)
    assert ordered(graph) == 0


@pytest.mark.slow
def test_the_cuda_kernels_get_no_ordered_rows():
    name = usable(Target("emulated-cuda", "cpu")).backend
    graph = dm.Graph(hidden_communities(400, edges=3000)).prepare(order_rows=True)
    x = torch.randn(400, 64)
    outs = [dm.drop_message(x, graph, seed=1, backend=other) for other in (name, "cpu")]
    assert ordered(graph) == 1
    torch.testing.assert_close(*outs)


def test_a_long_row_loses_no_digits():
    edges = torch.stack([torch.zeros(300_000), torch.zeros(300_000)]).long()
    out = dm.drop_message(torch.full((1, 32), 0.1), edges, p=0.0)
    torch.testing.assert_close(out, torch.full((1, 32), 30_000.0), rtol=5e-6, atol=0)


@pytest.mark.parametrize("size", [(2000, 2000), (2100, 2000), (2000, 2100)])
def test_communities_are_found(backend, monkeypatch, size):  # noqa: F811
    library = backends.select(backend, torch.device("cpu")).library
    monkeypatch.setattr(order, "cpu_library", lambda: library)
    csr = dm.Graph(hidden_communities(), size)._plan.edges.topology.csr(1, False)
    rows, saving = order.find_order(csr)
    assert sorted(rows.tolist()) == list(range(size[1]))
    assert saving > 0.6


def test_it_waits_for_repeated_use():
    graph, x = dm.Graph(hidden_communities()), torch.randn(2000, 128)
    outs = [dm.drop_message(x, graph, seed=1) for _ in range(32)]
    assert ordered(graph) == 0
    with torch.inference_mode():
        assert torch.equal(dm.drop_message(x, graph, seed=1), outs[0])
    assert ordered(graph) == 1
    for copy in (pickle.loads(pickle.dumps(graph)), graph._map(torch.clone)):
        assert torch.equal(dm.drop_message(x, copy, seed=1), outs[0])


def test_a_huge_graph_is_ordered_only_on_request(monkeypatch):
    monkeypatch.setattr(order, "MOST_EDGES", 100)
    monkeypatch.setattr(order, "PATIENCE_BYTES", 0)
    graph, x = dm.Graph(hidden_communities()), torch.randn(2000, 64)
    dm.drop_message(x, graph)
    assert ordered(graph) == 0
    dm.drop_message(x, graph.prepare(order_rows=True))
    assert ordered(graph) == 1


@pytest.mark.parametrize("edges", [0, 20_000])
def test_a_graph_without_communities_keeps_no_copy(edges):
    graph = dm.Graph(torch.randint(2000, (2, edges)), 2000).prepare(order_rows=True)
    dm.drop_message(torch.randn(2000, 64), graph)
    assert ordered(graph) == 0


def test_a_small_raw_graph_is_left_alone():
    x = torch.randn(3, 64)
    assert torch.equal(dm.drop_message(x, torch.arange(3).expand(2, -1), p=0.0), x)
