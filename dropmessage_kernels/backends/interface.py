"""What a back end implements: two primitives over messages that are never stored.

These mirror the structs of csrc/dropmessage.h. Tensors are contiguous and on one device, nothing
that is written is empty, and "real" is float64 for float64 features and float32 otherwise.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..graph.csr import Csr
from ..graph.topology import Topology

REDUCTIONS = ("sum", "mean", "max", "min", "softmax")


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """What sums of `dtype` run in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class SlotMask(NamedTuple):
    """Which elements of which messages take part."""

    seed: Tensor | None = None  # one int64; None keeps everything
    id_low: Tensor | None = None  # int32 [slots]
    id_high: Tensor | None = None  # int32 [slots]; None sign-extends id_low
    thresholds: Tensor | None = None  # int32 [sources]; None uses `threshold` for all
    threshold: int = 0
    step: int = 0
    per_column: bool = False  # otherwise column 0 decides for the whole message
    winner: Tensor | None = None  # int32 [targets, width]: only that position takes part


class Messages(NamedTuple):
    """weight * keep * scale * x[index], for each slot of `csr`."""

    topology: Topology
    csr: Csr
    mask: SlotMask
    slot_weight: Tensor | None  # real [slots]
    edge_weight: Tensor | None  # real [positions] or [positions, heads]
    x: Tensor  # [nodes, heads * head_width], in any shape
    heads: int
    head_width: int

    @property
    def width(self) -> int:
        return self.heads * self.head_width

    @property
    def weight_heads(self) -> int:
        return 1 if self.edge_weight is None or self.edge_weight.dim() == 1 else self.heads


class Softmax(NamedTuple):
    """Weights exp(leaky_relu(score_src[source] + score_dst[target]) - peak) / total."""

    score_src: Tensor  # real [sources, heads]
    score_dst: Tensor  # real [targets, heads]
    peak: Tensor  # real [targets, heads], written by gather_reduce and read by edge_dot
    total: Tensor
    negative_slope: float


class Reduction(NamedTuple):
    """out[row] = gain * reduce(the row's messages) + residual_gain * residual[row]."""

    reduce: str
    out: Tensor  # [rows, width]
    winner: Tensor | None = None  # int32 [rows, width], for max and min; -1 in an empty row
    residual: Tensor | None = None
    gain: float = 1.0
    residual_gain: float = 0.0


class Dot(NamedTuple):
    """out[position, head] = that message's head . y[row, head].

    With a softmax, `out` is the gradient of the edge's score instead, and `alpha` its weight.
    """

    y: Tensor  # [rows, width]
    out: Tensor  # real [positions, heads]
    delta: Tensor | None = None  # real [rows, heads]: y . the output of the attention
    alpha: Tensor | None = None  # real [positions, heads]


class Backend(Protocol):
    def gather_reduce(self, messages: Messages, softmax: Softmax | None, to: Reduction) -> None: ...

    def edge_dot(self, messages: Messages, softmax: Softmax | None, to: Dot) -> None: ...
