"""Launches the Triton kernels. Sizes, rates and seeds are data, so they never recompile one."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...graph.graph import HUB_EDGES
from ...graph.segments import Segments
from ...mask import BLOCK
from ..gpu import allocate_pieces
from ..interface import Dot, Messages, Reduction, Softmax
from .edge_dot import edge_dot_kernel
from .gather_reduce import gather_reduce_kernel, merge_hubs_kernel

INTERPRETED = not isinstance(gather_reduce_kernel, triton.JITFunction)
_WARP = 32


def _strips_per_head(m: Messages) -> int:
    """The most blocks that one head touches. Offsets within a block repeat after BLOCK heads."""
    offset = max(head * m.head_width % BLOCK for head in range(min(m.heads, BLOCK)))
    return triton.cdiv(offset + m.head_width, BLOCK)


def _vector(m: Messages, *others: Tensor | None) -> int:
    """How many columns one load can take."""
    vector = max(16 // m.x.itemsize, 4)
    matrices = [t for t in (m.x, m.mask.winner, *others) if t is not None]
    aligned = m.head_width % vector == 0 and all(t.data_ptr() % 16 == 0 for t in matrices)
    return vector if aligned else 1


def _real(m: Messages) -> tl.dtype:
    return tl.float64 if m.x.dtype == torch.float64 else tl.float32


def _shared_arguments(
    m: Messages, softmax: Softmax | None, work: Segments, vector: int
) -> tuple[Any, ...]:
    """What both kernels' arguments begin with."""
    return (
        *(work.segments, work.segments.shape[0], m.csr.index, m.csr.position),
        *(*m.mask[:6], m.mask.winner, m.slot_weight),
        *(m.x, m.heads, m.head_width // vector, _strips_per_head(m)),
        *(softmax or (None, None, None, None, 0.0)),
    )


@dataclass(frozen=True)
class Triton:
    """The fields are the launch parameters that bench/gpu_check sweeps."""

    # The interpreter's time goes by operation and not by lane, so it takes few, large programs.
    warps: int = 256 if INTERPRETED else 2
    in_flight: int = 1 if INTERPRETED else 4  # edges in one turn of the loop
    registers: int = 120  # without an allowance, ptxas delays the gathers to save registers
    hub_edges: int = 8 if INTERPRETED else HUB_EDGES

    def gather_reduce(self, messages: Messages, softmax: Softmax | None, to: Reduction) -> None:
        m = messages
        work = m.topology.segments(m.csr.transposed, self.hub_edges)
        pieces = allocate_pieces(m, to.reduce, work.pieces)
        vector = _vector(m, to.out, to.residual)
        self._launch(
            gather_reduce_kernel,
            m.x.device,
            work.segments.shape[0] * m.heads * _strips_per_head(m),
            (*_shared_arguments(m, softmax, work, vector), m.edge_weight, *to[1:], *pieces),
            REDUCE=to.reduce,
            # Only these two look at the direction. Otherwise backward reuses forward's kernel.
            TRANSPOSED=m.csr.transposed
            and (m.mask.thresholds is not None or m.mask.winner is not None),
            WEIGHT_BY_HEAD=m.weight_heads > 1,
            PER_COLUMN=m.mask.per_column,
            REAL=_real(m),
            VECTOR=vector,
            IN_FLIGHT=self.in_flight,
        )
        if hubs := work.hubs.shape[0]:
            statistics = (softmax.peak, softmax.total) if softmax else (None, None)
            self._launch(
                merge_hubs_kernel,
                m.x.device,
                hubs * m.width,
                (work.hubs, hubs, m.csr.ptr, m.heads, m.head_width, *statistics, *to[1:], *pieces),
                REDUCE=to.reduce,
                REAL=_real(m),
            )

    def edge_dot(self, messages: Messages, softmax: Softmax | None, to: Dot) -> None:
        m = messages
        work = m.topology.segments(False, self.hub_edges)
        vector = _vector(m, to.y)
        head_lanes = min(triton.next_power_of_2(_strips_per_head(m)), _WARP)
        self._launch(
            edge_dot_kernel,
            m.x.device,
            work.segments.shape[0] * m.heads * head_lanes,
            (*_shared_arguments(m, softmax, work, vector), *to),
            PER_COLUMN=m.mask.per_column,
            REAL=_real(m),
            VECTOR=vector,
            HEAD_LANES=head_lanes,
        )

    def _options(self, real: tl.dtype) -> dict[str, Any]:
        return {
            "LANES": self.warps * _WARP,
            "num_warps": self.warps,
            "maxnreg": self.registers * (2 if real == tl.float64 else 1),
            "enable_fp_fusion": True,
        }

    def _launch(
        self,
        kernel: Any,
        device: torch.device,
        lanes: int,
        arguments: tuple[Any, ...],
        **fixed: Any,
    ) -> None:
        """Starts one thread for each of `lanes`, on the device's current stream."""
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            kernel[(triton.cdiv(lanes, self.warps * _WARP),)](
                *arguments, **fixed, **self._options(fixed["REAL"])
            )
