"""Launches the Triton kernels. Sizes, rates and seeds are data, so they never recompile one."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget

from ...graph.work import HUB_EDGES, WorkList
from ..gpu import MOST_WARPS, Pieces, allocate_pieces
from ..interface import Messages, Softmax
from .edge_dot import edge_dot_kernel
from .gather_reduce import gather_reduce_kernel, merge_hubs_kernel
from .strips import BLOCK, OPTIONS

INTERPRETED = not isinstance(gather_reduce_kernel, triton.JITFunction)
_WARP = 32  # NVIDIA's, which launch sizes are counted in. AMD's may have 64 threads.
_INTERPRETER = GPUTarget("cpu", 0, _WARP)
_NO_SOFTMAX = (None, None, None, None, 0.0)


def _strips_per_head(m: Messages) -> int:
    """The most blocks that one head touches. Offsets within a block repeat after BLOCK heads."""
    block = BLOCK.value
    offset = max(head * m.head_width % block for head in range(min(m.heads, block)))
    return triton.cdiv(offset + m.head_width, block)


def _vector(m: Messages, *others: Tensor | None) -> int:
    """How many columns one load can take."""
    vector = max(16 // m.dtype.itemsize, 4)
    matrices = [t for t in (m.x, m.winner, *others) if t is not None]
    aligned = m.head_width % vector == 0 and all(t.data_ptr() % 16 == 0 for t in matrices)
    return vector if aligned else 1


def _real(m: Messages) -> tl.dtype:
    return tl.float64 if m.real == torch.float64 else tl.float32


def _shared_arguments(m: Messages, work: WorkList, vector: int) -> tuple[Any, ...]:
    """What every kernel's arguments begin with."""
    seed_at = 0 if m.seed_at is None else m.seed_at.data_ptr()
    stride = 0 if m.thresholds is None else m.thresholds.dim()
    return (
        *(work.segments, work.segments.shape[0], m.csr.index, m.csr.position),
        *(m.seed, seed_at, *(m.direction.ids if m.drops else (None, None))),
        *(m.thresholds, stride, m.threshold, m.step, m.direction.weight),
        *(m.heads, m.head_width // vector, _strips_per_head(m)),
    )


def _sees_direction(m: Messages) -> bool:
    """Only rates for each source and winners do. Otherwise backward reuses forward's kernel."""
    return m.direction.transposed and (m.thresholds is not None or m.winner is not None)


def _head_lanes(m: Messages) -> int:
    return min(triton.next_power_of_2(_strips_per_head(m)), _WARP)


@dataclass(frozen=True)
class Triton:
    """The fields after `target` are the launch parameters that bench/gpu_check sweeps."""

    target: GPUTarget = _INTERPRETER
    # The interpreter's time goes by operation and not by lane, so it takes few, large programs.
    warps: int = 256 if INTERPRETED else 2
    in_flight: int = 1 if INTERPRETED else 4  # edges in one turn of the loop
    registers: int = 120  # without an allowance, ptxas delays the gathers to save registers
    hub_edges: int = 8 if INTERPRETED else HUB_EDGES
    most_warps: int = MOST_WARPS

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
        work, vector = m.csr.work_list(self.hub_edges), _vector(m, out, residual)
        pieces = allocate_pieces(m, reduce, work.pieces)
        output = (out, winner, residual, float(gain), float(residual_gain))
        inputs = (m.x, m.winner, *(softmax or _NO_SOFTMAX), m.weight)
        lanes = m.heads * _strips_per_head(m)
        stride = self._stride(work, lanes)
        self._launch(
            gather_reduce_kernel,
            m.device,
            stride * lanes,
            (*_shared_arguments(m, work, vector), *inputs, *output, *pieces, stride),
            REDUCE=reduce,
            TRANSPOSED=_sees_direction(m),
            WEIGHT_BY_HEAD=m.weight_heads > 1,
            PER_COLUMN=m.per_column,
            REAL=_real(m),
            VECTOR=vector,
            IN_FLIGHT=self.in_flight,
        )
        self._merge_hubs(m, work, reduce, (*(softmax or _NO_SOFTMAX)[2:4], *output), pieces)

    def _stride(self, work: WorkList, lanes: int) -> int:
        """How many segments, of `lanes` each, the grid takes at once."""
        return min(work.segments.shape[0], triton.cdiv(self.most_warps * _WARP, lanes))

    def _merge_hubs(
        self, m: Messages, work: WorkList, reduce: str, output: tuple[Any, ...], pieces: Pieces
    ) -> None:
        if hubs := work.hubs.shape[0]:
            arguments = (work.hubs, hubs, m.csr.ptr, m.heads, m.head_width, *output, *pieces)
            self._launch(
                merge_hubs_kernel, m.device, hubs * m.width, arguments, REDUCE=reduce, REAL=_real(m)
            )

    def edge_dot(
        self,
        m: Messages,
        y: Tensor,
        out: Tensor,
        softmax: Softmax | None = None,
        delta: Tensor | None = None,
        alpha: Tensor | None = None,
    ) -> None:
        work, vector = m.csr.work_list(self.hub_edges), _vector(m, y)
        own = (m.x, m.winner, *(softmax or _NO_SOFTMAX), y, out, delta, alpha)
        lanes = m.heads * _head_lanes(m)
        stride = self._stride(work, lanes)
        self._launch(
            edge_dot_kernel,
            m.device,
            stride * lanes,
            (*_shared_arguments(m, work, vector), *own, stride),
            PER_COLUMN=m.per_column,
            REAL=_real(m),
            VECTOR=vector,
            HEAD_LANES=_head_lanes(m),
        )

    def _options(self, real: tl.dtype) -> dict[str, Any]:
        warp = self.target.warp_size
        warps = max(self.warps * _WARP // warp, 1)
        options = {"LANES": warps * warp, "num_warps": warps, **OPTIONS}
        if self.target.backend == "cuda":  # other targets refuse the option
            options["maxnreg"] = self.registers * (2 if real == tl.float64 else 1)
        return options

    def _launch(
        self,
        kernel: Any,
        device: torch.device,
        lanes: int,
        arguments: tuple[Any, ...],
        **fixed: Any,
    ) -> None:
        """Starts one thread for each of `lanes`."""
        options = self._options(fixed["REAL"])
        self.start(
            kernel, device, (triton.cdiv(lanes, options["LANES"]),), arguments, fixed | options
        )

    def start(
        self,
        kernel: Any,
        device: torch.device,
        grid: tuple[int, ...],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> None:
        """Any kernel, on the device's current stream."""
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            kernel[grid](*arguments, **keywords)
