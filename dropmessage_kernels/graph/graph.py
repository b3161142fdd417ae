"""The public, immutable graph."""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from .cache import copy_edges, remember_address
from .edges import Edges, RawEdges
from .form import PLAIN, PREPARED, Form, Loops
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
from .order import settle_order
from .plan import Plan
from .planner import expand_rows
from .prepared import list_arrays
from .streams import outside_inference
from .topology import looped_ids, own_copy
from .transfer import Parcel, move_edges, wrap_edges
from .work import HUB_EDGES

FORMAT_VERSION = 1


def _check_constants(weight: Tensor | None, edge_index: Tensor) -> None:
    if weight is not None:
        check_tensor(weight, "edge_weight", FLOAT_DTYPES, edge_index.device)
        check_shape(weight, "edge_weight", (edge_index.shape[1],))
        if weight.requires_grad:
            raise ValueError(
                "a Graph's edge_weight is constant, but this one requires grad; "
                "pass it to the call instead, or detach it"
            )


def _read_edges(
    graph: Any, size: Size, weight: Tensor | None, edge_id: Tensor | None, source_id: Tensor | None
) -> Edges:
    edge_index, values, pair = read_adjacency(graph, size)
    _check_constants(weight, edge_index)
    if values is not None:
        values = values if values.is_floating_point() else values.float()
        _check_constants(values, edge_index)
        weight = values if weight is None else weight * values
    check_ids(edge_id, "edge_id", edge_index.shape[1], edge_index.device)
    if source_id is not None:
        check_tensor(source_id, "source_id", INDEX_DTYPES)
    edges = copy_edges(RawEdges(edge_index, weight, edge_id, source_id), pair)
    check_ids(source_id, "source_id", edges.topology.size[0], edge_index.device)
    return edges


def _prepare(edges: Edges, forms: tuple[Form, ...]) -> None:
    edges.prepared = [outside_inference(list_arrays, edges, form) for form in forms]
    edges.fence.signal(edges.prepared)


class Graph:
    """Edges that are copied and validated once, and sorted once for each form that layers use.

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
        self._adopt(
            outside_inference(_read_edges, edge_index, size, edge_weight, edge_id, source_id)
        )

    def _adopt(self, edges: Edges) -> "Graph":
        plan = Plan(edges, PLAIN, *edges.topology.size, edges.edge_index.shape[1])
        setattr(self, "_on_gpu" if edges.edge_index.is_cuda else "_plan", plan)
        remember_address(edges)
        return self

    _plan: Plan
    _on_gpu: Plan

    def __getattr__(self, name: str) -> Plan:
        """`_plan` is the one way to a graph's arrays. On a GPU, it readies the current stream."""
        if name != "_plan":
            raise AttributeError(f"'Graph' object has no attribute {name!r}")
        if not torch.compiler.is_compiling():
            self._on_gpu.edges.fence.wait()
        return self._on_gpu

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
        edge_index = torch.stack([index, expand_rows(ptr, len(index))])
        return cls(edge_index, size, edge_weight=edge_weight, edge_id=edge_id, source_id=source_id)

    def prepare(self, *, self_loops: bool = True, order_rows: bool = False) -> "Graph":
        """Does now the planning that forward and backward would do. Returns the graph.

        Args:
            self_loops: Also plan the forms of GCN and GAT, which take two more sorts. GCN's is
                left out if the graph is not square or has a negative weight.
            order_rows: On the CPU, also look for an order of the rows that speeds up wide sums.
                Otherwise that happens after repeated use. It changes no result.
        """
        edges, forms = self._plan.edges, PREPARED if self_loops else PREPARED[:2]
        edges.measure()
        if self.size[0] != self.size[1] or (edges.weight is not None and edges.signed):
            forms = forms[:3]
        if len(edges.prepared) < len(forms):
            _prepare(edges, forms)
        if order_rows and self.device.type == "cpu":
            for csr in list(edges.topology.sorts.values()):
                settle_order(csr)
        return self

    def with_self_loops(self) -> "Graph":
        """With exactly one self-loop on each node, as PyG's `add_remaining_self_loops` gives.

        The loops come last. Node i's has the id `-1 - source_id[i]`, and an existing loop's weight
        or else 1. The other edges keep their ids.
        """
        if self.size[0] != self.size[1]:
            raise ValueError(f"self-loops need a square graph, got size={self.size}")
        edges, node = self._plan.edges, torch.arange(self.size[0], device=self.device)
        present = torch.cat([edges.edge_index[0] != edges.edge_index[1], node >= 0])
        weight = edges.weight
        if weight is not None:
            dtype = torch.promote_types(weight.dtype, torch.float32)
            weight = edges.weight_by_position(Form(loops=Loops.KEEP), dtype)[present]
        return Graph(
            torch.cat([edges.edge_index, node.expand(2, -1)], dim=1)[:, present],
            self.size,
            edge_weight=weight,
            edge_id=looped_ids(edges.edge_index, len(node), edges.edge_id, edges.source_id)[
                present
            ],
            source_id=edges.source_id,
        )

    def _map(self, move: Callable[[Tensor], Tensor]) -> "Graph":
        """A graph of the moved tensors, which keeps the planning that this one has done."""
        edges = outside_inference(move_edges, self._plan.edges, move)
        if edges.edge_index.is_cuda:  # the CPU has no use for work lists, so they are new here
            for csr in edges.topology.sorts.values():
                csr.work_list(HUB_EDGES)
            _prepare(edges, PREPARED[: len(edges.prepared)])
        return Graph.__new__(Graph)._adopt(edges)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Graph":
        """The graph on another device, without sorting it again."""
        device = torch.empty(0, device=device).device  # gives "cuda" its index
        if device == self.device:
            return self
        # The CPU kernels cannot wait for a copy, and would follow indices that have not arrived.
        non_blocking = non_blocking and device.type != "cpu"
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Graph":
        """The graph in page-locked memory, for `to(device, non_blocking=True)`."""
        return self._map(Tensor.pin_memory)

    @property
    def size(self) -> tuple[int, int]:
        """The number of sources and of targets."""
        return self._plan.sources, self._plan.targets

    @property
    def num_edges(self) -> int:
        """With repeats and self-loops."""
        return self._plan.positions

    @property
    def device(self) -> torch.device:
        """Where its arrays are."""
        return self._plan.edges.edge_index.device

    @property
    def edge_index(self) -> Tensor:
        """An int64 copy of the edges, `[2, E]`, in the caller's order."""
        return self._plan.edges.edge_index.long()

    @property
    def edge_weight(self) -> Tensor | None:
        """A copy of the constant weights, in the caller's order."""
        return own_copy(self._plan.edges.weight)

    def __repr__(self) -> str:
        return (
            f"Graph(sources={self.size[0]}, targets={self.size[1]}, edges={self.num_edges}, "
            f"device={self.device})"
        )

    def __getstate__(self) -> dict[str, Any]:
        edges = self._plan.edges
        return {  # copies, so that no pickler can move our tensors to shared memory
            "format": FORMAT_VERSION,
            "size": self.size,
            "edge_index": own_copy(edges.edge_index),
            "edge_weight": own_copy(edges.weight),
            "edge_id": own_copy(edges.edge_id),
            "source_id": own_copy(edges.source_id),
        }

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


def _receive(parcel: Parcel) -> Graph:
    return Graph.__new__(Graph)._adopt(parcel.open())


# Between processes, as from a loader's worker, a graph takes its planning along.
ForkingPickler.register(Graph, lambda graph: (_receive, (wrap_edges(graph._plan.edges),)))
torch.serialization.add_safe_globals([Graph])
