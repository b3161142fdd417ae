"""Moves Edges to another device or process, with all that they have derived.

Pickle walks the objects, and hands us their tensors. The bytes never leave this release.
"""

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .edges import Edges
from .streams import Fence

_ALIGNMENT = 16


def _split(edges: Edges) -> tuple[bytes, list[Tensor]]:
    edges.fence.wait()
    edges.measure()
    tensors: list[Tensor] = []
    places: dict[int, int] = {}

    class Splitter(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | str | None:
            if isinstance(value, Tensor) and id(value) not in places:
                places[id(value)] = len(tensors)
                tensors.append(value)
            return "fence" if isinstance(value, Fence) else places.get(id(value))

    Splitter(skeleton := io.BytesIO()).dump(edges)
    return skeleton.getvalue(), tensors


def _join(skeleton: bytes, tensors: list[Tensor]) -> Edges:
    fence = Fence(tensors[0].device)
    fence.signal(tensors)

    class Joiner(pickle.Unpickler):
        def persistent_load(self, place: Any) -> Tensor | Fence:
            return fence if place == "fence" else tensors[place]

    return Joiner(io.BytesIO(skeleton)).load()


def move_edges(edges: Edges, move: Callable[[Tensor], Tensor]) -> Edges:
    skeleton, tensors = _split(edges)
    return _join(skeleton, [move(tensor) for tensor in tensors])


class Parcel(NamedTuple):
    """Edges in one buffer: multiprocessing shares each tensor through a handshake of its own."""

    skeleton: bytes
    buffer: Tensor
    layout: list[tuple[int, torch.dtype, torch.Size]]  # each tensor's first byte, dtype and shape

    def views(self) -> list[Tensor]:
        return [
            self.buffer[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            for start, dtype, shape in self.layout
        ]

    def open(self) -> Edges:
        return _join(self.skeleton, self.views())


def wrap_edges(edges: Edges) -> Parcel:
    skeleton, tensors = _split(edges)
    layout, end = [], 0
    for tensor in tensors:
        layout.append((end, tensor.dtype, tensor.shape))
        end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
    parcel = Parcel(skeleton, tensors[0].new_empty(end, dtype=torch.uint8), layout)
    for view, tensor in zip(parcel.views(), tensors, strict=True):
        view.copy_(tensor)
    return parcel
