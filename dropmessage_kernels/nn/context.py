"""What one thread hands through a layer's `forward`, in and out, which has no argument for it."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..lazy.calling import warn
from ..lazy.ends import Identity
from ..lazy.sums import Sum
from ..mask import Mask, Seed
from ..seeds import draw_seed


class Log:
    """What `explain` is told."""

    def __init__(self) -> None:
        self.sums: list[Sum] = []
        self.multiplying: set[torch.nn.Module] = set()  # stock's sparse product builds nothing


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
        self.log: Log | None = None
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


def report(sums: list[Sum]) -> None:
    """Tells `explain` how the messages were sent, or else warns, once, of each built matrix."""
    compiling, told = torch.compiler.is_compiling(), []
    if not compiling and context.log is not None:
        context.log.sums += sums
        return
    for found in sums:
        owner: Any = found.owner
        if found.is_stored and not compiling and found.number not in owner._kept_sums:
            owner._kept_sums = (*owner._kept_sums, found.number)
        if found.way != "built" or (owner._is_layer and owner.explain):
            continue
        if found.reason not in told and (compiling or found.reason not in owner._warned):
            warn(f"{type(owner).__name__} builds its message matrix, because {found.reason}")
        if not compiling and found.reason not in owner._warned:
            owner._warned = (*owner._warned, found.reason)
        told.append(found.reason)
