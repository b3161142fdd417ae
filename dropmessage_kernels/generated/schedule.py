"""Turns a trace into passes over the edges, and cuts those at the products that stay torch's.

A pass walks the edges in the order of their targets or of their sources. It reduces only by that
end, so it needs no atomics, and each pass computes what it needs again. Where that would be dear,
the pass by target also stores its rows for the sources, which are then added in order: on the CPU
after each round of template.h, and on a GPU by a kernel that walks the tile by source.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..backends.interface import real_dtype
from .job import EXTREMA, NO_WINNER, Typed, UnsupportedError
from .products import Factors, behind, transposed
from .tracing import Trace, Tracer
from .values import Array, Limits, Strided, Value, View, ancestry, strides_of


class Sink(NamedTuple):
    """`how` is "sum" or an extremum over the edges that share a row of the array, or "store".

    With "outer", the values are `[rows, m]` and `[rows, n]`, and `[m, n]` gets their products.
    """

    how: str
    array: Array
    values: tuple[Value, ...]
    offset: int = 0  # within a row of a "chunk" array
    rows: int = 1
    dtype: torch.dtype = torch.float32  # in which torch would multiply them


class Kernel(NamedTuple):
    by: str  # the end whose edges are consecutive
    sinks: list[Sink]
    values: list[Value]  # args first
    loads: dict[Value, Array]  # those that it reads, and does not compute
    sums_a_tile: bool = (
        False  # by source, onto the earlier tiles'. Its "edge" arrays are the tile's.
    )

    def fills(self, sink: Sink) -> bool:
        """Whether it writes every row of a sink's arrays, so that they need not start blank."""
        return sink.array.kind == self.by and not self.sums_a_tile


class Product(NamedTuple):
    """torch's, on a tile: `out = left @ weight + bias`."""

    left: Array
    out: Array
    weight: Strided
    bias: Strided | None


class Outer(NamedTuple):
    """torch's, on a tile: `out += left.T @ right`, where each edge has `rows` rows."""

    left: Array
    right: Array
    out: Array
    rows: int


Stage = Kernel | Product | Outer


class Pass(NamedTuple):
    by: str
    stages: list[Stage]


class Schedule(NamedTuple):
    passes: list[Pass]
    arrays: list[Array]  # those that the passes write, but for a tile's
    totals: dict[int, list[Strided]]  # each shared result, as a sum of views of arrays' totals
    reals: list[float]
    present: list[bool]  # for each result

    def kernels(self) -> list[Kernel]:
        return [stage for own in self.passes for stage in own.stages if isinstance(stage, Kernel)]


_ACROSS = ("target", "source")  # a pass's end, and a sink's
_SCATTER_COST = 32  # of one element, in the multiplications of a matrix product
FAULTS = Array("faults", "chunk", 1, torch.float32)


def result_array(place: int, result: Typed) -> Array:
    dtype = result.dtype if result.kind == "edge" else real_dtype(result.dtype)
    return Array(f"result{place}", result.kind, math.prod(result.columns), dtype)


def companions(sink: Sink) -> list[Array]:
    """A reduction's array by node, and those of its notes."""
    notes = Typed(sink.array.kind, (), sink.array.dtype, sink.how).notes()
    named = zip(("winner", "ties"), notes, strict=False)
    array = sink.array
    return [array, *(array._replace(name=f"{array.name}_{n}", dtype=t.dtype) for n, t in named)]


def blank_of(array: Array) -> int:
    """What a row without edges holds."""
    return 0 if array.dtype.is_floating_point else NO_WINNER


def piece_of(array: Array) -> Array:
    """Takes the first edges of each chunk, if their row began in an earlier one."""
    return array._replace(name=f"{array.name}_piece", kind="chunk")


def scattered(kernel: Kernel) -> list[Sink]:
    """Its sums by the other end."""
    return [sink for sink in kernel.sinks if (kernel.by, sink.array.kind) == _ACROSS]


def staged_of(array: Array) -> Array:
    """Holds each edge's part of such a sum until the end of a round."""
    return array._replace(name=f"{array.name}_staged", kind="round")


def _terms(view: View, tracer: Tracer) -> Iterator[View]:
    """Those of a sum, looked at through views and casts."""
    waiting = [view]
    while waiting:
        value, index = view = behind(waiting.pop())
        is_sum = value.op == "add" and all(arg.size == value.size for arg in value.args)
        if is_sum and value not in tracer.products.factors:
            waiting += [View(arg, index) for arg in value.args]
        else:
            yield view


def _product_sinks(name: str, factors: Factors, tracer: Tracer) -> tuple[list[Sink], bool]:
    """For the sum of a product over all edges. Also whether they give its transpose."""
    left, right, dtype = factors
    (m, k), n = left.index.shape, right.index.shape[1]
    array = Array(name, "chunk", m * n, left.value.dtype)
    if min(m, n) > tracer.products.narrow:
        pair = tracer.flat(transposed(left)), tracer.flat(right)
        return [Sink("outer", array, pair, 0, k, dtype)], False
    if n < m:
        left, right = transposed(right), transposed(left)
    rows = [View(left.value, row[None]) for row in left.index]
    values = [tracer.products.multiply(row, right, dtype) for row in rows]
    return [Sink("sum", array, (v,), i * v.size) for i, v in enumerate(values)], n < m


def _shared_sinks(
    place: int, result: Typed, value: Value, tracer: Tracer
) -> tuple[list[Sink], list[Strided]]:
    """A matrix's gradient is never made for each edge."""
    whole, factors = View.of(value, result.columns), tracer.products.factors
    terms = list(_terms(whole, tracer)) if len(result.columns) > 1 else [whole]
    if not any(term.value in factors for term in terms):
        terms = [whole]
    sinks, views = [], []
    for number, term in enumerate(terms):
        name, layout = f"result{place}_{number}", None
        if term.value in factors:
            own, is_turned = _product_sinks(name, factors[term.value], tracer)
            m = len(factors[term.value].left.index)
            order = np.arange(term.value.size)
            layout = strides_of(
                (order.reshape(-1, m).T.ravel() if is_turned else order)[term.index]
            )
        if layout is None:
            flat = tracer.flat(term)
            own = [Sink("sum", Array(name, "chunk", flat.size, flat.dtype), (flat,))]
            layout = strides_of(whole.index)
        assert layout is not None
        sinks += own
        views.append(Strided(name, result.columns, *layout, real_dtype(result.dtype)))
    return sinks, views


def _kernel(by: str, sinks: list[Sink], stored: dict[Value, Array], limits: Limits) -> Kernel:
    values = ancestry([value for sink in sinks for value in sink.values], stored)
    loads = {v: stored.get(v, v.detail) for v in values if v in stored or v.op == "load"}
    widest = max(value.size for value in values if value.varies or value not in loads)
    if widest > limits.columns:
        raise UnsupportedError(f"it has {widest} values for each edge, and over {limits.columns}")
    return Kernel(by, sinks, values, loads)


def _cut(by: str, sinks: list[Sink], limits: Limits) -> Pass:
    """A value's level counts the wide products before it. Each level is one kernel."""
    level: dict[Value, int] = {}
    for value in ancestry(value for sink in sinks for value in sink.values):
        level[value] = max((level[arg] for arg in value.args), default=0) + limits.is_cut(value)
    stages: list[Stage] = []
    stored: dict[Value, Array] = {}
    for depth in range(max(level.values()) + 1):
        own = [sink for sink in sinks if max(level[value] for value in sink.values) == depth]
        outers = [
            sink
            for sink in own
            if sink.how == "outer"
            and sink.array.size * sink.array.dtype.itemsize > limits.weight_bytes
        ]
        products = [value for value in level if limits.is_cut(value) and level[value] == depth + 1]
        later = [s for s in own if (by, s.array.kind) == _ACROSS and not limits.has_rounds]
        operands = [(value, sink.dtype) for sink in outers for value in sink.values]
        operands += [(sink.values[0], sink.array.dtype) for sink in later]
        operands += [(value.args[0], value.detail.weight.dtype) for value in products]
        arrays = {pair: _tile_array(*pair) for pair in operands}
        stores = [Sink("store", a, (v,)) for (v, _), a in arrays.items() if stored.get(v) != a]
        if inside := [*(sink for sink in own if sink not in outers + later), *stores]:
            stages.append(_kernel(by, inside, stored, limits))
        stored = stored | {value: array for (value, _), array in arrays.items()}
        if later:
            stages.append(_tile_by_source(later))
        for sink in outers:
            left, right = (arrays[value, sink.dtype] for value in sink.values)
            stages.append(Outer(left, right, sink.array, sink.rows))
        for value in products:
            _, weight, bias = value.detail
            stored[value] = _tile_array(value, weight.dtype)
            stages.append(Product(arrays[value.args[0], weight.dtype], stored[value], weight, bias))
    return Pass(by, stages)


def _tile_by_source(sinks: list[Sink]) -> Kernel:
    loads, own = {}, []
    for sink in sinks:
        (value,) = sink.values
        array = _tile_array(value, sink.array.dtype)._replace(kind="edge")
        load = Value("load", (), value.size, value.dtype, array, True, value.number)
        loads[load] = array
        own.append(sink._replace(values=(load,)))
    return Kernel("source", own, list(loads), loads, sums_a_tile=True)


def _tile_array(value: Value, dtype: torch.dtype) -> Array:
    return Array(
        f"tile{value.number}_{str(dtype).removeprefix('torch.')}", "tile", value.size, dtype
    )


def _pays_to_scatter(sinks: list[Sink]) -> bool:
    """Whether the products that a pass by source would compute again cost more."""
    by_source = [sink for sink in sinks if sink.array.kind == "source"]
    own = ancestry(value for sink in by_source for value in sink.values)
    others = set(ancestry(v for sink in sinks if sink not in by_source for v in sink.values))
    again = [value for value in own if value.op == "linear" and value in others]
    work = sum(value.size * value.detail.weight.shape[0] for value in again)
    return work >= _SCATTER_COST * sum(sink.array.size for sink in by_source)


def schedule(trace: Trace, results: Sequence[Typed], limits: Limits) -> Schedule:
    tracer, sinks, totals = trace.tracer, [], {}
    for place, (result, value) in enumerate(zip(results, trace.results, strict=True)):
        if value is not None and result.kind == "shared":
            own, totals[place] = _shared_sinks(place, result, value, tracer)
            sinks += own
        elif value is not None:
            exact = tracer.rounded if result.how in EXTREMA else tracer.cast
            how = "store" if result.kind == "edge" else result.how
            sinks.append(Sink(how, result_array(place, result), (exact(value, result.dtype),)))
    if tracer.faults:
        faults = tracer.cat(tracer.faults)
        sinks.append(Sink("sum", FAULTS, (tracer.reduce("sum", View.of(faults, [-1]), [0]),)))
    ends = [end for end in ("target", "source") if any(s.array.kind == end for s in sinks)]
    first = ends[0] if ends else "target"
    ends = [first] if _pays_to_scatter(sinks) else ends
    by_end: dict[str, list[Sink]] = {}
    for sink in sinks:
        by_end.setdefault(sink.array.kind if sink.array.kind in ends else first, []).append(sink)
    passes = [_cut(by, own, limits) for by, own in by_end.items()]
    arrays = [array for sink in sinks for array in companions(sink)]
    return Schedule(passes, list(dict.fromkeys(arrays)), totals, tracer.reals, trace.present)
