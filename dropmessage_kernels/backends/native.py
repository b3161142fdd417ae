"""The C++ and CUDA kernels. Both take the structs of csrc/dropmessage.h."""

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import abi
from ..graph import order
from ..graph.csr import Direction
from ..graph.work import HUB_EDGES
from ..library import CpuLibrary, Library, UnavailableError, failure
from ..torch_internals import current_stream
from .gpu import MOST_WARPS, allocate_pieces
from .interface import Messages, Nonzeros, Softmax

_NO_SOFTMAX = (0, 0, 0, 0, 0.0)
_NO_PIECES = (0, 0, 0, 0)


class _Native:
    library: Any

    def gather_reduce(
        self,
        m: Messages,
        reduce: str,
        out: Tensor,
        winner: Tensor | None = None,
        residual: Tensor | None = None,
        gain: float = 1.0,
        residual_gain: float = 0.0,
        softmax: Softmax | None = None,
    ) -> None:
        at = self.library.address
        if m.csr.nodes * m.width * out.itemsize >= order.FAR_BYTES and isinstance(self, Cpu):
            is_plain = reduce in ("sum", "mean") and m.winner is None and m.weight_heads == 1
            if is_plain and m.width * out.itemsize >= order.WIDE_BYTES:
                m.direction = order.for_wide_sum(m.direction, m.width * out.itemsize)
        own = abi.GATHER_REDUCE.pack(
            *(_NO_SOFTMAX if softmax is None else (*map(at, softmax[:4]), softmax[4])),
            abi.REDUCTIONS[reduce],
            at(out),
            0 if winner is None else at(winner),
            0 if residual is None else at(residual),
            gain,
            residual_gain,
        )
        self._launch("gather_reduce", m, own, reduce)

    def edge_dot(
        self,
        m: Messages,
        y: Tensor,
        out: Tensor,
        softmax: Softmax | None = None,
        delta: Tensor | None = None,
        alpha: Tensor | None = None,
    ) -> None:
        at = self.library.address
        own = abi.EDGE_DOT.pack(
            *(_NO_SOFTMAX if softmax is None else (*map(at, softmax[:4]), softmax[4])),
            at(y),
            at(out),
            0 if delta is None else at(delta),
            0 if alpha is None else at(alpha),
        )
        self._launch("edge_dot", m, own, None)

    def _addresses(self, *tensors: Tensor | None) -> list[int]:
        return [0 if tensor is None else self.library.address(tensor) for tensor in tensors]

    def _pack_graph(self, direction: Direction) -> bytes:
        csr = direction.csr
        arrays = self._addresses(csr.ptr, csr.index, csr.position, *direction.ids, direction.weight)
        sizes = (csr.rows, csr.nodes, csr.slots, direction.transposed)
        packed = abi.CSR.pack(*arrays, *sizes, *self._addresses(direction.order))
        return direction.packed.setdefault(self.library, packed)

    def _launch(
        self, name: str, m: Messages, own: bytes, reduce: str | None, launch: bytes | None = None
    ) -> None:
        """`own` is the end of the function's struct, and `reduce` how a GPU merges a hub's pieces.
        `launch` is a DmCuda, or None for the CPU."""
        library, at = self.library, self.library.address
        graph = m.direction.packed.get(library) or self._pack_graph(m.direction)
        messages = abi.MESSAGES.pack(
            m.drops,
            m.seed,
            0 if m.seed_at is None else at(m.seed_at),
            *((0, 0) if m.thresholds is None else (at(m.thresholds), m.thresholds.dim())),
            m.threshold,
            m.step,
            m.per_column,
            0 if m.winner is None else at(m.winner),
            0 if m.weight is None else at(m.weight),
            m.weight_heads,
            0 if m.x is None else at(m.x),
            abi.DTYPES[m.dtype],
            m.heads,
            m.head_width,
        )
        launch = launch or abi.CPU.pack(
            library.parallel, torch.get_num_threads(), library.isa_number
        )
        if error := library.functions[name](graph + messages + own, launch):
            raise failure(name, error)


@dataclass(frozen=True)
class Cpu(_Native):
    library: CpuLibrary

    def attention_gradient(
        self,
        m: Messages,
        forward: Direction,
        inputs: tuple[Tensor, Tensor, Tensor],
        negative_slope: float,
        outputs: tuple[Tensor, Tensor, Tensor, Tensor],
    ) -> None:
        """The inputs and outputs are DmAttentionGradient's, in its order."""
        graph = forward.packed.get(self.library) or self._pack_graph(forward)
        own = (*self._addresses(*inputs), negative_slope, *self._addresses(*outputs))
        self._launch("attention_gradient", m, graph + abi.ATTENTION_GRADIENT.pack(*own), None)

    def sparse(
        self,
        m: Messages,
        to: str,
        matrices: tuple[Nonzeros, Nonzeros | Tensor | None, Nonzeros | Tensor],
        room: Tensor | None = None,
        gain: float = 1.0,
        y_gain: float = 0.0,
    ) -> None:
        """The matrices are DmSparse's x, y and out."""
        arrays = [a for t in matrices for a in (t[:3] if isinstance(t, tuple) else (None, None, t))]
        own = (*self._addresses(*arrays, room), abi.DESTINATIONS[to], gain, y_gain)
        self._launch("sparse", m, abi.SPARSE.pack(*own), None)


@functools.cache
def cuda_library() -> Library:
    return Library("cuda", "install the CUDA toolkit")


def probe_cuda(device: int) -> None:
    """Raises UnavailableError unless the compiled kernels can run on this GPU."""
    probe = cuda_library().dll.dm_cuda_probe
    probe.restype = ctypes.c_char_p
    if error := probe(ctypes.c_int64(device)):
        raise UnavailableError(f"the CUDA kernels cannot run on GPU {device}: {error.decode()}")


@dataclass(frozen=True)
class Cuda(_Native):
    """The fields after `library` are the launch parameters that bench/gpu_check sweeps."""

    library: Library
    warps: int = 4  # per block
    lanes: int = 32  # the most that share one row
    hub_edges: int = HUB_EDGES
    most_warps: int = MOST_WARPS

    _stream = staticmethod(current_stream)

    def _launch(
        self, name: str, m: Messages, own: bytes, reduce: str | None, launch: bytes | None = None
    ) -> None:
        at, csr = self.library.address, m.csr
        segments, hubs, count = csr.work_lists.get(self.hub_edges) or csr.work_list(self.hub_edges)
        pieces = allocate_pieces(m, reduce, count) if count and reduce else None
        launch = abi.CUDA.pack(
            self._stream(m.device),
            m.device.index or 0,
            *(at(segments), segments.shape[0], at(hubs), hubs.shape[0]),
            *(_NO_PIECES if pieces is None else self._addresses(*pieces)),
            self.warps,
            self.lanes,
            self.most_warps,
        )
        super()._launch(name, m, own, reduce, launch)
