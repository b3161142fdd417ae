"""Validates, sorts and weighs edges: natively on the CPU, in torch on other devices.

`survey` and `same_indices` each read from the device once. Nothing else here does.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import abi
from ..library import CpuLibrary, cpu_library_for, empty


class End(NamedTuple):
    """What is known about one row of an edge_index."""

    low: int
    high: int
    ordered: bool
    longest: int  # no node has more edges at this end


def take(values: Tensor, index: Tensor) -> Tensor:
    """values[index] for vectors."""
    return torch.index_select(values, 0, index, out=empty(values, index.shape))


def counting(like: Tensor, rows: int) -> Tensor:
    """int32 from -1 to `rows`, which a sort and its work list both need."""
    return torch.arange(-1, rows + 1, dtype=torch.int32, device=like.device)


def counting_for(row: Tensor, rows: int) -> Tensor | None:
    """The native planner needs none."""
    return None if cpu_library_for(row) else counting(row, rows)


def expand_rows(ptr: Tensor, slots: int, has_gaps: bool = False) -> Tensor:
    """The row of each slot. With `has_gaps`, slots may lie past the last row, and get that row."""
    if not has_gaps:
        return torch.repeat_interleave(ptr.diff(), output_size=slots)
    slot = torch.arange(slots, dtype=ptr.dtype, device=ptr.device)
    return torch.searchsorted(ptr[1:-1], slot, right=True, out_int32=ptr.dtype == torch.int32)


def _narrow(library: CpuLibrary, values: Tensor, into: Tensor, compare: bool) -> list[list[int]]:
    values, at = values.contiguous(), library.address
    result = values.new_empty((values.shape[0], 3), dtype=torch.int64)
    problem = (at(values), values.itemsize, *values.shape, at(into), compare, at(result))
    library.run("narrow", abi.NARROW.pack(*problem))
    return result.tolist()


def survey(
    values: Tensor, into: Tensor, nodes: int | None, weight: Tensor | None = None
) -> tuple[list[End], bool]:
    """Copies indices `[ends, E]` into int32 ones, and describes each end.

    Also says whether a weight may be negative. `nodes` bounds the valid indices, if it is known.
    """
    ends, edges = values.shape
    if edges == 0:
        return [End(0, -1, True, 0)] * ends, False
    if library := cpu_library_for(values):
        found = _narrow(library, values, into, compare=False)
        return [End(low, high, not falls, edges) for low, high, falls in found], True

    into.copy_(values)
    facts = [*values.aminmax(dim=1), (into[:, 1:] < into[:, :-1]).any(dim=1)]
    if nodes:
        valid = values.clamp(0, nodes - 1).long()
        degree = into.new_zeros(ends, nodes).scatter_add_(
            1, valid, into.new_ones(1).expand_as(into)
        )
        facts.append(degree.amax(dim=1))
    if weight is not None:
        facts.append((weight.min() < 0).expand(ends))
    low, high, falls, *rest = torch.stack(facts).tolist()
    longest = rest[0] if nodes else [edges] * ends
    described = [End(low[i], high[i], not falls[i], longest[i]) for i in range(ends)]
    return described, weight is not None and bool(rest[-1][0])


def same_indices(values: Tensor, narrowed: Tensor) -> bool:
    """Whether `values` `[ends, E]` equals a contiguous int32 tensor."""
    if values.shape != narrowed.shape:
        return False
    if library := cpu_library_for(values):
        found = _narrow(library, values, narrowed, compare=True)
        return not (found[0][2] or found[-1][2])
    return not (values != narrowed).any()


def compress_edges(row: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The ptr and position of int32 edges that are in the order of their rows already."""
    edges = row.shape[0]
    if library := cpu_library_for(row):
        ptr, position, at = empty(row, (rows + 1,)), empty(row, (edges,)), library.address
        problem = (at(row), 0, rows, edges, 0, True, at(ptr), 0, at(position), 0)
        library.run("sort", abi.SORT.pack(*problem))
        return ptr, position
    count = torch.arange(max(rows + 1, edges), dtype=row.dtype, device=row.device)
    return torch.searchsorted(row, count[: rows + 1], out_int32=True), count[:edges]


def sort_edges(
    row: Tensor, node: Tensor, rows: int, loops: int, count: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sorts validated int32 edges by row, stably. Returns ptr, index, position and default ids.

    With `loops`, that many nodes get a new self-loop, and the old ones go past the last row. So no
    shape depends on the data, and every edge keeps its position.
    """
    edges = row.shape[0]
    if library := cpu_library_for(row):
        shape, at = (edges + loops,), library.address
        ptr, index, position = empty(row, (rows + 1,)), empty(row, shape), empty(row, shape)
        ids = empty(row, shape) if loops else position
        problem = (at(row), at(node), rows, edges, loops, False)
        library.run("sort", abi.SORT.pack(*problem, at(ptr), at(index), at(position), at(ids)))
        return ptr, index, position, ids

    count = (counting(row, rows) if count is None else count)[1:]
    if loops:
        row = torch.cat([row.masked_fill(row == node, rows), count[:loops]])
        node = torch.cat([node, count[:loops]])
    row, order = row.sort(stable=True)
    ptr, index, position = torch.searchsorted(row, count, out_int32=True), node[order], order.int()
    return ptr, index, position, position.where(position < edges, ~index) if loops else position


def weigh_slots(
    ptr: Tensor,
    index: Tensor,
    position: Tensor,
    weight: Tensor | None,
    of_row: Tensor | None,
    of_node: Tensor | None,
) -> Tensor:
    """weight[position] * of_row[row] * of_node[index], of those that are given, in one dtype."""
    like = next(factor for factor in (weight, of_row, of_node) if factor is not None)
    if library := cpu_library_for(like):
        out, at = empty(like, index.shape), library.address
        factors = [0 if factor is None else at(factor) for factor in (weight, of_row, of_node)]
        graph = (at(ptr), at(index), at(position), ptr.shape[0] - 1, index.shape[0])
        library.run("weigh", abi.WEIGH.pack(*graph, *factors, like.itemsize, at(out)))
        return out

    parts = [] if of_row is None else [take(of_row, expand_rows(ptr, len(index), True))]
    parts += [take(f, at) for f, at in ((of_node, index), (weight, position)) if f is not None]
    for part in parts[1:]:
        parts[0] *= part
    return parts[0]
