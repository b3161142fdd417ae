"""Where a tile's values end: at their edges, reduced by target, or in statistics of all edges.

A reduction has parts. A tile of whole targets finishes them at once. The parts of a hub's pieces
are merged first.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.interface import Call, real_dtype
from ..graph.tiles import Tile
from ..mask import KEEP_ALL, Mask
from .message import reduce_messages

PARTS = {
    "sum": 1, "mean": 1, "var": 2, "std": 2, "softmax": 3,
    "max": 1, "min": 1,  # a tie's gradient goes to the earliest edge
    "amax": 2, "amin": 2,  # it is shared, as in torch's scatter
}  # fmt: skip
MASKING = ("sum", "mean", "max", "min")
"""These draw a mask as they reduce."""
_LEAST_VARIANCE = 1e-5  # PyG's


def send_rows(call: Call, rows: Tensor, reduce: str = "sum") -> Tensor:
    """`reduce_messages` for rows of any shape, and the names of PARTS."""
    flat = rows if rows.dim() == 2 else rows.reshape(len(rows), math.prod(rows.shape[1:]))
    out = reduce_messages(call, flat, None, reduce.removeprefix("a"), reduce[0] == "a")
    return out if flat is rows else out.view(out.shape[0], *rows.shape[1:])


class TileSums:
    """The parts of one tile. Reductions that need the same mean share it."""

    def __init__(self, tile: Tile, backend: str) -> None:
        self.tile, self.backend = tile, backend
        self._means: dict[int, tuple[Tensor, Tensor]] = {}

    def _send(self, rows: Tensor, reduce: str = "sum", mask: Mask = KEEP_ALL) -> Tensor:
        return send_rows(Call(self.tile.to_targets, mask, self.backend), rows, reduce)

    def _mean(self, rows: Tensor, mask: Mask = KEEP_ALL) -> Tensor:
        if mask.seed is not None:
            rows = send_rows(Call(self.tile.to_itself, mask, self.backend), rows)
        if id(rows) not in self._means:
            degree = self.tile.ptr.diff().clamp_(min=1).view(-1, *[1] * (rows.dim() - 1))
            mean = self._send(rows) / degree.to(real_dtype(rows.dtype))
            self._means[id(rows)] = rows, mean.to(rows.dtype)
        return self._means[id(rows)][1]

    def parts(self, how: str, values: Sequence[Tensor], mask: Mask) -> list[Tensor]:
        """The second value is what a variance squares, or the scores of a softmax."""
        x = values[0]
        if how == "mean":
            return [self._mean(x, mask)]
        if how in ("var", "std"):
            return [self._mean(x), self._mean(values[1] * values[1])]
        if how == "softmax":
            peak = self._send(values[1].detach(), "max")
            share = (values[1] - peak.index_select(0, self.tile.to_targets.edges.target)).exp_()
            return [self._send(x * share), self._send(share), peak]
        if how in ("amax", "amin") and self.tile.is_piece:
            peak = getattr(x, how)(0, keepdim=True)
            return [peak, (x == peak).sum(0, keepdim=True).float()]
        return [self._send(x, how, mask)]


def merge(how: str, parts: Sequence[Tensor]) -> list[Tensor]:
    """Each part has a row for each piece of one hub. Returns the hub's parts, of one row."""
    if how in ("max", "min"):
        return [getattr(parts[0], how)(0, keepdim=True).values]
    if how in ("amax", "amin"):
        peaks, fixed = parts[0], parts[0].detach()
        peak = getattr(fixed, how)(0, keepdim=True)
        ties = parts[1].detach() * (fixed == peak)
        share = ties / (ties.sum(0) + (peak == 0)).clamp(min=1)  # torch counts a zero to start from
        zeros = (peaks - fixed).where(fixed.isfinite(), 0)
        return [peak + (zeros * share).sum(0).to(peak.dtype)]
    if how == "softmax":
        factor = (parts[2] - parts[2].amax(0)).detach().exp()
        parts = [parts[0] * factor, parts[1] * factor]
    return [part.sum(0, keepdim=True) for part in parts]


def finish(how: str, parts: Sequence[Tensor]) -> Tensor:
    if how == "softmax":
        return parts[0] / (parts[1] + (parts[1] == 0))
    if how not in ("var", "std"):
        return parts[0]
    variance = parts[1] - parts[0] * parts[0]
    if how == "var":
        return variance
    deviation = variance.clamp(min=_LEAST_VARIANCE).sqrt()
    return deviation.masked_fill(deviation <= math.sqrt(_LEAST_VARIANCE), 0)


def moments(x: Tensor) -> Tensor:
    """`[1, 2, ...]`: the mean and the variance of a tile's rows."""
    x = x.to(real_dtype(x.dtype))
    mean = x.mean(0, keepdim=True)
    return torch.stack([mean, (x - mean).square().mean(0, keepdim=True)], 1)


def merge_moments(of_tiles: Tensor, tiles: Sequence[Tile]) -> Tensor:
    """`[2, ...]`, of all rows. No square of a raw value is taken, so an offset costs no digits."""
    means, variances = of_tiles.unbind(1)
    edges = means.new_tensor([tile.edges for tile in tiles]).view(-1, *[1] * (means.dim() - 1))
    share, first = edges / edges.sum(), means[0].detach()
    mean = first + (share * (means - first)).sum(0)
    return torch.stack([mean, (share * (variances + (means - mean).square())).sum(0)])
