"""What one thread hands through a layer's `forward`, which has no argument for it."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..lazy.ends import Identity
from ..mask import Mask, Seed
from ..seeds import draw_seed


class Sent(NamedTuple):
    """One hop or `edge_updater`, as `explain` records it."""

    layer: torch.nn.Module
    way: str  # "kernel", "tiles" or "built"
    reason: str | None  # why it is no kernel
    edges: int
    nodes: tuple[int, ...]  # at either end
    row_bytes: int  # of the messages that were not built


class KnownEdges(NamedTuple):
    """An edge_index that we made for a layer."""

    edge_index: Tensor
    identity: Identity
    mask: Mask | None = None  # if it has been drawn already


class Replay:
    """One seed for each layer, so that running a block again, in any order, drops the same."""

    def __init__(self, seed: Seed = None) -> None:
        self.seed = seed
        self._seeds: dict[int, int | Tensor] = {}
        self.hops: Counter[int] = Counter()  # tells apart the masks of one layer's forward

    def next_seed(self, layer: torch.nn.Module, device: torch.device) -> int | Tensor:
        if id(layer) not in self._seeds:
            self._seeds[id(layer)] = draw_seed(device) if self.seed is None else self.seed
        self.hops[id(layer)] += 1
        return self._seeds[id(layer)] ^ (self.hops[id(layer)] - 1)

    def of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def replayed(*args: Any, **kwargs: Any) -> Any:
            self.hops.clear()
            with setting("replay", self):
                return function(*args, **kwargs)

        return replayed


class _Context(threading.local):
    def __init__(self) -> None:
        self.known: tuple[KnownEdges, ...] = ()
        self.replay: Replay | None = None
        self.log: list[Sent] | None = None
        self.on_shard: Any = None  # see sharded.py
        self.visit: Any = None  # see memos.py


context = _Context()


@contextlib.contextmanager
def setting(name: str, value: Any) -> Iterator[None]:
    outer = getattr(context, name)
    setattr(context, name, value)
    try:
        yield
    finally:
        setattr(context, name, outer)
