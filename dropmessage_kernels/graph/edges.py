"""A topology with its constant weights, and the directions that kernels read from them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .csr import Csr, Direction
from .form import Form, check_degree, inverse_root, with_loop_weights
from .planner import take, weigh_slots
from .topology import Topology

DirectionKey = tuple[Form, bool, bool, torch.dtype, bool]
"""The form; transposed; whether ids are the sources'; the weights' dtype; divided by the degree."""


class RawEdges(NamedTuple):
    """A caller's tensors while they are traced. The kernel finds their Edges when it runs."""

    # [2, E]; or [1, E], the targets of sources 0, 1, ...; or [0, E], each row to itself
    edge_index: Tensor
    weight: Tensor | None
    edge_id: Tensor | None
    source_id: Tensor | None


class Edges:
    """Has the attributes of RawEdges, as private copies, and keeps all that it derives."""

    def __init__(self, topology: Topology, weight: Tensor | None, signed: bool = True) -> None:
        self.topology, self.fence = topology, topology.fence
        self.edge_index, self.weight = topology.edge_index, weight
        self.edge_id, self.source_id = topology.edge_id, topology.source_id
        self.signed = signed  # a weight may be negative
        self.directions: dict[DirectionKey, Direction] = {}
        self.prepared: list[list[Tensor]] = []  # see prepared.py
        self._derived: dict[Any, Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "directions": {}}  # they hold addresses, and are cheap to rebuild

    def measure(self) -> None:
        """On the CPU, where reading is free, works out what a GPU would have to wait for."""
        if self.weight is not None and self.weight.is_cpu:
            self.signed = bool((self.weight < 0).any())
        for csr in list(self.topology.sorts.values()):
            csr.measure_longest()

    def direction(self, key: DirectionKey) -> Direction:
        return self.fence.keep(self.directions, key, self._direct, *key)

    def _csr(self, form: Form, transposed: bool) -> Csr:
        return self.topology.csr(int(form.flipped == transposed), bool(form.loops))

    def _direct(
        self, form: Form, transposed: bool, per_source: bool, dtype: torch.dtype, mean: bool
    ) -> Direction:
        sources, targets = self.topology.size
        if form.flipped and self.source_id is not None and sources != targets:
            raise ValueError("a bipartite graph with source_id cannot be used target to source")
        if form.gcn and sources != targets:
            raise ValueError(f"normalising needs a square graph, got size={(sources, targets)}")
        csr, weight = self._csr(form, transposed), None
        ids = csr.source_ids(transposed, self.source_id) if per_source else csr.edge_ids
        if self.weight is None or not form.weighted:  # so that forms which agree share weights
            form = Form(form.flipped, False, min(form.loops, 1), 1.0, form.gcn)
        if form.weighted or form.gcn or mean:
            key = (form, transposed, dtype, mean)
            weight = self.fence.keep(self._derived, key, self._weigh, csr, *key)
        return Direction(csr, transposed, ids, weight)

    def _weigh(
        self, csr: Csr, form: Form, transposed: bool, dtype: torch.dtype, mean: bool
    ) -> Tensor:
        weight = self.weight_by_position(form, dtype)
        of_source = of_target = None
        if form.gcn:
            of_source = of_target = self.fence.keep(
                self._derived, (form, dtype), self._inverse_root_degree, form, weight, dtype
            )
        if mean:
            degree = self._csr(form, False).degree()
            converts = dtype == torch.get_default_dtype()  # as it divides, which saves a launch
            share = (degree if converts else degree.to(dtype)).reciprocal()
            of_target = share if of_target is None else share.mul_(of_target)
        of_row, of_node = (of_source, of_target) if transposed else (of_target, of_source)
        return weigh_slots(csr.ptr, csr.index, csr.position, weight, of_row, of_node)

    def weight_by_position(self, form: Form, dtype: torch.dtype) -> Tensor | None:
        """The weights with those of the form's self-loops, before any normalisation."""
        if self.weight is None or not form.weighted:
            return None
        weight, loops = self.weight.to(dtype), min(self.topology.size)
        if not form.loops:
            return weight
        return with_loop_weights(self.edge_index, weight, loops, form.loops, form.fill)

    def _inverse_root_degree(self, form: Form, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
        csr = self._csr(form, False)
        if weight is None or csr.slots == 0:
            degree = csr.degree().to(dtype)
            return degree.rsqrt_() if form.loops else degree.rsqrt_().nan_to_num_(posinf=0)
        weight = take(weight, csr.position).double()
        degree = torch.segment_reduce(weight, "sum", offsets=csr.ptr, unsafe=True)
        if self.signed:
            check_degree(degree)
        return inverse_root(degree).to(dtype)
