"""Cuts a graph's edges, sorted by target, into tiles."""

import numpy as np
import torch
from torch import Tensor

from .csr import Csr, Direction, Ids
from .edges import DirectionKey
from .form import PLAIN
from .plan import Plan
from .planner import expand_rows


class TileEdges:
    """Stands in for Edges: source e is a tile's edge e, and its one edge goes to `target[e]`."""

    def __init__(
        self, whole: Csr, source_id: Tensor | None, slots: slice, ptr: Tensor, count: Tensor
    ) -> None:
        self.whole, self.source_id, self.slots = whole, source_id, slots
        self.ptr, self.count = ptr, count  # `count` is 0, 1, ..., the number of edges
        self.target = count[:-1] if ptr is count else expand_rows(ptr, len(count) - 1)
        self.directions: dict[DirectionKey, Direction] = {}

    def plan(self) -> Plan:
        return Plan(self, PLAIN, len(self.target), len(self.ptr) - 1, len(self.target))

    def direction(self, key: DirectionKey) -> Direction:
        (_, transposed, per_source, _, _), whole, edge = key, self.whole, self.count[:-1]
        low, high = whole.source_ids(False, self.source_id) if per_source else whole.edge_ids
        ids = Ids(low[self.slots], None if high is None else high[self.slots])
        if transposed or self.ptr is self.count:
            csr = Csr(self.count, self.target, edge, ids, len(self.ptr) - 1, 1, False, whole.fence)
        else:
            csr = Csr(self.ptr, edge, edge, ids, len(edge), whole.longest, False, whole.fence)
        return self.directions.setdefault(key, Direction(csr, transposed, ids, None))


class Tile:
    """All edges of some consecutive targets, or a piece of one target that has too many."""

    def __init__(
        self,
        source_id: Tensor | None,
        csr: Csr,
        number: int,
        rows: slice,
        slots: slice,
        count: Tensor,
        is_piece: bool,
    ) -> None:
        self.number, self.rows, self.is_piece = number, rows, is_piece
        self.edges = slots.stop - slots.start
        self.source, self.position = csr.index[slots], csr.position[slots]
        self.ptr = csr.ptr[rows.start : rows.stop + 1]  # in the whole graph
        count, ptr = count[: self.edges + 1], (self.ptr - slots.start).clamp_(0, self.edges)
        self.to_targets = TileEdges(csr, source_id, slots, ptr, count).plan()
        self.to_itself = TileEdges(csr, source_id, slots, count, count).plan()


def _cut(source_id: Tensor | None, csr: Csr, size: int) -> list[Tile]:
    ptr, row = csr.ptr.cpu().numpy().astype(np.int64), 0
    count = torch.arange(min(size, csr.slots) + 1, dtype=torch.int32, device=csr.ptr.device)
    tiles: list[Tile] = []
    while row < csr.rows:
        end = max(int(ptr.searchsorted(ptr[row] + size, "right")) - 1, row + 1)
        first, last = int(ptr[row]), int(ptr[end])
        for start in range(first, last, size):
            slots, is_piece = slice(start, min(start + size, last)), last - first > size
            tiles.append(Tile(source_id, csr, len(tiles), slice(row, end), slots, count, is_piece))
        row = end
    return tiles


def tiles_of(direction: Direction, source_id: Tensor | None, most: int) -> list[Tile]:
    """Of at most that many edges each. Cutting reads from the device, once for each power of 2."""
    csr, size = direction.csr, 1 << max(most, 1).bit_length() - 1
    return csr.fence.keep(direction.tiles, size, _cut, source_id, csr, size)
