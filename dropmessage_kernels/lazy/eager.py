"""The session of an eager call, whose lazy values are placeholders."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from .ends import Ends
from .lowering import rows_of
from .placeholders import Origin, Placeholder, check_unchanged, placeholders, stand_in
from .record import Step, ancestry
from .session import Session, is_write

_REACHES_MEMORY = frozenset((
    "__set__", "__ifloordiv__", "__imod__", "__iand__", "__ior__", "__ixor__", "numpy", "__array__",
    "__dlpack__", "data_ptr", "untyped_storage",
))  # fmt: skip
_WANTS_GRADIENT = frozenset(("register_hook", "retain_grad", "grad", "backward"))
_ESCAPED = "it hands a gathered value to an autograd.Function, a checkpoint or compiled code"


class Eager(Session):
    def __init__(self, ends: Ends) -> None:
        super().__init__(ends)
        self._context = internals.autograd_context()
        self._values: dict[int, weakref.ref[Placeholder]] = {}  # by their steps' numbers
        self._escapes: list[Step] = []

    def sample(self, op: str, tensor: Tensor) -> Tensor:
        needs = tensor.requires_grad and torch.is_grad_enabled()
        return tensor.new_empty((0, *tensor.shape[1:]), requires_grad=needs)

    def count_writes(self, tensors: list[Tensor]) -> int:
        return internals.count_writes(*tensors)

    def can_compute(self, step: Step) -> bool:
        check_unchanged(self.is_unchanged(step))
        return True

    def blank(self, step: Step) -> Tensor:
        with internals.without_dispatch():
            return torch.empty(step.shape(self.edges), dtype=torch.bool, device="meta")

    def step_of(self, value: Any) -> Step | None:
        if type(value) is not Placeholder or value.is_filled or value.origin.ends is not self.ends:
            return None
        return value.origin.step

    def value_of(self, step: Step) -> Tensor:
        if step.rows is not None:
            return step.as_given(step.rows)
        tensors = {id(tensor): tensor for earlier in ancestry([step]) for tensor in earlier.reads}
        origin = Origin(step, self.ends, self.modes[1], list(tensors.values()))
        value = stand_in(origin, self._escapes)
        self._values[step.number] = weakref.ref(value)
        return value

    def _held(self) -> list[Step]:
        """The steps whose lazy values someone refers to."""
        steps = [self.step_of(reference()) for reference in self._values.values()]
        return [step for step in steps if step is not None]

    def _aliases(self, step: Step) -> list[Step]:
        return [other for other in self._held() if other.base() is step.base()]

    def overwrite(self, value: Any, step: Step, run: Any) -> Tensor | None:
        old = value.origin.step
        if len(self._aliases(old)) > 1 or old.base().rows is not None:
            return None
        del self._values[old.number]
        value.become(self.value_of(step))
        self._values[step.number] = weakref.ref(value)
        return value

    def run_rule(self, rule: Any, *args: Any, **kwargs: Any) -> Any:
        if internals.autograd_context() != self._context:
            return None
        try:
            return rule(self, *args, **kwargs)
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return None  # the function itself will say what is wrong with its arguments

    def settle(self, step: Step, rows: Tensor) -> Tensor:
        value = self._values.pop(step.number, lambda: None)()
        if value is not None and self.step_of(value) is step:
            is_new = all(rows is not parent.rows for parent in step.parents)
            real = value.become(step.as_given(rows if is_new else rows.view_as(rows)))
            rows = real.movedim(step.axis, 0) if step.axis else real
        return super().settle(step, rows)

    @contextlib.contextmanager
    def _as_recorded(self) -> Iterator[None]:
        grad, dtype = self.modes
        with contextlib.ExitStack() as stack:
            stack.enter_context(internals.without_modes())
            if self.modes != self.read_modes():
                stack.enter_context(torch.set_grad_enabled(grad))
                stack.enter_context(torch.autocast(self.device.type, dtype, dtype is not None))
            yield

    def _replay(self, step: Step) -> None:
        """The last resort: builds it and all before it, as the function would have."""
        held = self._held()
        done: dict[int, Tensor] = {}
        for earlier in ancestry([step]):
            rows = earlier.rows
            if rows is None:
                rows = earlier.apply(lambda parent: done[parent.number], self.ends)
                if any(other.base() is earlier.base() for other in held):
                    rows = self.settle(earlier, rows)
            done[earlier.number] = rows

    def _make_real(self, step: Step, reason: str | None, exactly: bool = False) -> None:
        """With every value that shares its memory."""
        if step.rows is not None:
            return
        self.can_compute(step)
        aliases, base = self._aliases(step), step.base()
        with self._as_recorded():
            if exactly and not base.is_narrow:
                self._replay(base)
            for alias in [step, *aliases]:
                rows_of(self, alias)
        if not base.is_narrow:
            self.built.append((base.width, reason))

    def real(self, value: Any, reason: str | None = None) -> Any:
        for held in placeholders([value]):
            if (step := self.step_of(held)) is not None:
                self._make_real(step, reason)
        return value

    def finish(self) -> None:
        for step in sorted(self._held(), key=lambda step: step.number):
            self._make_real(step, None)
        self.built += [(step.width, _ESCAPED) for step in self._escapes]
        self._escapes.clear()

    def _force(self, values: list[Any], reason: str) -> None:
        inside = internals.autograd_context() != self._context
        for value in values:
            if (step := self.step_of(value)) is not None and not inside:
                self._make_real(step, reason, exactly=True)
            elif type(value) is Placeholder:
                value.fill()

    def before_write(self, tensors: Any, name: str) -> None:
        written = {internals.memory_of(t) for t in tensors if isinstance(t, Tensor)} - {None}
        reads = [step for step in self.steps if written & {*map(internals.memory_of, step.reads)}]
        on_edges = internals.memory_of(self.ends.edge_index) in written
        if reads or on_edges:
            stale = [s for s in self._held() if on_edges or any(r in reads for r in ancestry([s]))]
            values = [self._values[step.number]() for step in stale]
            self._force(values, f"it calls {name} on what they are gathered from")

    def run_real(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if values := list(placeholders((args, kwargs))):
            if name in _WANTS_GRADIENT and any(value.origin.step.is_bypassed for value in values):
                raise RuntimeError(
                    f"{name} comes after a fused step has used this gathered value, so it would "
                    "miss a part of the gradient; call retain_grad() on the value before using it"
                )
            self._force(values, f"it calls {name} on gathered values")
        if internals.is_registered_op(func):
            written = [*args, *kwargs.values()] if internals.declares_writes(func) else []
        elif name in ("embedding", "embedding_bag"):
            written = args[1:2] if kwargs.get("max_norm") is not None else []
        elif is_write(name, kwargs) or name in _REACHES_MEMORY or kwargs.get("out") is not None:
            written = internals.tree_leaves(kwargs.get("out", args[:1] or kwargs.get("input")))
        else:
            written = []
        if written:
            self.before_write(written, name)
        return func(*args, **kwargs)
