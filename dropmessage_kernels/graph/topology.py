"""Validated edges with their ids, and the sorts of them."""

import torch
from torch import Tensor

from ..library import empty
from .csr import Csr, Ids
from .planner import End, compress_edges, counting_for, sort_edges, survey, take
from .streams import Fence, NoFence, is_capturing

LIMIT = 2**31 - 1
"""The most nodes on either side of a graph, and the most edges. Indices are int32."""


def check_count(count: int, what: str) -> None:
    # A symbolic count is checked when the kernel runs. Comparing it here would constrain it.
    if type(count) is int and count > LIMIT:
        raise ValueError(f"a graph can have at most {LIMIT:,} {what}, got {count:,}")


def check_range(end: End, count: int | None, name: str) -> None:
    if end.low < 0:
        raise IndexError(f"{name} holds the negative index {end.low}; valid indices start at 0")
    if count is None and end.high >= LIMIT:
        raise IndexError(
            f"{name} holds the index {end.high}, but a graph has at most {LIMIT:,} nodes"
        )
    if count is not None and end.high >= count:
        raise IndexError(
            f"{name} holds the index {end.high}, but valid indices are below {count}; "
            "pass size= if the graph has more"
        )


def own_copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().clone(memory_format=torch.contiguous_format)


class Topology:
    """Owns its tensors, which never change. Each sort is done when it is first needed."""

    def __init__(
        self,
        edge_index: Tensor,  # int32 [2, E]
        size: tuple[int, int],
        ends: list[End],
        edge_id: Tensor | None,
        source_id: Tensor | None,
        fence: Fence,
    ) -> None:
        self.edge_index, self.size, self.ends = edge_index, size, ends
        self.edge_id, self.source_id, self.fence = edge_id, source_id, fence
        self.sorts: dict[tuple[int, bool], Csr] = {}

    def csr(self, end: int, looped: bool) -> Csr:
        """Sorted by row `end` of edge_index. `looped` gives each node exactly one self-loop."""
        if (end, looped) not in self.sorts and is_capturing(self.fence.device):
            raise RuntimeError(
                "every replay of this CUDA graph would sort the graph again; "
                "call Graph.prepare(), or run one warm-up step, before the capture"
            )
        return self.fence.keep(self.sorts, (end, looped), self._sort, end, looped)

    def _sort(self, end: int, looped: bool) -> Csr:
        first, second = self.edge_index.unbind()
        row, node = (second, first) if end else (first, second)
        rows, loops = self.size[end], min(self.size) if looped else 0
        check_count(row.shape[0] + loops, "edges, self-loops included")
        if self.ends[end].ordered and not looped:
            ptr, position = compress_edges(row, rows)
            index, ids, count = node, position, None
        else:
            count = counting_for(row, rows)
            ptr, index, position, ids = sort_edges(row, node, rows, loops, count)
        if (table := self.id_table(looped)) is not None:
            ids = take(table, position)
        nodes, longest = self.size[1 - end], self.ends[end].longest + looped
        return Csr(ptr, index, position, Ids.of(ids), nodes, longest, looped, self.fence, count)

    def id_table(self, looped: bool) -> Tensor | None:
        """Each position's id, unless all have the default one."""
        if not looped or (self.edge_id is None and self.source_id is None):
            return self.edge_id
        return looped_ids(self.edge_index, min(self.size), self.edge_id, self.source_id)


def looped_ids(
    edge_index: Tensor, loops: int, edge_id: Tensor | None, source_id: Tensor | None
) -> Tensor:
    """The ids of the edges, and then those of the new self-loops."""
    edges, device = edge_index.shape[1], edge_index.device
    if edge_id is None:
        edge_id = torch.arange(edges, dtype=torch.int32, device=device)
    if source_id is None:
        source_id = torch.arange(loops, dtype=torch.int32, device=device)
    return torch.cat([edge_id, ~source_id[:loops]])


def copy_topology(
    edge_index: Tensor,
    size: tuple[int, int] | None,
    edge_id: Tensor | None,
    source_id: Tensor | None,
    weight: Tensor | None,
) -> tuple[Topology, bool]:
    """Validates and copies a caller's edges. One row holds the targets of sources 0, 1, ...

    Also says whether a weight may be negative, since that comes with the same read.
    """
    rows, edges = edge_index.shape
    check_count(edges, "edges")
    sources, targets = size or (None, None)
    own = empty(edge_index, (2, edges), torch.int32)
    if rows == 1:
        torch.arange(edges, out=own[0])
        (end,), signed = survey(edge_index, own[1:], targets)
        ends = [End(0, edges - 1, True, 1), end]
        check_range(ends[0], sources, "the messages")
        check_range(end, targets, "index")
    else:
        ends, signed = survey(edge_index, own, size and max(size), weight)
        check_range(ends[0], sources, "edge_index[0]")
        check_range(ends[1], targets, "edge_index[1]")
    nodes = max(ends[0].high, ends[1].high) + 1
    ids = own_copy(edge_id), own_copy(source_id)
    return Topology(own, size or (nodes, nodes), ends, *ids, Fence(own.device)), signed


class Diagonal(Topology):
    """One edge from each row to itself, for one call. It needs no sort and no read."""

    def __init__(
        self, rows: int, device: torch.device, edge_id: Tensor | None, source_id: Tensor | None
    ) -> None:
        count = torch.arange(rows + 1, dtype=torch.int32, device=device)
        ends, row = [End(0, rows - 1, True, 1)] * 2, count[:-1]
        unread = row.new_empty((0, rows))
        super().__init__(unread, (rows, rows), ends, edge_id, source_id, NoFence(device))
        ids = Ids.of(row if edge_id is None else edge_id.contiguous())
        self.sorts[0, False] = self.sorts[1, False] = Csr(
            count, row, row, ids, rows, 1, False, self.fence
        )


class OfRows(Topology):
    """Source e stands for edge e of another topology, for one call. It borrows that one's sort."""

    def __init__(self, whole: Topology, end: int, source_id: Tensor | None) -> None:
        csr, targets = whole.csr(end, False), whole.edge_index[end : end + 1]
        whole.fence.wait()
        edges, edge_id, fence = csr.slots, whole.edge_id, NoFence(targets.device)
        ends = [End(0, edges - 1, True, 1), whole.ends[end]]
        super().__init__(targets, (edges, csr.rows), ends, edge_id, source_id, fence)
        count = torch.arange(edges + 1, dtype=torch.int32, device=targets.device)
        ids = Ids.of(count[:-1] if edge_id is None else edge_id)
        self.sorts[0, False] = Csr(count, targets[0], count[:-1], ids, csr.rows, 1, False, fence)
        self.sorts[1, False] = Csr(
            csr.ptr, csr.position, csr.position, csr.edge_ids, edges, csr.longest, False, fence
        )
        self.sorts[1, False].work_lists = csr.work_lists
