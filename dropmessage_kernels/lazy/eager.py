"""The session of an eager call, whose lazy values are placeholders."""

import contextlib
import itertools
import os
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .. import torch_internals as internals
from .functions import WRITING_OP, Role, Use, library_folders, tensors_in
from .lowering import rows_of
from .origins import Origin
from .placeholders import Placeholder, Recipe, check_unchanged, placeholders, stand_in
from .record import Step, ancestry, read_modes, replay
from .session import Session
from .sums import Sum

T = TypeVar("T")
_ESCAPED = "it hands a gathered value to an autograd.Function, a checkpoint or compiled code"
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_BETWEEN = (os.path.join(torch.__path__[0], ""), os.path.join(os.path.dirname(__file__), ""))
_clock = itertools.count(1)
_origins: "weakref.WeakKeyDictionary[torch.UntypedStorage, Origin]" = weakref.WeakKeyDictionary()
"""They outlive a session, so that a checkpoint's second run finds the same sums as its first."""


@contextlib.contextmanager
def _as_recorded(step: Step) -> Iterator[None]:
    (grad, dtype), device = step.modes, step.sample.device
    with contextlib.ExitStack() as stack:
        stack.enter_context(internals.without_modes())
        if step.modes != read_modes(device):
            stack.enter_context(torch.set_grad_enabled(grad))
            stack.enter_context(torch.autocast(device.type, dtype, dtype is not None))
        yield


class Eager(Session):
    def __init__(self) -> None:
        super().__init__()
        self._context = internals.autograd_context()
        self._values: weakref.WeakValueDictionary[int, Placeholder] = weakref.WeakValueDictionary()
        self._escapes: list[Recipe] = []
        self._told = 0  # how many of those are among the built matrices
        self._read: set[int | None] = set()  # the memory behind any step
        self._copies = WeakIdKeyDictionary()
        self._changes = 0  # to what is behind a step
        self._mode: TorchFunctionMode | None = None  # while it is off the stack

    def tick(self) -> int:
        return next(_clock)

    def is_listening(self) -> bool:
        return not torch.compiler.is_dynamo_compiling() and self.pauses[-1] is None

    def pause(self, owner: object) -> None:
        super().pause(owner)
        self._move_mode()

    def resume(self) -> None:
        super().resume()
        self._move_mode()

    def _move_mode(self) -> None:
        """Off torch's stack, it costs nothing."""
        if self.pauses[-1] is None and self._mode is not None:
            internals.push_mode(self._mode)
            self._mode = None
        elif self.pauses[-1] is not None and getattr(internals.top_mode(), "session", None) is self:
            self._mode = internals.pop_mode()

    def is_at_home(self) -> bool:
        return internals.autograd_context() == self._context

    def frames(self) -> internals.Frames:
        return internals.running_frames(library_folders())

    def is_called_by_an_op(self) -> bool:
        return internals.running_frames(_BETWEEN).line.startswith(_PACKAGE)

    def layout(self, tensor: Tensor) -> Hashable:
        place = tensor.storage_offset(), tensor.stride(), tensor.shape
        return internals.memory_of(tensor), internals.count_writes(tensor), *place

    def is_view(self, tensor: Tensor, other: Tensor) -> bool:
        return internals.storage_of(tensor) is internals.storage_of(other)

    def origin_of(self, tensor: Tensor) -> Origin:
        self.has_origins = self.has_origins or bool(self._escapes)
        return super().origin_of(tensor)

    def marked(self, tensor: Tensor) -> Origin | None:
        self._tell_escapes()
        storage = internals.storage_of(tensor)
        origin = None if storage is None else _origins.get(storage)
        return (
            tensor.recipe.step.origin if origin is None and type(tensor) is Placeholder else origin
        )

    def mark(self, tensor: Tensor, origin: Origin) -> None:
        if self.has_origins and (storage := internals.storage_of(tensor)) is not None:
            _origins[storage] = origin

    def sample(self, index: Tensor | None, table: Tensor) -> Tensor:
        needs = table.requires_grad and torch.is_grad_enabled()
        return table.new_empty((0, *table.shape[1:]), requires_grad=needs)

    def count_writes(self, tensors: list[Tensor]) -> int:
        return internals.count_writes(*tensors)

    def own_copy(self, tensor: Tensor) -> Tensor:
        state = internals.count_writes(tensor), torch.is_grad_enabled()
        known = self._copies.get(tensor)
        if known is None or known[0] != state:
            known = self._copies[tensor] = state, tensor.clone()
        return known[1]

    def can_compute(self, step: Step) -> bool:
        check_unchanged(self.is_unchanged(step))
        return True

    def blank(self, step: Step) -> Tensor:
        with internals.without_dispatch():
            return torch.empty(step.shape(), dtype=torch.bool, device="meta")

    def step_of(self, value: object) -> Step | None:
        is_lazy = type(value) is Placeholder and value.recipe.escapes is self._escapes
        return cast(Placeholder, value).recipe.step if is_lazy else None

    def _behind(self, last: Step) -> list[Tensor]:
        """The tensors that it is computed from. A step keeps them for its children."""
        for step in ancestry([last], lambda s: s.rows is not None or s.behind[0] == self._changes):
            if step.behind[0] != self._changes:
                self._read.update(map(internals.memory_of, step.reads))
                earlier = [] if step.rows is not None else [p.behind[1] for p in step.parents]
                tensors = {id(t): t for t in itertools.chain(step.reads, *earlier)}
                step.behind = self._changes, list(tensors.values())
        return last.behind[1]

    def value_of(self, step: Step) -> Tensor:
        if step.rows is not None:
            return step.as_given(step.rows)
        value = self._values[step.number] = stand_in(
            Recipe(step, self._behind(step), self._escapes)
        )
        return value

    def _held(self) -> list[Step]:
        """The steps whose lazy values someone refers to."""
        steps = [self.step_of(value) for value in list(self._values.values())]
        return [step for step in steps if step is not None]

    def is_held(self, step: Step) -> bool:
        return self.step_of(self._values.get(step.number)) is step

    def _aliases(self, step: Step) -> list[Step]:
        return [other for other in self._held() if other.base() is step.base()]

    def overwrite(self, value: Tensor, step: Step, use: Use) -> Tensor | None:
        old = cast(Placeholder, value).recipe.step
        if len(self._aliases(old)) > 1 or old.base().rows is not None:
            return None
        del self._values[old.number]
        cast(Placeholder, value).become(self.value_of(step))
        self._values[step.number] = cast(Placeholder, value)
        return value

    def attempt(self, rule: Callable[..., T], *args: object, **kwargs: object) -> T | None:
        try:
            return rule(*args, **kwargs)
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return None  # the function itself will say what is wrong with its arguments

    def settle(self, step: Step, rows: Tensor) -> Tensor:
        value = self._values.pop(step.number, None)
        if value is not None and self.step_of(value) is step:
            real = step.as_given(rows)
            if internals.is_watched() or any(real is parent.rows for parent in step.parents):
                with internals.without_dispatch_modes():  # `become` needs the only reference
                    real = real.view_as(real)
            real = value.become(real)
            rows = real.movedim(step.axis, 0) if step.axis else real
        self._changes, step.behind = self._changes + 1, (-1, [])
        self._read.add(internals.memory_of(rows))
        return super().settle(step, rows)

    def _build(self, last: Step) -> None:
        """The last resort: builds it and all before it, as the function would have."""
        held, self.has_origins = {step.base().number for step in self._held()}, True

        def compute(step: Step, value_of: Callable[[Step], Tensor]) -> Tensor:
            if step.rows is not None:
                return step.rows
            rows = step.apply(lambda a: value_of(a) if isinstance(a, Step) else a)
            if step.base().number not in held:
                return rows
            if not step.base().is_narrow:
                step.origin = step.origin._replace(is_built=True)
            return self.settle(step, rows)

        replay(ancestry([last]), compute)

    def _make_real(self, step: Step, reason: str | None) -> None:
        """With every value that shares its memory."""
        if step.rows is not None:
            return
        self.can_compute(step)
        aliases, base = self._aliases(step), step.base()
        is_new = base.rows is None
        with _as_recorded(step):
            if reason is not None and not base.is_narrow:
                self._build(base)
            for alias in [step, *aliases]:
                alias.origin = alias.origin._replace(is_built=base.origin.is_built)
                rows_of(self, alias)
        if is_new:
            self.note_built(base, reason)

    def real(self, value: T, reason: str | None = None) -> T:
        for held in placeholders([value]):
            step = self.step_of(held)
            if step is not None and self.is_at_home():
                self._make_real(step, reason)
            else:
                held.fill()
        return value

    def keep(self, since: int = 0) -> None:
        for step in sorted(self._held(), key=lambda step: step.number):
            if step.number > since:
                self._make_real(step, None)
        self._tell_escapes()

    def _tell_escapes(self) -> None:
        while self._told < len(self._escapes):
            recipe, self._told = self._escapes[self._told], self._told + 1
            step = recipe.step
            self.note_built(step, f"{_ESCAPED} at {recipe.filled_at}")
            step.origin = step.origin._replace(is_built=not step.is_narrow)
            self.sets.expect(step.count, origin=step.origin)

    def account(self, found: Sum, count: int, width: int, itemsize: int, origin: Origin) -> None:
        self._tell_escapes()
        super().account(found, count, width, itemsize, origin)

    def finish(self) -> None:
        """Backward gathers again for a filled placeholder, and the nodes may change before it."""
        self.keep()
        steps = [step for recipe in self._escapes for step in recipe.steps()]
        tables = [
            step.args[0] for step in steps if step.op == "gather" and step.sample.requires_grad
        ]
        self.before_write([table for table in tables if not table.is_leaf])
        self._escapes.clear()

    def before_write(self, tensors: list[Tensor]) -> None:
        written = {internals.memory_of(tensor) for tensor in tensors} & self._read - {None}
        if not written:
            return
        copies: dict[int, tuple[Tensor, Tensor]] = {}

        def copied(value: T) -> T | Tensor:
            if not isinstance(value, Tensor) or internals.memory_of(value) not in written:
                return value
            if id(value) not in copies:
                with torch.enable_grad():
                    copies[id(value)] = value, value.clone()
            return copies[id(value)][1]

        recipes = [self._values[step.number].recipe for step in self._held()]
        recipes += [recipe for recipe in self._escapes if recipe.step.sample.requires_grad]
        for step in {step for recipe in recipes for step in recipe.steps()}:
            before = internals.count_writes(*step.reads)
            if step.op == "gather" and step.args and copied(step.args[1]) is not step.args[1]:
                step.key = self.key_of(copied(step.args[1]))
            step.args, step.reads = [*map(copied, step.args)], [*map(copied, step.reads)]
            step.rows, step.nodes, step.cheaper = copied(step.rows), None, None
            step.writes = (step.writes or 0) - before + internals.count_writes(*step.reads)
        for recipe in recipes:
            before, recipe.tensors = (
                internals.count_writes(*recipe.tensors),
                [*map(copied, recipe.tensors)],
            )
            recipe.writes += internals.count_writes(*recipe.tensors) - before
        self._changes += 1

    def _written_by(self, use: Use) -> list[Tensor]:
        if use.function is WRITING_OP:
            return tensors_in([use.args, use.kwargs])
        if use.function.name in ("embedding", "embedding_bag"):
            return tensors_in(use.args[1:2]) if use.kwargs.get("max_norm") is not None else []
        if use.kwargs.get("out") is not None:
            return tensors_in(use.kwargs["out"])
        is_exposed = use.writes() or use.function.role is Role.EXPOSES
        return tensors_in(use.argument(0, "input", "tensor")) if is_exposed else []

    def run_real(self, use: Use) -> object:
        role, written = use.function.role, self._written_by(use)
        if values := list(placeholders((use.args, use.kwargs))):
            if role is Role.DIFFERENTIATES and any(v.recipe.step.is_bypassed for v in values):
                raise RuntimeError(
                    f"{use.function.name} comes after a fused step has used this gathered value, "
                    "so it would miss a part of the gradient; call retain_grad() on the value "
                    "before using it"
                )
            # As in `state += message`, where the model keeps a matrix anyway.
            updates = role is Role.OTHER and written and self.step_of(written[0]) is None
            self.before_write(written if updates else [])
            self.real(values, None if updates else self.because(use))
        self.before_write(written)
        if role is not Role.DIFFERENTIATES:
            return use.run()
        with self.paused():  # a checkpoint may run a module again
            return use.run()
