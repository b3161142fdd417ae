"""The session of a traced call, whose lazy values are the gathered rows themselves.

The tracer records the gathers, and the steps run beside them. Where the steps reach a kernel or
tiles, nothing uses the gathers, and the compiler removes them. It never outlives its graph.
"""

from collections.abc import Hashable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..mask import Mask
from .ends import Ends, drop_rows
from .functions import Use, library_folders, tensors_in
from .lowering import rows_of
from .origins import NOWHERE, Origin
from .record import Step, read_modes
from .session import Session

T = TypeVar("T")


def _describe(tensor: Tensor) -> internals.TracedTensor:
    if not torch.compiler.is_dynamo_compiling():
        return internals.describe_fake(tensor)
    internals.ask_dynamo_about(tensor)
    return internals.TracedTensor(*internals.read_dynamos_answer())


class Traced(Session):
    def __init__(self) -> None:
        self._time = 0
        super().__init__()
        self._first = torch.empty(0)  # tells whether the tracer has gone into another graph
        self._context = (
            None if torch.compiler.is_dynamo_compiling() else internals.autograd_context()
        )
        # Each holds its tensor, so that no other gets the same key. The last entry counts writes.
        self._values: dict[int, tuple[Tensor, Step, int]] = {}
        self._origins: dict[int | None, tuple[Tensor, Origin, int]] = {}

    def tick(self) -> int:
        self._time += 1
        return self._time

    def is_at_home(self) -> bool:
        if self._context is not None:
            return internals.autograd_context() == self._context
        return _describe(self._first).is_in_this_graph

    def frames(self) -> internals.Frames:
        if not torch.compiler.is_dynamo_compiling():
            return internals.running_frames(library_folders())
        internals.ask_dynamo_where(library_folders())
        return internals.Frames(*internals.read_dynamos_answer())

    def layout(self, tensor: Tensor) -> Hashable:
        known = _describe(tensor)
        return known.memory, known.writes, known.layout

    def is_view(self, tensor: Tensor, other: Tensor) -> bool:
        return _describe(tensor).memory == _describe(other).memory

    def marked(self, tensor: Tensor) -> Origin | None:
        known = _describe(tensor)
        _, origin, writes = self._origins.get(known.memory, (None, NOWHERE, None))
        return origin if writes == known.writes or known.is_input else None

    def mark(self, tensor: Tensor, origin: Origin) -> None:
        if self.has_origins and self.is_at_home():
            known = _describe(tensor)
            self._origins[known.memory] = tensor, origin, known.writes

    def _was_there(self, tensor: Tensor) -> bool:
        return not torch.compiler.is_dynamo_compiling() and super()._was_there(tensor)

    def sample(self, index: Tensor | None, table: Tensor) -> Tensor:
        return table if index is None else table[index]

    def sample_dropped(self, sample: Tensor, mask: Mask, ends: Ends | None) -> Tensor:
        return drop_rows(sample, mask, ends)

    def count_writes(self, tensors: list[Tensor]) -> int:
        """Dynamo may not show a mode `value[...] = other`, so writes have to be counted."""
        return sum([_describe(tensor).writes for tensor in tensors])

    def can_compute(self, step: Step) -> bool:
        ends = self.calls[-1].ends_for(step.count)
        sized = ends is None or all(count is not None for count in ends.nodes.values())
        return sized and read_modes(step.sample.device) == step.modes and self.is_unchanged(step)

    def blank(self, step: Step) -> Tensor:
        return step.as_given(step.sample).contiguous()

    def step_of(self, value: object) -> Step | None:
        if not (self._values and isinstance(value, Tensor)):
            return None
        known = _describe(value)
        _, step, writes = self._values.get(known.identity, (None, None, None))
        return step if writes == known.writes and known.is_in_this_graph else None

    def _pair(self, value: Tensor, step: Step) -> Tensor:
        step.sample = value.movedim(step.axis, 0) if step.axis else value
        known = _describe(value)
        self._values[known.identity] = value, step, known.writes
        self.mark(value, step.origin)
        return value

    def value_of(self, step: Step) -> Tensor:
        return self._pair(step.as_given(step.sample), step)

    def overwrite(self, value: Tensor, step: Step, use: Use) -> Tensor | None:
        old = self.step_of(value)
        if old is None or old.base().rows is not None:
            return None
        if step.op == "drop":
            return self._pair(value.copy_(step.as_given(step.sample)), step)
        use.run()
        return self._pair(value, step)

    def real(self, value: T, reason: str | None = None) -> T:
        given: Any = value
        if type(value) in (list, tuple):
            return type(given)([self.real(entry, reason) for entry in given])
        if type(value) is dict and any(self.step_of(t) for t in tensors_in(value)):
            return cast(T, {key: self.real(entry, reason) for key, entry in given.items()})
        if (step := self.step_of(value)) is None:
            return value
        if reason is not None:
            self.note_built(step.base(), reason)
        if (reason is None or step.base().is_narrow) and self.can_compute(step):
            return cast(T, step.as_given(rows_of(self, step)))
        # From here on it is the tracer's own value.
        del self._values[_describe(cast(Tensor, value)).identity]
        return value

    def run_real(self, use: Use) -> object:
        first = int(use.writes())
        others = list(use.args[first:])
        if not any(self.step_of(tensor) for tensor in tensors_in(others)):
            return use.run()
        return use.func(*use.args[:first], *self.real(others, self.because(use)), **use.kwargs)
