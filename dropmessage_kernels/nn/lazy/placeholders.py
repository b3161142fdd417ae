"""Eager lazy values: tensors with a shape and no memory, which become real when they must.

Gathering replays the layer's own operations, and turns each placeholder into its result in place.
So every reference, view and autograd hook behaves as if PyG had gathered at the start.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .recipe import Recipe, gather
from .session import Ends


class Node:
    """How one lazy value was computed. It outlives its placeholder, but does not keep it alive."""

    def __init__(
        self, ends: Ends, recipe: Recipe, func: Callable[..., Tensor], args: Any, kwargs: Any
    ) -> None:
        self.ends, self.recipe, self.func, self.args, self.kwargs = ends, recipe, func, args, kwargs
        self.parents = [value for value in args if type(value) is Node]
        self.reads = [ends.edge_index, *[value for value in args if isinstance(value, Tensor)]]
        for parent in self.parents:
            self.reads += parent.reads
        self.reads = list({id(tensor): tensor for tensor in self.reads}.values())
        self.versions = _versions(self.reads)
        self.is_lazy = True
        self.is_bypassed = False  # a real result was computed from its recipe
        self.placeholder: Callable[[], Tensor | None] = lambda: None

    def check_unchanged(self) -> None:
        if _versions(self.reads) != self.versions:
            raise RuntimeError(
                "compiled code changed a tensor in place before `message` had used its gathered "
                "rows; change a copy instead"
            )

    def ancestry(self) -> set["Node"]:
        return {self}.union(*[parent.ancestry() for parent in self.parents])

    def replay(self, done: dict["Node", Tensor]) -> Tensor:
        """The real value. `done` has those that were replayed before."""
        if self not in done:
            self.check_unchanged()
            real = self.func(
                *[a.replay(done) if type(a) is Node else a for a in self.args], **self.kwargs
            )
            placeholder = self.placeholder()
            if placeholder is not None and self.is_lazy:
                is_new = all(real is not earlier for earlier in done.values())
                real = _become(placeholder, real if is_new else real.view_as(real))
            self.is_lazy, done[self] = False, real
        return done[self]


def _versions(tensors: list[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _become(value: Tensor, real: Tensor) -> Tensor:
    """Takes over `real`'s memory and autograd history, and keeps its own identity."""
    value.__dict__.clear()
    value.__class__, real.__class__ = Tensor, Placeholder
    torch._C._swap_tensor_impl(value, real)
    return value


class Placeholder(Tensor):
    """Where it reaches an autograd.Function, a checkpoint or TorchScript, autograd has recorded it
    before we hear of that. It then keeps its identity and its gradient, and gets memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    node: Node

    def fill(self) -> None:
        node = self.node
        if node.is_lazy:
            node.check_unchanged()
            node.is_lazy = False
            with torch.no_grad(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                real = gather(node.recipe, node.ends.source, node.ends.target)
                with torch.autograd._unsafe_preserve_version_counter(
                    () if self.is_inference() else self
                ):
                    self.set_(
                        real.untyped_storage(), real.storage_offset(), real.shape, real.stride()
                    )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        for value in placeholders((args, kwargs)):
            value.fill()
        with torch._C._DisableTorchDispatch():
            return func(*args, **kwargs or {})


def placeholders(values: Any) -> Iterator[Placeholder]:
    for value in values.values() if isinstance(values, dict) else values:
        if type(value) is Placeholder:
            yield value
        elif isinstance(value, (tuple, list, dict)):
            yield from placeholders(value)


def _hollow(node: Node) -> Placeholder:
    recipe, ends = node.recipe, node.ends
    return Tensor._make_wrapper_subclass(
        Placeholder, recipe.shape(ends.count), dtype=recipe.dtype, device=ends.edge_index.device
    )


class _StandIn(torch.autograd.Function):
    """Leads the gradient of a filled placeholder to its recipe's tensors."""

    @staticmethod
    def forward(ctx: Any, node: Node, *tensors: Tensor) -> Tensor:
        ctx.lazy = node
        return _hollow(node)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        node, again = ctx.lazy, torch.is_grad_enabled()
        with torch.enable_grad():
            recipe = node.recipe.aliased()  # so that a tensor computed from another counts once
            real = gather(recipe, node.ends.source, node.ends.target)
        tensors = recipe.tensors()
        wanted = [tensor for tensor in tensors if tensor.requires_grad]
        found = iter(torch.autograd.grad(real, wanted, grad, create_graph=again, allow_unused=True))
        return None, *[next(found) if tensor.requires_grad else None for tensor in tensors]


_apply_stand_in = super(torch.autograd.Function, _StandIn).apply


def stand_in(node: Node) -> Placeholder:
    value = _apply_stand_in(node, *node.recipe.tensors())
    value.node, node.placeholder = node, weakref.ref(value)
    return value
