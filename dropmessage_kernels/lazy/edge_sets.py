"""What a session has learned about a model's edges: their counts, their indices and their ends."""

import contextlib
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from .ends import Ends, as_rows_of_one
from .origins import NOWHERE, Origin, is_among, is_same, merged
from .sizes import holds


class End(NamedTuple):
    key: Hashable
    index: Tensor  # type: ignore[assignment]
    nodes: int
    wraps: bool = False  # a negative index counts from the end

    def in_range(self) -> Tensor:
        index = self.index.long()
        return index.where(index >= 0, index + self.nodes) if self.wraps else index


class Count:
    """A number of rows that may be the edges'. That decides what is deferred, and no result."""

    def __init__(self, size: int) -> None:
        self.size, self.is_certain = size, False
        self.origin = NOWHERE  # of all values with so many rows


class EdgeSets:
    def __init__(self) -> None:
        self._counts: list[Count] = []
        self._nodes: list[int] = []
        self._known: list[Ends] = []
        self.gathers: dict[Hashable, End] = {}  # the latest by each index
        self.aliases: dict[Hashable, tuple[Hashable, Tensor]] = {}  # which keep their key in use

    def count(self, size: int) -> Count | None:
        for count in self._counts:
            if is_same(count.size, size):
                return count
        return None

    def expect(self, size: int, is_certain: bool = False, origin: Origin = NOWHERE) -> None:
        if (count := self.count(size)) is None:
            count = Count(size)
            self._counts.append(count)
        count.origin = merged([count.origin, origin])
        count.is_certain = count.is_certain or is_certain

    def expect_pairs(self, size: int) -> None:
        """Of a `[2, size]` index, unless those are self-loops, or two results of `nonzero`."""
        if not is_among(size, [1, *self._nodes]):
            self.expect(size, True)

    def expect_gathered(self, end: End, origin: Origin) -> None:
        """Rows that two indices spread out are the edges'."""
        size = end.index.shape[0]
        known = self.count(size)
        is_second = known is not None and any(key != end.key for key in known.origin.indices)
        self.expect(size, is_second and holds(size > end.nodes), origin)

    def note_nodes(self, size: int) -> None:
        if not is_among(size, self._nodes):
            self._nodes.append(size)

    def is_certain(self, size: int) -> bool:
        count = self.count(size)
        return count is not None and count.is_certain

    def is_any_certain(self) -> bool:
        return any(count.is_certain for count in self._counts)

    def is_likely(self, size: int) -> bool:
        count = self.count(size)
        return count is not None and (count.is_certain or not is_among(size, self._nodes))

    def add(self, ends: Ends) -> None:
        self._known.append(ends)

    def latest(self, count: int, wanted: list[End]) -> Ends | None:
        """Known edges that have these ends, in either direction."""
        for ends in self._known[::-1]:
            if is_same(ends.count, count) and all(_is_in(end, ends) for end in wanted):
                return ends
        return None

    def between(self, source: End, target: End, backend: str) -> Ends:
        """Checked and planned."""
        for ends in self._known[::-1]:
            fits = _is_at(source, ends, "source") and _is_at(target, ends, "target")
            if fits and is_same(ends.count, target.index.shape[0]) and ends.is_anonymous(backend):
                return ends
        found = None
        if (view := as_rows_of_one(source.index, target.index)) is not None:
            with contextlib.suppress(IndexError):  # an index may only be negative
                found = _planned(*view, source, target, backend)
        if found is None:
            edge_index = torch.stack([source.in_range(), target.in_range()])
            found = _planned(edge_index, False, source, target, backend)
        self.add(found)
        return found


def _planned(edge_index: Tensor, flipped: bool, source: End, target: End, backend: str) -> Ends:
    ends = Ends(edge_index, flipped, backend)
    ends.nodes = {"source": source.nodes, "target": target.nodes}
    ends.keys = {"target": target.key, "source": source.key}
    ends.plan()
    return ends


def _is_at(end: End, ends: Ends, side: str) -> bool:
    nodes = ends.nodes[side]
    return ends.keys[side] == end.key and nodes is not None and is_same(nodes, end.nodes)


def _is_in(end: End, ends: Ends) -> bool:
    return _is_at(end, ends, "source") or _is_at(end, ends, "target")
