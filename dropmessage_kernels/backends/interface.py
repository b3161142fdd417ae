"""What a back end implements, and the one boundary at which its arguments are checked.

Kernels trust their pointers. Every launch builds a `Messages`, which holds each tensor to the plan,
whoever the caller is. "Real" is float64 for float64 features, and float32 otherwise.
"""

from typing import NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from ..graph.csr import Direction
from ..graph.plan import Plan
from ..mask import DRAWS, MAX_WIDTH, MODES, PER_COLUMN_MODES, PER_SOURCE_MODES, Mask

REAL = {
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}
"""What sums of each dtype run in."""


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """Like REAL, for any dtype."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class Call(NamedTuple):
    """What every op takes after its own arguments."""

    plan: Plan
    mask: Mask
    backend: str


def _refuse(name: str, tensor: Tensor, shape: object, dtype: object, device: object) -> NoReturn:
    raise ValueError(
        f"{name} does not fit the graph: it has shape {list(tensor.shape)} and {tensor.dtype} "
        f"on {tensor.device}, but needs shape {shape} and {dtype} on {device}"
    )


class Messages:
    """weight * keep * scale * x[index], for each slot of one direction of a plan.

    Args:
        x: `[nodes, width]` or `[nodes, heads, head_width]`. Without `gathered`, it only lends its
            dtype and its columns.
        weight: Real `[positions]`, or `[positions, heads]` with `by_head`.
        winner: int32, shaped like the targets' features. Only the edge at that position takes part.
        mean: Divide each message by its target's degree.
    """

    def __init__(
        self,
        call: Call,
        x: Tensor,
        weight: Tensor | None = None,
        winner: Tensor | None = None,
        by_head: bool = False,
        transposed: bool = False,
        mean: bool = False,
        gathered: bool = True,
    ) -> None:
        (edges, form, _, _, self.positions), mask, _ = call
        seed, self.threshold, thresholds, self.step, mode = mask
        shape, self.dtype, self.device = x.shape, x.dtype, x.device
        if self.dtype not in REAL or len(shape) not in ((3,) if by_head else (2, 3)):
            _refuse("x", x, "[N, H, F]" + " or [N, F]" * (not by_head), "float", self.device)
        self.real, self.columns = REAL[self.dtype], shape[1:]
        self.width = self.columns.numel()
        self.heads, self.head_width = self.columns if by_head else (1, self.width)

        self.drops, self.per_column = seed is not None, mode in PER_COLUMN_MODES
        key = (form, transposed, self.drops and mode in PER_SOURCE_MODES, self.real, mean)
        direction: Direction = edges.directions.get(key) or edges.direction(key)
        self.direction, self.csr = direction, direction.csr
        if self.device != direction.device or (gathered and shape[0] != self.csr.nodes):
            _refuse("x", x, [self.csr.nodes, *self.columns], self.dtype, direction.device)
        if self.positions != self.csr.slots:
            raise ValueError(f"the graph has {self.csr.slots} edges, not {self.positions}")
        if not (self.width <= MAX_WIDTH and 0 <= self.threshold <= DRAWS and mode in MODES):
            raise ValueError(f"no kernel takes the width {self.width} with {mask}")
        if x.is_cuda:
            self.csr.fence.wait()

        self.x = x.contiguous() if gathered else None
        self.weight = self.winner = self.seed_at = self.thresholds = None
        self.seed, self.weight_heads = 0, 1
        if weight is not None:
            self.weight_heads = self.heads if weight.dim() == 2 else 1
            per_edge = (self.positions, self.heads)[: max(weight.dim(), 1)]
            self.weight = self.checked("the weight", weight, per_edge, self.real)
        if winner is not None:
            per_target = (direction.targets, *self.columns)
            self.winner = self.checked("winner", winner, per_target, torch.int32)

        if seed is None:
            self.threshold = 0
            return
        if not isinstance(seed, Tensor):
            self.seed = seed
        elif (seed.numel(), seed.dtype, seed.device) == (1, torch.int64, self.device):
            self.seed_at = seed
        else:
            _refuse("seed", seed, [1], torch.int64, self.device)
        if thresholds is not None and thresholds.dim() == 0 and thresholds.is_cpu:
            self.threshold = int(thresholds)
        elif thresholds is not None:
            per_source = (direction.sources,) if thresholds.dim() else ()
            self.thresholds = self.checked("p", thresholds, per_source, torch.int32)

    def checked(
        self, name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        """The tensor, contiguous, if it is what the kernel will take it for."""
        if tensor.shape != shape or tensor.dtype != dtype or tensor.device != self.device:
            _refuse(name, tensor, list(shape), dtype, self.device)
        return tensor.contiguous()

    def features(self, name: str, tensor: Tensor, rows: int) -> Tensor:
        """`checked`, for a tensor with x's columns and dtype."""
        return self.checked(name, tensor, (rows, *self.columns), self.dtype)

    def by_head(self, name: str, tensor: Tensor, rows: int) -> Tensor:
        """`checked`, for a real tensor with one column for each head."""
        return self.checked(name, tensor, (rows, self.heads), self.real)


class Softmax(NamedTuple):
    """Weights exp(leaky_relu(score_src[source] + score_dst[target]) - peak) / total."""

    score_src: Tensor  # real [sources, heads]
    score_dst: Tensor  # real [targets, heads]
    peak: Tensor  # real [targets, heads], written by gather_reduce and read by edge_dot
    total: Tensor
    negative_slope: float


class Nonzeros(NamedTuple):
    """A sparse matrix by rows. A row's columns come in any order, and repeated ones add up."""

    ptr: Tensor  # int64 [rows + 1]
    column: Tensor  # int32 [non-zeros]
    value: Tensor  # real [non-zeros]
    width: int


class Backend(Protocol):
    """Outputs are contiguous and not empty. csrc/dropmessage.h has the same contract in C."""

    def gather_reduce(
        self,
        m: Messages,
        reduce: str,  # "sum", "mean", "max", "min" or "softmax"
        out: Tensor,  # [rows, width]
        winner: Tensor | None = None,  # int32 [rows, width], for max and min; -1 in an empty row
        residual: Tensor | None = None,
        gain: float = 1.0,
        residual_gain: float = 0.0,
        softmax: Softmax | None = None,
    ) -> None:
        """out[row] = gain * reduce(the row's messages) + residual_gain * residual[row]."""

    def edge_dot(
        self,
        m: Messages,
        y: Tensor,  # [rows, width]
        out: Tensor,  # real [positions, heads]
        softmax: Softmax | None = None,
        delta: Tensor | None = None,  # real [rows, heads]: y . the output of the attention
        alpha: Tensor | None = None,  # real [positions, heads]
    ) -> None:
        """out[position, head] = that message's head . y[row, head].

        With a softmax, `out` is the gradient of the edge's score instead, and `alpha` its weight.
        The CPU back end has `attention_gradient` for that.
        """
