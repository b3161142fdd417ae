"""The base of the primitives: a kernel with its derivatives."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

Gradients = tuple[Tensor | None, ...]

P = TypeVar("P", bound="Primitive")
PRIMITIVES: dict[str, type["Primitive"]] = {}


class Primitive(torch.autograd.Function):
    """Its arguments are its tensors, its options, and a Call. Every road to it shares these:

    - `launch(*inputs)` runs the kernel.
    - `save(ctx, inputs, output)` keeps what `backward` needs. The Call goes in `ctx.call`, where
      no saved-tensor hook can part a graph from its plan.
    - `backward(ctx, *grads)` gives one gradient for each input.
    - `tangent(inputs, output, tangents)` is the forward-mode derivative.
    """

    launch: ClassVar[Callable[..., Any]]
    apply_eagerly: ClassVar[Callable[..., Any]]

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.call = inputs[-1]

    @staticmethod
    def tangent(inputs: Sequence[Any], output: Any, tangents: Gradients) -> Any:
        raise NotImplementedError("this primitive has no forward-mode derivative")


def primitive(name: str) -> Callable[[type[P]], type[P]]:
    """Enters a primitive under the name of its registered op."""

    def enter(cls: type[P]) -> type[P]:
        # Function.apply only prepares for functorch, which an eager call has ruled out.
        cls.apply_eagerly = super(torch.autograd.Function, cls).apply  # type: ignore[misc]
        PRIMITIVES[name] = cls
        return cls

    return enter


def add_up(*parts: Tensor | None) -> Tensor | None:
    """The sum of those that are there."""
    present = [part for part in parts if part is not None]
    return sum(present[1:], present[0]) if present else None
