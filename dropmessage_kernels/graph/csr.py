"""Validating and sorting indices: natively on the CPU, in torch on other devices."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..library import CpuLibrary, cpu_library_for, empty

LIMIT = 2**31 - 1
"""The most nodes on either side of a graph, and the most edges. Indices are int32."""


@dataclass(frozen=True, eq=False)
class Csr:
    """Edges sorted by row. A slot is an edge's place here, a position its place for the caller.

    Rows are targets and `index` holds sources, or the reverse when `transposed`.
    """

    ptr: Tensor  # int32 [rows + 1]
    index: Tensor  # int32 [slots]
    position: Tensor  # int32 [slots], rising within a row
    rows: int
    nodes: int  # every index is below this
    slots: int
    transposed: bool

    def slot_rows(self) -> Tensor:
        return expand_rows(self.ptr, self.slots)


def expand_rows(ptr: Tensor, slots: int) -> Tensor:
    """The row of each slot."""
    return torch.repeat_interleave(ptr.diff(), output_size=slots)


def take(values: Tensor, index: Tensor) -> Tensor:
    """values[index] for vectors."""
    return torch.index_select(values, 0, index, out=empty(values, index.shape))


def _narrow(library: CpuLibrary, values: Tensor, into: Tensor, compare: bool) -> list[int]:
    result = torch.empty(3, dtype=torch.int64, device="cpu")
    values = values.contiguous()
    library.run("dm_cpu_narrow", (values, values.itemsize, values.numel(), into, compare, result))
    return result.tolist()


def narrow(values: Tensor, into: Tensor) -> tuple[int, int]:
    """Copies a vector of indices into an int32 one, and returns their minimum and maximum."""
    if values.numel() == 0:
        return 0, -1
    if library := cpu_library_for(values):
        low, high, _ = _narrow(library, values, into, compare=False)
    else:
        into.copy_(values)
        low, high = torch.stack(values.aminmax()).tolist()
    return low, high


def same_indices(values: Tensor, narrowed: Tensor) -> bool:
    """Whether `values` equals a contiguous int32 tensor."""
    if values.shape != narrowed.shape:
        return False
    if library := cpu_library_for(values):
        return not _narrow(library, values, narrowed, compare=True)[2]
    return not (values != narrowed).any()


def sort_edges(row: Tensor, node: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts validated int32 edges by row, stably. Returns ptr, index and position."""
    if library := cpu_library_for(row):
        ptr, index, position = (empty(row, (size,)) for size in (rows + 1, len(row), len(row)))
        library.run("dm_cpu_sort", (row, node, rows, len(row), ptr, index, position))
        return ptr, index, position
    row, order = row.sort(stable=True)
    starts = torch.arange(rows + 1, dtype=row.dtype, device=row.device)
    return torch.searchsorted(row, starts, out_int32=True), node[order], order.int()
