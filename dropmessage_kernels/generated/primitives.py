"""What the ATen and prims operations that are not decomposed become.

A rule takes the Tracer, the operation's result and its arguments, and returns the result's value.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .job import UnsupportedError
from .values import COMPARISONS, FUNCTIONS, Scalar, Value, View, strides_of

if TYPE_CHECKING:
    from .tracing import Tracer

aten, prims = torch.ops.aten, torch.ops.prims
Rule = Callable[..., Value]
Operand = Tensor | Scalar
RULES: dict[object, Rule] = {}
"""By an operation's packet of overloads."""

_SMALL_INTEGERS = (torch.int16, torch.int8, torch.uint8)
_MOST_FACTORS = 16
_MOST_TABLE_ROWS = 1024  # its gradient is a product with one-hot rows
_MOST_TABLE_VALUES = 1 << 24  # a trace keeps the place of each


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        spaces = [(space, name) for space in (aten, prims) for name in names]
        RULES.update({getattr(*pair): function for pair in spaces if hasattr(*pair)})
        return function

    return register


def _operands(t: "Tracer", out: Tensor, *args: Operand) -> list[Value]:
    if out.dtype in _SMALL_INTEGERS:
        raise UnsupportedError(f"it computes in {out.dtype}")
    return [t.operand(arg, out.shape, out.dtype) for arg in args]


def _pointwise(op: str, t: "Tracer", out: Tensor, *args: Operand) -> Value:
    return t.apply(op, *_operands(t, out, *args))


def _compare(op: str, t: "Tracer", out: Tensor, a: Operand, b: Operand) -> Value:
    dtype = torch.int32 if torch.result_type(a, b) == torch.bool else torch.result_type(a, b)
    return t.apply(op, *[t.rounded(t.operand(x, out.shape, dtype), dtype) for x in (a, b)])


for _op in (*(name for name in FUNCTIONS if name != "pow"), "neg", "sqrt"):
    rule(_op)(functools.partial(_pointwise, _op))
for _op in ("and", "or", "xor", "not"):
    rule(f"bitwise_{_op}", f"logical_{_op}", f"__{_op}__")(functools.partial(_pointwise, _op))
for _op in COMPARISONS:
    rule(_op)(functools.partial(_compare, _op))
rule("bitwise_right_shift", "__rshift__")(functools.partial(_pointwise, "shift_right"))


@rule("add")
def _add(t: "Tracer", out: Tensor, a: Operand, b: Operand, alpha: Scalar = 1) -> Value:
    x, y = _operands(t, out, a, b)
    if out.dtype == torch.bool:
        return t.apply("or", x, y) if alpha else x
    return t.apply("add", x, t.apply("mul", y, alpha))


@rule("sub")
def _sub(t: "Tracer", out: Tensor, a: Operand, b: Operand, alpha: Scalar = 1) -> Value:
    x, y = _operands(t, out, a, b)
    return t.apply("sub", x, t.apply("mul", y, alpha))


@rule("mul")
def _mul(t: "Tracer", out: Tensor, a: Operand, b: Operand) -> Value:
    return _pointwise("and" if out.dtype == torch.bool else "mul", t, out, a, b)


@rule("div")
def _div(t: "Tracer", out: Tensor, a: Operand, b: Operand, rounding_mode: None = None) -> Value:
    if rounding_mode is not None or not out.is_floating_point():
        raise UnsupportedError("it divides to whole numbers")
    return _pointwise("div", t, out, a, b)


@rule("reciprocal")
def _reciprocal(t: "Tracer", out: Tensor, x: Tensor) -> Value:
    return _pointwise("div", t, out, 1, x)


@rule("rsqrt")
def _rsqrt(t: "Tracer", out: Tensor, x: Tensor) -> Value:
    return t.apply("div", 1, _pointwise("sqrt", t, out, x))


def _is_easy_power(exponent: Scalar) -> bool:
    return abs(exponent) == 0.5 or (abs(exponent) <= _MOST_FACTORS and exponent % 1 == 0)


@rule("pow")
def _pow(t: "Tracer", out: Tensor, base: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, Tensor) or not _is_easy_power(exponent):
        if not out.is_floating_point():
            raise UnsupportedError("it takes powers of integers")
        return _pointwise("pow", t, out, base, exponent)
    x, power = _operands(t, out, base, 1)
    for _ in range(int(abs(exponent))):
        power = t.apply("mul", x, power)
    power = t.apply("sqrt", x) if exponent % 1 else power
    return t.apply("div", 1, power) if exponent < 0 else power


@rule("round")
def _round(t: "Tracer", out: Tensor, x: Tensor, decimals: int = 0) -> Value:
    if decimals:
        raise UnsupportedError("it rounds to decimals")
    return _to_whole("rint", t, out, x)


def _to_whole(op: str, t: "Tracer", out: Tensor, x: Tensor) -> Value:
    (value,) = _operands(t, out, x)
    return t.apply(op, t.rounded(value, x.dtype)) if x.is_floating_point() else value


for _op in ("floor", "ceil", "trunc"):
    rule(_op)(functools.partial(_to_whole, _op))


@rule("where")
def _where(t: "Tracer", out: Tensor, condition: Tensor, a: Operand, b: Operand) -> Value:
    return t.apply("where", t.operand(condition, out.shape, torch.bool), *_operands(t, out, a, b))


def _extreme(wins: str, t: "Tracer", out: Tensor, a: Operand, b: Operand) -> Value:
    x, y = _operands(t, out, a, b)
    if out.dtype == torch.bool:
        return t.apply("or" if wins == "gt" else "and", x, y)
    return t.apply("where", t.apply("or", t.apply(wins, x, y), t.apply("ne", x, x)), x, y)


rule("maximum")(functools.partial(_extreme, "gt"))
rule("minimum")(functools.partial(_extreme, "lt"))


@rule("abs")
def _abs(t: "Tracer", out: Tensor, x: Tensor) -> Value:
    (value,) = _operands(t, out, x)
    return t.apply("where", t.apply("le", value, 0), t.apply("sub", 0, value), value)


@rule("sign")
def _sign(t: "Tracer", out: Tensor, x: Tensor) -> Value:
    (value,) = _operands(t, out, x)
    return t.apply("sub", *[t.cast(t.apply(op, value, 0), out.dtype) for op in ("gt", "lt")])


@rule("isfinite")
def _isfinite(t: "Tracer", out: Tensor, x: Tensor) -> Value:
    value = t.rounded(t.operand(x, x.shape, x.dtype), x.dtype)
    return t.apply("eq", t.apply("sub", value, value), 0)


@rule("clone", "_to_copy", "convert_element_type")
def _convert(t: "Tracer", out: Tensor, x: Tensor, *_: object, **__: object) -> Value:
    (value,) = _operands(t, out, x)
    return value if x.dtype == out.dtype else t.rounded(value, out.dtype)


@rule("copy", "copy_", "copy_to", "fill", "fill_", "full_like", "full")
def _fill(t: "Tracer", out: Tensor, _: object, x: Operand, *__: object, **___: object) -> Value:
    return t.rounded(_operands(t, out, x)[0], out.dtype)


@rule("scalar_tensor")
def _scalar(t: "Tracer", out: Tensor, x: Scalar, **_: object) -> Value:
    return _fill(t, out, None, x)


@rule("zeros", "zeros_like", "new_zeros", "zero", "zero_", "_efficientzerotensor")
@rule("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
def _zeros(t: "Tracer", out: Tensor, *_: object, **__: object) -> Value:
    return _fill(t, out, None, 0)


@rule("iota")
def _iota(t: "Tracer", out: Tensor, length: int, start: int, step: int, **_: object) -> Value:
    count = t.cast(t.make("iota", (), length, torch.int32), out.dtype)
    return t.apply("add", t.apply("mul", count, step), start)


@rule("cat")
def _cat(t: "Tracer", out: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> Value:
    present = [tensor for tensor in tensors if tensor.numel()]
    values = [t.operand(tensor, tensor.shape, out.dtype) for tensor in present]
    places = np.split(np.arange(out.numel()), np.cumsum([value.size for value in values[:-1]]))
    parts = [own.reshape(tensor.shape) for own, tensor in zip(places, present, strict=True)]
    return t.move(values, np.concatenate(parts, dim))


def _rearranged(how: Callable[..., Any], t: "Tracer", out: Tensor, x: Tensor, *args: Any) -> Value:
    return t.flat(t.read(x).through(lambda index: how(index, *args)))


rule("flip", "rev")(functools.partial(_rearranged, np.flip))
rule("repeat")(functools.partial(_rearranged, np.tile))
rule("roll")(functools.partial(_rearranged, lambda i, by, dims=(): np.roll(i, by, dims or None)))


def _scatter(part_of: Any, t: "Tracer", out: Tensor, x: Tensor, part: Tensor, *args: int) -> Value:
    t.write(out, *_operands(t, out, x))
    t.write(part_of(out, *args), t.operand(part, part.shape, out.dtype))
    return t.flat(t.read(out))


rule("slice_scatter")(functools.partial(_scatter, aten.slice.Tensor))
rule("select_scatter")(functools.partial(_scatter, aten.select.int))


def _axes(x: Tensor, dims: Sequence[int] | None) -> list[int]:
    return [dim % x.dim() for dim in dims] if dims and x.dim() else list(range(x.dim()))


@rule("sum")
def _sum(
    t: "Tracer", out: Tensor, x: Tensor, dims: Sequence[int] | None = None, *_: object, **__: object
) -> Value:
    terms = t.operand(x, x.shape, torch.int32 if out.dtype == torch.bool else out.dtype)
    return t.cast(t.reduce("sum", View.of(terms, x.shape), _axes(x, dims)), out.dtype)


def _peak(
    sign: int, t: "Tracer", out: Tensor, x: Tensor, dims: Any = None, *_: object, **__: object
) -> Value:
    if not x.is_floating_point():
        raise UnsupportedError("it takes a maximum of integers")
    value, axes = t.apply("mul", t.flat(t.read(x)), sign), _axes(x, dims)
    is_nan = t.cast(t.apply("ne", value, value), x.dtype)
    peak, has_nan = (t.reduce("max", View.of(v, x.shape), axes) for v in (value, is_nan))
    return t.apply("where", t.apply("gt", has_nan, 0), float("nan"), t.apply("mul", peak, sign))


rule("amax")(functools.partial(_peak, 1))
rule("amin")(functools.partial(_peak, -1))


@rule("mm", "bmm")
def _mm(t: "Tracer", out: Tensor, a: Tensor, b: Tensor) -> Value:
    return t.products.multiply(t.read(a), t.read(b), out.dtype)


@rule("addmm")
def _addmm(
    t: "Tracer", out: Tensor, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> Value:
    if beta != 1 or alpha != 1:
        raise UnsupportedError("it scales the terms of addmm")
    return t.products.multiply(t.read(a), t.read(b), out.dtype, t.read(bias))


@rule("embedding")
def _embedding(t: "Tracer", out: Tensor, table: Tensor, index: Tensor, *_: object) -> Value:
    (rows, places), entries = t.read(table), t.operand(index, index.shape, torch.int64)
    layout = strides_of(places)
    if rows.op != "load" or rows.varies or layout is None or np.any(np.diff(places[0]) != 1):
        raise UnsupportedError("it looks up rows in a table that it has computed or transposed")
    if rows.size > _MOST_TABLE_VALUES:
        raise UnsupportedError(f"it looks up rows in a table of over {_MOST_TABLE_VALUES} values")
    fits = t.apply("and", t.apply("ge", entries, 0), t.apply("lt", entries, len(table)))
    safe = t.cast(t.apply("where", fits, entries, 0), torch.int32)
    t.faults.append(t.cast(t.apply("not", fits), torch.float32))
    strides, offset = layout
    starts = t.apply("add", t.apply("mul", safe, strides[0]), offset)
    each = [t.move([starts], np.array([place])) for place in range(starts.size)]
    return t.cat([t.make("look_up", [start, rows], table.shape[1], rows.dtype) for start in each])


@rule("embedding_dense_backward")
def _embedding_backward(
    t: "Tracer", out: Tensor, grad: Tensor, index: Tensor, rows: int, padding: int, scaled: bool
) -> Value:
    """The product of one-hot rows with the gradient, which needs no atomics."""
    if scaled:
        raise UnsupportedError("it scales a table's gradient by frequency")
    if rows > _MOST_TABLE_ROWS:
        raise UnsupportedError(f"it learns a table of over {_MOST_TABLE_ROWS} rows")
    row, entry = np.indices((rows, index.numel()))
    row_of = t.move([t.make("iota", (), rows, torch.int32)], row)
    entry_of = t.move([t.operand(index, index.shape, torch.int32)], entry)
    is_hit = t.apply("and", t.apply("eq", row_of, entry_of), t.apply("ne", row_of, padding))
    one_hot = View.of(t.cast(is_hit, out.dtype), row.shape)
    grads = t.read(grad).through(lambda own: own.reshape(index.numel(), -1))
    return t.products.multiply(one_hot, grads, out.dtype)


def _variance(
    x: Tensor, dims: Sequence[int] | None, correction: float | None = 1, **_: object
) -> Tensor:
    axes = _axes(x, dims)
    squares = (x - x.mean(axes, keepdim=True)).square().sum(axes)
    return squares / max(
        x.numel() // squares.numel() - (1 if correction is None else correction), 0
    )


def _cross(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


DECOMPOSITIONS: dict[object, Callable[..., Tensor]] = {
    prims.var.default: _variance,
    aten.linalg_cross.default: _cross,
}
"""For those that torch does not decompose, or not into what has a rule."""
