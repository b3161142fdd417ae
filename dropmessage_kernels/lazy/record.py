"""What a function has done to gathered rows, step by step."""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..mask import Mask
from ..ops.rowwise import NAMED, REDUCTIONS, VIEWS
from .ends import Ends, drop_rows
from .origins import MOST_HEADS, NARROW, NOWHERE, Origin, merged
from .sums import Sum

_SUMMARIES = (*REDUCTIONS, "vector_norm", "cosine_similarity")


class Modes(NamedTuple):
    has_grad: bool
    autocast: torch.dtype | None


def read_modes(device: torch.device) -> Modes:
    kind = device.type
    casts = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    return Modes(torch.is_grad_enabled(), torch.get_autocast_dtype(kind) if casts else None)


class Step:
    """A value with one row for each edge: rows of a tensor, or an operation on earlier steps.

    Operations see the edges on axis 0, wherever the caller has them. A tensor among `args` is the
    same for all edges, but for the table and the index of a "gather" and the rows of an "edge".
    """

    def __init__(
        self,
        number: int,
        op: str,
        function: Callable[..., Tensor],
        args: list[Any],
        options: dict[str, Any],
        sample: Tensor,
        count: int,
        axis: int,
    ) -> None:
        self.number, self.op, self.function = number, op, function
        self.args, self.options, self.count, self.axis = args, options, count, axis
        self.sample = sample  # the operation's result on no rows; or on all, if it is only traced
        self.columns, self.dtype = tuple(sample.shape[1:]), sample.dtype
        self.width, self.modes = math.prod(self.columns), read_modes(sample.device)
        self.parents = [value for value in args if isinstance(value, Step)]
        self.reads = [value for value in args if isinstance(value, Tensor)]
        self.writes: int | None = 0  # to those, when it read them
        self.origin = NOWHERE
        self.key: Hashable = None  # of a gather's index
        self.end = "edge"  # or "source" or "target", if it depends on that alone: see lowering.py
        self.is_narrow = False  # then building it is no fault
        self.rows: Tensor | None = None  # the value, once it has been computed
        self.nodes: tuple[Tensor, bool] | None = None  # see lowering.on_nodes
        self.cheaper: Step | None = None  # see rewrites.py
        self.is_bypassed = False  # a value was computed from it, and it was not
        self.summed: Sum | None = None
        self.behind: tuple[int, list[Tensor]] = (-1, [])  # see Eager._behind
        self._base: Step | None = self.parents[0].base() if op in VIEWS else None

    def shape(self) -> tuple[int, ...]:
        return (*self.columns[: self.axis], self.count, *self.columns[self.axis :])

    def base(self) -> "Step":
        """Whose memory it would share."""
        return self if self._base is None else self._base

    def apply(self, value_of: Callable[[Any], Any]) -> Tensor:
        """Computes it in plain torch. `value_of` gives what stands for a parent or a tensor."""
        args = [value_of(a) if isinstance(a, (Step, Tensor)) else a for a in self.args]
        return self.function(*args, **self.options)

    def as_given(self, rows: Tensor) -> Tensor:
        """With the edges where the caller has them."""
        if not self.axis:
            return rows
        moved = rows.movedim(0, self.axis)
        return moved if self.op in VIEWS else moved.contiguous()


def is_computed(step: Step) -> bool:
    return step.rows is not None


def ancestry(
    steps: list[Step], is_given: Callable[[Step], bool] = is_computed, with_cheaper: bool = False
) -> list[Step]:
    """These and all that is needed to compute them, parents first."""
    found: dict[int, Step] = {}
    waiting = list(steps)
    while waiting:
        step = waiting.pop()
        if step.number not in found:
            found[step.number] = step
            waiting += [] if is_given(step) else step.parents
            waiting += [step.cheaper] if with_cheaper and step.cheaper is not None else []
    return [found[number] for number in sorted(found)]


def replay(
    steps: list[Step], compute: Callable[[Step, Callable[[Step], Tensor]], Tensor]
) -> Tensor:
    """The last of an ancestry. Like the function itself, it holds no value past its last use."""
    uses = Counter(parent.number for step in steps for parent in step.parents)
    done: dict[int, Tensor] = {}
    for step in steps:
        parents = step.parents
        done[step.number] = compute(step, lambda parent: done[parent.number])
        for parent in parents:
            uses[parent.number] -= 1
            if not uses[parent.number]:
                done.pop(parent.number, None)
    return done[steps[-1].number]


def common_end(step: Step) -> str:
    first = step.parents[0].end
    return first if step.op != "drop" and all(p.end == first for p in step.parents) else "edge"


def select_rows(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index)


def index_rows(table: Tensor, index: Tensor) -> Tensor:
    """Unlike `select_rows`, it counts a negative index from the end."""
    return table[index]


class Built(NamedTuple):
    edges: int
    width: int
    reason: str | None  # None if someone keeps it


class Record:
    """Makes steps. It holds none, so a value is freed as early as without it."""

    def __init__(self) -> None:
        self.edges, self.device = 0, torch.device("cpu")  # of the values that a rule is given
        self.built: list[Built] = []  # since the last sum, as are the next three
        self.has_run_a_program = False
        self.why_tiled: str | None = None  # if it `is_explained`
        self.avoided = 0  # the bytes of values that were summed along their columns, never built

    def tick(self) -> int:
        """The time, which is later at each call."""
        raise NotImplementedError

    def sample(self, index: Tensor | None, table: Tensor) -> Tensor:
        """Of a leaf: some rows of a table, or all."""
        raise NotImplementedError

    def sample_dropped(self, sample: Tensor, mask: Mask, ends: Ends | None) -> Tensor:
        return sample

    def count_writes(self, tensors: list[Tensor]) -> int | None:
        raise NotImplementedError

    def origin_of(self, tensor: Tensor) -> Origin:
        raise NotImplementedError

    def mark(self, tensor: Tensor, origin: Origin) -> None:
        raise NotImplementedError

    def own_copy(self, tensor: Tensor) -> Tensor:
        """One that no write of the user's reaches."""
        return tensor.clone()

    def is_explained(self) -> bool:
        """Whether someone will ask how its sums were computed."""
        return False

    def is_held(self, step: Step) -> bool:
        """Whether the function is known to have its lazy value in a variable."""
        return False

    def ends_of(self, step: Step) -> Ends | None:
        """The edges along which it is best computed, if any are known."""
        raise NotImplementedError

    def nothing(self, dtype: torch.dtype) -> Tensor:
        """To lend a dtype and a device. A traced sample that did would have to be computed."""
        return torch.empty(0, dtype=dtype, device=self.device)

    def _add(self, step: Step, origin: Origin) -> Step:
        step.origin, step.writes = origin, self.count_writes(step.reads) if step.reads else 0
        return step

    def leaf(self, tensor: Tensor, axis: int = 0) -> Step:
        """The rows of a tensor that has one for each edge, along `axis`."""
        rows = tensor.movedim(axis, 0) if axis or type(tensor) is not Tensor else tensor
        sample = self.sample(None, rows)
        step = Step(self.tick(), "edge", torch.clone, [rows], {}, sample, rows.shape[0], axis)
        step.rows = rows
        return self._add(step, self.origin_of(tensor))

    def gather(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        table: Tensor,
        axis: int,
        index: Tensor,
        key: Hashable,
        origin: Origin,
    ) -> Step:
        args = [table.movedim(axis, 0) if axis else table, index]
        sample = self.sample(index, args[0])
        step = Step(self.tick(), "gather", function, args, {}, sample, index.shape[0], axis)
        step.key = key
        return self._add(step, origin)

    def step(self, op: str, *args: Any, **options: Any) -> Step:
        return self.call(op, drop_rows if op == "drop" else NAMED[op], list(args), options)

    def call(
        self, op: str, function: Callable[..., Tensor], args: list[Any], options: dict[str, Any]
    ) -> Step:
        """`op` names the function in OPERATIONS."""
        shared = [self.origin_of(a) for a in args if type(a) is Tensor]
        # A copy of what is no parameter, such as a running mean: it may change before it is used.
        own = [self.own_copy(a) if type(a) is Tensor else a for a in args]
        samples: list[Any] = [a.sample if isinstance(a, Step) else a for a in own]
        sample = self.sample_dropped(*samples) if op == "drop" else function(*samples, **options)
        first = next(a for a in args if isinstance(a, Step))
        step = Step(self.tick(), op, function, own, options, sample, first.count, first.axis)
        step.end, width = common_end(step), step.width
        narrows = op not in VIEWS and any(width < parent.width for parent in step.parents)
        step.is_narrow = (narrows and width <= (MOST_HEADS if op in _SUMMARIES else NARROW)) or any(
            parent.is_narrow and width <= parent.width for parent in step.parents
        )
        after = Origin(after=max([0, *[origin.after for origin in shared]])) if shared else NOWHERE
        return self._add(step, merged([*[parent.origin for parent in step.parents], after]))

    def settle(self, step: Step, rows: Tensor) -> Tensor:
        """From now on the step is these rows, also to the steps that follow from it."""
        step.rows, step.end, step.reads = rows, "edge", [rows]
        step.writes, step.nodes, step.cheaper = self.count_writes(step.reads), None, None
        self.mark(rows, step.origin)
        if step.summed is not None:
            step.summed.is_stored = True
        if not step.sample.requires_grad:  # or a carried state would hold all earlier ones
            step.args, step.parents = [], []
        return rows

    def is_unchanged(self, step: Step) -> bool:
        """Whether the tensors behind it are as they were when it was recorded."""
        steps = ancestry([step])
        now = self.count_writes([tensor for earlier in steps for tensor in earlier.reads])
        then: Any = [earlier.writes for earlier in steps]
        return now is not None and None not in then and now == sum(then)
