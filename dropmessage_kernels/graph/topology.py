"""Validated edges with their ids, and everything that the kernels derive from them alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..library import empty
from .csr import LIMIT, Csr, narrow, sort_edges, take
from .memo import Memo, NoMemo
from .segments import Segments, balanced, whole_rows


class Ids(NamedTuple):
    """One id for each slot, in two int32 halves. Without `high`, `low` is sign-extended."""

    low: Tensor
    high: Tensor | None


def check_count(count: int, what: str) -> None:
    if count > LIMIT:
        raise ValueError(f"a graph can have at most {LIMIT:,} {what}, got {count:,}")


def copy_indices(values: Tensor, into: Tensor, count: int | None, name: str) -> int:
    """Validates and copies one end of the edges. Returns the largest index plus one."""
    low, high = narrow(values, into)
    if low < 0:
        raise IndexError(f"{name} holds the negative index {low}")
    if count is None and high >= LIMIT:
        raise IndexError(f"{name} holds the index {high}, but a graph has at most {LIMIT:,} nodes")
    if count is not None and high >= count:
        raise IndexError(
            f"{name} holds the index {high}, which is out of range for {count} nodes; "
            "pass size= if the graph has more"
        )
    return high + 1


class Topology:
    """Owns its tensors, which never change. Each direction is sorted when it is first used."""

    def __init__(
        self,
        edge_index: Tensor,  # int32 [2, positions], contiguous
        sources: int,
        targets: int,
        edge_id: Tensor | None = None,
        source_id: Tensor | None = None,
        absent: Tensor | None = None,  # the positions that hold no edge
    ) -> None:
        self.edge_index, self.sources, self.targets = edge_index, sources, targets
        self.edge_id, self.source_id, self.absent = edge_id, source_id, absent
        self.positions, self.device = edge_index.shape[1], edge_index.device
        self.memo = Memo(self.device)

    @staticmethod
    def copy_of(
        edge_index: Tensor,
        size: tuple[int, int] | None,
        edge_id: Tensor | None,
        source_id: Tensor | None,
    ) -> "Topology":
        """Validates and copies a caller's edges. A vector holds the targets of sources 0, 1, ..."""
        edges = edge_index.shape[-1]
        check_count(edges, "edges")
        sources, targets = size or (None, None)
        own = empty(edge_index, (2, edges), torch.int32)
        if edge_index.dim() == 1:
            torch.arange(edges, out=own[0])
            nodes = copy_indices(edge_index, own[1], targets, "index")
        else:
            nodes = max(
                copy_indices(edge_index[0], own[0], sources, "edge_index[0]"),
                copy_indices(edge_index[1], own[1], targets, "edge_index[1]"),
            )
        edge_id, source_id = (
            None if ids is None else ids.clone(memory_format=torch.contiguous_format)
            for ids in (edge_id, source_id)
        )
        return Topology(own, *(size or (nodes, nodes)), edge_id, source_id)

    def csr(self, transposed: bool) -> Csr:
        return self.memo.get(("csr", transposed), lambda: self._sort(transposed), waits=True)

    def adopt_order(self, ptr: Tensor) -> None:
        """Takes the edges as they are: sorted by target, with this ptr."""
        position = torch.arange(self.positions, dtype=torch.int32, device=self.device)
        self.memo.values["csr", False] = Csr(
            ptr, self.edge_index[0], position, self.targets, self.sources, self.positions, False
        )

    def _sort(self, transposed: bool) -> Csr:
        row, node = self.edge_index[int(not transposed)], self.edge_index[int(transposed)]
        rows, nodes = (self.sources, self.targets) if transposed else (self.targets, self.sources)
        if self.absent is None:
            return Csr(*sort_edges(row, node, rows), rows, nodes, self.positions, transposed)
        # Absent edges go to one more row, which is then cut off.
        ptr, index, position = sort_edges(row.index_fill(0, self.absent, rows), node, rows + 1)
        slots = self.positions - len(self.absent)
        return Csr(ptr[:-1], index[:slots], position[:slots], rows, nodes, slots, transposed)

    def segments(self, transposed: bool, hub_edges: int) -> Segments:
        key = ("segments", transposed, hub_edges)
        return self.memo.get(key, lambda: balanced(self.csr(transposed), hub_edges), waits=True)

    def slot_ids(self, transposed: bool, per_source: bool) -> Ids:
        """The id that the mask uses for each slot."""
        key = ("ids", transposed, per_source)
        return self.memo.get(key, lambda: self._gather_ids(self.csr(transposed), per_source))

    def _gather_ids(self, csr: Csr, per_source: bool) -> Ids:
        if per_source:
            table, ids = self.source_id, csr.slot_rows() if csr.transposed else csr.index
        else:
            table, ids = self.edge_id, csr.position
        if table is not None:
            ids = take(table, ids)
        return Ids(ids.int(), (ids >> 32).int() if ids.dtype == torch.int64 else None)

    def degree(self) -> Tensor:
        """The number of edges into each target."""
        return self.csr(False).ptr.diff()

    def flipped(self) -> "Topology":
        """The same edges, from target to source."""
        if self.source_id is not None and self.sources != self.targets:
            raise ValueError("a bipartite graph with source_id cannot be used target to source")
        return self.memo.get(
            "flipped",
            lambda: Topology(
                self.edge_index.flip(0), self.targets, self.sources, self.edge_id, self.source_id
            ),
        )

    def looped(self) -> "Topology":
        """With one new self-loop for each node, in place of the existing ones.

        The new loops are appended and the old ones marked absent, so every edge keeps its position
        and the shape of per-edge tensors does not depend on the data.
        """
        return self.memo.get("looped", self._add_loops, waits=True)

    def _add_loops(self) -> "Topology":
        nodes = min(self.sources, self.targets)
        check_count(self.positions + nodes, "edges, self-loops included")
        node = torch.arange(nodes, dtype=torch.int32, device=self.device)
        edge_id = self.edge_id
        if edge_id is None:
            edge_id = torch.arange(self.positions, dtype=torch.int32, device=self.device)
        loop_id = -1 - (node if self.source_id is None else self.source_id[:nodes])
        absent = (self.edge_index[0] == self.edge_index[1]).nonzero().flatten()
        return Topology(
            torch.cat([self.edge_index, node.expand(2, nodes)], dim=1),
            self.sources,
            self.targets,
            torch.cat([edge_id, loop_id]),
            self.source_id,
            absent if len(absent) else None,
        )


class Diagonal(Topology):
    """One edge from each row to itself, for one call. It needs no sort and never waits."""

    def __init__(
        self, rows: int, device: torch.device, edge_id: Tensor | None, source_id: Tensor | None
    ) -> None:
        self._count = torch.arange(rows + 1, dtype=torch.int32, device=device)
        super().__init__(self._count[:-1].expand(2, rows), rows, rows, edge_id, source_id)
        self.memo = NoMemo(device)

    def _sort(self, transposed: bool) -> Csr:
        rows, index = self.positions, self._count[:-1]
        return Csr(self._count, index, index, rows, rows, rows, transposed)

    def segments(self, transposed: bool, hub_edges: int) -> Segments:
        return whole_rows(self.csr(transposed))
