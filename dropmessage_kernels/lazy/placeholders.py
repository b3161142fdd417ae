"""Eager lazy values: tensors with a shape and no memory, which become real in place.

So every reference, view and autograd hook behaves as if the rows had been gathered at the start.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..ops.tiles import backward_of
from .ends import Ends
from .record import Step


class Origin(NamedTuple):
    """All that it takes to compute a placeholder, also after its session has ended."""

    step: Step
    ends: Ends
    autocast: torch.dtype | None
    tensors: list[Tensor]  # those behind the step

    def replay(self, tensors: list[Tensor]) -> Tensor:
        """In plain torch, with other tensors in the place of its own."""
        other = {id(own): tensor for own, tensor in zip(self.tensors, tensors, strict=True)}
        done: dict[int, Tensor] = {}

        def value_of(step: Any) -> Any:
            if not isinstance(step, Step):
                return other.get(id(step), step)
            if id(step.rows) in other:
                return other[id(step.rows)]
            if step.number not in done:
                done[step.number] = step.apply_to([value_of(arg) for arg in step.args], self.ends)
            return done[step.number]

        with torch.autocast(tensors[0].device.type, self.autocast, self.autocast is not None):
            return self.step.as_given(value_of(self.step))


class Placeholder(Tensor):
    """Where it reaches an autograd.Function, a checkpoint or TorchScript, autograd has recorded it
    before we hear of that. It then keeps its identity and its gradient, and is filled."""

    __torch_function__ = internals.NO_TORCH_FUNCTION  # type: ignore[assignment]

    origin: Origin
    writes: int  # to the origin's tensors
    escapes: list[Step]  # its session's list of the steps that were filled
    is_filled = False

    def fill(self) -> None:
        if self.is_filled:
            return
        check_unchanged(internals.count_writes(*self.origin.tensors) == self.writes)
        self.is_filled = True
        self.escapes.append(self.origin.step)
        with (
            internals.without_transforms(),
            internals.without_modes(),
            torch.no_grad(),
            internals.without_dispatch(),
            internals.keeping_version(() if self.is_inference() else self),
        ):
            real = self.origin.replay(self.origin.tensors).contiguous()
            self.set_(real.untyped_storage(), real.storage_offset(), real.shape, real.stride())

    def become(self, real: Tensor) -> Tensor:
        """Takes over `real`'s memory and autograd history, and keeps its own identity."""
        self.__dict__, real.__dict__ = real.__dict__, {}
        self.__class__, real.__class__ = type(real), Placeholder  # type: ignore[assignment]
        internals.swap_contents(self, real)
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        for value in placeholders((args, kwargs)):
            value.fill()
        with internals.without_dispatch():
            return func(*args, **kwargs or {})


def check_unchanged(is_unchanged: bool) -> None:
    if not is_unchanged:
        raise RuntimeError(
            "a tensor was changed in place, out of our sight, before its gathered rows had been "
            "used; change a copy instead"
        )


def placeholders(values: Any) -> Iterator[Placeholder]:
    for value in values.values() if isinstance(values, dict) else values:
        if type(value) is Placeholder:
            yield value
        elif isinstance(value, (tuple, list, dict)):
            yield from placeholders(value)


class _StandIn(torch.autograd.Function):
    """Leads the gradient of a filled placeholder to the tensors behind it."""

    @staticmethod
    def forward(ctx: Any, origin: Origin, *tensors: Tensor) -> Tensor:
        ctx.origin, (step, ends, _, _) = origin, origin
        shape, device = step.shape(ends.count), ends.edge_index.device
        out = internals.tensor_without_memory(Placeholder, shape, dtype=step.dtype, device=device)
        if not step.sample.requires_grad:
            ctx.mark_non_differentiable(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        origin, wanted = ctx.origin, ctx.needs_input_grad[1:]
        backward = backward_of(lambda _, tensors: [origin.replay(tensors)], wanted)
        found = iter(backward(None, [*origin.tensors, grad]))
        return None, *[next(found) if needed else None for needed in wanted]


_apply_stand_in = super(torch.autograd.Function, _StandIn).apply


def stand_in(origin: Origin, escapes: list[Step]) -> Placeholder:
    value = _apply_stand_in(origin, *origin.tensors)
    value.origin, value.escapes = origin, escapes
    value.writes = internals.count_writes(*origin.tensors)
    return value
