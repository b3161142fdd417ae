"""A topology with its constant weights, and the forms of it that layers share.

A form is a string of steps, applied from left to right:

    flip             send messages from target to source
    unweighted       leave out the weights
    loops:RULE:FILL  one self-loop for each node. Its weight is FILL without an existing loop;
                     with one, that loop's weight ("keep"), their sum ("add") or FILL ("set")
    gcn              divide each weight by the root of both ends' weighted in-degree
"""

import torch
from torch import Tensor

from .csr import take
from .memo import Memo
from .topology import Topology


def with_loop_weights(
    edge_index: Tensor, weight: Tensor, nodes: int, rule: str, fill: float
) -> Tensor:
    """Appends the weights of Topology.looped()'s new edges. Differentiable, in static shapes."""
    loops = weight.new_full((nodes,), fill)
    if rule != "set" and nodes > 0:
        # Of several loops on one node the last one counts, as in PyG. Position -1 stands for none.
        source, target = edge_index[0].long(), edge_index[1]
        position = torch.arange(weight.shape[0], device=weight.device).where(source == target, -1)
        last = source.new_full((nodes,), -1).scatter_reduce(
            0, source.clamp(0, nodes - 1), position, "amax"
        )
        existing = torch.cat([weight, weight.new_zeros(1)])[last]
        loops = existing + fill if rule == "add" else existing.where(last >= 0, fill)
    return torch.cat([weight, loops])


def inverse_root(degree: Tensor) -> Tensor:
    """degree ** -0.5, and 0 with a zero gradient where the degree is 0."""
    return degree.where(degree != 0, 1).rsqrt() * (degree != 0)


class Plan:
    """Everything that a kernel reads about a graph. `weight` is in the caller's edge order."""

    def __init__(self, topology: Topology, weight: Tensor | None, gcn: bool = False) -> None:
        self.topology, self.weight, self._gcn = topology, weight, gcn
        self._memo = Memo(topology.device)

    def in_form(self, form: str) -> "Plan":
        if not form:
            return self
        step, _, rest = form.lstrip().partition(" ")
        return self._memo.get(step, lambda: self._apply(step), waits=True).in_form(rest)

    def _apply(self, step: str) -> "Plan":
        topology, weight = self.topology, self.weight
        match step.split(":"):
            case ["flip"]:
                return Plan(topology.flipped(), weight)
            case ["unweighted"]:
                return Plan(topology, None)
            case ["gcn"]:
                return Plan(topology, weight, gcn=True)
            case ["loops", rule, fill]:
                if weight is not None:
                    nodes = min(topology.sources, topology.targets)
                    weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
                    weight = with_loop_weights(
                        topology.edge_index, weight, nodes, rule, float(fill)
                    )
                return Plan(topology.looped(), weight)
        raise ValueError(f"unknown step {step!r} in a graph's form")

    def slot_weight(self, transposed: bool, dtype: torch.dtype, mean: bool) -> Tensor | None:
        """The weights in kernel order. With `mean`, they are divided by the target's degree."""
        if self.weight is None and not self._gcn and not mean:
            return None
        key = (transposed, dtype, mean)
        return self._memo.get(key, lambda: self._gather_weight(transposed, dtype, mean))

    def _gather_weight(self, transposed: bool, dtype: torch.dtype, mean: bool) -> Tensor:
        csr = self.topology.csr(transposed)
        if self.weight is None:
            weight = torch.ones(csr.slots, dtype=dtype, device=self.topology.device)
        else:
            weight = take(self.weight, csr.position).to(dtype)
        if self._gcn:
            factor = self._memo.get("inverse root", self._inverse_root_degree).to(dtype)
            weight *= take(factor, csr.index).mul_(take(factor, csr.slot_rows()))
        if mean:
            weight /= take(self.topology.degree(), csr.index if transposed else csr.slot_rows())
        return weight

    def _inverse_root_degree(self) -> Tensor:
        csr = self.topology.csr(False)
        if self.weight is None or csr.slots == 0:
            return inverse_root(self.topology.degree().double())
        weight = take(self.weight, csr.position).double()
        return inverse_root(torch.segment_reduce(weight, "sum", offsets=csr.ptr, unsafe=True))
