"""What the CUDA and Triton back ends share: a grid's size, and scratch space for hubs."""

from typing import NamedTuple

import torch
from torch import Tensor

from .interface import Messages

MOST_WARPS = 1 << 14
"""In a grid: about eight times what an H100 holds at once. Beyond that a thread takes several
segments in turn, which share its set-up and the mask's words for its columns."""


class Pieces(NamedTuple):
    """Each piece's reduction, which a second kernel merges in a fixed order."""

    value: Tensor | None = None  # real [pieces, width]
    winner: Tensor | None = None  # int32 [pieces, width], for max and min
    peak: Tensor | None = None  # real [pieces, heads], for a softmax
    total: Tensor | None = None


def allocate_pieces(m: Messages, reduce: str, count: int) -> Pieces:
    value = m.csr.ptr.new_empty((count, m.width), dtype=m.real)
    if reduce in ("max", "min"):
        return Pieces(value, winner=torch.empty_like(value, dtype=torch.int32))
    if reduce == "softmax":
        return Pieces(
            value, None, value.new_empty((count, m.heads)), value.new_empty((count, m.heads))
        )
    return Pieces(value)
