"""The edges of one call. They are planned only if a kernel needs them."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.interface import Call
from ..graph.cache import plan_for, rows_plan
from ..graph.edges import RawEdges
from ..graph.form import Form
from ..graph.plan import Plan
from ..graph.topology import check_count
from ..mask import KEEP_ALL, PER_SOURCE_MODES, Mask
from ..ops.linear import gather_reduce
from ..ops.scatter import mask_rows, row_thresholds
from ..ops.sinks import send_rows
from ..torch_internals import is_eager, memory_of


class Identity(NamedTuple):
    """What a plain edge_index cannot say about itself."""

    plan: Plan | None = None  # in the direction of its rows
    edge_id: Tensor | None = None
    source_id: Tensor | None = None


ANONYMOUS = Identity()


def is_by_source(mask: Mask) -> bool:
    """Whether its draws or its rates go by each edge's source."""
    per_node = mask.thresholds is not None and mask.thresholds.dim() > 0
    return mask.seed is not None and (per_node or mask.mode in PER_SOURCE_MODES)


class Ends:
    def __init__(
        self, edge_index: Tensor, flipped: bool, backend: str, identity: Identity = ANONYMOUS
    ) -> None:
        self.edge_index, self.flipped, self.count = edge_index, flipped, edge_index.shape[1]
        self.backend, self.identity = backend, identity
        self.nodes: dict[str, Any] = {"source": None, "target": None}  # their counts, if known
        self._plan = None if identity.plan is None else identity.plan.in_form(Form(flipped, False))
        if self._plan is not None:
            self.nodes = {"source": self._plan.sources, "target": self._plan.targets}
        self._read: dict[str, Tensor | None] = {}
        self._indices: dict[str, Tensor] = {}
        self.keys: dict[str, Hashable] = {}  # by which a session knows each end's index

    def row(self, end: str) -> Tensor:
        return self.edge_index[int(self.flipped == (end == "source"))]

    def index(self, end: str) -> Tensor:
        """As int64, because torch's scatter has a wrong gradient on the CPU for int32 indices."""
        if end not in self._indices:
            self._indices[end] = self.row(end).long()
        return self._indices[end]

    def end_of(self, key: Hashable, nodes: int) -> str | None:
        """The end that has this index, and can have so many nodes."""
        for end, own in self.keys.items():
            if own == key and self.fits(end, nodes):
                return end
        return None

    def fits(self, end: str, count: int) -> bool:
        """Whether that can be the number of nodes at one end. If none is known, it now is."""
        if self.nodes[end] is None:
            self.nodes[end] = count
        return self.nodes[end] == count

    def plan(self) -> Plan:
        if self._plan is None:
            for end in ("source", "target"):
                if self.nodes[end] is None:
                    self.nodes[end] = max(int(self.index(end).max()) + 1, 0) if self.count else 0
                if not torch.compiler.is_compiling():
                    check_count(self.nodes[end], "nodes")
            first, second = [self.nodes["source"], self.nodes["target"]][
                :: -1 if self.flipped else 1
            ]
            plan = plan_for(RawEdges(self.edge_index, None, *self.identity[1:]), first, second)
            self._plan = plan.in_form(Form(True, False)) if self.flipped else plan
        return self._plan

    def without_unread(self, nodes: Tensor, end: str) -> Tensor:
        """With a constant copy of a row that an edge reads in the place of each that none does.

        Backward multiplies such a row, or a derivative at it, with 0. Either may be infinite.
        """
        if end not in self._read:
            self.plan()  # checks the indices
            read = nodes.new_zeros(nodes.shape[0], dtype=torch.bool)
            read = read.index_fill(0, self.index(end), True)
            self._read[end] = None if read.is_cpu and is_eager() and read.all() else read
        if (is_read := self._read[end]) is None:
            return nodes
        other = nodes.detach().index_select(0, self.index(end)[:1])
        return nodes.where(is_read.view(-1, *[1] * (nodes.dim() - 1)), other)

    def is_anonymous(self, backend: str) -> bool:
        """Whether they serve code that has only their indices, and asks for that back end."""
        has_ids = self.identity.edge_id is not None or self.identity.source_id is not None
        return backend == self.backend and not has_ids

    def gives_the_mask_of(self, other: "Ends | None", mask: Mask) -> bool:
        """Whether both have the same ids and rates for this mask. None has the positions."""
        own, theirs = self.identity.edge_id, None if other is None else other.identity.edge_id
        return other is self or (own is theirs and not is_by_source(mask))

    def _for_rows(self, messages: Tensor, mask: Mask) -> tuple[Mask, Tensor | None, Tensor | None]:
        """The mask, the edges' ids and the sources', for a graph whose source e is row e."""
        _, edge_id, source_id = self.identity
        per_node = mask.thresholds is not None and mask.thresholds.dim() > 0
        per_source = mask.seed is not None and mask.mode in PER_SOURCE_MODES
        if (per_node or per_source or edge_id is not None) and messages.shape[0] != self.count:
            raise ValueError(f"there are {messages.shape[0]} messages for {self.count} edges")
        if per_node:
            rates: Any = mask.thresholds
            is_checked = self._plan is not None and self._plan.sources == rates.shape[0]
            mask = mask.with_thresholds(row_thresholds(rates, self.index("source"), is_checked))
        if not per_source:
            return mask, edge_id, None
        source = self.index("source")
        return mask, None, source if source_id is None else source_id[source]

    def drop(self, messages: Tensor, mask: Mask) -> Tensor:
        """The mask on a matrix that has been built, with one row for each edge."""
        if mask.seed is None:
            return messages
        mask, edge_id, source_id = self._for_rows(messages, mask)
        rows = messages.reshape(messages.shape[0], math.prod(messages.shape[1:]))
        return mask_rows(rows, mask, source_id, edge_id, self.backend).view(messages.shape)

    def reduce(self, messages: Tensor, mask: Mask, how: str) -> Tensor:
        """Masks and reduces such a matrix in one kernel, so that it needs no masked copy."""
        return send_rows(self._call_on_rows(*self._for_rows(messages, mask)), messages, how)

    def spread(self, targets: Tensor) -> Tensor:
        """Each edge's target's row. This transposes `reduce`, so that kernel sums its gradient."""
        flat = targets.reshape(targets.shape[0], math.prod(targets.shape[1:]))
        rows = gather_reduce(self._call_on_rows(KEEP_ALL, None, None), flat, transposed=True)
        return rows if targets.dim() == 2 else rows.view(self.count, *targets.shape[1:])

    def _call_on_rows(self, mask: Mask, edge_id: Tensor | None, source_id: Tensor | None) -> Call:
        targets = self.edge_index.narrow(0, int(not self.flipped), 1)
        raw = RawEdges(targets, None, edge_id, source_id)
        plan = rows_plan(raw, self.nodes["target"], self.backend, self._plan)
        return Call(plan, mask, self.backend)


def as_rows_of_one(source: Tensor, target: Tensor) -> tuple[Tensor, bool] | None:
    """An edge_index that is a view of both, so that its sort is found again, and whether the
    targets come first in it."""
    if not is_eager(source, target) or memory_of(source) != memory_of(target):
        return None
    if source.stride() != target.stride() or source.dtype != target.dtype:
        return None
    gap = int(target.storage_offset() - source.storage_offset())
    first = source if gap >= 0 else target
    return first.as_strided((2, len(first)), (abs(gap), first.stride(0))), gap < 0


def drop_rows(messages: Tensor, mask: Mask, ends: Ends | None) -> Tensor:
    """Without `ends`, the mask goes by the rows' positions."""
    if ends is not None:
        return ends.drop(messages, mask)
    rows = messages.reshape(messages.shape[0], math.prod(messages.shape[1:]))
    return mask_rows(rows, mask, None, None, "auto").view(messages.shape)
