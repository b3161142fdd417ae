"""What the CUDA and Triton back ends share: scratch space for the pieces of hubs."""

from typing import NamedTuple

import torch
from torch import Tensor

from .interface import Messages, real_dtype


class Pieces(NamedTuple):
    """Each piece's reduction, which a second kernel merges in a fixed order."""

    value: Tensor | None = None  # real [pieces, width]
    winner: Tensor | None = None  # int32 [pieces, width], for max and min
    peak: Tensor | None = None  # real [pieces, heads], for a softmax
    total: Tensor | None = None


def allocate_pieces(messages: Messages, reduce: str, count: int) -> Pieces:
    x, real = messages.x, real_dtype(messages.x.dtype)
    value = x.new_empty((count, messages.width), dtype=real)
    if reduce in ("max", "min"):
        return Pieces(value, winner=torch.empty_like(value, dtype=torch.int32))
    if reduce == "softmax":
        peak, total = (x.new_empty((count, messages.heads), dtype=real) for _ in range(2))
        return Pieces(value, peak=peak, total=total)
    return Pieces(value)
