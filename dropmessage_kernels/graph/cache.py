"""Finds the plan of a graph that reaches a registered op as plain tensors.

The ops stay pure, because both look-ups only save work: tensors that belong to a plan are known by
their addresses, any others are compared with the plans' private copies, and a miss sorts again.
"""

import threading
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .csr import same_indices
from .memo import is_capturing
from .plan import Plan
from .topology import Diagonal, Topology

PLANS_PER_STORAGE = 4
"""Room for both directions of one edge_index, each with and without weights."""

DIAGONAL = "diagonal"
"""The form of a graph with one edge from each row to itself. Its edge_index is not read."""


class Edges(NamedTuple):
    """Describes a graph. These are arguments of every registered op, in this order."""

    edge_index: Tensor  # [2, E], or the targets [E] of sources 0, 1, ...
    weight: Tensor | None  # constants [E]
    edge_id: Tensor | None
    source_id: Tensor | None
    sources: int
    targets: int
    form: str = ""  # see plan.py

    @staticmethod
    def diagonal(
        rows: Tensor, edge_id: Tensor | None = None, source_id: Tensor | None = None
    ) -> "Edges":
        """One edge from each of the rows to itself."""
        count = rows.shape[0]
        unread = rows.new_empty((count, 0), dtype=torch.int32).t()
        return Edges(unread, None, edge_id, source_id, count, count, DIAGONAL)

    def then(self, step: str) -> "Edges":
        """With one more step in its form."""
        sources, targets = self.sources, self.targets
        if step == "flip":
            sources, targets = targets, sources
        return Edges(*self[:4], sources, targets, self.form + " " + step)

    @property
    def positions(self) -> int:
        """The length of a per-edge tensor."""
        loops = torch.sym_min(self.sources, self.targets) if "loops" in self.form else 0
        return self.edge_index.shape[-1] + loops


EDGES_SCHEMA = (
    "Tensor edge_index, Tensor? constant, Tensor? edge_id, Tensor? source_id, "
    "SymInt sources, SymInt targets, str form"
)

_by_address: "weakref.WeakValueDictionary[Hashable, Plan]" = weakref.WeakValueDictionary()
_by_storage = WeakIdKeyDictionary()  # a caller's storage -> its plans, most recently used first
_lock = threading.Lock()
_ORDINARY = {Tensor, torch.nn.Parameter, type(None)}


def _address(edges: Edges) -> Hashable:
    tensors = [t if t is None else (t.data_ptr(), t.shape) for t in edges[:4]]
    return (*tensors, edges.edge_index.device, edges.sources, edges.targets)


def _edges_of(plan: Plan) -> Edges:
    t = plan.topology
    return Edges(t.edge_index, plan.weight, t.edge_id, t.source_id, t.sources, t.targets)


def publish(plan: Plan) -> Edges:
    """The op arguments that lead back to `plan` without a comparison, and keep it alive."""
    edges = _edges_of(plan)
    _by_address[_address(edges)] = plan
    handle = edges.edge_index.detach()
    handle._dropmessage_plan = plan  # type: ignore[attr-defined]
    return Edges(handle, *edges[1:])


def own_copy(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else weight.detach().clone(memory_format=torch.contiguous_format)


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.dtype == b.dtype and torch.equal(a, b)


def _same_topology(edges: Edges, topology: Topology) -> bool:
    given, own = edges.edge_index, topology.edge_index
    return (
        (edges.sources, edges.targets) == (topology.sources, topology.targets)
        and same_indices(given, own if given.dim() == 2 else own[1])
        and _same(edges.edge_id, topology.edge_id)
        and _same(edges.source_id, topology.source_id)
    )


def _compare(edges: Edges) -> Plan:
    if is_capturing(edges.edge_index.device):
        raise RuntimeError(
            "a raw graph is compared with its last use, which CUDA graph capture does not allow; "
            "pass dm.Graph(edge_index).prepare()"
        )
    storage, rank = edges.edge_index.untyped_storage(), edges.edge_index.dim()
    with _lock:
        known: dict[int, list[Plan]] = _by_storage.setdefault(storage, {})
    plans = known.get(rank, [])
    topologies = dict.fromkeys(plan.topology for plan in plans)
    topology = next((t for t in topologies if _same_topology(edges, t)), None)
    found = next(
        (p for p in plans if p.topology is topology and _same(edges.weight, p.weight)), None
    )
    if found is None:
        with torch.inference_mode(False):
            size = (edges.sources, edges.targets)
            topology = topology or Topology.copy_of(
                edges.edge_index, size, edges.edge_id, edges.source_id
            )
            found = Plan(topology, own_copy(edges.weight))
    known[rank] = [found, *(plan for plan in plans if plan is not found)][:PLANS_PER_STORAGE]
    return found


def _unflipped(edges: Edges) -> Edges:
    return edges.then("flip") if "flip" in edges.form else edges


def plan_of(edges: Edges) -> Plan:
    """The plan that `edges` describes, in its form."""
    plan: Plan | None = getattr(edges.edge_index, "_dropmessage_plan", None)
    if plan is None:
        if edges.form == DIAGONAL:
            device = edges.edge_index.device
            return Plan(Diagonal(edges.sources, device, edges.edge_id, edges.source_id), None)
        base = _unflipped(edges)
        plan = _by_address.get(_address(base)) or _compare(base)
    return plan.in_form(edges.form)


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors whose values may be read without a tracer missing it."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        return False
    return _ORDINARY.issuperset(map(type, tensors))


def pinned(edges: Edges) -> Edges:
    """Swaps a caller's tensors for their private copies, unless they are being traced.

    Forward and backward then share one comparison, and see one graph whatever happens in between.
    """
    if not is_eager(*edges[:4]) or edges.edge_index.is_meta:
        return edges
    if hasattr(edges.edge_index, "_dropmessage_plan"):
        return edges
    return Edges(*publish(_compare(_unflipped(edges)))[:4], *edges[4:])
