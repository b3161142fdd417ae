"""What limits the CPU back end: threads, types, instruction sets, memory, order and overhead."""

import ctypes
import math
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import dropmessage_kernels as dm
from dropmessage_kernels import backends
from dropmessage_kernels.backends.native import Cpu
from dropmessage_kernels.graph import order as row_order
from dropmessage_kernels.library import CpuLibrary, cpu_library

from .bench_op import CELLS, Load
from .contenders import Contenders, P
from .race import Race, Step


@pytest.fixture(autouse=True)
def _cpu_only(device: torch.device) -> Iterator[None]:
    if device.type != "cpu":
        pytest.skip("measures the CPU back end")
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("name", "width"), [("ogbn-arxiv", 16), ("ogbn-arxiv", 128), ("star", 128)]
)
def bench_threads(race: Race, load: Load, name: str, width: int) -> None:
    contenders = Contenders(load(name), width, "float32")
    fused, threads = contenders.fused(), torch.get_num_threads()

    def on(count: int) -> Step:
        def step() -> None:
            torch.set_num_threads(count)
            fused()

        return step

    race({"fused": on(threads), "one thread": on(1)}, **contenders.facts)


@pytest.mark.parametrize("name", ["ogbn-arxiv", "flickr"])
def bench_variants(race: Race, load: Load, name: str) -> None:
    contenders = Contenders(load(name), 128, "float32")
    steps = {"fused": contenders.fused()}
    steps |= {
        dtype: Contenders(load(name), 128, dtype).fused() for dtype in ("bfloat16", "float16")
    }
    for isa in cpu_library().isas[:-1]:
        backends.LOADERS[isa] = lambda _, isa=isa: Cpu(CpuLibrary(isa))  # type: ignore[misc]
        steps[isa] = contenders.fused(isa)
    race(steps, **contenders.facts)


@pytest.mark.parametrize("p", [P, 0.0])
@pytest.mark.parametrize("width", [64, 128, 256])
def bench_order(
    race: Race, load: Load, monkeypatch: pytest.MonkeyPatch, width: int, p: float
) -> None:
    monkeypatch.setattr(row_order, "PATIENCE_BYTES", math.inf)
    given, ordered = (Contenders(replace(load("ogbn-arxiv")), width, "float32") for _ in range(2))
    ordered.work.graph.prepare(self_loops=False, order_rows=True)
    sorts = given.work.graph._plan.edges.topology.sorts.values()
    steps = {
        "as given": given.fused(p=p),
        "ordered": ordered.fused(p=p),
        "ordering": lambda: [row_order._reorder(csr) for csr in sorts],
    }
    race(steps, p=p, **given.facts)


@pytest.fixture(scope="module")
def touch_rows(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., int]:
    library = tmp_path_factory.mktemp("probe") / "probe.so"
    source = Path(__file__).with_name("gather_probe.cpp")
    subprocess.run(["c++", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    function = ctypes.CDLL(str(library)).touch_rows
    function.argtypes = [ctypes.c_int64] * 5
    return function


@pytest.mark.parametrize(("name", "width"), CELLS)
def bench_gather(
    race: Race, load: Load, touch_rows: Callable[..., int], name: str, width: int
) -> None:
    """The forward pass against fetching the same rows, and nothing else."""
    contenders, threads = Contenders(load(name), width, "float32", False), torch.get_num_threads()
    parts = load(name).matrices[0].col_indices().int().chunk(8 * threads)
    rows = (contenders.x.data_ptr(), 4 * width)
    with ThreadPoolExecutor(threads) as pool:

        def probe(ahead: int) -> Step:
            return lambda: list(
                pool.map(lambda i: touch_rows(*rows, i.data_ptr(), len(i), ahead), parts)
            )

        steps = {f"gather: {ahead} rows ahead": probe(ahead) for ahead in (4, 16, 64)}
        race({"fused": contenders.fused(), **steps}, **contenders.facts)


@pytest.mark.parametrize("order", ["sorted by source", "shuffled"])
def bench_build(race: Race, load: Load, order: str) -> None:
    work = load("ogbn-arxiv")
    edges = len(work.weight)
    chosen = (
        torch.randperm(edges) if order == "shuffled" else work.edge_index[0].argsort(stable=True)
    )
    edge_index, weight = work.edge_index[:, chosen], work.weight[chosen]
    contenders = Contenders(work, 64, "float32")

    def build() -> dm.Graph:
        return dm.Graph(edge_index, work.nodes, edge_weight=weight)

    torch.testing.assert_close(
        *(dm.drop_message(contenders.x, g, p=0) for g in (build(), work.graph))
    )
    steps = {
        "both directions": lambda: build().prepare(self_loops=False),
        # Without columns, a call sorts the edges and runs no kernel.
        "one direction": lambda: dm.drop_message(contenders.x.detach()[:, :0], build(), p=0),
    }
    race(steps | {"fused": contenders.fused()}, order=order, **contenders.facts)


def bench_overhead(race: Race) -> None:
    edge_index, x = torch.randint(30, (2, 100)), torch.randn(30, 16)
    graph = dm.Graph(edge_index, 30)
    matrix = torch.sparse_coo_tensor(edge_index.flip(0), torch.ones(100), (30, 30)).to_sparse_csr()
    torch.testing.assert_close(dm.drop_message(x, graph, p=0.0), matrix @ x)
    learned = x.clone().requires_grad_()
    steps = {
        "Graph": lambda: dm.drop_message(x, graph, p=P),
        "Graph, x requires grad": lambda: dm.drop_message(learned, graph, p=P),
        "raw edge_index": lambda: dm.drop_message(x, edge_index, p=P),
        "torch.sparse.mm": lambda: torch.sparse.mm(matrix, x),
        "torch.sparse.mm, x requires grad": lambda: torch.sparse.mm(matrix, learned),
    }
    race(steps, rounds=15, repeats=500)
