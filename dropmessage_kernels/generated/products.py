"""Matrix products. A narrow one is multiplications and sums. A wide one with a shared matrix is a
primitive, and so is that matrix's gradient."""

from typing import NamedTuple

import numpy as np
import torch

from .values import ROUNDINGS, Builder, Linear, Strided, Value, View, strides_of


class Factors(NamedTuple):
    left: View  # [m, k]
    right: View  # [k, n]
    dtype: torch.dtype


def transposed(view: View) -> View:
    return view.through(lambda index: index.swapaxes(-1, -2))


def behind(view: View) -> View:
    """Looks through moves from one source, and through casts between floating-point dtypes."""
    value, index = view
    while len(value.args) == 1 and value.args[0].dtype.is_floating_point:
        if value.op == "move":
            index = value.detail[index]
        elif value.op not in ("cast", *ROUNDINGS.values()):
            break
        value = value.args[0]
    return View(value, index)


def _shared(view: View, dtype: torch.dtype) -> Strided | None:
    """A view that torch can make of a shared input."""
    value, index = behind(view)
    layout = strides_of(index) if value.op == "load" and not value.varies else None
    return layout and Strided(value.detail.name, index.shape, *layout, dtype)


class Products:
    def __init__(self, builder: Builder, narrow: int) -> None:
        self.builder, self.narrow = builder, narrow
        self.factors: dict[Value, Factors] = {}  # of each product that is no primitive

    def multiply(self, a: View, b: View, dtype: torch.dtype, bias: View | None = None) -> Value:
        """`[..., m, k]` times `[..., k, n]`, plus a bias that broadcasts to the result."""
        builder, (m, k), n = self.builder, a.index.shape[-2:], b.index.shape[-1]
        product = None
        if a.index.size == m * k:
            a, b = a.through(lambda i: i.reshape(m, k)), b.through(lambda i: i.reshape(k, n))
            if min(k, n) > self.narrow and a.value.varies and (weight := _shared(b, dtype)):
                # In half precision, the bias is added before the one rounding.
                joins = dtype in ROUNDINGS and bias is not None and bias.index.shape == (n,)
                own = _shared(bias, dtype) if bias is not None and joins else None
                product = self._linear(a, Linear(m, weight, own))
                bias = None if own else bias
            elif (
                min(k, m) > self.narrow
                and b.value.varies
                and (weight := _shared(transposed(a), dtype))
            ):
                turned = self._linear(transposed(b), Linear(n, weight, None))
                product = builder.flat(transposed(View.of(turned, (n, m))))
            if product is None:
                product = self._spell_out(a, b)
                self.factors[product] = Factors(a, b, dtype)
        product = product or self._spell_out(a, b)
        if bias is None:
            return product
        bias = bias.through(lambda index: np.broadcast_to(index, (m, n)))
        return builder.apply("add", product, builder.flat(bias))

    def _linear(self, a: View, linear: Linear) -> Value:
        size = linear.rows * linear.weight.shape[1]
        return self.builder.make("linear", [self.builder.flat(a)], size, a.value.dtype, linear)

    def _spell_out(self, a: View, b: View) -> Value:
        builder = self.builder
        left, right = np.broadcast_arrays(a.index[..., None], b.index[..., None, :, :])
        k, outputs = left.shape[-2], left.size // left.shape[-2]

        def times(left: np.ndarray, right: np.ndarray) -> Value:
            return builder.apply(
                "mul", builder.move([a.value], left), builder.move([b.value], right)
            )

        if k <= self.narrow:
            total = times(left[..., 0, :], right[..., 0, :])
            for term in range(1, k):
                total = builder.apply("add", total, times(left[..., term, :], right[..., term, :]))
            return total
        if outputs > self.narrow and abs(np.diff(b.index[..., :2, 0])).max() != 1:
            return builder.reduce("sum", View.of(times(left, right), left.shape), [left.ndim - 2])
        left, right = (index.swapaxes(-1, -2).reshape(outputs, k) for index in (left, right))
        parts = zip(left, right, strict=True) if outputs <= self.narrow else [(left, right)]
        return builder.cat([builder.reduce("sum", View.of(times(*p), (-1, k)), [1]) for p in parts])
