"""Visits a kept graph's rows community by community, so that the CPU finds their sources cached.

No bit of a result depends on the order. It costs a second copy of a direction's arrays, and the
time that it saves in some thirty sums, so it waits until a graph has been used that often.
"""

import torch
from torch import Tensor

from .. import abi
from ..library import cpu_library
from .csr import Csr, Direction, Ids
from .planner import expand_rows, take
from .streams import outside_inference

# It serves sums with rows and an x of at least so many bytes.
WIDE_BYTES = 256
FAR_BYTES = 16 << 20

PATIENCE_BYTES = 32 * 512
"""Of one row, over all such sums: 32 of them at width 128."""
MOST_EDGES = 1 << 26
"""Beyond this, the copy takes over a gigabyte, and is made only on request."""
CACHED_ROWS = 8192
LEAST_SAVING = 0.25
"""An order is kept if a cache of that many rows would miss this share of the edges less. A smaller
saving is lost again to the scattered writes."""


def find_order(csr: Csr) -> tuple[Tensor, float]:
    """The rows in their new order, and the share of the edges that it saves a cache miss."""
    library, order = cpu_library(), csr.ptr.new_empty(csr.rows)
    misses, at = order.new_empty(2, dtype=torch.int64), library.address
    problem = (at(csr.ptr), at(csr.index), csr.rows, csr.nodes, CACHED_ROWS, at(order), at(misses))
    library.run("order", abi.ORDER.pack(*problem))
    before, after = misses.tolist()
    return order, (before - after) / max(csr.slots, 1)


def _old_slots(csr: Csr, order: Tensor, ptr: Tensor) -> Tensor:
    """Where each slot was before. Those past the last row stay."""
    slots, filled = torch.arange(csr.slots, dtype=ptr.dtype, device=ptr.device), int(ptr[-1])
    slots[:filled] += take(take(csr.ptr, order) - ptr[:-1], expand_rows(ptr, filled))
    return slots


def _moved(ids: Ids, slots: Tensor) -> Ids:
    return Ids(take(ids.low, slots), None if ids.high is None else take(ids.high, slots))


def _reorder(csr: Csr) -> tuple[Tensor, Csr] | None:
    order, saving = find_order(csr)
    if saving < LEAST_SAVING:
        return None
    ptr = torch.cat([csr.ptr[:1], take(csr.degree(), order).cumsum(0, dtype=torch.int32)])
    slots = _old_slots(csr, order, ptr)
    index, position = take(csr.index, slots), take(csr.position, slots)
    ids = Ids(position, None) if csr.edge_ids.low is csr.position else _moved(csr.edge_ids, slots)
    return order, Csr(ptr, index, position, ids, csr.nodes, csr.longest, csr.has_gaps, csr.fence)


def settle_order(csr: Csr) -> None:
    """Looks for an order, once."""
    if not csr.row_order.is_settled:
        csr.row_order.found = outside_inference(_reorder, csr)
        csr.row_order.is_settled = True


def _follow(direction: Direction, order: Tensor, csr: Csr) -> Direction:
    slots = _old_slots(direction.csr, order, csr.ptr)
    ids = csr.edge_ids if direction.ids is direction.csr.edge_ids else _moved(direction.ids, slots)
    weight = None if direction.weight is None else take(direction.weight, slots)
    ordered = Direction(csr, direction.transposed, ids, weight)
    ordered.order = order
    return ordered


def for_wide_sum(direction: Direction, row_bytes: int) -> Direction:
    """Counts a use of the direction. Returns its ordered copy, once there is one."""
    csr = direction.csr
    if not isinstance(csr, Csr):  # a small graph's, which has no arrays here
        return direction
    if direction.ordered is not None:
        return direction.ordered
    state = csr.row_order
    state.gathered += row_bytes
    if state.gathered > PATIENCE_BYTES and csr.slots <= MOST_EDGES:
        settle_order(csr)
    if state.found is None:
        return direction
    direction.ordered = ordered = outside_inference(_follow, direction, *state.found)
    return ordered
