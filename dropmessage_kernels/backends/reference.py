"""Both primitives in plain torch, a bounded chunk of edges at a time and without atomics."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph.csr import Csr
from ..mask import DRAWS, draws
from .interface import Dot, Messages, Reduction, Softmax, real_dtype

CHUNK_ELEMENTS = 1 << 19


class Chunk(NamedTuple):
    slots: slice
    row: Tensor  # [edges]
    node: Tensor  # [edges]
    position: Tensor  # [edges]

    def reduce(self, values: Tensor, how: str) -> tuple[Tensor, Tensor]:
        """The chunk's distinct rows, and each one's reduction of `values` [edges, ...]."""
        rows, lengths = self.row.unique_consecutive(return_counts=True)
        # It adds one value after another, which loses digits over a hub in float32.
        reduced = torch.segment_reduce(values.double(), how, lengths=lengths, unsafe=True)
        return rows, reduced.to(values.dtype)


def _chunks(csr: Csr, width: int) -> Iterator[Chunk]:
    length = max(CHUNK_ELEMENTS // width, 1)
    for start in range(0, csr.slots, length):
        slots = slice(start, min(start + length, csr.slots))
        slot = torch.arange(slots.start, slots.stop, dtype=torch.int32, device=csr.ptr.device)
        row = torch.searchsorted(csr.ptr, slot, right=True) - 1
        yield Chunk(slots, row, csr.index[slots].long(), csr.position[slots].long())


def _materialise(m: Messages, chunk: Chunk, factor: Tensor | None = None) -> Tensor:
    """The chunk's messages [edges, heads, head_width], times `factor` where they are kept."""
    mask, edges, real = m.mask, len(chunk.row), real_dtype(m.x.dtype)
    source, target = (chunk.row, chunk.node) if m.csr.transposed else (chunk.node, chunk.row)
    weight = m.x.new_ones((edges, 1), dtype=real)
    keep = m.x.new_ones((edges, 1), dtype=torch.bool)
    if mask.seed is not None:
        assert mask.id_low is not None
        ids = mask.id_low[chunk.slots].long()
        if mask.id_high is not None:
            ids = mask.id_high[chunk.slots].long() << 32 | ids & 0xFFFFFFFF
        if mask.thresholds is None:
            threshold = torch.full_like(ids, mask.threshold)[:, None]
        else:
            threshold = mask.thresholds[source, None]
        keep = draws(ids, m.width if mask.per_column else 1, mask.seed, mask.step) >= threshold
        weight = weight * DRAWS / (DRAWS - threshold).clamp(min=1)
    if mask.winner is not None:
        keep = keep & (mask.winner[target].view(edges, -1) == chunk.position[:, None])
    if m.slot_weight is not None:
        weight = weight * m.slot_weight[chunk.slots, None]
    if m.edge_weight is not None:
        weight = weight * m.edge_weight[chunk.position].view(edges, -1)
    shape = (edges, m.heads, m.head_width)
    values = m.x[chunk.node].view(shape) * weight[:, :, None]
    if factor is not None:
        values = values * factor
    return values.where(keep.expand(edges, m.width).reshape(shape), 0)


def _scores(softmax: Softmax, chunk: Chunk) -> tuple[Tensor, Tensor]:
    """The chunk's scores [edges, heads], and the slope that they were given."""
    total = softmax.score_src[chunk.node] + softmax.score_dst[chunk.row]
    slope = torch.ones_like(total).where(total > 0, softmax.negative_slope)
    return total * slope, slope


def _shares(softmax: Softmax, chunk: Chunk) -> Tensor:
    peak = softmax.peak[chunk.row]
    return (_scores(softmax, chunk)[0] - peak.where(peak != -torch.inf, 0)).exp()


def _alpha(softmax: Softmax, chunk: Chunk) -> Tensor:
    total = softmax.total[chunk.row]
    return _shares(softmax, chunk) / total.where(total != 0, 1)


def _find_statistics(m: Messages, softmax: Softmax) -> None:
    peak, total = softmax.peak.fill_(-torch.inf), softmax.total.zero_()
    for chunk in _chunks(m.csr, m.heads):
        rows, highest = chunk.reduce(_scores(softmax, chunk)[0], "max")
        peak[rows] = peak[rows].maximum(highest)
    for chunk in _chunks(m.csr, m.heads):
        rows, shares = chunk.reduce(_shares(softmax, chunk), "sum")
        total[rows] += shares


def _keep_larger(best: Tensor, winner: Tensor, chunk: Chunk, values: Tensor) -> None:
    """The first edge always wins, then only a larger value or the first NaN."""
    rows, highest = chunk.reduce(values, "max")
    is_highest = (values == highest[torch.searchsorted(rows, chunk.row)]) | values.isnan()
    rank = torch.arange(len(values), dtype=values.dtype, device=values.device)[:, None]
    first = chunk.reduce(rank.where(is_highest, torch.inf), "min")[1].long()
    wins = (winner[rows] < 0) | (~(highest <= best[rows]) & ~best[rows].isnan())
    best[rows] = highest.where(wins, best[rows])
    winner[rows] = chunk.position[first].int().where(wins, winner[rows])


class Reference:
    def gather_reduce(self, messages: Messages, softmax: Softmax | None, to: Reduction) -> None:
        csr, sign = messages.csr, -1 if to.reduce == "min" else 1
        result = to.out.new_zeros((csr.rows, messages.width), dtype=real_dtype(to.out.dtype))
        winner = None if to.winner is None else to.winner.fill_(-1).view(result.shape)
        if softmax is not None:
            _find_statistics(messages, softmax)
        for chunk in _chunks(csr, messages.width):
            alpha = None if softmax is None else _alpha(softmax, chunk)[:, :, None]
            values = _materialise(messages, chunk, alpha).flatten(1)
            if winner is None:
                rows, sums = chunk.reduce(values, "sum")
                result[rows] += sums
            else:
                _keep_larger(result, winner, chunk, sign * values)
        if to.reduce == "mean":
            result /= csr.ptr.diff().clamp(min=1)[:, None]
        result.mul_(sign * to.gain).add_(0)  # the addition turns a negated zero back into +0
        if to.residual is not None:
            result.add_(to.residual.view(result.shape), alpha=to.residual_gain)
        to.out.copy_(result.view(to.out.shape))

    def edge_dot(self, messages: Messages, softmax: Softmax | None, to: Dot) -> None:
        out = to.out.view(-1, messages.heads)
        for chunk in _chunks(messages.csr, messages.width):
            y = to.y[chunk.row].view(-1, messages.heads, messages.head_width)
            dot = _materialise(messages, chunk, y).sum(-1)
            if softmax is not None:
                assert to.alpha is not None
                assert to.delta is not None
                to.alpha[chunk.position] = alpha = _alpha(softmax, chunk)
                dot = _scores(softmax, chunk)[1] * alpha * (dot - to.delta[chunk.row])
            out[chunk.position] = dot
