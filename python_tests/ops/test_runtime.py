"""Threads, worker processes and torch's global modes."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import dropmessage_kernels as dm
from dropmessage_kernels import library
from dropmessage_kernels.graph import cache
from dropmessage_kernels.graph.edges import RawEdges
from dropmessage_kernels.train.generated import power_law_edges

from ..identities import IDENTITIES, loops_and_ones


def every_kernel(edge_index, backend="auto"):
    """Outputs and gradients, from fixed inputs and a fixed seed."""
    generator, nodes = torch.Generator().manual_seed(0), int(edge_index.max()) + 1
    shapes = [(nodes, 2, 20), (nodes, 2), (edge_index.shape[1],)]
    inputs = [
        torch.rand(s, generator=generator).to(edge_index.device).requires_grad_() for s in shapes
    ]
    x, score, weight = inputs
    options = {"seed": 1, "backend": backend}
    gcn = dm.nn.APPNP(1, 0.1, message_dropout=0.5, backend=backend)
    outs = [
        dm.drop_message(x, edge_index, weight, reduce="mean", **options),
        dm.drop_message(x, edge_index, reduce="max", **options),
        dm.drop_attention(x, edge_index, score, score, **options),
        gcn(x.flatten(1), edge_index, weight, seed=1),
        gcn(x.flatten(1), edge_index, weight.detach(), seed=1),
    ]
    gradients = torch.autograd.grad(outs, inputs, outs)
    return [tensor.detach() for tensor in (*outs, *gradients)]


def with_hubs(edges=40_000):
    edge_index = power_law_edges(edges // 20, edges).long()
    edge_index[0, ::3], edge_index[1, ::4] = 5, 7
    return edge_index


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_thread_count_changes_no_bit(set_threads, backend):
    results = []
    for threads in (1, 2, 3):
        set_threads(threads)
        results.append(every_kernel(with_hubs(), backend))
    assert_same_bits(results[1:], results[:-1])


def test_calls_from_several_threads(device):
    shared, other = with_hubs(4000).to(device), with_hubs(5000).to(device)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(every_kernel, [shared, other] * 4))
    assert_same_bits(results, [every_kernel(shared.clone()), every_kernel(other.clone())] * 4)


def test_threads_that_start_together_share_one_library(monkeypatch):
    """A small graph is packed for one library, and another could not launch it."""
    both, make = threading.Barrier(2, timeout=10), library.CpuLibrary
    monkeypatch.setattr(library, "_loaded", {})
    monkeypatch.setattr(library, "CpuLibrary", lambda isa: (both.wait(), make(isa))[1])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: library.cpu_library(), range(2))
    assert first is second


def test_a_thread_never_gets_a_small_graph_that_is_being_freed():
    """Freeing a tensor lets other threads run. Here a finaliser stands for one of them."""
    x, seen = torch.ones(3, 2), []
    first, second = torch.tensor([[0], [1]]), torch.tensor([[0], [2]])

    def plan(edge_index):
        return cache.plan_for(RawEdges(edge_index, None, None, None), 3, 3, "cpu")[0]

    weakref.finalize(plan(first).general(), lambda: seen.append(dm.drop_message(x, second, p=0.0)))
    plan(first)  # a look-up, which the interpreter may remember
    plan(second)
    assert seen[0].tolist() == [[0, 0], [0, 0], [1, 1]]


@pytest.mark.slow
def test_deterministic_algorithms(target):
    edge_index = with_hubs(60).to(target.device)
    expected = every_kernel(edge_index, target.backend)
    torch.use_deterministic_algorithms(True)
    try:
        assert_same_bits(every_kernel(edge_index.clone(), target.backend), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", IDENTITIES)
def test_training_after_inference_mode(device, name):
    loops, x = loops_and_ones(device)
    op = IDENTITIES[name](loops, "auto")
    with torch.inference_mode():
        assert op(x.clone()).unique().tolist() == [0, 2]
    (out := op(x)).sum().backward()
    assert x.grad.equal(out)


class Graphs(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        graph = dm.Graph(with_hubs(), 2000)
        return graph, dm.drop_message(torch.ones(2000, 64), graph, seed=index)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.slow
def test_data_loader_workers(set_threads, start):
    set_threads(2)
    expected = [Graphs()[index][1] for index in range(2)]  # the thread pool now runs
    loader = DataLoader(Graphs(), None, num_workers=1, multiprocessing_context=start, timeout=120)
    graphs, outs = zip(*loader, strict=True)
    assert_same_bits(list(outs), expected)
    assert_same_bits(dm.drop_message(torch.ones(2000, 64), graphs[1], seed=1), expected[1])
