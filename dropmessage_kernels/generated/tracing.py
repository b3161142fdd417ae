"""Runs a Job's function for one edge, on fake tensors, and writes down what reaches ATen.

With one edge every shape is fixed, and no operation has an axis of edges to look after. Autocast
and autograd have acted by then, so a derivative is traced like any other function. The Tracer keeps
a value for each storage, which makes views and writes in place exact without a rule.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import torch_internals
from ..backends.interface import real_dtype
from ..mask import DRAWS, PER_COLUMN_MODES, PER_SOURCE_MODES, Mask, splitmix
from ..torch_internals import OpOverload, TorchDispatchMode, memory_of, tree_leaves
from .job import Job, Typed, UnsupportedError
from .primitives import DECOMPOSITIONS, RULES, Operand
from .products import Products
from .values import Array, Builder, Limits, Value, View, ancestry, held_in, strided_index

_ROUNDINGS_APART = 64  # that two orders of one sum are taken to be, at most
_SIGN = -(2**31)
_ALSO_VIEWS = (torch.ops.aten._unsafe_view.default, torch.ops.prim.device.default)
ID_ARRAYS = {end: (f"{end}_id_low", f"{end}_id_high") for end in ("edge", "source")}
"""A launch passes an integer for each of these pairs, before the Run's numbers: whether the high
halves count."""


def _places(tensor: Tensor) -> np.ndarray:
    return strided_index(tensor.shape, tensor.stride(), int(tensor.storage_offset()))


class Tracer(Builder, TorchDispatchMode):
    def __init__(self, limits: Limits) -> None:
        Builder.__init__(self)
        TorchDispatchMode.__init__(self)
        self.limits, self.products = limits, Products(self, limits.narrow)
        self.faults: list[Value] = []  # 1 where an index is outside its table
        self._memory: dict[int | None, tuple[Tensor, Value]] = {}  # the tensor keeps its key alive

    def read(self, tensor: Tensor) -> View:
        if not tensor.numel() or memory_of(tensor) not in self._memory:
            raise UnsupportedError("it computes with an empty tensor, or with one of its own")
        return View(self._memory[memory_of(tensor)][1], _places(tensor))

    def write(self, tensor: Tensor, value: Value) -> None:
        size = tensor.untyped_storage().nbytes() // tensor.itemsize
        if memory_of(tensor) in self._memory:
            old, index = self._memory[memory_of(tensor)][1], np.arange(size)
        else:
            old, index = self.constant(0, value.dtype), np.zeros(size, np.int64)
        index[_places(tensor).ravel()] = old.size + np.arange(value.size)
        self._memory[memory_of(tensor)] = tensor, self.move([old, value], index)

    def operand(self, x: Operand, shape: Sequence[int], dtype: torch.dtype) -> Value:
        if isinstance(x, Tensor):
            view = self.read(x)
            view = View.of(self.cast(self.flat(view), dtype), x.shape)
        else:
            view = View.of(self.constant(x, held_in(dtype)), ())
        return self.flat(view.through(lambda index: np.broadcast_to(index, shape)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out = op(*args, **kwargs)
        outs = [leaf for leaf in tree_leaves(out) if isinstance(leaf, Tensor) and leaf.numel()]
        if op is torch.ops.aten.lift_fresh.default and args[0].numel() == 1:
            with torch_internals.without_dispatch():
                scalar = args[0].item()
            self.write(out, self.constant(scalar, held_in(out.dtype)))
        elif not outs or self._is_view(op, outs):
            pass
        elif op.overloadpacket in RULES and "out" not in kwargs:
            self.write(out, RULES[op.overloadpacket](self, out, *args, **kwargs))
        else:
            self._decompose(op, args, kwargs, out)
        return out

    def _is_view(self, op: OpOverload, outs: list[Tensor]) -> bool:
        """By their schemas, `to` and `reshape` are views even where they copy."""
        may_be = op.is_view or op in _ALSO_VIEWS or torch.Tag.inplace_view in op.tags
        return may_be and all(memory_of(out) in self._memory for out in outs)

    def _decompose(self, op: Any, args: Any, kwargs: dict[str, Any], out: Any) -> None:
        """The results stay the operation's own, since a decomposition's may have other strides."""
        function = DECOMPOSITIONS.get(op) or torch_internals.decomposition_of(op) or op.decompose
        with self:
            parts = function(*args, **kwargs)
        if parts is NotImplemented:
            raise UnsupportedError(f"it calls {op}")
        for own, part in zip(tree_leaves(out), tree_leaves(parts), strict=True):
            if own is not None and part is not None and own.numel() == part.numel() > 0:
                self.write(own, self.operand(part, part.shape, own.dtype))

    def tensor(
        self, value: Value, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        if tensor.numel():
            self.write(tensor, value)
        return tensor


class _OneEdge:
    """The Rows of a trace. Its mask is written in torch, like the rest of the function."""

    def __init__(self, tracer: Tracer, numbers: int, device: torch.device) -> None:
        def of_slot(name: str) -> Tensor:
            value = tracer.load(Array(name, "slot", 1, torch.int32))
            return tracer.tensor(value, (1,), torch.int32, device)

        values = [
            tracer.make("number", (), 1, torch.int64, n) for n in range(numbers + len(ID_ARRAYS))
        ]
        given = [tracer.tensor(value, (), torch.int64, device) for value in values]
        self._tracer = tracer
        self.position, self.numbers = of_slot("position"), given[len(ID_ARRAYS) :]
        self._ids = {
            end: (*map(of_slot, names), has_high)
            for (end, names), has_high in zip(ID_ARRAYS.items(), given, strict=False)
        }

    def _id(self, end: str) -> Tensor:
        low, high, has_high = (tensor.long() for tensor in self._ids[end])
        return torch.where(has_high != 0, high * 2**32 | low & 2**32 - 1, low)

    def is_again(self, rows: Tensor, earlier: Tensor) -> Tensor:
        limits, steps = self._tracer.limits, ancestry([self._tracer.read(rows).value])
        if not any(
            limits.is_cut(v) or (v.op == "reduce" and not limits.orders_sums) for v in steps
        ):
            return rows == earlier
        slack = _ROUNDINGS_APART * torch.finfo(real_dtype(rows.dtype)).eps
        error = (rows.to(real_dtype(rows.dtype)) - earlier).abs()
        return (rows == earlier) | (error < slack * earlier.abs())

    def drop(self, rows: Tensor, mask: Mask) -> Tensor:
        seed, threshold, thresholds, step, mode = mask
        assert isinstance(seed, Tensor)
        assert isinstance(step, Tensor)
        key = splitmix(splitmix(seed.reshape(()), torch.zeros_like(step)), step)
        words = splitmix(key, self._id("source" if mode in PER_SOURCE_MODES else "edge"))
        # With its top bit flipped, an unsigned word is ordered as a signed one.
        draws = ((words >> 32).int() ^ _SIGN).reshape(())
        if mode in PER_COLUMN_MODES:
            column = torch.arange(rows.numel(), device=rows.device)
            r = (splitmix(~key, column >> 1) >> (column & 1) * 32).int()
            draws = ((words.int() | 1) * r + draws).view(rows.shape)
        least = torch.as_tensor(threshold if thresholds is None else thresholds).reshape(()).int()
        kept_draws = (DRAWS - least).clamp(min=1).to(real_dtype(rows.dtype))
        scale = torch.full_like(kept_draws, DRAWS) / kept_draws
        return torch.where(draws >> 16 >= least - DRAWS // 2, rows * scale, 0)


class Trace(NamedTuple):
    tracer: Tracer
    results: list[Value | None]  # None also for one without columns
    present: list[bool]


def _trace(
    job: Job, inputs: Sequence[Typed | None], numbers: int, device: torch.device, limits: Limits
) -> Trace:
    tracer = Tracer(limits)

    def given(place: int, typed: Typed) -> Tensor:
        kind, columns, dtype, _ = typed
        value = tracer.load(Array(f"input{place}", kind, int(np.prod(columns)), dtype))
        return tracer.tensor(value, columns if kind == "shared" else (1, *columns), dtype, device)

    with torch_internals.on_fake_tensors(), torch.no_grad():
        rows = _OneEdge(tracer, numbers, device)
        tensors = [typed and given(place, typed) for place, typed in enumerate(inputs)]
        with tracer:
            found = job.function(rows, tensors)
    results = [t if t is None or not t.numel() else tracer.flat(tracer.read(t)) for t in found]
    values = [value if isinstance(value, Value) else None for value in results]
    return Trace(tracer, values, [tensor is not None for tensor in found])


def trace(
    job: Job, inputs: Sequence[Typed | None], numbers: int, device: torch.device, limits: Limits
) -> Trace:
    """In a thread of its own, which has none of the caller's modes, hooks and autocast."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_trace, job, inputs, numbers, device, limits).result()
