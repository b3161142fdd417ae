"""The one cache: finds the Edges of a graph that comes as plain tensors.

What is known of a tensor is kept under its storage, and is freed with that. The registered ops stay
pure, because a look-up only saves work: our own tensors are known by their addresses, any others
are compared with private copies, and a miss sorts again.
"""

import ctypes
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..library import cpu_library_for
from ..torch_internals import count_writes, is_eager
from .edges import Edges, RawEdges
from .form import PLAIN
from .plan import Plan
from .planner import same_indices
from .small import MOST_EDGES, MOST_NODES, SmallEdges
from .streams import is_capturing, outside_inference
from .topology import Diagonal, OfRows, Topology, copy_topology, own_copy

KEPT_PER_STORAGE = 4
"""Room for one edge_index with and without weights, or for the slices that a model trims it to."""


class _Known:
    """Of one storage."""

    checked: Hashable = None  # see `check_once`
    is_private = False  # we made it, and no one can change it
    expanded: tuple[Hashable, Tensor, Tensor] | None = None  # see `expand_once`

    def __init__(self) -> None:
        self.copies: list[tuple[int, Edges]] = []  # with the rows that they took; latest use first
        self.owners: dict[Hashable, Callable[[], Edges | None]] = {}  # weak, by their addresses


_cache: "weakref.WeakKeyDictionary[Any, _Known]" = weakref.WeakKeyDictionary()
_last_small: list[SmallEdges | None] = [None]
"""Of any storage, since comparing is as quick as a look-up. It is no attribute of a class: while
CPython frees such a value, its cache of attributes can still hand that to another thread."""


def _known(tensor: Tensor) -> _Known:
    storage = tensor.untyped_storage()
    return _cache.get(storage) or _cache.setdefault(storage, _Known())


def _address(edges: Edges | RawEdges, size: tuple[int, int]) -> Hashable:
    tensors = (edges.edge_index, edges.weight, edges.edge_id, edges.source_id)
    return *[t if t is None else (t.data_ptr(), t.shape) for t in tensors], size


def remember_address(edges: Edges) -> None:
    """Lets a registered op find `edges` from its tensors, without a comparison."""
    if not isinstance(edges.topology, (Diagonal, OfRows)):
        owners, address = _known(edges.edge_index).owners, _address(edges, edges.topology.size)
        owners[address] = weakref.ref(edges, lambda _: owners.pop(address, None))


def expand_once(
    major: Tensor, minor: Tensor, layout: tuple[bool, bool], expand: Callable[[], Tensor]
) -> Tensor:
    """A sparse matrix's edge_index: the same tensor each time, so that its sort is found again.

    `layout` says whether `major` is compressed, and whether it stands for the targets.
    """
    known = _known(minor)
    if known.expanded is not None and known.expanded[0] == layout:
        _, own_major, edge_index = known.expanded
        if torch.equal(own_major, major) and torch.equal(edge_index[int(not layout[1])], minor):
            return edge_index
    edge_index = outside_inference(expand)
    known.expanded = layout, outside_inference(major.clone), edge_index
    _known(edge_index).is_private = True
    return edge_index


def check_once(index: Tensor, count: int, check: Callable[[Tensor, int], None]) -> None:
    """Runs `check`, unless that has passed since autograd last saw a write to the tensor."""
    known = _known(index)
    state = (index.data_ptr(), index.shape, index.stride(), count_writes(index), count)
    if known.checked != state or index.is_inference():
        check(index, count)
        known.checked = state


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.dtype == b.dtype and torch.equal(a, b)


def _same_topology(raw: RawEdges, size: Any, topology: Topology, is_private: bool) -> bool:
    given, own = raw.edge_index, topology.edge_index
    topology.fence.wait()
    return (
        size == topology.size
        and (is_private or same_indices(given, own if given.shape[0] == 2 else own[1:]))
        and (raw.edge_id is topology.edge_id or _same(raw.edge_id, topology.edge_id))
        and (raw.source_id is topology.source_id or _same(raw.source_id, topology.source_id))
    )


def copy_edges(raw: RawEdges, size: Any, topology: Topology | None = None) -> Edges:
    """Validates and copies a caller's tensors, or only the weights if the rest is `topology`."""
    edge_index, weight, edge_id, source_id = raw
    signed = True
    if topology is None:
        topology, signed = copy_topology(edge_index, size, edge_id, source_id, weight)
    edges = Edges(topology, own_copy(weight), signed)
    edges.fence.signal(edges)
    return edges


def _by_content(raw: RawEdges, size: tuple[int, int]) -> Edges:
    edge_index, rows = raw.edge_index, raw.edge_index.shape[0]
    if rows == 0:
        return Edges(Diagonal(size[0], edge_index.device, raw.edge_id, raw.source_id), None)
    if edge_index.is_cuda and is_capturing(edge_index.device):
        raise RuntimeError(
            "a raw graph is compared with its last use, which CUDA graph capture does not allow; "
            "pass dm.Graph(edge_index).prepare()"
        )
    known, topology, found, differing = _known(edge_index), None, None, []
    for taken, edges in known.copies:
        if taken == rows and topology is None and edges.topology not in differing:
            if _same_topology(raw, size, edges.topology, known.is_private):
                topology = edges.topology
            differing.append(edges.topology)
        if edges.topology is topology and _same(raw.weight, edges.weight):
            found = edges
            break
    found = found or outside_inference(copy_edges, raw, size, topology)
    others = [copy for copy in known.copies if copy[1] is not found]
    known.copies = [(rows, found), *others[: KEPT_PER_STORAGE - 1]]
    return found


def find_edges(raw: RawEdges, size: tuple[int, int]) -> Edges:
    """For a registered op, whose tensors may be a caller's or our own."""
    owner = _known(raw.edge_index).owners.get(_address(raw, size))
    return (owner and owner()) or _by_content(raw, size)


def plan_for(raw: RawEdges, sources: int, targets: int, backend: str | None = None) -> Plan:
    """Swaps a caller's tensors for their private copies, unless they are being traced.

    Forward and backward then share one comparison, and see one graph whatever happens in between.
    `backend` is the only one that will be given the plan, if that is known.
    """
    edge_index, weight, edge_id, source_id = raw
    (rows, count), size = edge_index.shape, (sources, targets)
    if not is_eager(*raw):
        return Plan(raw, PLAIN, sources, targets, count)
    bare = rows > 0 and weight is None and edge_id is None and source_id is None
    small = bare and 0 < count <= MOST_EDGES and sources <= MOST_NODES and targets <= MOST_NODES
    if not (small and backend in ("auto", "cpu") and (library := cpu_library_for(edge_index))):
        return Plan(_by_content(raw, size), PLAIN, sources, targets, count)
    edge_index, last = edge_index.contiguous(), _last_small[0]
    content = bytearray(ctypes.string_at(edge_index.data_ptr(), edge_index.nbytes))
    if last is None or (last.content, last.size, last.shape) != (content, size, (rows, count)):
        last = _last_small[0] = SmallEdges(content, edge_index, size, library)
    return Plan(last, PLAIN, sources, targets, count)


def rows_plan(raw: RawEdges, targets: int, backend: str, whole: Plan | None = None) -> Plan:
    """For a matrix with a row for each edge, whose targets `raw` holds in its one row. With the
    plan of those edges, it needs no sort and no read."""
    count = raw.edge_index.shape[1]
    if whole is None or not is_eager(*raw) or type(whole.edges) is not Edges:
        return plan_for(raw, count, targets, backend)
    topology = OfRows(whole.edges.topology, int(not whole.form.flipped), raw.source_id)
    return Plan(Edges(topology, None), PLAIN, count, targets, count)


def diagonal_plan(
    rows: Tensor, edge_id: Tensor | None = None, source_id: Tensor | None = None
) -> Plan:
    """One edge from each of the rows to itself."""
    count = rows.shape[0]
    unread = rows.new_empty((0, count), dtype=torch.int32)
    return plan_for(RawEdges(unread, None, edge_id, source_id), count, count)
