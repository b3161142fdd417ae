"""Reports on the compiled GPU kernels, without a GPU, and fails on a spill or a lost vector load.

    python -m bench.static_report [--backends cuda triton] [--arch 90 gfx942] [--json FILE]

The table has each primitive at width 128, with constant weights and one rate. AMD's GPUs
(gfx...) get the Triton kernels alone.
"""

import argparse
import functools
import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import dropmessage_kernels as dm
from dropmessage_kernels import backends
from dropmessage_kernels.backends.triton import INTERPRETED, Triton
from dropmessage_kernels.generated.triton import COLUMNS

from . import amdgcn
from .sass import Kernel, read_kernels, stack_frames
from .tables import markdown

CUDA_SOURCES = Path(__file__).parents[1] / "csrc" / "cuda"
DTYPES = {"float32": "float", "bfloat16": "__nv_bfloat16"}
MOST_INSTRUCTIONS = {"cuda": 7, "triton": 10}
"""For each message element, in the hot loop of the float32 sum on NVIDIA's GPUs."""
CUDA_IN_FLIGHT = 4
STRIP = 8  # the columns of one thread, in a kernel that is written by hand
KERNELS = {
    "sum": r"gather_reduce_kernel<{}, \(dm::Kind\)0, true>",
    "max": r"gather_reduce_kernel<{}, \(dm::Kind\)2, true>",
    "softmax": r"gather_reduce_kernel<{}, \(dm::Kind\)3, true>",
}
"""The table's kernels, and their names in the CUDA source."""


def _gate(j: Tensor, i: Tensor, weight: Tensor) -> Tensor:
    return (j + i).sigmoid() * j


def _score(j: Tensor, i: Tensor, weight: Tensor) -> Tensor:
    """GATv2's, for 4 heads. Without its softmax, it only scales the source's row."""
    heads = F.leaky_relu(j + i).view(-1, 4, 32)
    return heads * (heads * weight[0].view(4, 32)).sum(2, keepdim=True)


def _mlp(j: Tensor, i: Tensor, weight: Tensor) -> Tensor:
    return F.layer_norm(F.linear(F.silu(j + i), weight), [128], weight[0], weight[1])


MESSAGES = {"generated gate": _gate, "generated score": _score, "generated MLP": _mlp}
"""Functions of both ends' rows and of a square matrix, for which Triton kernels are generated."""
Arch = int | str  # NVIDIA's compute capability, or AMD's name


def arch_name(arch: Arch) -> str:
    return arch if isinstance(arch, str) else f"sm_{arch}"


def gpu_target(arch: Arch) -> GPUTarget:
    return GPUTarget("hip", arch, 64) if isinstance(arch, str) else GPUTarget("cuda", arch, 32)


@dataclass
class Row:
    backend: str
    arch: Arch
    kernel: str
    dtype: str
    registers: int
    spills: int
    loads: dict[int, int]  # bits: count, in the hot loop
    per_element: float
    per_thread: int  # instructions of set-up
    per_segment: int
    problems: list[str] = field(default_factory=list)


def describe(backend: str, arch: Arch, name: str, dtype: str, kernel: Kernel, taken: int) -> Row:
    """A thread takes so many message elements in one turn of the hot loop."""
    loop = kernel.hot_loop()
    loads = dict(sorted(Counter(filter(None, map(kernel.load_bits, loop))).items(), reverse=True))
    per_element = round(len(loop) / taken, 2)
    row = Row(
        backend,
        arch,
        name,
        dtype,
        kernel.registers,
        kernel.spills,
        loads,
        per_element,
        *kernel.set_up(),
    )
    gathered_bits = 8 * taken * getattr(torch, dtype).itemsize
    bits = min(gathered_bits, 128)
    if loads.get(bits, 0) * bits < gathered_bits:
        row.problems.append(f"the gather is not all {bits}-bit loads")
    most = MOST_INSTRUCTIONS[backend.split()[0]]
    if (name, dtype) == ("sum", "float32") and isinstance(arch, int) and per_element > most:
        row.problems.append(f"more than {most} instructions for each element")
    return row


def spilling(kernels: list[Kernel], where: str) -> list[str]:
    return [f"{where}: {k.name} uses local memory" for k in kernels if k.spills or k.stack_bytes]


def report_cuda(arch: Arch, folder: Path) -> tuple[list[Row], list[str]]:
    def build(source: Path) -> list[Kernel]:
        cubin = folder / f"{source.stem}.cubin"
        command = ["nvcc", "-std=c++17", "-O3", f"-arch=sm_{arch}", "-cubin", source, "-o", cubin]
        subprocess.run(list(map(str, command)), check=True)
        return read_kernels(cubin)

    with ThreadPoolExecutor() as pool:
        kernels = [k for some in pool.map(build, sorted(CUDA_SOURCES.glob("*.cu"))) for k in some]
    rows = []
    for name, pattern in KERNELS.items():
        for dtype, c_type in DTYPES.items():
            (kernel,) = (k for k in kernels if re.search(pattern.format(c_type), k.name))
            rows.append(describe("cuda", arch, name, dtype, kernel, STRIP * CUDA_IN_FLIGHT))
    return rows, spilling(kernels, f"cuda sm_{arch}")


@dataclass(frozen=True)
class Compiler(Triton):
    """The real back end, except that a launch only compiles, specialised as the JIT would."""

    target: GPUTarget = field(default=gpu_target(90))
    compiled: dict[str, Any] = field(default_factory=dict)

    def start(
        self,
        kernel: Any,
        device: torch.device,
        grid: tuple[int, ...],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> None:
        target, backend = self.target, make_backend(self.target)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialisation, options = bind(*arguments, **keywords)
        key = f"{kernel.cache_key} {keywords.get('REDUCE', '')} {specialisation}"
        if key not in self.compiled:
            options, *source = kernel._pack_args(backend, keywords, bound, specialisation, options)
            self.compiled[key] = triton.compile(ASTSource(kernel, *source), target, vars(options))


_NUMBERS = itertools.count()  # what is generated for a back end is kept under its name


def compile_triton(compiler: Compiler, run: Any) -> dict[str, Any]:
    """Calls run(backend name) and returns the kernels that it would launch."""
    name = f"compiler {next(_NUMBERS)}"
    backends.LOADERS[name] = lambda device: compiler
    try:
        run(name)
    finally:
        del backends.LOADERS[name]
        backends.select.cache_clear()
    return compiler.compiled


def hub_graph(nodes: int = 300) -> dm.Graph:
    star = torch.stack([torch.arange(nodes), torch.zeros(nodes, dtype=torch.int64)])
    return dm.Graph(star, edge_weight=torch.ones(nodes))


def forward_and_backward(name: str, dtype: str, backend: str) -> None:
    graph = hub_graph()
    x = torch.zeros(graph.size[0], 1, 128, dtype=getattr(torch, dtype), requires_grad=True)
    if name == "softmax":
        score = torch.zeros(x.shape[:2])
        out = dm.drop_attention(x, graph, score, score, backend=backend)
    elif name in MESSAGES:
        weight, rows = x.new_zeros(128, 128, requires_grad=True), x[:, 0]
        message = functools.partial(MESSAGES[name], weight=weight)
        with dm.set_tile_bytes(1 << 16):  # or so small a graph's messages would be built
            out = dm.map_messages(message, graph, source=rows, target=rows, backend=backend)
    else:
        out = dm.drop_message(x, graph, reduce=name, backend=backend)
    out.backward(out)


def triton_kernels(arch: Arch, name: str, dtype: str, folder: Path) -> Iterator[Kernel]:
    """The kernels of one forward and backward pass, forward's first."""
    run = functools.partial(forward_and_backward, name, dtype)
    for compiled in compile_triton(Compiler(gpu_target(arch)), run).values():
        if isinstance(arch, str):
            yield amdgcn.read_kernel(compiled.asm["amdgcn"])
        else:
            (cubin := folder / "triton.cubin").write_bytes(compiled.asm["cubin"])
            yield from read_kernels(cubin)


def report_triton(arch: Arch, folder: Path) -> tuple[list[Row], list[str]]:
    if INTERPRETED:
        raise SystemExit("unset TRITON_INTERPRET: the interpreter compiles nothing")
    backend, rows, problems = f"triton {triton.__version__}", [], []
    for name in (*KERNELS, *MESSAGES):
        for dtype in DTYPES:
            kernels = list(triton_kernels(arch, name, dtype, folder))
            taken = STRIP * Triton().in_flight if name in KERNELS else COLUMNS
            first = next(k for k in kernels if not k.name.startswith("blank"))
            rows.append(describe(backend, arch, name, dtype, first, taken))
            problems += spilling(kernels, f"{backend} {arch_name(arch)} {name} {dtype}")
    return rows, problems


def architecture(text: str) -> Arch:
    return text if re.fullmatch(r"gfx9\w\w", text) else int(text)


def main() -> None:
    reports = {"cuda": report_cuda, "triton": report_triton}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=reports, default=list(reports))
    parser.add_argument("--arch", nargs="+", type=architecture, default=[90])
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    pairs = [(b, a) for b in options.backends for a in options.arch]
    if not (pairs := [(b, a) for b, a in pairs if b == "triton" or isinstance(a, int)]):
        parser.error("only the triton back end compiles for AMD's GPUs")

    rows, problems = [], []
    with tempfile.TemporaryDirectory() as folder:
        for backend, arch in pairs:
            some_rows, some_problems = reports[backend](arch, Path(folder))
            rows += some_rows
            problems += some_problems
    built = Path(dm.__file__).with_name("libdropmessage_cuda.so")
    if "cuda" in options.backends and built.exists():  # it has every architecture of the build
        problems += [f"{built.name} {kernel} has a stack frame" for kernel in stack_frames(built)]
    for r in rows:
        problems += [
            f"{r.backend} {arch_name(r.arch)} {r.kernel} {r.dtype}: {p}" for p in r.problems
        ]
    header = ["back end", "arch", "kernel", "dtype", "registers", "spills"]
    print(
        markdown(
            [
                *header,
                "loads in the hot loop",
                "instructions per element",
                "per segment",
                "per thread",
            ],
            [
                [
                    *(r.backend, arch_name(r.arch), r.kernel, r.dtype, r.registers, r.spills),
                    ", ".join(f"{count} x {bits}-bit" for bits, count in r.loads.items()),
                    *(f"{r.per_element:.1f}", r.per_segment, r.per_thread),
                ]
                for r in rows
            ],
        )
    )
    if options.json:
        options.json.write_text(json.dumps([asdict(row) for row in rows], indent=1))
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
