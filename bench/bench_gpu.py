"""Both GPU back ends against their peers and a device copy, and a sweep of their launches."""

import dataclasses
from typing import Any

import pytest
import torch

import dropmessage_kernels as dm
from dropmessage_kernels import backends

from .bench_op import Load
from .contenders import Contenders, P
from .cusparse import torchs_cusparse
from .race import Race, Step
from .sampling import BATCHES, small_graph
from .sparse_peers import SparsePeers

BACKENDS = ("cuda", "triton")
DTYPES = ("float32", "bfloat16")
CELLS = [
    (name, width, dtype)
    for name in ("ogbn-arxiv", "flickr", "100M")
    for width in (16, 64, 128, 256)
    for dtype in DTYPES
]
SWEEP: dict[str, dict[str, tuple[int, ...]]] = {
    "cuda": {
        "warps": (1, 2, 8),
        "lanes": (4, 8, 16),
        "hub_edges": (64, 128, 1024),
        "most_warps": (1 << 12, 1 << 30),
    },
    "triton": {
        "warps": (1, 4),
        "in_flight": (2, 8),
        "registers": (64, 96),
        "hub_edges": (64, 1024),
        "most_warps": (1 << 12, 1 << 30),
    },
}
_COPIES_OF_MESSAGES = 4  # that the unfused step holds at once, at most


@pytest.fixture
def runs_on(device: torch.device, gpu_or_trial: None) -> dict[str, str]:
    """What runs each back end's benchmarks. A trial on the CPU goes through the same code."""
    if device.type == "cuda":
        return {name: name for name in BACKENDS if backends.why_not(name, device) is None}
    return dict.fromkeys(BACKENDS, "cpu")


def _repeats(contenders: Contenders) -> int:
    """Enough calls in one timing to keep the GPU's queue full."""
    return 10 if contenders.x.is_cuda and len(contenders.work.weight) < 10**7 else 1


def _ours_and_products(contenders: SparsePeers, runs_on: dict[str, str]) -> dict[str, Step]:
    has_cusparse = contenders.x.is_cuda and torch.version.hip is None
    steps = {label: contenders.fused(backend) for label, backend in runs_on.items()}
    return steps | contenders.products(torchs_cusparse() if has_cusparse else None)


@pytest.mark.parametrize(("name", "width", "dtype"), CELLS)
def bench_gpu(
    race: Race, load: Load, runs_on: dict[str, str], name: str, width: int, dtype: str
) -> None:
    contenders = SparsePeers(load(name), width, dtype)
    x, edges = contenders.x, len(load(name).weight)
    steps = _ours_and_products(contenders, runs_on)
    needed = (_COPIES_OF_MESSAGES * edges + 8 * len(x)) * width * x.itemsize
    if not x.is_cuda or needed < 0.7 * torch.cuda.mem_get_info(x.device)[1]:
        steps |= contenders.unfused(compiled=False)
        if (name, width) in (("ogbn-arxiv", 128), ("flickr", 64), ("100M", 16)):  # seconds each
            steps |= contenders.unfused(compiled=True)
    block = x.new_empty(2, 2**28 if x.is_cuda else 2**20, dtype=torch.uint8)
    steps["copy"] = lambda: block[0].copy_(block[1])
    # Each direction reads a row, an index, an id and a weight for each edge, and writes each row.
    moved = 2 * (edges * (width * x.itemsize + 12) + x.nbytes)
    contenders.facts |= {"moved_bytes": moved, "copy_bytes": block.nbytes}
    race(steps, rounds=5, repeats=_repeats(contenders), **contenders.facts)


@pytest.mark.parametrize("width", [16, 128])
@pytest.mark.parametrize("size", BATCHES)
def bench_small(race: Race, load: Load, runs_on: dict[str, str], size: str, width: int) -> None:
    """Kept graphs so small that the host sets the wall time."""
    contenders = SparsePeers(small_graph(load("ogbn-arxiv"), size), width, "float32")
    steps = _ours_and_products(contenders, runs_on) | contenders.unfused(compiled=False)
    race(steps, repeats=_repeats(contenders), **contenders.facts)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("width", "dtype"), [(128, "float32"), (128, "bfloat16"), (16, "float32")])
@pytest.mark.parametrize("name", ["ogbn-arxiv", "10M"])
def bench_sweep(
    race: Race, load: Load, runs_on: dict[str, str], name: str, width: int, dtype: str, backend: str
) -> None:
    """Changes one launch parameter at a time."""
    if backend not in runs_on:
        pytest.skip(str(backends.why_not(backend, load(name).weight.device)))
    contenders = Contenders(load(name), width, dtype)
    default: Any = backends.LOADERS[backend](contenders.x.device) if contenders.x.is_cuda else None
    steps = {"default": contenders.fused(runs_on[backend])}
    for parameter, values in SWEEP[backend].items():
        for value in values:
            variant = f"{backend} {parameter}={value}"
            if default is None:
                backends.LOADERS[variant] = backends.LOADERS["cpu"]
            else:
                changed = dataclasses.replace(default, **{parameter: value})
                backends.LOADERS[variant] = lambda _, changed=changed: changed  # type: ignore[misc]
            steps[f"{parameter}={value}"] = contenders.fused(variant)
    race(steps, rounds=5, repeats=_repeats(contenders), backend=backend, **contenders.facts)


@pytest.mark.parametrize("kernel", ["attention", "max", "learned weights"])
def bench_kernels(race: Race, load: Load, runs_on: dict[str, str], kernel: str) -> None:
    """The kernels besides the plain sum, at 4 heads of 32 columns."""
    work = load("ogbn-arxiv")
    x = work.features(128).view(-1, 4, 32).requires_grad_()
    score, weight = work.features(4).requires_grad_(), work.weight.clone().requires_grad_()

    def on(backend: str) -> Step:
        options: dict[str, Any] = {"p": P, "seed": 0, "backend": backend}

        def step() -> tuple[torch.Tensor, ...]:
            if kernel == "attention":
                out, inputs = dm.drop_attention(x, work.graph, score, score, **options), [x, score]
            elif kernel == "max":
                out, inputs = dm.drop_message(x, work.graph, reduce="max", **options), [x]
            else:
                out, inputs = dm.drop_message(x, work.graph, weight, **options), [x, weight]
            return out, *torch.autograd.grad(out, inputs, x)

        return step

    steps, expected = {label: on(name) for label, name in runs_on.items()}, on("reference")()
    for step in steps.values():
        for actual, wanted in zip(step(), expected, strict=True):
            assert (actual - wanted).norm() < 1e-3 * wanted.norm(), "a wrong result"
    race(steps, rounds=5, kernel=kernel, **work.facts)
