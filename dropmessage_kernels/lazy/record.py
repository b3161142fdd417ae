"""What a function has done to gathered rows, step by step."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops.rowwise import OPERATIONS, REDUCTIONS, VIEWS
from .ends import Ends

NARROW = 8
"""Up to so many columns, a value that comes from wider ones is a score or a weight."""
_SUMMARIES = (*REDUCTIONS, "vector_norm", "cosine_similarity")


class Step:
    """A value with one row for each edge: rows of a tensor, or an operation on earlier steps.

    Operations see the edges on axis 0, wherever the caller has them. A tensor among `args` is the
    same for all edges.
    """

    def __init__(
        self, number: int, op: str, args: list[Any], options: dict[str, Any], axis: int, sample: Any
    ) -> None:
        self.number, self.op, self.args, self.options, self.axis = number, op, args, options, axis
        self.sample = sample  # the operation's result on no rows; or on all, if it is only traced
        self.columns, self.dtype = tuple(sample.shape[1:]), sample.dtype
        self.width = math.prod(self.columns)
        self.parents = [value for value in args if isinstance(value, Step)]
        self.reads = [value for value in args if isinstance(value, Tensor)]
        self.writes: int | None = 0  # to those, when it read them
        self.end = "edge"  # or "source" or "target", if it depends on that alone
        self.is_narrow = False  # then building it is no fault
        self.rows: Tensor | None = None  # the value, once it has been computed
        self.nodes: tuple[Tensor, bool] | None = None  # see lowering.on_nodes
        self.cheaper: Step | None = None  # see lowering.split_linear
        self.is_bypassed = False  # a value was computed from it, and it was not

    def shape(self, edges: int) -> tuple[int, ...]:
        return (*self.columns[: self.axis], edges, *self.columns[self.axis :])

    def base(self) -> "Step":
        """Whose memory it would share."""
        return self.parents[0].base() if self.op in VIEWS else self

    def apply_to(self, args: list[Any], ends: Ends) -> Tensor:
        """Computes it in plain torch, for all edges or for all nodes."""
        if self.op in ("source", "target"):
            return args[0].index_select(0, ends.index(self.op))
        if self.op == "drop":
            return ends.drop(*args)
        return args[0] if self.op == "edge" else OPERATIONS[self.op](*args, **self.options)

    def apply(self, value_of: Callable[["Step"], Tensor], ends: Ends) -> Tensor:
        return self.apply_to([value_of(a) if isinstance(a, Step) else a for a in self.args], ends)

    def as_given(self, rows: Tensor) -> Tensor:
        """With the edges where the caller has them."""
        if not self.axis:
            return rows
        moved = rows.movedim(0, self.axis)
        return moved if self.op in VIEWS else moved.contiguous()


def ancestry(steps: list[Step]) -> list[Step]:
    """These and all that is needed to compute them, parents first."""
    found: dict[int, Step] = {}
    waiting = list(steps)
    while waiting:
        step = waiting.pop()
        if step.number not in found:
            found[step.number] = step
            waiting += step.parents if step.rows is None else []
    return [found[number] for number in sorted(found)]


def _end_of(step: Step) -> str:
    first = step.parents[0].end
    return first if step.op != "drop" and all(p.end == first for p in step.parents) else "edge"


class Record:
    def __init__(self, ends: Ends) -> None:
        self.ends, self.edges, self.device = ends, ends.count, ends.edge_index.device
        self.modes = self.read_modes()
        self.steps: list[Step] = []
        self.indices: list[tuple[Tensor, str]] = []  # an end's index, and broadcasts of it
        self.built: list[tuple[int, str | None]] = []  # widths, and why; None if it is kept
        self.tiled = self.has_summed = False  # the latter: the function itself, by target
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}  # see lowering._safe_to_keep
        self.avoided = 0  # the bytes of values that were summed along their columns, never built

    def read_modes(self) -> tuple[bool, torch.dtype | None]:
        kind = self.device.type
        casts = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
        return torch.is_grad_enabled(), torch.get_autocast_dtype(kind) if casts else None

    def nothing(self, dtype: torch.dtype) -> Tensor:
        """To lend a dtype and a device. A traced sample that did would have to be computed."""
        return torch.empty(0, dtype=dtype, device=self.device)

    def sample(self, op: str, tensor: Tensor) -> Tensor:
        """Of a leaf."""
        raise NotImplementedError

    def count_writes(self, tensors: list[Tensor]) -> int | None:
        raise NotImplementedError

    def _add(self, op: str, args: list[Any], options: Any, axis: int, sample: Tensor) -> Step:
        step = Step(len(self.steps), op, args, options, axis, sample)
        step.writes = self.count_writes(step.reads) if step.reads else 0
        self.steps.append(step)
        return step

    def leaf(self, end: str, tensor: Tensor, axis: int = 0) -> Step:
        """The rows of a tensor of the "source"s, "target"s or "edge"s, which lie along `axis`."""
        rows = tensor.movedim(axis, 0) if axis else tensor
        step = self._add(end, [rows], {}, axis, self.sample(end, rows))
        step.end, step.rows = end, rows if end == "edge" else None
        return step

    def step(self, op: str, *args: Any, **options: Any) -> Step:
        # A copy of what is no parameter, such as a running mean: it may change before it is used.
        own = [a.clone() if type(a) is Tensor else a for a in args]
        samples = [a.sample if isinstance(a, Step) else a for a in own]
        if op == "drop":
            sample = self.sample_dropped(*samples)
        else:
            sample = OPERATIONS[op](*samples, **options)
        axis = next(a.axis for a in args if isinstance(a, Step))
        step = self._add(op, own, options, axis, sample)
        step.end, width = _end_of(step), step.width
        narrows = op not in VIEWS and any(width < parent.width for parent in step.parents)
        step.is_narrow = (narrows and (op in _SUMMARIES or width <= NARROW)) or any(
            parent.is_narrow and width <= parent.width for parent in step.parents
        )
        return step

    def sample_dropped(self, sample: Tensor, mask: Any) -> Tensor:
        return sample

    def settle(self, step: Step, rows: Tensor) -> Tensor:
        """From now on the step is these rows, also to the steps that follow from it."""
        step.rows, step.end, step.reads = rows, "edge", [rows]
        step.writes = self.count_writes(step.reads)
        for later in self.steps[step.number + 1 :]:
            if later.parents and later.rows is None:
                later.end, later.cheaper = _end_of(later), None
        return rows

    def is_unchanged(self, step: Step) -> bool:
        """Whether the tensors behind it are as they were when it was recorded."""
        steps = ancestry([step])
        now = self.count_writes([tensor for earlier in steps for tensor in earlier.reads])
        then: Any = [earlier.writes for earlier in steps]
        return now is not None and None not in then and now == sum(then)

    def end_of(self, index: Any) -> str | None:
        """The end whose index this is."""
        for tensor, end in self.indices:
            if tensor is index:
                return end
        return None
