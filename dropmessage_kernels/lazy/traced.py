"""The session of a traced call, whose lazy values are the gathered rows themselves.

The tracer records the gathers, and the steps run beside them. Where the steps reach a kernel or
tiles, nothing uses the gathers, and the compiler removes them.
"""

from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from .ends import Ends
from .lowering import rows_of
from .record import Step
from .session import Session, is_write


@torch.compiler.assume_constant_result
def _traced_writes() -> int | None:
    return internals.traced_writes[0]


class Traced(Session):
    def __init__(self, ends: Ends) -> None:
        super().__init__(ends)
        self._start = ends.edge_index.new_empty(0)  # tells whether this is still the same trace
        self._values: list[tuple[Tensor, Step, int | None]] = []  # with the writes to each

    def sample(self, op: str, tensor: Tensor) -> Tensor:
        return tensor if op == "edge" else tensor.index_select(0, self.ends.index(op))

    def sample_dropped(self, sample: Tensor, mask: Any) -> Tensor:
        return self.ends.drop(sample, mask)

    def count_writes(self, tensors: list[Tensor]) -> int | None:
        """Dynamo shows a mode no `value[...] = other`, so writes have to be counted."""
        if torch.compiler.is_dynamo_compiling():
            internals.count_traced_writes([self._start, *tensors])
            return _traced_writes()
        known = internals.is_traced() and not self._start.is_inference()
        return internals.count_writes(*tensors) if known else None

    def can_compute(self, step: Step) -> bool:
        sized = all(count is not None for count in self.ends.nodes.values())
        return sized and self.read_modes() == self.modes and self.is_unchanged(step)

    def blank(self, step: Step) -> Tensor:
        return step.as_given(step.sample).contiguous()

    def step_of(self, value: Any) -> Step | None:
        for known, step, writes in self._values[::-1] if isinstance(value, Tensor) else ():
            if known is value:
                return step if writes is not None and self.count_writes([value]) == writes else None
        return None

    def _pair(self, value: Tensor, step: Step) -> Tensor:
        step.sample = value.movedim(step.axis, 0) if step.axis else value
        self._values.append((value, step, self.count_writes([value])))
        return value

    def value_of(self, step: Step) -> Tensor:
        return self._pair(step.as_given(step.sample), step)

    def overwrite(self, value: Tensor, step: Step, run: Any) -> Tensor | None:
        old = self.step_of(value)
        if old is None or old.base().rows is not None:
            return None
        if step.op == "drop":
            return self._pair(value.copy_(step.as_given(step.sample)), step)
        run()
        return self._pair(value, step)

    def real(self, value: Any, reason: str | None = None, only_scores: bool = False) -> Any:
        if type(value) in (list, tuple):
            return type(value)([self.real(entry, reason, only_scores) for entry in value])
        step = self.step_of(value)
        if step is None:
            return value
        if reason is not None and not step.base().is_narrow:
            self.built.append((step.base().width, reason))
        computes = (step.base().is_narrow or not only_scores) and self.can_compute(step)
        return step.as_given(rows_of(self, step)) if computes else value

    def run_real(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        reason, first = f"it calls {name} on gathered values", int(is_write(name, kwargs))
        others = self.real(list(args[first:]), reason, only_scores=True)
        return func(*args[:first], *others, **kwargs)
