"""Generates kernels for a Job.

tracing.py and primitives.py turn its function into the values of values.py, and schedule.py those
into passes. cpp.py and triton.py write a pass's kernels, and launch.py runs them.
"""

import functools
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, cast

import torch

from ..backends import resolve, select
from ..backends import why_not as why_not_backend
from ..library import CpuLibrary, UnavailableError
from . import cpu, toolchain
from .job import Job, Run, Typed, UnsupportedError
from .launch import Chunking, Compiled, Runner
from .schedule import Kernel, Schedule, schedule
from .tracing import trace
from .values import Limits

LEAST_EDGES = 4097
"""A smaller graph on the CPU does not wait for a compiler."""
GPU_LIMITS = Limits(narrow=8, weight_bytes=0, columns=4096, orders_sums=False, has_rounds=False)
_SMALL = "its graph is too small to wait for a compiler"

Signature = tuple[Typed | None, ...]


class _Emitter(NamedTuple):
    compile: Callable[[Kernel], Compiled]
    limits: Limits
    chunking: Chunking
    is_cpp: bool


@functools.cache
def _emitter(backend: str, device: torch.device) -> _Emitter | str:
    """Or why there is none. Beside the CUDA kernels, Triton compiles the generated ones."""
    if resolve(backend, device) == "cuda" and (problem := why_not_backend("triton", device)):
        _warn_once(problem)
        return problem
    chosen = select("triton" if resolve(backend, device) == "cuda" else backend, device)
    library = getattr(chosen, "library", None)
    if hasattr(library, "isa"):  # the CPU's kernels, which a stand-in for a GPU also takes
        limits = cpu.LIMITS if device.type == "cpu" else GPU_LIMITS
        compile_cpp = functools.partial(cpu.compile_kernel, library=cast(CpuLibrary, library))
        return _Emitter(compile_cpp, limits, cpu.CHUNKING, True)
    if not hasattr(chosen, "start"):
        return f"backend={backend!r} generates no kernel"
    from . import triton  # which imports the package of that name

    compile_triton = functools.partial(triton.compile_kernel, backend=cast(triton.Triton, chosen))
    return _Emitter(compile_triton, GPU_LIMITS, triton.CHUNKING, False)


def _schedule(
    job: Job, inputs: Signature, numbers: int, device: torch.device, limits: Limits
) -> Schedule:
    return schedule(trace(job, inputs, numbers, device, limits), job.results, limits)


@functools.lru_cache(1024)
def _build(
    job: Job, inputs: Signature, numbers: int, device: torch.device, emitter: _Emitter
) -> Runner | str:
    try:
        planned = _schedule(job, inputs, numbers, device, emitter.limits)
        kernels = planned.kernels()
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            compiled = dict(
                zip(map(id, kernels), threads.map(emitter.compile, kernels), strict=True)
            )
    except (UnsupportedError, UnavailableError) as error:
        _warn_once(str(error))
        return str(error)
    return Runner(job, planned, compiled, emitter.chunking)


@functools.cache
def _warn_once(reason: str) -> None:
    text = f"a message runs in torch's tiles, and not in a generated kernel, because {reason}"
    warnings.warn(text, RuntimeWarning, stacklevel=2)


def runner_for(job: Job, run: Run, inputs: Signature) -> Runner | str:
    """What runs the Job in generated kernels, or why nothing does."""
    plan, device = run.plan, run.like.device
    emitter = _emitter(run.backend, device)
    if isinstance(emitter, str):
        return emitter
    if plan.positions < (LEAST_EDGES if emitter.is_cpp and device.type == "cpu" else 1):
        return _SMALL
    return _build(job, inputs, len(run.numbers), device, emitter)


def why_not(job: Job, run: Run, inputs: Signature) -> str | None:
    """As `runner_for` would answer, were the graph large. A small one compiles nothing."""
    found, device = runner_for(job, run, inputs), run.like.device
    emitter = _emitter(run.backend, device)
    if found != _SMALL or isinstance(emitter, str):
        return found if isinstance(found, str) else None
    try:
        _schedule(job, inputs, len(run.numbers), device, emitter.limits)
        toolchain.find_compiler()
    except (UnsupportedError, UnavailableError) as error:
        return str(error)
    return None
