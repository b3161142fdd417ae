"""What is particular to the GPU back ends: launches, streams, devices and CUDA graphs."""

import dataclasses
import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch_geometric.nn as pyg
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dropmessage_kernels as dm
from dropmessage_kernels import backends
from dropmessage_kernels.library import UnavailableError

from ..conftest import Target, usable
from ..ops.test_runtime import assert_same_bits, every_kernel, with_hubs

on_gpu = pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "triton")]
)
CUDA = [Target("emulated-cuda", "cpu"), pytest.param(Target("cuda", "cuda"), marks=pytest.mark.gpu)]


def launched_with(monkeypatch, target, **changed):
    backend = backends.select(usable(target).backend, torch.empty(0, device=target.device).device)
    name = f"{target.backend} {changed}"
    monkeypatch.setitem(backends.LOADERS, name, lambda _: dataclasses.replace(backend, **changed))
    return name


@pytest.mark.parametrize("cuda", CUDA)
@pytest.mark.parametrize(
    "changed",
    [
        {"warps": 1, "lanes": 4, "most_warps": 5},
        {"warps": 8, "lanes": 1, "hub_edges": 7, "most_warps": 1},
    ],
    ids=str,
)
def test_other_launch_parameters(monkeypatch, cuda, changed):
    actual = every_kernel(
        with_hubs(900).to(cuda.device), launched_with(monkeypatch, cuda, **changed)
    )
    expected = every_kernel(with_hubs(900), "reference")
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.cpu() - wanted).abs().max() < 1e-4 * wanted.abs().max()


@pytest.mark.slow
def test_triton_with_several_edges_in_flight(monkeypatch):
    """The interpreter's default is one. The grid is small, so that its lanes take turns."""
    name = launched_with(monkeypatch, Target("triton", "cpu"), in_flight=4, most_warps=8)
    torch.testing.assert_close(
        every_kernel(with_hubs(60), name), every_kernel(with_hubs(60)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("cuda", CUDA)
def test_a_launch_error_is_an_exception(monkeypatch, cuda):
    x, edge = torch.ones(1, 4, device=cuda.device), torch.zeros(2, 1, dtype=int, device=cuda.device)
    with pytest.raises(RuntimeError, match="invalid configuration"):
        dm.drop_message(x, edge, backend=launched_with(monkeypatch, cuda, warps=64))
    assert dm.drop_message(x, edge, p=0.0, backend=cuda.backend).equal(x)


def test_auto_takes_triton_where_the_cuda_kernels_cannot_run(monkeypatch):
    def refuse(device):
        raise UnavailableError("no kernel image")

    choose = backends.resolve.__wrapped__
    monkeypatch.setattr(backends, "LOADERS", {"cuda": refuse, "triton": lambda device: None})
    assert choose("auto", torch.device("cuda", 0)) == "triton"
    backends.LOADERS["triton"] = refuse
    with pytest.warns(RuntimeWarning, match="SLOW.*no kernel image"):
        assert choose("auto", torch.device("cuda", 0)) == "reference"


COUNT_COMPILATIONS = """
import torch, triton
import dropmessage_kernels as dm
from bench.static_report import Compiler, compile_triton, hub_graph

def run(backend):
    for batch in range(100):
        graph = hub_graph(1 + 8 * batch + batch % 3)
        x = torch.zeros(graph.size[0], 64, requires_grad=True)
        dm.drop_message(x, graph, p=(batch + 1) / 100, step=batch, backend=backend).sum().backward()

triton.compile = lambda *_: None
print(len(compile_triton(Compiler(), run)))
"""


@pytest.mark.slow
def test_a_hundred_batches_need_two_triton_kernels(pytestconfig):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-c", COUNT_COMPILATIONS]
    count = subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath)
    assert int(count) == 2  # the gather-reduce, and the merge of hubs


@on_gpu
def test_a_side_stream(backend):
    expected, stream = every_kernel(with_hubs().cuda(), backend), torch.cuda.Stream()
    graph, x = dm.Graph(with_hubs().cuda(), 2000).prepare(), torch.zeros(2000, 8, device="cuda")
    wanted = dm.drop_message(x + 1, graph, seed=1, backend=backend)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a launch on another stream would read x before it is filled
        out = dm.drop_message(x.fill_(1), graph, seed=1, backend=backend)
        actual = every_kernel(with_hubs().cuda(), backend)
    stream.synchronize()
    assert_same_bits([out, *actual], [wanted, *expected])


@on_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(backend):
    first, second = (every_kernel(with_hubs().to(f"cuda:{i}"), backend) for i in (0, 1))
    assert torch.cuda.current_device() == 0
    assert_same_bits([tensor.to("cuda:0") for tensor in second], first)


def loop_step(backend, graph=None):
    loops = torch.arange(50, device="cuda").repeat(2, 1)
    graph, x = graph or dm.Graph(loops).prepare(), torch.ones(50, 16, device="cuda")
    p = dm.Rates(torch.full((50,), 0.5, device="cuda"))

    def step():
        leaf = x.detach().requires_grad_()
        out = dm.drop_message(leaf, graph, p=p, backend=backend)
        return out.detach(), *torch.autograd.grad(out.sum(), leaf)

    step()  # compiles
    return step


def waits(function):
    """How often it makes the host wait for the device, and its result."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught), result


@on_gpu
def test_no_wait_for_the_device(backend):
    count, (out, grad) = waits(loop_step(backend))
    assert count == 0
    assert grad.equal(out)


@on_gpu
@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv", "TransformerConv"])
def test_a_new_graph_waits_once(backend, name):
    layer = dm.convert(getattr(pyg, name)(8, 8).cuda(), 0.3, backend=backend, verbose=False)
    x = torch.ones(2000, 8, device="cuda", requires_grad=True)
    first, second, third = (with_hubs().roll(shift, 1).cuda() for shift in range(3))
    layer(x, first).sum().backward()  # compiles
    assert waits(lambda: layer(x, second).sum().backward())[0] == 1
    count, graph = waits(lambda: dm.Graph(third, 2000))
    assert count == 1
    assert waits(lambda: layer(x, graph).sum().backward())[0] == 0


@on_gpu
def test_the_seed_costs_no_launch(backend, monkeypatch):
    monkeypatch.undo()  # of the poisoned outputs, whose fill is a launch
    graph = dm.Graph(torch.arange(50, device="cuda").repeat(2, 1), 50).prepare()
    x = torch.ones(50, 16, device="cuda")
    torch.manual_seed(5)
    first, second = (dm.drop_message(x, graph, backend=backend) for _ in range(2))
    torch.manual_seed(5)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        again = dm.drop_message(x, graph, backend=backend)
        torch.cuda.synchronize()
    (launch,) = (e for e in profiler.events() if e.device_type == torch.profiler.DeviceType.CUDA)
    assert "gather_reduce_kernel" in launch.name
    assert again.equal(first)
    assert not again.equal(second)


@on_gpu
def test_a_prefetched_graph_may_be_dropped_while_its_kernel_is_queued(backend):
    host, side = dm.Graph(torch.randint(5000, (2, 50_000)), 5000).prepare(), torch.cuda.Stream()
    x, busy = torch.randn(5000, 8, device="cuda"), torch.eye(8192, device="cuda")
    with torch.cuda.stream(side):
        graph = host.to("cuda")
    expected = dm.drop_message(x, graph, p=0.0, backend=backend)
    torch.cuda.synchronize()
    for _ in range(100):
        busy = busy @ busy
    out = dm.drop_message(x, graph, p=0.0, backend=backend)
    del graph
    with torch.cuda.stream(side):
        next_batch = [torch.zeros(50_000, dtype=torch.int32, device="cuda") for _ in range(100)]
    torch.cuda.synchronize()
    del next_batch
    assert out.equal(expected)


@on_gpu
def test_a_checkpoint_sees_the_mask_that_forward_drew_under_a_mode(backend):
    graph = dm.Graph(torch.arange(50, device="cuda").repeat(2, 1))
    x = torch.ones(50, 16, device="cuda", requires_grad=True)
    with FlopCounterMode(display=False):
        out = checkpoint(
            lambda x: dm.drop_message(x, graph, backend=backend), x, use_reentrant=True
        )
    out.sum().backward()
    assert x.grad.equal(out)


def test_mps_is_refused():
    for name in ("auto", "reference"):
        with pytest.raises(RuntimeError, match="MPS has no float64"):
            backends.select(name, torch.device("mps"))


@on_gpu
def test_each_replay_of_a_cuda_graph_has_its_own_mask(backend):
    step, captured, masks = loop_step(backend), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(captured):
        out, grad = step()
    for _ in range(2):
        captured.replay()
        assert grad.equal(out)
        masks.append(out.clone())
    assert not torch.equal(*masks)


@pytest.mark.gpu
def test_a_raw_graph_cannot_be_captured():
    x, edge = torch.ones(1, 4, device="cuda"), torch.zeros(2, 1, dtype=int, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=r"dm\.Graph"):
        dm.drop_message(x + 1, edge)


@on_gpu
def test_a_pinned_graph_moves_without_blocking(backend):
    graph = dm.Graph(torch.arange(50).repeat(2, 1)).prepare().pin_memory()
    out, grad = loop_step(backend, graph.to("cuda", non_blocking=True))()
    assert out.any()
    assert grad.equal(out)
