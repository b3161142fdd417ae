"""The kernels in plain torch, a bounded chunk of edges at a time and without atomics."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph.csr import Csr
from ..mask import DRAWS, draws
from .interface import Messages, Softmax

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
    used = int(csr.ptr[-1]) if csr.has_gaps else csr.slots
    for start in range(0, used, length):
        slots = slice(start, min(start + length, used))
        slot = torch.arange(slots.start, slots.stop, dtype=torch.int32, device=csr.ptr.device)
        row = torch.searchsorted(csr.ptr, slot, right=True) - 1
        yield Chunk(slots, row, csr.index[slots].long(), csr.position[slots].long())


def _weigh(m: Messages, chunk: Chunk, values: Tensor, factor: Tensor | None = None) -> Tensor:
    """The chunk's messages [edges, heads, head_width], times `factor` where they are kept."""
    direction, edges = m.direction, len(chunk.row)
    source, target = (chunk.row, chunk.node) if direction.transposed else (chunk.node, chunk.row)
    weight = values.new_ones((edges, 1), dtype=m.real)
    keep = values.new_ones((edges, 1), dtype=torch.bool)
    if m.drops:
        ids = direction.ids.low[chunk.slots].long()
        if direction.ids.high is not None:
            ids = direction.ids.high[chunk.slots].long() << 32 | ids & 0xFFFFFFFF
        if m.thresholds is None:
            threshold = torch.full_like(ids, m.threshold)[:, None]
        else:
            threshold = m.thresholds.expand(direction.sources)[source, None]
        seed = m.seed if m.seed_at is None else m.seed_at
        keep = draws(ids, m.width, seed, m.step, m.per_column) >= threshold
        weight = weight * DRAWS / (DRAWS - threshold).clamp(min=1)
    if m.winner is not None:
        keep = keep & (m.winner[target].view(edges, -1) == chunk.position[:, None])
    if direction.weight is not None:
        weight = weight * direction.weight[chunk.slots, None]
    if m.weight is not None:
        weight = weight * m.weight[chunk.position].view(edges, -1)
    shape = (edges, m.heads, m.head_width)
    values = values.view(shape) * weight[:, :, None]
    if factor is not None:
        values = values * factor
    return values.where(keep.expand(edges, m.width).reshape(shape), 0)


def _materialise(m: Messages, chunk: Chunk, factor: Tensor | None = None) -> Tensor:
    assert m.x is not None
    return _weigh(m, chunk, m.x[chunk.node], factor)


def _scores(softmax: Softmax, chunk: Chunk) -> tuple[Tensor, Tensor]:
    """The chunk's scores [edges, heads], and the slope that they were given."""
    total = softmax.score_src[chunk.node] + softmax.score_dst[chunk.row]
    slope = torch.ones_like(total).where(total > 0, softmax.negative_slope)
    return total.where(total == -torch.inf, total * slope), slope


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
        sign = -1 if reduce == "min" else 1
        result = out.new_zeros((m.csr.rows, m.width), dtype=m.real)
        winner = None if winner is None else winner.fill_(-1).view(result.shape)
        if softmax is not None:
            _find_statistics(m, softmax)
        for chunk in _chunks(m.csr, m.width):
            alpha = None if softmax is None else _alpha(softmax, chunk)[:, :, None]
            values = _materialise(m, chunk, alpha).flatten(1)
            if winner is None:
                rows, sums = chunk.reduce(values, "sum")
                result[rows] += sums
            else:
                _keep_larger(result, winner, chunk, sign * values)
        if reduce == "mean":
            result /= m.csr.degree().clamp(min=1)[:, None]
        result.mul_(sign * gain).add_(0)  # the addition turns a negated zero back into +0
        if residual is not None:
            result.add_(residual.view(result.shape), alpha=residual_gain)
        out.copy_(result.view(out.shape))

    def edge_dot(
        self,
        m: Messages,
        y: Tensor,
        out: Tensor,
        softmax: Softmax | None = None,
        delta: Tensor | None = None,
        alpha: Tensor | None = None,
    ) -> None:
        out = out.view(-1, m.heads)
        for chunk in _chunks(m.csr, m.width):
            dot = _materialise(m, chunk, y[chunk.row].view(-1, m.heads, m.head_width)).sum(-1)
            if softmax is not None:
                assert alpha is not None
                assert delta is not None
                alpha[chunk.position] = share = _alpha(softmax, chunk)
                dot = _scores(softmax, chunk)[1] * share * (dot - delta[chunk.row])
            out[chunk.position] = dot
