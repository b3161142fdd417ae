"""The typed program of one edge: flat values of fixed sizes, made by a few primitives.

| op | args | detail |
| --- | --- | --- |
| load | | its Array |
| number | | its place among the integers, or the reals, that a launch passes |
| constant | | its value |
| iota | | |
| move | its sources | for each element, its place in the sources laid end to end |
| reduce | one | a Reduction |
| linear | one | a Linear |
| look_up | where its elements start, and a table | |

Every other op is pointwise, and an arg of size 1 counts for all elements. Half precision is held in
float32, and rounded where the function asks for that.
"""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .job import UnsupportedError

Index = NDArray[np.int64]
Scalar = bool | int | float

STRUCTURAL = ("load", "number", "constant", "iota", "move", "reduce", "linear", "look_up")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
FUNCTIONS = (
    "exp", "expm1", "exp2", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "asin", "acos",
    "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "pow", "atan2",
)  # fmt: skip
"""Those of a maths library, by their names in C."""
ROUNDINGS = {torch.float16: "to_float16", torch.bfloat16: "to_bfloat16"}
_HELD_IN = {
    **{dtype: dtype for dtype in (torch.float32, torch.float64, torch.int64, torch.bool)},
    **dict.fromkeys(ROUNDINGS, torch.float32),
    **dict.fromkeys((torch.int32, torch.int16, torch.int8, torch.uint8), torch.int32),
}


def held_in(dtype: torch.dtype) -> torch.dtype:
    if dtype not in _HELD_IN:
        raise UnsupportedError(f"it has values of {dtype}")
    return _HELD_IN[dtype]


class Limits(NamedTuple):
    """Of an emitter."""

    narrow: int  # a product over so few terms, or with so few results, is spelled out
    weight_bytes: int  # a product with a matrix up to this size stays inside a kernel
    columns: int  # of one value
    orders_sums: bool  # every kernel adds up a row's columns in the same order
    has_rounds: bool  # so that one kernel can sum by both ends

    def is_cut(self, value: "Value") -> bool:
        """Whether it is a product that stays torch's."""
        elements = math.prod(value.detail.weight.shape) if value.op == "linear" else 0
        return elements * value.dtype.itemsize > self.weight_bytes


class Array(NamedTuple):
    """A contiguous tensor that a kernel is given.

    Beside a Job's kinds, it may have a row for each "slot", for each slot of a "tile" or of a
    "round", or for each "chunk" of slots.
    """

    name: str
    kind: str
    size: int  # of a row
    dtype: torch.dtype


class Reduction(NamedTuple):
    """Of `[outer, count, inner]` along the middle."""

    how: str  # "sum", or "max" of what holds no NaN
    outer: int
    count: int  # type: ignore[assignment]
    inner: int


class Strided(NamedTuple):
    """A view of an array, in a dtype."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


class Linear(NamedTuple):
    """`[rows, k]` times a shared `[k, n]`."""

    rows: int
    weight: Strided
    bias: Strided | None


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    op: str
    args: tuple["Value", ...]
    size: int
    dtype: torch.dtype
    detail: Any  # see the table above
    varies: bool  # from edge to edge
    number: int  # rises from the args to the result

    @property
    def is_pointwise(self) -> bool:
        return self.op not in STRUCTURAL


class View(NamedTuple):
    """A value's elements in any shape and order."""

    value: Value
    index: Index  # type: ignore[assignment]

    @staticmethod
    def of(value: Value, shape: Sequence[int]) -> "View":
        return View(value, np.arange(value.size).reshape(shape))

    def through(self, rearrange: Callable[[Index], Index]) -> "View":
        return View(self.value, rearrange(self.index))


def ancestry(values: Iterable[Value], given: Container[Value] = ()) -> list[Value]:
    """These and all that they are computed from, args first. It stops at those that are given."""
    found: set[Value] = set()
    waiting = list(values)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += () if value in given else value.args
    return sorted(found, key=lambda value: value.number)


def strides_of(index: Index) -> tuple[tuple[int, ...], int] | None:
    """The strides and the offset that `as_strided` would take for an index."""
    offset = int(index.flat[0])
    strides = tuple(
        int(index.take(1, axis).flat[0]) - offset if size > 1 else 0
        for axis, size in enumerate(index.shape)
    )
    fits = np.array_equal(index, strided_index(index.shape, strides, offset))
    return (strides, offset) if fits and min(strides, default=0) >= 0 else None


def strided_index(shape: Sequence[int], strides: Sequence[int], offset: int) -> Index:
    index = np.full((), offset)
    for size, stride in zip(shape, strides, strict=True):
        index = index[..., None] + np.arange(size) * stride
    return index


class Builder:
    """Makes each value once."""

    def __init__(self) -> None:
        self.reals: list[float] = []
        self._made: dict[Hashable, Value] = {}
        self._reals: dict[str, int] = {}

    def make(
        self, op: str, args: Sequence[Value], size: int, dtype: torch.dtype, detail: Any = None
    ) -> Value:
        key = (op, *args, size, dtype, detail.tobytes() if op == "move" else repr(detail))
        if key not in self._made:
            varies = detail.kind != "shared" if op == "load" else any(a.varies for a in args)
            self._made[key] = Value(op, tuple(args), size, dtype, detail, varies, len(self._made))
        return self._made[key]

    def load(self, array: Array) -> Value:
        return self.make("load", (), array.size, held_in(array.dtype), array)

    def constant(self, scalar: Scalar, dtype: torch.dtype) -> Value:
        """A real is passed at the launch, so that another temperature needs no other kernel."""
        if not dtype.is_floating_point:
            return self.make(
                "constant", (), 1, dtype, bool(scalar) if dtype == torch.bool else int(scalar)
            )
        if scalar in (0, 1, -1) or not math.isfinite(scalar):
            return self.make("constant", (), 1, dtype, float(scalar))
        place = self._reals.setdefault(repr(float(scalar)), len(self.reals))
        if place == len(self.reals):
            self.reals.append(float(scalar))
        return self.make("number", (), 1, dtype, place)

    def move(self, sources: Sequence[Value], index: Index) -> Value:
        """No source of the result is a move, or is unused."""
        starts: dict[Value, int] = {}
        places = []
        for source in sources:
            parts = source.args if source.op == "move" else (source,)
            for part in parts:
                starts.setdefault(part, sum(earlier.size for earlier in starts))
            own = np.concatenate([starts[part] + np.arange(part.size) for part in parts])
            places.append(own[source.detail] if source.op == "move" else own)
        index = np.concatenate(places)[index.ravel()]
        which = np.searchsorted([start + v.size for v, start in starts.items()], index, "right")
        is_used = np.bincount(which, minlength=len(starts)) > 0
        index = index - np.cumsum([v.size for v in starts] * ~is_used)[which]
        used = [value for value, kept in zip(starts, is_used, strict=True) if kept]
        if len(used) == 1 and np.array_equal(index, np.arange(used[0].size)):
            return used[0]
        return self.make("move", used, len(index), sources[0].dtype, index)

    def flat(self, view: View) -> Value:
        return self.move([view.value], view.index)

    def cat(self, values: Sequence[Value]) -> Value:
        return self.move(values, np.arange(sum(value.size for value in values)))

    def apply(self, op: str, *args: Value | Scalar, dtype: torch.dtype | None = None) -> Value:
        """A pointwise op. Scalars, and by default the result, get the dtype of the last value."""
        given = [arg for arg in args if isinstance(arg, Value)]
        size, own = max(value.size for value in given), given[-1].dtype
        values = [a if isinstance(a, Value) else self.constant(a, dtype or own) for a in args]
        values = [_unspread(value) for value in values]
        if op == "mul" and values[1].op == "constant" and values[1].detail == 1:
            result = values[0]
        else:
            dtype = torch.bool if op in COMPARISONS else dtype or own
            result = self.make(op, values, max(value.size for value in values), dtype)
        return result if result.size == size else self.move([result], np.zeros(size, np.int64))

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        """To what holds the dtype, without rounding to half precision."""
        dtype = held_in(dtype)
        if value.dtype == dtype:
            return value
        if dtype == torch.bool:
            return self.apply("ne", value, 0)
        if value.dtype == torch.bool:
            return self.apply("where", value, 1, 0, dtype=dtype)
        return self.apply("cast", value, dtype=dtype)

    def rounded(self, value: Value, dtype: torch.dtype) -> Value:
        value = self.cast(value, dtype)
        is_stored = value.op == "load" and value.detail.dtype == dtype
        if dtype not in ROUNDINGS or is_stored or value.op in ("constant", ROUNDINGS[dtype]):
            return value
        return self.apply(ROUNDINGS[dtype], value)

    def reduce(self, how: str, view: View, axes: Sequence[int]) -> Value:
        shape = view.index.shape
        axes = sorted(axis for axis in axes if shape[axis] > 1)
        count = math.prod(shape[axis] for axis in axes)
        if count == 1:
            return self.flat(view)
        inner = math.prod(shape[axes[-1] + 1 :])
        if math.prod(shape[axes[0] : axes[-1] + 1]) != count:
            view, inner = view.through(lambda i: np.moveaxis(i, axes, range(-len(axes), 0))), 1
        value = self.flat(view)
        detail = Reduction(how, value.size // count // inner, count, inner)
        return self.make("reduce", [value], value.size // count, value.dtype, detail)


def _unspread(value: Value) -> Value:
    is_spread = value.op == "move" and len(value.args) == 1 and value.args[0].size == 1
    return value.args[0] if is_spread else value
