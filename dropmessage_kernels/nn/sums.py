"""Follows a layer's own `aggregate`, and masks the messages where they leave their edges.

So a value that it hands back for each edge is untouched. A sum that divides another, or that goes
back to the edges as a softmax's does, is a normaliser, and is used without its mask. If `aggregate`
takes a source's features itself, the sums that carry those are the messages.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.overrides import TorchFunctionMode

from ..lazy.session import METADATA, is_write, name_of
from ..torch_internals import autograd_context

_INTO = ("scatter", "index_add", "index_reduce", "index_put", "index_copy", "masked_scatter")
_SUMS = (*_INTO, "segment_", "_segment_", "_sparse_mm", "spmm", "sparse_coo_tensor")
_SELECTING = ("__getitem__", "index_select", "gather", "masked_select", "repeat_interleave")
_REGROUPING = (
    "view",
    "reshape",
    "unflatten",
    "narrow",
    "split",
    "chunk",
    "unbind",
    "mm",
    "matmul",
    "__matmul__",
)
_TEMPLATES = ("expand_as", "view_as", "reshape_as", "type_as")  # they take a shape or a dtype
_DIVISIONS = ("div", "divide", "true_divide", "truediv", "itruediv", "idiv")
_INVERSES = ("reciprocal", "rsqrt", "rdiv", "rtruediv")


class Fact(NamedTuple):
    """What is known of a tensor."""

    part: int | None = None  # it has a row for each edge, from this result of `message`
    is_sourced: bool = False  # or from a source's features
    sums: tuple[int, ...] = ()  # it comes from these masked sums
    unmasked: Callable[[], Tensor] | None = None  # computes it again without their masks
    is_inverse: bool = False


_NOTHING = Fact()


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, (tuple, list, dict)):
        entries = values.values() if isinstance(values, dict) else values
        return [tensor for entry in entries for tensor in _tensors(entry)]
    return [values] if isinstance(values, Tensor) else []


class Sums(TorchFunctionMode):
    def __init__(self, layer: Any, drop: Callable[..., Tensor], hold: Callable[[Any], Any]) -> None:
        """`hold` gives a function that returns a value later, and keeps no lazy one alive."""
        super().__init__()
        self.layer, self.drop, self.hold, self.edges, self.width = layer, drop, hold, 0, 0
        self.facts: list[tuple[Tensor, Fact]] = []
        self.count = 0  # of the masked sums
        self.normalisers: list[int] = []
        self.takes_sources = self.is_excused = False
        self._context = None if torch.compiler.is_compiling() else autograd_context()

    def carry(self, messages: Any, edges: int) -> None:
        self.edges = edges
        for part, tensor in enumerate(_tensors(messages)):
            self.facts.append((tensor, Fact(part)))
            self.width = max(self.width, tensor.numel())

    def carry_sources(self, keywords: dict[str, Any]) -> None:
        """One that is narrower than the messages is a weight, or a position."""
        for name, value in keywords.items():
            is_features = isinstance(value, Tensor) and value.is_floating_point()
            if name.endswith("_j") and is_features and value.numel() >= self.width:
                self.facts.append((value, Fact(is_sourced=True)))
                self.takes_sources = True

    def forget_edges(self) -> None:
        """Lets go of the lazy values, which would count as kept."""
        self.facts = [
            (t, Fact(sums=f.sums, unmasked=f.unmasked, is_inverse=f.is_inverse))
            for t, f in self.facts
            if f.sums
        ]

    def refuse(self, what: str) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self.layer).__name__} {what}, so no rule says where its mask belongs; "
            "leave it out with layers="
        )

    def check(self, out: Any, stage: str) -> None:
        masked = any(self._fact(tensor).sums for tensor in _tensors(out))
        masked = masked or any(number not in self.normalisers for number in range(self.count))
        if not (masked or self.is_excused or self.edges == 0 < len(self.facts)):
            raise self.refuse(f"sums no message into the nodes in its own {stage}")

    def _fact(self, value: Any) -> Fact:
        for tensor, fact in self.facts[::-1]:
            if tensor is value:
                return fact
        return _NOTHING

    def _edge_axis(self, tensor: Tensor) -> int | None:
        dims = [self.layer.node_dim % tensor.dim(), *range(tensor.dim())] if tensor.dim() else []
        fitting = [dim for dim in dims if guard_or_false(tensor.shape[dim] == self.edges)]
        return next(iter(fitting), None)

    def _is_message(self, value: Any) -> bool:
        fact = self._fact(value)
        carries = fact.is_sourced if self.takes_sources else fact.part is not None
        return carries and value.is_floating_point() and self._edge_axis(value) is not None

    def _masked(self, value: Any) -> Any:
        if not self._is_message(value):
            return value
        if not torch.compiler.is_compiling() and autograd_context() != self._context:
            raise self.refuse("sums inside an autograd.Function or a checkpoint")
        return self.drop(value, self._fact(value).part or 0, self._edge_axis(value))

    def _normaliser(self, value: Any) -> Tensor:
        fact = self._fact(value)
        if fact.unmasked is None:
            raise self.refuse("normalises with a sum that has been through dropout or BatchNorm")
        self.normalisers += fact.sums
        return fact.unmasked()

    def _again(
        self, func: Any, args: Any, kwargs: Any, writes: bool
    ) -> Callable[[], Tensor] | None:
        """The call on its arguments as they are now, without any mask."""

        def frozen(value: Any) -> Any:
            if type(value) in (tuple, list):
                entries = [frozen(entry) for entry in value]
                return lambda: type(value)([entry() for entry in entries])
            unmasked = self._fact(value).unmasked
            return self.hold(value) if unmasked is None else unmasked

        facts = [self._fact(tensor) for tensor in _tensors([args, kwargs])]
        if any(fact.sums and fact.unmasked is None for fact in facts):
            return None
        given, keywords = [frozen(a) for a in args], {k: frozen(v) for k, v in kwargs.items()}
        if writes and not self._fact(args[0]).sums:
            before = args[0].clone()
            given[0] = lambda: before.clone()

        def again() -> Tensor:
            values = [value() for value in given]
            result = func(*values, **{key: value() for key, value in keywords.items()})
            return (
                values[0] if result is None else result[0] if isinstance(result, tuple) else result
            )

        return again

    def _with_normalisers(self, name: str, args: Any) -> list[Any]:
        facts, values = [self._fact(value) for value in args], list(args)
        if name in _SELECTING and facts[0].sums:
            if (
                any(
                    self._edge_axis(index) is not None and index.dtype != torch.bool
                    for index in _tensors(args[1:])
                )
                or name == "repeat_interleave"
            ):
                values[0] = self._normaliser(args[0])
        elif len(args) > 1 and facts[0].sums and facts[1].sums:
            apart = not any(number in facts[0].sums for number in facts[1].sums)
            below = [
                name in _DIVISIONS or (name == "mul" and facts[1].is_inverse),
                name == "mul" and facts[0].is_inverse,
            ]
            if apart and (below[0] or below[1]):
                values[int(below[0])] = self._normaliser(args[int(below[0])])
        return values

    def _leaves_edges(self, name: str, func: Any, args: Any, kwargs: Any) -> bool:
        if name.startswith(_SUMS):
            return True
        if name in ("__setitem__", *_SELECTING) and _tensors(
            args[1:2] if name[0] == "_" else args[1:]
        ):
            return name == "__setitem__" or self._is_message(args[0])
        if name not in ("__getitem__", *_REGROUPING):
            return False
        results = _tensors(func(*args, **kwargs))
        return any(self._edge_axis(result) is None for result in results)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        ignored = name in METADATA or name.startswith("new_") or name.endswith("_like")
        read = [] if ignored else _tensors([args[:1] if name in _TEMPLATES else args, kwargs])
        facts = [fact for fact in [self._fact(tensor) for tensor in read] if fact is not _NOTHING]
        if not facts:
            return func(*args, **kwargs)

        writes, plain = is_write(name, kwargs), name if name in _SELECTING else name.strip("_")
        values = self._with_normalisers(plain, args)
        sums = [number for value in _tensors([values, kwargs]) for number in self._fact(value).sums]
        first = int(name.startswith(_INTO) or name == "__setitem__")
        sent = any(self._is_message(tensor) for tensor in _tensors([args[first:], kwargs]))
        leaves = (sent or name.startswith(_SUMS)) and self._leaves_edges(name, func, args, kwargs)
        is_pure = plain not in ("dropout", "batch_norm")
        again = (
            self._again(func, values, kwargs, writes)
            if (sums or (leaves and sent)) and is_pure
            else None
        )
        if leaves and sent:
            values[first:] = [self._masked(value) for value in values[first:]]
            kwargs = {key: self._masked(value) for key, value in kwargs.items()}
            sums, self.count = [*sums, self.count], self.count + 1
        result = func(*values, **kwargs)

        parts = [] if leaves else [fact.part for fact in facts if fact.part is not None]
        is_sourced = not leaves and any(fact.is_sourced for fact in facts)
        if name in _SELECTING and values[0] is not args[0]:  # back on the edges
            parts, is_sourced = [0], self.takes_sources
        power = args[1] if plain == "pow" and isinstance(args[1], (int, float)) else 0
        is_inverse = (
            plain in _INVERSES
            or power < 0
            or (plain in _DIVISIONS and not self._fact(args[0]).sums)
        )
        is_inverse = is_inverse or (len(read) == 1 and facts[0].is_inverse)
        results = _tensors(args[0] if result is None else result)
        for place, tensor in enumerate(results):
            unmasked = again if place == 0 else None
            fact = Fact(
                min(parts) if parts else None, is_sourced, tuple(sums), unmasked, is_inverse
            )
            self.facts.append((tensor, fact))
        return result
