"""Plans a small raw graph on the CPU without creating a tensor.

At a thousand edges a sort takes less time than allocating its arrays through torch. So the edges
are copied as bytes, and one native call validates, sorts and weighs a direction into a bytearray.
"""

import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import abi
from ..library import CpuLibrary
from .csr import Direction
from .edges import DirectionKey, Edges
from .streams import outside_inference
from .topology import copy_topology

MOST_EDGES = 1 << 13
MOST_NODES = 1 << 15
_CPU = torch.device("cpu")


class _Extent(NamedTuple):
    """What the host needs to know of a Csr."""

    rows: int
    nodes: int
    slots: int
    has_gaps: bool


class _Packed(NamedTuple):
    """A Direction for the CPU kernels alone."""

    csr: _Extent
    transposed: bool
    sources: int
    targets: int
    device: torch.device
    packed: dict[Any, bytes]
    memory: bytearray  # what `packed` points into


class SmallEdges:
    """Stands in for Edges without weights or ids, and builds those where more is asked of it."""

    weight = edge_id = source_id = None
    prepared = ()

    def __init__(
        self, content: bytearray, like: Tensor, size: tuple[int, int], library: CpuLibrary
    ) -> None:
        self.content, self.dtype, self.size, self._library = content, like.dtype, size, library
        self.shape = like.shape
        self.directions: dict[DirectionKey, Direction | _Packed] = {}
        self._general: Edges | None = None

    def general(self) -> Edges:
        if self._general is None:
            edge_index = torch.frombuffer(self.content, dtype=self.dtype).view(self.shape)
            topology, _ = outside_inference(copy_topology, edge_index, self.size, None, None, None)
            self._general = Edges(topology, None)
        return self._general

    @property
    def edge_index(self) -> Tensor:
        return self.general().edge_index

    def direction(self, key: DirectionKey) -> Direction | _Packed:
        (flipped, _, looped, _, gcn), transposed, per_source, dtype, mean = key
        sources, targets = self.size[::-1] if flipped else self.size
        if per_source or dtype != torch.float32 or (gcn and sources != targets):
            return self.general().direction(key)
        rows, nodes = (sources, targets) if transposed else (targets, sources)
        loops = min(sources, targets) if looped else 0
        slots = self.shape[1] + loops
        memory = bytearray(abi.CSR.size + 4 * (rows + 1 + 6 * slots + targets))
        problem = abi.PLAN.pack(
            ctypes.addressof(ctypes.c_char.from_buffer(self.content)),
            *(self.dtype.itemsize, *self.shape, sources, targets),
            *(flipped, transposed, loops, gcn, mean),
            ctypes.addressof(ctypes.c_char.from_buffer(memory)),
        )
        if self._library.functions["plan"](problem, self._library.one_thread):
            return self.general().direction(key)  # which names the index that is out of range
        packed = {self._library: bytes(memory[: abi.CSR.size])}
        extent = _Extent(rows, nodes, slots, loops > 0)
        direction = _Packed(extent, transposed, sources, targets, _CPU, packed, memory)
        return self.directions.setdefault(key, direction)
