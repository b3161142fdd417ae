"""Finds the Edges of a graph that comes as plain tensors.

The registered ops stay pure, because both look-ups only save work: our own tensors are known by
their addresses, any others are compared with private copies, and a miss sorts again.
"""

import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from ..eager import is_eager
from ..library import cpu_library_for
from .edges import Edges, RawEdges
from .form import PLAIN
from .keeping import for_keeps, is_capturing
from .plan import Plan
from .planner import same_indices
from .small import MOST_EDGES, MOST_NODES, find_small
from .topology import Diagonal, Topology, copy_topology, own_copy

KEPT_PER_STORAGE = 4
"""Room for one edge_index with and without weights, or for the slices that a model trims it to."""

_by_address: "weakref.WeakValueDictionary[Hashable, Edges]" = weakref.WeakValueDictionary()
# A caller's storage -> the number of rows taken from it -> their Edges, most recently used first.
_by_storage: "weakref.WeakKeyDictionary[object, dict[int, list[Edges]]]" = (
    weakref.WeakKeyDictionary()
)


def _address(edges: Edges | RawEdges, size: tuple[int, int]) -> Hashable:
    tensors = (edges.edge_index, edges.weight, edges.edge_id, edges.source_id)
    return (
        *[t if t is None else (t.data_ptr(), t.shape) for t in tensors],
        tensors[0].device,
        size,
    )


def remember_address(edges: Edges) -> None:
    """Lets a registered op find `edges` from its tensors, without a comparison."""
    if not isinstance(edges.topology, Diagonal):
        _by_address[_address(edges, edges.topology.size)] = edges


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.dtype == b.dtype and torch.equal(a, b)


def _same_topology(raw: RawEdges, size: tuple[int, int], topology: Topology) -> bool:
    given, own = raw.edge_index, topology.edge_index
    return (
        size == topology.size
        and same_indices(given, own if given.shape[0] == 2 else own[1:])
        and _same(raw.edge_id, topology.edge_id)
        and _same(raw.source_id, topology.source_id)
    )


def copy_edges(raw: RawEdges, size: tuple[int, int] | None) -> Edges:
    """Validates and copies a caller's tensors."""
    topology, signed = copy_topology(raw.edge_index, size, raw.edge_id, raw.source_id, raw.weight)
    edges = Edges(topology, own_copy(raw.weight), signed)
    edges.fence.signal()
    return edges


def _reweigh(topology: Topology, weight: Tensor | None) -> Edges:
    edges = Edges(topology, own_copy(weight))
    edges.fence.signal()
    return edges


def _by_content(raw: RawEdges, size: tuple[int, int]) -> Edges:
    edge_index = raw.edge_index
    if edge_index.shape[0] == 0:
        return Edges(Diagonal(size[0], edge_index.device, raw.edge_id, raw.source_id), None)
    if edge_index.is_cuda and is_capturing(edge_index.device):
        raise RuntimeError(
            "a raw graph is compared with its last use, which CUDA graph capture does not allow; "
            "pass dm.Graph(edge_index).prepare()"
        )
    by_rows = _by_storage.setdefault(edge_index.untyped_storage(), {})
    known, topology, found = by_rows.get(edge_index.shape[0], []), None, None
    for candidate in dict.fromkeys([edges.topology for edges in known]):
        candidate.fence.wait()
        if _same_topology(raw, size, candidate):
            topology = candidate
            break
    for edges in known:
        if edges.topology is topology and _same(raw.weight, edges.weight):
            found = edges
            break
    if found is None and topology is not None:
        found = for_keeps(_reweigh, topology, raw.weight)
    elif found is None:
        found = for_keeps(copy_edges, raw, size)
    others = [edges for edges in known if edges is not found]
    by_rows[edge_index.shape[0]] = [found, *others[: KEPT_PER_STORAGE - 1]]
    return found


def find_edges(raw: RawEdges, size: tuple[int, int]) -> Edges:
    """For a registered op, whose tensors may be a caller's or our own."""
    return _by_address.get(_address(raw, size)) or _by_content(raw, size)


def plan_for(raw: RawEdges, sources: int, targets: int, backend: str | None = None) -> Plan:
    """Swaps a caller's tensors for their private copies, unless they are being traced.

    Forward and backward then share one comparison, and see one graph whatever happens in between.
    `backend` is the only one that will be given the plan, if that is known.
    """
    edge_index, weight, edge_id, source_id = raw
    rows, count = edge_index.shape
    if not is_eager(*raw):
        return Plan(raw, PLAIN, sources, targets, count)
    bare = rows == 2 and weight is None and edge_id is None and source_id is None
    small = bare and 0 < count <= MOST_EDGES and sources <= MOST_NODES and targets <= MOST_NODES
    if small and backend in ("auto", "cpu") and (library := cpu_library_for(edge_index)):
        edges = find_small(edge_index, (sources, targets), library)
        return Plan(edges, PLAIN, sources, targets, count)
    return Plan(_by_content(raw, (sources, targets)), PLAIN, sources, targets, count)


def diagonal_plan(
    rows: Tensor, edge_id: Tensor | None = None, source_id: Tensor | None = None
) -> Plan:
    """One edge from each of the rows to itself."""
    count = rows.shape[0]
    unread = rows.new_empty((0, count), dtype=torch.int32)
    return plan_for(RawEdges(unread, None, edge_id, source_id), count, count)
