"""Eager lazy values: tensors with a shape and no memory, which become real in place.

So every reference, view and autograd hook behaves as if the rows had been gathered at the start.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..ops.tiles import backward_of
from .functions import library_folders
from .record import Step, ancestry, replay


class Recipe:
    """All that it takes to compute a placeholder, also after its session has ended."""

    def __init__(self, step: Step, tensors: list[Tensor], escapes: list["Recipe"]) -> None:
        self.step, self.tensors = step, tensors  # those behind it, which get its gradient
        self.writes = internals.count_writes(*tensors)
        self.escapes = escapes  # its session's list, which it joins when it is filled
        self.filled_at: str | None = None  # the user's line

    def steps(self) -> list[Step]:
        own = {id(tensor) for tensor in self.tensors}
        return ancestry([self.step], lambda step: id(step.rows) in own)

    def replay(self, tensors: list[Tensor]) -> Tensor:
        """In plain torch, with other tensors in the place of its own."""
        check_unchanged(internals.count_writes(*self.tensors) == self.writes)
        other = {id(own): tensor for own, tensor in zip(self.tensors, tensors, strict=True)}

        def compute(step: Step, value_of: Callable[[Step], Tensor]) -> Tensor:
            if step.rows is not None and (id(step.rows) in other or not step.args):
                return other.get(id(step.rows), step.rows)
            return step.apply(lambda a: value_of(a) if isinstance(a, Step) else other.get(id(a), a))

        dtype = self.step.modes.autocast
        with torch.autocast(self.step.sample.device.type, dtype, dtype is not None):
            return self.step.as_given(replay(self.steps(), compute))


class Placeholder(Tensor):
    """Where it reaches an autograd.Function, a checkpoint or TorchScript, autograd has recorded it
    before we hear of that. It then keeps its identity and its gradient, and is filled."""

    __torch_function__ = internals.NO_TORCH_FUNCTION  # type: ignore[assignment]

    recipe: Recipe

    def fill(self) -> None:
        recipe = self.recipe
        if recipe.filled_at is not None:
            return
        with (
            internals.without_transforms(),
            internals.without_modes(),
            torch.no_grad(),
            internals.without_dispatch(),
            internals.keeping_version(() if self.is_inference() else self),
        ):
            real = recipe.replay(recipe.tensors).contiguous()
            self.set_(real.untyped_storage(), real.storage_offset(), real.shape, real.stride())
        recipe.filled_at = internals.running_frames(library_folders()).line
        recipe.escapes.append(recipe)
        recipe.escapes = []  # or it would hold itself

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
    def forward(ctx: Any, recipe: Recipe, *tensors: Tensor) -> Tensor:
        ctx.recipe, step = recipe, recipe.step
        shape, device = step.shape(), step.sample.device
        out = internals.tensor_without_memory(Placeholder, shape, dtype=step.dtype, device=device)
        if not step.sample.requires_grad:
            ctx.mark_non_differentiable(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        recipe, wanted = ctx.recipe, ctx.needs_input_grad[1:]
        backward = backward_of(lambda _, tensors: [recipe.replay(tensors)], wanted)
        found = iter(backward(None, [*recipe.tensors, grad]))
        return None, *[next(found) if needed else None for needed in wanted]


_apply_stand_in = super(torch.autograd.Function, _StandIn).apply


def stand_in(recipe: Recipe) -> Placeholder:
    value = _apply_stand_in(recipe, *recipe.tensors)
    value.recipe = recipe
    return value
