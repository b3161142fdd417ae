"""Where a program's values end: at their edges, reduced by target, or in statistics of all edges.

A Job knows only sums and extrema. Every other sink is finished on the nodes from a few of those,
its parts.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.interface import Call, real_dtype
from ..generated.job import EXTREMA, Typed
from .message import reduce_messages

MASKING = ("sum", "mean", "max", "min")
"""The kernels that are written by hand draw a mask as they reduce these."""
_LEAST_VARIANCE = 1e-5  # PyG's


def send_rows(call: Call, rows: Tensor, reduce: str = "sum") -> Tensor:
    """`reduce_messages` for rows of any shape, and also "amax" and "amin"."""
    flat = rows if rows.dim() == 2 else rows.reshape(len(rows), math.prod(rows.shape[1:]))
    out = reduce_messages(call, flat, None, reduce.removeprefix("a"), reduce[0] == "a")
    return out if flat is rows else out.view(out.shape[0], *rows.shape[1:])


class Sink(NamedTuple):
    how: str  # "edges", "moments", "sum", "mean", "var", "std", "softmax" or one of EXTREMA
    values: tuple[int, ...]  # the second is what a variance squares, or the scores of a softmax
    columns: tuple[int, ...]
    dtype: torch.dtype


class Part(NamedTuple):
    """`term` takes the values, and then the result of its guide, from an earlier pass."""

    term: Callable[..., Tensor]
    values: tuple[int, ...]
    result: Typed
    guide: "Part | None" = None


def _real(x: Tensor) -> Tensor:
    return x.to(real_dtype(x.dtype))


def _itself(x: Tensor) -> Tensor:
    return x


def _one(x: Tensor) -> Tensor:
    return x.new_ones(len(x), dtype=real_dtype(x.dtype))


def _square(x: Tensor) -> Tensor:
    return _real(x) * _real(x)


def _score(x: Tensor, score: Tensor) -> Tensor:
    return _real(score).expand_as(x)


def _share(x: Tensor, score: Tensor, peak: Tensor) -> Tensor:
    return (_real(score) - peak).exp()


def _weighted(x: Tensor, score: Tensor, peak: Tensor) -> Tensor:
    return _real(x) * _share(x, score, peak)


def _deviation(x: Tensor, mean: Tensor) -> Tensor:
    return _real(x) - mean


def _squared_deviation(x: Tensor, mean: Tensor) -> Tensor:
    return _square(_deviation(x, mean))


def _summed(term: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A shared result is the sum over the rows that a function was given."""
    return lambda *values: term(*values).sum(0)


_TOTAL, _DEVIATIONS = _summed(_real), _summed(_deviation)
_SQUARED_DEVIATIONS = _summed(_squared_deviation)
_DOUBLE_TOTAL, _DOUBLE_SQUARES = _summed(Tensor.double), _summed(lambda x: _square(x.double()))


def parts_of(sink: Sink) -> list[Part]:
    how, values, columns, dtype = sink
    first, by_target = values[:1], Typed("target", columns, real_dtype(dtype))
    if how == "edges":
        return [Part(_itself, first, Typed("edge", columns, dtype))]
    if how == "sum" or how in EXTREMA:
        return [Part(_itself, first, Typed("target", columns, dtype, how))]
    if how == "softmax":
        peak = Part(_score, values, by_target._replace(how="max"))
        return [Part(term, values, by_target, peak) for term in (_weighted, _share)]
    if how == "moments" and dtype != torch.float64:  # twice the digits, so an offset costs none
        in_double = Typed("shared", columns, torch.float64)
        return [Part(term, first, in_double) for term in (_DOUBLE_TOTAL, _DOUBLE_SQUARES)]
    if how == "moments":  # no square of a raw value is taken, so an offset costs no digits
        total = Part(_TOTAL, first, by_target._replace(kind="shared"))
        return [
            Part(term, first, total.result, total) for term in (_DEVIATIONS, _SQUARED_DEVIATIONS)
        ]
    parts = [Part(_one, first, by_target._replace(columns=())), Part(_real, first, by_target)]
    return parts if how == "mean" else [*parts, Part(_square, values[1:], by_target)]


def as_guide(found: Tensor, part: Part, edges: int) -> Tensor:
    """A constant: neither a softmax nor the moments depend on where they count from."""
    return found / edges if part.result.kind == "shared" else found


def finish(sink: Sink, parts: Sequence[Tensor], guide: Tensor | None, edges: int) -> Tensor:
    """The moments are `[2, ...]`: the mean and the variance."""
    if len(parts) == 1:
        return parts[0]
    if sink.how == "softmax":
        return (parts[0] / (parts[1] + (parts[1] == 0))).to(sink.dtype)
    if sink.how == "moments":
        error, squares = parts[0] / edges, parts[1] / edges
        moments = [
            error if guide is None else guide + error,
            (squares - error * error).clamp(min=0),
        ]
        return torch.stack(moments).to(real_dtype(sink.dtype))
    degree = parts[0].detach().clamp(min=1).view(-1, *[1] * len(sink.columns))
    mean = parts[1] / degree
    if sink.how == "mean":
        return mean.to(sink.dtype)
    variance = parts[2] / degree - mean * mean
    if sink.how == "var":
        return variance.to(sink.dtype)
    is_small = variance.detach().clamp(min=_LEAST_VARIANCE).sqrt() <= math.sqrt(_LEAST_VARIANCE)
    return variance.masked_fill(is_small, 1).sqrt().masked_fill(is_small, 0).to(sink.dtype)
