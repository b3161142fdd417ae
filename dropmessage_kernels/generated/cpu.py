"""Generated kernels on the CPU."""

import ctypes
import struct
from array import array

import torch

from ..library import CpuLibrary, empty
from . import cpp, toolchain
from .launch import Arrays, Chunking, Compiled, Stretch, viewed
from .schedule import Kernel, scattered, staged_of
from .values import Limits

LIMITS = Limits(
    narrow=2, weight_bytes=512 << 10, columns=1 << 14, orders_sums=True, has_rounds=True
)
"""A matrix of that size stays in the second cache beside a block of edges."""
CHUNKING = Chunking(cpp.BLOCK_SLOTS, least_slots=1024, least_chunks=32, most_bytes=2 << 20)

_ROUND_CHUNKS = 8  # for each thread
_LAUNCH = struct.Struct("6P7qPq")  # template.h's Launch


def compile_kernel(kernel: Kernel, library: CpuLibrary) -> Compiled:
    target = toolchain.TARGETS[library.isa]
    source = cpp.write(kernel, target)
    function = toolchain.library_of(source.text, target).dm_generated
    function.restype = ctypes.c_bool

    staged = [staged_of(sink.array) for sink in scattered(kernel)]

    def run(arrays: Arrays, stretch: Stretch) -> None:
        threads, chunks = torch.get_num_threads(), stretch.chunk_rows
        chunks = min(chunks, _ROUND_CHUNKS * threads) if staged else chunks
        slots, like = chunks * stretch.chunk_slots, arrays["source"]
        arrays = arrays | {a.name: empty(like, (slots, a.size), a.dtype) for a in staged}
        arrays = arrays | {
            name: viewed(arrays[view.name], view).to(dtype).contiguous()
            for name, (view, dtype) in source.matrices.items()
        }
        addresses = [library.address(arrays[name]) for name in source.arrays]
        lists = array("Q", addresses), array("d", stretch.reals), array("q", stretch.integers)
        launch = _LAUNCH.pack(
            *(entries.buffer_info()[0] for entries in lists),
            *(library.address(arrays[name]) for name in ("source", "target", "position")),
            *(len(arrays["position"]), len(arrays["ptr"]) - 1),
            *(stretch.first, stretch.end, stretch.chunk_slots, stretch.chunk_rows, chunks),
            *(library.parallel, threads),
        )
        if not function(launch):
            raise MemoryError("there is no memory for a generated kernel's scratch")

    return Compiled(run)
