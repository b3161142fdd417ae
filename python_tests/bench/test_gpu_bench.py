"""The parts of the GPU benchmarks that can be checked without a GPU."""

import ctypes
import functools
import json
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.utils import scatter, softmax

from bench import graphs, race, report, sampling
from bench.bench_layers import LAYERS, WIDTH
from bench.cudnn_peer import on_cudnn
from bench.cusparse import ALGORITHMS, Cusparse
from bench.sparse_peers import SparsePeers

from ..conftest import needs

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def work():
    return graphs.load("ogbn-arxiv", None, CPU, shrink=100)


@pytest.fixture(scope="module")
def cusparse(tmp_path_factory):
    headers = sorted(Path(torch.__file__).parents[1].glob("nvidia/*/include/cusparse.h"))
    needs(None if headers and shutil.which("nvcc") else "nvcc and a CUDA build of torch")
    library = tmp_path_factory.mktemp("cusparse") / "stand_in.so"
    source = Path(__file__).with_name("cusparse_stand_in.cpp")
    options = ["-shared", "-Xcompiler", f"-fPIC,-idirafter,{headers[0].parent}", "-cudart=none"]
    subprocess.run(["nvcc", *options, source, "-o", library], check=True)
    return Cusparse(str(library))


def test_each_algorithm_of_cusparse_gives_the_product(cusparse, work):
    small = sampling.small_graph(work, "1k")  # directed, and with empty rows
    peers = SparsePeers(small, 5, "float32")
    steps = peers.products(cusparse)
    names = ["torch", *ALGORITHMS]
    assert list(steps) == [f"{way}: {name}" for name in names for way in ("spmm", "autograd")]
    dense = small.matrices[0].to_dense()
    for step in steps.values():
        torch.testing.assert_close(step(), (dense @ peers.x, dense.T @ peers.grad))


def test_an_algorithm_that_refuses_is_named(cusparse, work):
    peers = SparsePeers(work, 8, "bfloat16")
    assert list(peers.products(cusparse)) == ["spmm: torch", "autograd: torch"]
    assert peers.facts["unsupported"] == list(ALGORITHMS)


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_cusparse_is_found_through_torch():
    assert ctypes.CDLL(torch._C.__file__).cusparseSpMM_preprocess


class CudnnGnn:
    """The functions of `cudnn.gnn`, as NVIDIA's documentation defines them."""

    def CscGraph(self, offsets, indices, num_src_nodes):
        return indices.long(), torch.repeat_interleave(offsets.diff().long())

    def attend(self, graph, products, values, heads):
        alpha = softmax(products.unflatten(1, (heads, -1)).sum(2), graph[1])
        messages = alpha[..., None] * values[graph[0]].unflatten(1, (heads, -1))
        return scatter(messages.flatten(1), graph[1])

    def mha_gat_v2(self, graph, features, attn_weights, *, num_heads, activation_alpha):
        hidden = F.leaky_relu(features[0][graph[0]] + features[1][graph[1]], activation_alpha)
        return self.attend(graph, hidden * attn_weights, features[0], num_heads)

    def mha_simple(self, graph, key, query, value, *, num_heads):
        products = key[graph[0]] * query[graph[1]] * (num_heads / key.shape[1]) ** 0.5
        return self.attend(graph, products, value, num_heads)


@pytest.mark.parametrize("name", ["GATv2Conv", "TransformerConv"])
def test_the_layers_on_cudnn_are_pygs(work, name):
    layer, x = LAYERS[name](), work.features(WIDTH)
    torch.testing.assert_close(on_cudnn(CudnnGnn(), layer, work)(x), layer(x, work.edge_index))


@pytest.mark.parametrize("size", sampling.BATCHES)
def test_a_batch_is_a_subgraph_in_a_samplers_order(work, size):
    seeds, fan_outs = sampling.BATCHES[size]
    nodes, edge_index = sampling.sample(work, size)
    assert len(nodes.unique()) == len(nodes) > seeds
    assert work.matrices[1].to_dense()[tuple(nodes[edge_index])].all()
    assert edge_index.unique(dim=1).shape == edge_index.shape
    assert (edge_index[1].diff() >= 0).all()
    assert edge_index[1].bincount().max() == max(fan_outs)
    assert not torch.equal(nodes, sampling.sample(work, size)[0])


def test_device_time_counts_only_the_devices_work(monkeypatch):
    def event(device_type, microseconds, is_user_annotation=False):
        time_range = torch.autograd.profiler_util.Interval(5, 5 + microseconds)
        return SimpleNamespace(**locals(), cpu_parent=None)

    host, gpu = torch.profiler.DeviceType.CPU, torch.profiler.DeviceType.CUDA
    events = [event(host, 900), event(gpu, 700, is_user_annotation=True)]
    monkeypatch.setattr(race.profile, "start", lambda _: None)
    monkeypatch.setattr(race.profile, "stop", lambda _: None)
    monkeypatch.setattr(race.profile, "events", lambda _: events)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    with pytest.raises(RuntimeError, match="the profiler saw no work on cuda"):
        race.device_seconds(list, torch.device("cuda"))
    events += [event(gpu, 30), event(gpu, 12)]
    assert race.device_seconds(list, torch.device("cuda")) == 42e-6


def test_a_race_reads_the_clock_that_it_names(monkeypatch):
    monkeypatch.setitem(race.CLOCKS, "device", lambda step, device: step() or 6.0)
    monkeypatch.setattr(race, "machine", str)
    benchmark, records = SimpleNamespace(group="gpu", extra_info={}), []
    benchmark.pedantic = lambda target, setup, rounds: (setup(), target())
    race.Race(benchmark, CPU, 1, records.append, "device")({"a": list, "b": list}, repeats=3)
    assert [(r["clock"], r["seconds"]) for r in records] == [("device", {"a": 2.0, "b": 2.0})]


def test_a_released_record_keeps_its_figures_beside_device_times(tmp_path):
    seconds = {"cuda": 2e-3, "triton": 4e-3, "spmm: A @ x, int32": 1e-3, "copy": 1e-3}
    released = {"format": 1, "benchmark": "gpu", "graph": "g", "width": 16, "dtype": "float32"}
    released |= {"moved_bytes": 8e9, "copy_bytes": 5e9, "machine": "m", "seconds": seconds}
    peers = {"spmm: CSR_ALG2": 5e-4, "autograd: CSR_ALG2": 3e-3, "autograd: torch": 9e-3}
    on_device = released | {"clock": "device", "seconds": seconds | peers}
    (path := tmp_path / "r.jsonl").write_text(f"{json.dumps(released)}\n{json.dumps(on_device)}\n")
    tables = report.tables(report.read(path))
    assert tables["gpu"].endswith(
        "| 2.0 | 4.0 | 0.50 | not run | not run | not run | A @ x, int32 | 4,000 | 5,000 |"
    )
    assert "| 0.25 | 1.50 | not run | not run | CSR_ALG2 |" in tables["gpu, device time"]


def test_the_static_report_reaches_each_kernel_that_it_names(monkeypatch):
    pytest.importorskip("triton")
    from bench import static_report

    def first_launch(name):
        launches = []
        monkeypatch.setattr(
            static_report.Compiler, "start", lambda _, kernel, *a, **k: launches.append(kernel)
        )
        run = functools.partial(static_report.forward_and_backward, name, "float32")
        static_report.compile_triton(static_report.Compiler(), run)
        return next(name for k in launches if not (name := k.fn.__name__).startswith("blank"))

    for name, cuda_name in static_report.KERNELS.items():
        assert first_launch(name) == cuda_name.partition("<")[0]
    assert {first_launch(name) for name in static_report.MESSAGES} == {"generated_kernel"}
