"""Where a value comes from. That decides which sums are sums of messages, lazy or not."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ..torch_internals import in_the_example
from .sizes import holds

NARROW = 8
"""Up to so many columns, a value of the edges is a score, a weight or a position."""
MOST_HEADS = 32
"""So is a sum along the columns, up to so many."""


class Origin(NamedTuple):
    """Times are those of the session's clock, and 0 is never."""

    indices: tuple[Hashable, ...] = ()  # by which its rows were gathered
    counts: tuple[int, ...] = ()  # of those rows
    gathered: int = 0  # the time of the latest such gather
    after: int = 0  # that of the latest sum that it depends on
    sent: int = 0  # that at which a layer handed it, as a message, to its own `aggregate`
    is_built: bool = False  # it comes from a matrix that had to be built
    seen_by: int = 0  # the start of the session that saw it made in a Function or a checkpoint
    is_zero: bool = False  # it was made as zeros, and has not been written to
    copy_of: tuple[Hashable, Hashable] | None = None  # of an index: its own key, and the first's


NOWHERE = Origin()


def is_same(count: int, other: int) -> bool:
    """A tracer may not know a count, as after `remove_self_loops`. Counts that differ in its
    example get no guard: they mean different things, also where they come to be equal."""
    if not torch.compiler.is_compiling():
        return guard_or_false(count == other)
    return in_the_example(count == other) is not False and guard_or_false(count == other)


def is_among(count: int, counts: Iterable[int]) -> bool:
    return any(is_same(count, other) for other in counts)


def merged(origins: list[Origin]) -> Origin:
    found = NOWHERE
    for origin in origins:
        if found is NOWHERE and origin.copy_of is None and not origin.is_zero:
            found = origin
        elif origin is not NOWHERE and origin is not found:
            found = Origin(
                (*found.indices, *[key for key in origin.indices if key not in found.indices]),
                (*found.counts, *[n for n in origin.counts if not is_among(n, found.counts)]),
                max(found.gathered, origin.gathered),
                max(found.after, origin.after),
                max(found.sent, origin.sent),
                found.is_built or origin.is_built,
                max(found.seen_by, origin.seen_by),
            )
    return found


def created_by(name: str) -> Origin:
    return Origin(is_zero=True) if name in ("zeros", "new_zeros", "zeros_like") else NOWHERE


def off_the_edges(origin: Origin) -> Origin:
    return Origin(after=origin.after) if origin.after else NOWHERE


def passed_on(origin: Origin, result: Tensor, inputs: list[Tensor], resizes: bool) -> Origin:
    """To the result of a function of those inputs, which may have reduced the edges away."""
    if not origin.counts:
        return origin
    for size in result.shape:
        if is_among(size, origin.counts):
            is_score = origin.is_built and holds(result.numel() <= NARROW * size)
            return origin._replace(is_built=False) if is_score else origin
    if resizes and result.dim():
        return origin._replace(counts=(*origin.counts, result.shape[0]))
    is_reshaped = is_among(result.numel(), [tensor.numel() for tensor in inputs])
    return origin if is_reshaped else off_the_edges(origin)
