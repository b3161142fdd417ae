"""The public, immutable graph."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .cache import own_copy, publish
from .csr import Csr, expand_rows
from .inputs import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    Size,
    check_ids,
    check_ptr,
    check_shape,
    check_tensor,
    read_adjacency,
    read_size,
)
from .plan import Plan
from .topology import Topology

FORMAT_VERSION = 1
HUB_EDGES = 256
"""On a GPU, a row with more edges than this is cut into pieces."""


def _check_constants(weight: Tensor | None, edge_index: Tensor) -> None:
    if weight is not None:
        check_tensor(weight, "edge_weight", FLOAT_DTYPES, edge_index.device)
        check_shape(weight, "edge_weight", (edge_index.shape[1],))
        if weight.requires_grad:
            raise ValueError(
                "a Graph's edge_weight is constant, but this one requires grad; "
                "pass it to the call instead, or detach it"
            )


def _copy_plan(
    graph: Any, size: Size, weight: Tensor | None, edge_id: Tensor | None, source_id: Tensor | None
) -> Plan:
    edge_index, values, pair = read_adjacency(graph, size)
    _check_constants(weight, edge_index)
    if values is not None:
        values = values if values.is_floating_point() else values.float()
        _check_constants(values, edge_index)
        weight = values if weight is None else weight * values
    check_ids(edge_id, "edge_id", edge_index.shape[1], edge_index.device)
    if source_id is not None:
        check_tensor(source_id, "source_id", INDEX_DTYPES)
    topology = Topology.copy_of(edge_index, pair, edge_id, source_id)
    check_ids(source_id, "source_id", topology.sources, edge_index.device)
    return Plan(topology, own_copy(weight))


class Graph:
    """Edges that are copied, validated and sorted once, for any number of calls and layers.

    Args:
        edge_index: `[2, E]`, int32 or int64, sources in row 0, in any order, duplicates kept.
            Also a PyG `EdgeIndex`, or a sparse matrix whose rows are targets and whose values are
            weights.
        size: The node count, or `(sources, targets)`. Default: the largest index plus one.
        edge_weight: `[E]` constants.
        edge_id: `[E]`, each edge's identity for the mask. Default: its position.
        source_id: `[sources]`, each source's identity for the mask. Default: its row.

    Example:
        >>> Graph(torch.tensor([[0, 1, 2], [1, 2, 0]])).with_self_loops()
        Graph(sources=3, targets=3, edges=6, device=cpu)
    """

    def __init__(
        self,
        edge_index: Any,
        size: Size = None,
        *,
        edge_weight: Tensor | None = None,
        edge_id: Tensor | None = None,
        source_id: Tensor | None = None,
    ) -> None:
        with torch.inference_mode(False):
            self._adopt(_copy_plan(edge_index, size, edge_weight, edge_id, source_id))
        self._prepare(transposed=False)

    def _adopt(self, plan: Plan) -> "Graph":
        self._plan, self._edges = plan, publish(plan)
        return self

    @classmethod
    def from_csr(
        cls,
        ptr: Tensor,
        index: Tensor,
        size: Size = None,
        *,
        edge_weight: Tensor | None = None,
        edge_id: Tensor | None = None,
        source_id: Tensor | None = None,
    ) -> "Graph":
        """Without a sort: target i's sources are `index[ptr[i]:ptr[i + 1]]`. Default: square."""
        check_tensor(ptr, "ptr", INDEX_DTYPES)
        check_tensor(index, "index", INDEX_DTYPES, ptr.device)
        check_shape(index, "index", (index.numel(),))
        size = read_size(size) or (max(ptr.numel() - 1, 0),) * 2
        check_shape(ptr, "ptr", (size[1] + 1,))
        check_ptr(ptr, "ptr", len(index))
        with torch.inference_mode(False):
            edge_index = torch.stack([index, expand_rows(ptr, len(index))])
            plan = _copy_plan(edge_index, size, edge_weight, edge_id, source_id)
            plan.topology.adopt_order(ptr.to(torch.int32, copy=True).contiguous())
            return cls.__new__(cls)._adopt(plan)._prepare(transposed=False)

    def _prepare(self, transposed: bool) -> "Graph":
        topology = self._plan.topology
        topology.slot_ids(transposed, per_source=False)
        self._plan.slot_weight(transposed, torch.float32, mean=False)
        if self.device.type == "cuda":
            topology.segments(transposed, HUB_EDGES)
        return self

    def prepare(self) -> "Graph":
        """Builds the transpose now instead of in the first backward pass. Returns the graph."""
        return self._prepare(transposed=False)._prepare(transposed=True)

    def with_self_loops(self) -> "Graph":
        """With exactly one self-loop on each node, as PyG's `add_remaining_self_loops` gives.

        The loops come last. Node i's has the id `-1 - source_id[i]`, and an existing loop's weight
        or else 1. The other edges keep their ids.
        """
        if self.size[0] != self.size[1]:
            raise ValueError(f"self-loops need a square graph, got size={self.size}")
        plan = self._plan.in_form("loops:keep:1")
        looped = plan.topology
        present = torch.ones(looped.positions, dtype=torch.bool, device=self.device)
        if looped.absent is not None:
            present[looped.absent] = False
        assert looped.edge_id is not None
        return Graph(
            looped.edge_index[:, present],
            self.size,
            edge_weight=None if plan.weight is None else plan.weight[present],
            edge_id=looped.edge_id[present],
            source_id=looped.source_id,
        )

    def _map(self, move: Callable[[Tensor], Tensor]) -> "Graph":
        """A graph of the moved tensors, which keeps the sorts that this one has done."""
        with torch.inference_mode(False):
            edge_index = move(self._plan.topology.edge_index)
            weight, edge_id, source_id = (t if t is None else move(t) for t in self._edges[1:4])
            topology = Topology(edge_index, *self.size, edge_id, source_id)
            for key, csr in list(self._plan.topology.memo.values.items()):
                if isinstance(csr, Csr):
                    topology.memo.values[key] = replace(
                        csr, ptr=move(csr.ptr), index=move(csr.index), position=move(csr.position)
                    )
            return Graph.__new__(Graph)._adopt(Plan(topology, weight))

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Graph":
        """The graph on another device, without sorting it again."""
        device = torch.empty(0, device=device).device  # gives "cuda" its index
        if device == self.device:
            return self
        # The CPU kernels cannot wait for a copy, and would follow indices that have not arrived.
        non_blocking = non_blocking and device.type != "cpu"
        moved = self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))
        return moved if non_blocking else moved._prepare(transposed=False)

    def pin_memory(self) -> "Graph":
        """The graph in page-locked memory, for `to(device, non_blocking=True)`."""
        return self._map(Tensor.pin_memory)

    @property
    def size(self) -> tuple[int, int]:
        """The number of sources and of targets."""
        return self._edges.sources, self._edges.targets

    @property
    def num_edges(self) -> int:
        return self._edges.edge_index.shape[1]

    @property
    def device(self) -> torch.device:
        return self._edges.edge_index.device

    @property
    def edge_index(self) -> Tensor:
        """An int64 copy of the edges, in the caller's order."""
        return self._edges.edge_index.long()

    @property
    def edge_weight(self) -> Tensor | None:
        """A copy of the constant weights, in the caller's order."""
        return own_copy(self._edges.weight)

    def __repr__(self) -> str:
        return (
            f"Graph(sources={self.size[0]}, targets={self.size[1]}, edges={self.num_edges}, "
            f"device={self.device})"
        )

    def __getstate__(self) -> dict[str, Any]:
        # Copies, because multiprocessing moves what it pickles to new addresses in shared memory.
        names = ("edge_index", "edge_weight", "edge_id", "source_id")
        tensors = dict(zip(names, map(own_copy, self._edges[:4]), strict=True))
        return {"format": FORMAT_VERSION, "size": self.size, **tensors}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = dict(state)
        if (version := arguments.pop("format")) != FORMAT_VERSION:
            raise ValueError(
                f"this Graph was saved in format {version}, but this release reads format "
                f"{FORMAT_VERSION}; upgrade dropmessage-kernels"
            )
        Graph.__init__(self, **arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Graph":
        return self


torch.serialization.add_safe_globals([Graph])
