"""A function of edges with its gathers and its sinks, which kernels or torch's tiles can run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..graph.csr import Direction
from ..graph.plan import Plan
from ..mask import Mask

Tensors = Sequence[Tensor | None]  # None where a tensor is absent

EXTREMA = ("max", "min", "amax", "amin")
"""A tie's gradient goes to the earliest edge. Under "amax" and "amin" it is shared."""
SHARING_TIES = ("amax", "amin")
NO_WINNER = -1


class Rows(Protocol):
    """The edges that a Job's function has rows of."""

    @property
    def position(self) -> Tensor:
        """int32 `[edges]`."""

    @property
    def numbers(self) -> Sequence[int] | Sequence[Tensor]:
        """Those of the Run."""

    def drop(self, rows: Tensor, mask: Mask) -> Tensor: ...

    def is_again(self, rows: Tensor, earlier: Tensor) -> Tensor:
        """Where they equal what an earlier run computed in the same way."""


class Typed(NamedTuple):
    """An input or a result. Of a tensor of each kind, an edge has:

    - "source", "target", "edge": one row, of the shape `columns`
    - "shared": all of it, and `columns` is its shape

    A result's rows are reduced over the edges that have them.
    """

    kind: str
    columns: tuple[int, ...]
    dtype: torch.dtype
    how: str = "sum"  # or, for a "target", one of EXTREMA

    @staticmethod
    def of(kind: str, tensor: Tensor) -> "Typed":
        return Typed(kind, tuple(tensor.shape[kind != "shared" :]), tensor.dtype)

    def shape(self, plan: Plan) -> tuple[int, ...]:
        if self.kind == "shared":
            return self.columns
        rows = {"source": plan.sources, "target": plan.targets, "edge": plan.positions}
        return (rows[self.kind], *self.columns)

    def notes(self) -> list["Typed"]:
        """What an extremum also finds: each winner's position, and how many edges tie with it."""
        count = (self.how in EXTREMA) + (self.how in SHARING_TIES)
        return [Typed(self.kind, self.columns, torch.int32)] * count


class Job(NamedTuple):
    """Row e of what `function` returns depends on row e of what it takes, and on shared tensors.

    Running a Job gives its results, and then their notes. A result is None if the function gives
    None for it.
    """

    function: Callable[[Rows, Tensors], Tensors]
    inputs: tuple[str, ...]  # their kinds
    results: tuple[Typed, ...]
    row_bytes: int  # of the widest value


class Run(NamedTuple):
    """What may change from one run of a Job to the next, besides its tensors."""

    plan: Plan
    backend: str
    numbers: tuple[int, ...]  # the masks' thresholds and steps

    def direction(self, by: str) -> Direction:
        """The edges in the order of one end."""
        edges, key = self.plan.edges, (self.plan.form, by == "source", False, torch.float32, False)
        found: Direction = edges.directions.get(key) or edges.direction(key)
        found.csr.fence.wait()
        return found

    @property
    def like(self) -> Tensor:
        """A tensor on the graph's device."""
        return self.direction("target").csr.ptr


class UnsupportedError(Exception):
    """No kernel can be generated for a Job. The message says why."""
