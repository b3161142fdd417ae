import functools
import gc
import os
from typing import NamedTuple

# Workers share the cores, so an idle thread that spins holds up another worker's.
# OpenMP reads this when torch is imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import dropmessage_kernels as dm
from dropmessage_kernels import backends, library
from dropmessage_kernels.backends.native import Cpu
from dropmessage_kernels.train.generated import communities

from . import hosted

ISAS = tuple(f"cpu-{isa}" for isa in library.ISAS)
for isa in library.ISAS:
    backends.LOADERS[f"cpu-{isa}"] = lambda _, isa=isa: Cpu(library.CpuLibrary(isa))
for name in hosted.NAMES:
    backends.LOADERS[name] = functools.partial(hosted.load, name)


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def interpreted(self):
        return self == ("triton", "cpu")


def needs(missing):
    """Skips for a missing tool, except in CI, which installs them all."""
    if missing:
        (pytest.fail if os.environ.get("DROPMESSAGE_CI") else pytest.skip)(f"needs {missing}")


def targets(names):
    on_gpu = [Target(name, "cuda") for name in ("cuda", "triton", "reference")]
    return [
        *(pytest.param(Target(name, "cpu"), id=name) for name in names),
        *(pytest.param(t, id=f"gpu-{t.backend}", marks=pytest.mark.gpu) for t in on_gpu),
    ]


def usable(target):
    if target.backend in hosted.NAMES:
        needs(hosted.missing_tool(target.backend))
    if target.backend in ISAS and target.backend[4:] not in library.cpu_library().isas:
        pytest.skip("this processor lacks the instruction set")
    if target.backend == "triton":
        pytest.importorskip("triton")
    if target.interpreted and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton runs on the GPU here")
    return target


@pytest.fixture(params=targets(["reference", "triton", *ISAS, *hosted.NAMES]))
def build(request):
    """Every build of the kernels."""
    return usable(request.param)


@pytest.fixture(params=targets(["reference", "triton", "cpu", "emulated-cuda"]))
def target(request):
    """One build of each back end."""
    return usable(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def poisoned_outputs(monkeypatch):
    """Seeds torch, and fills fresh tensors with NaN, so that an element left unwritten shows."""
    torch.manual_seed(0)
    new_empty = torch.Tensor.new_empty

    def poisoned(like, shape, dtype=None):
        tensor = new_empty(like, shape, dtype=dtype)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 2**30)

    for module in ("linear", "extremum", "attention", "sparse", "tiles"):
        monkeypatch.setattr(f"dropmessage_kernels.ops.{module}.empty", poisoned)
    monkeypatch.setattr("dropmessage_kernels.generated.launch.empty", poisoned)


@pytest.fixture(autouse=True, scope="session")
def own_kernel_cache(tmp_path_factory):
    os.environ.setdefault("DROPMESSAGE_CACHE", str(tmp_path_factory.mktemp("kernels")))


@pytest.fixture
def tiny_tiles():
    """Of a few edges. No graph is then small enough to be built as one tile."""
    with dm.set_tile_bytes(256):
        yield


@pytest.fixture(params=[256, None], ids=["tiles", "one tile"])
def any_tiles(request):
    with dm.set_tile_bytes(request.param):
        yield


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", help="I/N runs every Nth test, from number I on")
    parser.addoption("--quick", action="store_true", help="one case of each test that is not slow")


def one_case_of_each(items):
    """The first that runs on the native CPU kernels, if a test has cases for several builds."""

    def is_quick(item):
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        builds = [value for value in values if isinstance(value, Target)]
        marked = item.get_closest_marker("slow") or item.get_closest_marker("gpu")
        return not marked and all(build.backend in ("cpu", *ISAS) for build in builds)

    chosen = {}
    for item in filter(is_quick, items):
        chosen.setdefault(item.nodeid.partition("[")[0], item)
    return list(chosen.values())


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, count = map(int, config.getoption("shard", "0/1").split("/"))
    items[:] = (one_case_of_each(items) if config.getoption("quick", False) else items)[
        first::count
    ]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    """Tracing makes many objects, so collect less often, and without walking modules and tests."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(scope="session")
def arrays(tmp_path_factory):
    """A small graph of three communities, as an .npz file."""
    edge_index, x, y = communities(nodes=240, edges=1200, width=8, classes=3)
    path = tmp_path_factory.mktemp("graph") / "small.npz"
    np.savez(path, edge_index=edge_index, x=x + torch.eye(3, 8)[y], y=y)
    return path
