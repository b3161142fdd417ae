"""One sort of a graph's edges, and the direction that a kernel reads from it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .planner import expand_rows, take
from .streams import Fence
from .work import WorkList, list_work


class Ids(NamedTuple):
    """One id for each slot, in two int32 halves. Without `high`, `low` is sign-extended."""

    low: Tensor
    high: Tensor | None

    @staticmethod
    def of(ids: Tensor) -> "Ids":
        if ids.dtype == torch.int32:
            return Ids(ids, None)
        return Ids(ids.int(), (ids >> 32).int())


class RowOrder:
    """What order.py knows of one sort."""

    gathered = 0  # the bytes of one row, over all wide sums so far
    is_settled = False
    found: tuple[Tensor, "Csr"] | None = None  # the node of each row, and the edges in that order


class Csr:
    """Edges sorted by row. A slot is an edge's place here, a position its place for the caller."""

    def __init__(
        self,
        ptr: Tensor,  # int32 [rows + 1]
        index: Tensor,  # int32 [slots]
        position: Tensor,  # int32 [slots], rising within a row
        edge_ids: Ids,
        nodes: int,  # every index is below this
        longest: int,  # no row has more edges
        has_gaps: bool,  # slots from ptr[rows] on may hold self-loops that new ones replaced
        fence: Fence,
        count: Tensor | None = None,  # from the sort, for the work lists
    ) -> None:
        self.count = count
        self.ptr, self.index, self.position, self.edge_ids = ptr, index, position, edge_ids
        self.rows, self.nodes, self.slots = ptr.shape[0] - 1, nodes, index.shape[0]
        self.longest, self.has_gaps, self.fence = longest, has_gaps, fence
        self.work_lists: dict[int, WorkList] = {}
        self.row_order = RowOrder()
        self.rows_of_slots: dict[None, Tensor] = {}  # int32 [slots], once a kernel has needed it
        self.sorted_tiles: dict[int, tuple[Tensor, Tensor]] = {}  # by their size
        self._source_ids: dict[bool, Ids] = {}

    def degree(self) -> Tensor:
        return self.ptr.diff()

    def measure_longest(self) -> None:
        """Makes the bound exact where reading is free."""
        if self.ptr.is_cpu and self.rows:
            self.longest = int(self.degree().max())

    def work_list(self, hub_edges: int) -> WorkList:
        if hub_edges in self.work_lists:
            return self.work_lists[hub_edges]
        self.measure_longest()
        arguments = (self.ptr, self.slots, self.longest, hub_edges, self.count)
        return self.fence.keep(self.work_lists, hub_edges, list_work, *arguments)

    def sort_tiles(self, size: int) -> tuple[Tensor, Tensor]:
        """Each stretch of so many slots by its index: that, and each one's place in its stretch."""

        def sort() -> tuple[Tensor, Tensor]:
            tile = torch.arange(self.slots, device=self.index.device) // size
            order = (tile * self.nodes + self.index).argsort(stable=True)
            return self.index[order], (order % size).int()

        return self.fence.keep(self.sorted_tiles, size, sort)

    def source_ids(self, transposed: bool, table: Tensor | None) -> Ids:
        """The id of each slot's source. `table` holds the sources' ids, if they have any."""

        def gather() -> Ids:
            source = expand_rows(self.ptr, self.slots, self.has_gaps) if transposed else self.index
            return Ids.of(source if table is None else take(table, source))

        return self.fence.keep(self._source_ids, transposed, gather)


class Direction:
    """All that is the same in every launch. Rows are targets, or sources when `transposed`."""

    order: Tensor | None = None  # int32 [rows]: the node that each row stands for
    ordered: "Direction | None" = None  # the same edges, with an `order`

    def __init__(self, csr: Csr, transposed: bool, ids: Ids, weight: Tensor | None) -> None:
        self.csr, self.transposed, self.ids = csr, transposed, ids
        self.weight = weight  # real [slots]
        self.sources, self.targets = (csr.rows, csr.nodes) if transposed else (csr.nodes, csr.rows)
        self.device = csr.ptr.device
        self.packed: dict[Any, bytes] = {}  # its DmCsr, for each native library
        self.tiles: dict[int, list[Any]] = {}  # by their size; see tiles.py
