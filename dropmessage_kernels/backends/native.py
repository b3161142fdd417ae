"""The C++ and CUDA kernels. Both take the structs of csrc/dropmessage.h, field by field."""

import ctypes
import functools
from dataclasses import dataclass

import torch

from ..graph.graph import HUB_EDGES
from ..graph.inputs import FLOAT_DTYPES
from ..graph.segments import Segments
from ..library import CpuLibrary, Field, Library, UnavailableError
from .gpu import Pieces, allocate_pieces
from .interface import REDUCTIONS, Dot, Messages, Reduction, Softmax

_NO_SOFTMAX = (None, None, None, None, 0.0)


def _fields(m: Messages, softmax: Softmax | None) -> tuple[Field, ...]:
    """DmMessages and DmSoftmax, with which both primitives' structs begin."""
    csr = m.csr
    return (
        *(csr.ptr, csr.index, csr.position, m.mask.id_low, m.mask.id_high, m.slot_weight),
        *(csr.rows, csr.nodes, csr.slots, csr.transposed),
        *(m.mask.seed is not None, 0, m.mask.seed, m.mask.thresholds, 1, *m.mask[4:]),
        *(m.edge_weight, m.weight_heads),
        *(m.x, FLOAT_DTYPES.index(m.x.dtype), m.heads, m.head_width),
        *(softmax or _NO_SOFTMAX),
    )


def _reduce_fields(m: Messages, softmax: Softmax | None, to: Reduction) -> tuple[Field, ...]:
    return (*_fields(m, softmax), REDUCTIONS.index(to.reduce), *to[1:])


@dataclass(frozen=True)
class Cpu:
    library: CpuLibrary

    def gather_reduce(self, messages: Messages, softmax: Softmax | None, to: Reduction) -> None:
        self.library.run("dm_cpu_gather_reduce", _reduce_fields(messages, softmax, to))

    def edge_dot(self, messages: Messages, softmax: Softmax | None, to: Dot) -> None:
        self.library.run("dm_cpu_edge_dot", (*_fields(messages, softmax), *to))


@functools.cache
def cuda_library() -> Library:
    return Library("cuda", "put nvcc on the PATH")


def probe_cuda(device: int) -> None:
    """Raises UnavailableError unless the compiled kernels can run on this GPU."""
    probe = cuda_library().dll.dm_cuda_probe
    probe.restype = ctypes.c_char_p
    if error := probe(ctypes.c_int64(device)):
        raise UnavailableError(f"the CUDA kernels cannot run on GPU {device}: {error.decode()}")


@dataclass(frozen=True)
class Cuda:
    """The fields after `library` are the launch parameters that bench/gpu_check sweeps."""

    library: Library
    warps: int = 4  # per block
    lanes: int = 32  # the most that share one row
    hub_edges: int = HUB_EDGES

    def gather_reduce(self, messages: Messages, softmax: Softmax | None, to: Reduction) -> None:
        work = messages.topology.segments(messages.csr.transposed, self.hub_edges)
        pieces = allocate_pieces(messages, to.reduce, work.pieces) if work.pieces else Pieces()
        launch = self._launch(messages.x.device, work, pieces)
        self.library.call("dm_cuda_gather_reduce", _reduce_fields(messages, softmax, to), launch)

    def edge_dot(self, messages: Messages, softmax: Softmax | None, to: Dot) -> None:
        work = messages.topology.segments(False, self.hub_edges)
        launch = self._launch(messages.x.device, work, Pieces())
        self.library.call("dm_cuda_edge_dot", (*_fields(messages, softmax), *to), launch)

    def _stream(self, device: torch.device) -> int:
        return torch.cuda.current_stream(device).cuda_stream

    def _launch(self, device: torch.device, work: Segments, pieces: Pieces) -> tuple[Field, ...]:
        return (
            *(self._stream(device), device.index),
            *(work.segments, work.segments.shape[0], work.hubs, work.hubs.shape[0]),
            *pieces,
            *(self.warps, self.lanes),
        )
