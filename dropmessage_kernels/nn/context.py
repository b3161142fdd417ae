"""What one thread hands through PyG's code, which has no argument for it."""

import threading
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph.plan import Plan
from ..mask import Mask
from ..seeds import draw_seed


class Sending(NamedTuple):
    """One `propagate` or `edge_updater`, as `explain` records it."""

    layer: torch.nn.Module
    reason: str | None  # why it built an edges x columns matrix
    avoided: int  # bytes


class KnownEdges(NamedTuple):
    """An edge_index that we made for a layer, and what a plain tensor cannot say about it."""

    edge_index: Tensor
    plan: Plan | None  # in the direction of edge_index's rows
    edge_id: Tensor | None
    source_id: Tensor | None
    mask: Mask | None = None  # if it has been drawn already
    weight: Tensor | None = None  # a factor that `message` does not apply itself


class Rows(NamedTuple):
    """What the mask needs to know about the rows of one message matrix."""

    mask: Mask
    source: Tensor | None  # needed for per-node rates and per-source modes
    source_id: Tensor | None = None  # [sources]
    edge_id: Tensor | None = None
    weight: Tensor | None = None


class Replay:
    """One seed for each layer, so that running a block again, in any order, drops the same."""

    def __init__(self) -> None:
        self._seeds: dict[int, int | Tensor] = {}
        self.hops: Counter[int] = Counter()  # tells apart the masks of one layer's forward

    def next_seed(self, layer: torch.nn.Module, device: torch.device) -> int | Tensor:
        if id(layer) not in self._seeds:
            self._seeds[id(layer)] = draw_seed(device)
        return self._seeds[id(layer)] ^ self.hops[id(layer)]


class _Context(threading.local):
    def __init__(self) -> None:
        self.known: KnownEdges | None = None
        self.rows: Rows | None = None  # the mask that the next `message` on PyG's road gets
        self.replayed: Replay | None = None
        self.log: list[Sending] | None = None
        self.propagated = False


context = _Context()
