"""A prepared form of a graph as a flat list of tensors.

The compiler's CUDA graphs copy their inputs to fixed addresses and replay the launches, so an op
that they capture must read nothing but its arguments.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .csr import Csr, Direction, Ids
from .edges import DirectionKey, Edges
from .form import Form
from .planner import weigh_slots
from .streams import NoFence
from .work import HUB_EDGES, WorkList


class _Arrays(NamedTuple):
    """Of one direction. What it lacks is an empty tensor."""

    ptr: Tensor
    index: Tensor  # type: ignore[assignment]
    position: Tensor
    id_low: Tensor
    id_high: Tensor
    weight: Tensor
    segments: Tensor
    hubs: Tensor


_COUNT = len(_Arrays._fields)


def list_arrays(edges: Edges, form: Form) -> list[Tensor]:
    """Builds both directions for float32 sums. Returns their arrays, then the weights of a mean's
    gradient, the sources' ids, and a tensor that is empty unless there are gaps."""
    listed: list[Tensor | None] = []
    for transposed in (False, True):
        direction = edges.direction((form, transposed, False, torch.float32, False))
        csr = direction.csr
        work = csr.work_list(HUB_EDGES)[:2] if csr.ptr.is_cuda else (None, None)
        listed += [csr.ptr, csr.index, csr.position, *direction.ids, direction.weight, *work]
    mean = None if form.loops else edges.direction((form, True, False, torch.float32, True)).weight
    listed += [mean, edges.source_id, csr.ptr if csr.has_gaps else None]
    nothing = csr.ptr.new_empty(0)
    return [nothing if tensor is None else tensor for tensor in listed]


def _present(tensor: Tensor) -> Tensor | None:
    return tensor if tensor.shape[0] else None


class PreparedEdges:
    """Stands in for Edges, given the result of `list_arrays`."""

    def __init__(self, arrays: list[Tensor]) -> None:
        self.arrays = arrays
        self.directions: dict[DirectionKey, Direction] = {}

    @property
    def source_id(self) -> Tensor | None:
        return _present(self.arrays[-2])

    def sizes(self) -> tuple[int, int, int]:
        """The numbers of sources, targets and positions."""
        forward, backward = self.arrays[:_COUNT], self.arrays[_COUNT:]
        return backward[0].shape[0] - 1, forward[0].shape[0] - 1, forward[1].shape[0]

    def direction(self, key: DirectionKey) -> Direction:
        _, transposed, per_source, dtype, mean = key
        forward, backward = (
            _Arrays(*self.arrays[:_COUNT]),
            _Arrays(*self.arrays[_COUNT : 2 * _COUNT]),
        )
        own, other = (backward, forward) if transposed else (forward, backward)
        mean_weight, source_id, gaps = map(_present, self.arrays[2 * _COUNT :])
        ids, nodes, slots = (
            Ids(own.id_low, _present(own.id_high)),
            len(other.ptr) - 1,
            len(own.index),
        )
        csr = Csr(*own[:3], ids, nodes, slots, gaps is not None, NoFence(own.ptr.device))
        if own.segments.dim() == 2:
            pieces = len(own.segments) - csr.rows
            csr.work_lists[HUB_EDGES] = WorkList(own.segments, own.hubs, pieces and pieces + 1)
        if per_source:
            ids = csr.source_ids(transposed, source_id)

        weight = mean_weight if mean and transposed else None
        if weight is None and mean:
            share = forward.ptr.diff().to(dtype).reciprocal_()
            weight = weigh_slots(*own[:3], None, *((None, share) if transposed else (share, None)))
            weight = weight if _present(own.weight) is None else weight.mul_(own.weight)
        weight = _present(own.weight) if weight is None else weight
        return self.directions.setdefault(key, Direction(csr, transposed, ids, weight))
