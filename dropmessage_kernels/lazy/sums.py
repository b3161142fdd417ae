"""The calls that a session is inside, and their sums of messages, each of which has a name."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ..mask import Mask
from ..torch_internals import is_eager, is_transformed
from .ends import Ends
from .origins import is_same

KEPT = "it keeps or returns a value for each edge"


def why_not_followed() -> str | None:
    return "torch.func is active" if is_transformed() else None


def mask_of_sum(mask: Mask, number: int) -> Mask:
    """Several sums share a seed, and leave steps between them for hops and chunks of columns."""
    return mask.at_step((mask.step + (number << 16)) % 2**32) if number else mask


class Sum:
    """One sum of messages, or one pass of an `edge_updater`, and how it was computed."""

    def __init__(self, owner: torch.nn.Module | None, number: int = 0, line: str = "") -> None:
        self.owner, self.number, self.line = owner, number, line
        self.way = "kernel"  # or "generated", "tiles" or "built"
        self.reason: str | None = None  # why it is no kernel
        self.edges = self.row_bytes = 0  # of the messages that were not built
        self.avoided = 0  # the bytes of other such values
        self.nodes: tuple[int, ...] = ()  # at either end
        self.is_kept = False  # a matrix as wide as its messages was held before it
        self.is_stored = False  # its messages were lazy, and had to be computed again to be stored


class Summing:
    """What tells a sum from the others of a call."""

    def __init__(self, found: Sum, call: "Call", site: int, target: Hashable, after: int) -> None:
        self.sum, self.name, self.site, self.target, self.after = (
            found,
            call.name,
            site,
            target,
            after,
        )
        self.time, self.is_unnamed = 0, False  # the latter: it drops, by a rate that names no sum

    def repeats(self, earlier: "Summing") -> bool:
        """Whether a loop has come round to the same sum, for a further hop or other edges. A
        normaliser goes along the same edges as its sum, and neither needs the other's result."""
        is_later = self.after >= earlier.time or self.target != earlier.target
        return self.site == earlier.site and is_later


class Call:
    """One call of a module, or one stage of a layer's `propagate`.

    Without `mask_of`, which takes a sum's number, nothing in it is a sum of messages.
    """

    def __init__(
        self,
        owner: torch.nn.Module | None = None,
        mask_of: Callable[[int, torch.device], Mask] | None = None,
        ends: Ends | None = None,
    ) -> None:
        self.owner, self.mask_of, self.ends = owner, mask_of, ends
        self.name, self.backend = "", "auto"
        self.names_sums = False  # its rate does
        self.kept_sums: tuple[int, ...] = ()  # whose messages an earlier call went on to store
        self.is_lazy = self.is_by_hand = False  # the latter: any gather may begin a message
        self.is_optional = False  # it only defers filters, and the compiler may do without it
        self.is_exact = False  # a small graph is treated as a large one
        self.features: list[Tensor] = []  # a stage's arguments that have a row for each edge
        self.node_dim = 0
        self.start = self.sent = 0  # times: the second is that of Origin.sent for its messages
        self.has_summed = False  # lazy values, be they messages or not
        self.next_number = 0
        self.sums: list[Summing] = []  # of what was gathered in it

    def ends_for(self, count: int) -> Ends | None:
        """Its own edges, if there are so many."""
        return self.ends if self.ends is not None and is_same(self.ends.count, count) else None

    def sorted_by(self, key: Hashable, nodes: int) -> Ends | None:
        """Its own edges, planned, if that is their targets' index. Their sort then also serves real
        rows, such as a softmax's, several times as fast as torch's scatter and without atomics.
        Compiled code could not borrow it."""
        if self.ends is None or not self.is_lazy or not is_eager():
            return None
        if self.ends.end_of(key, nodes) != "target":
            return None
        self.ends.plan()
        return self.ends

    def check(self) -> None:
        """Raises if several sums drop by a rate that is meant for one."""
        distinct: list[Summing] = []
        for later in self.sums:
            if later.is_unnamed and not any(later.repeats(s) for s in distinct):
                distinct.append(later)
        if len(distinct) > 1:
            listed = [f"\n  {s.name}#{s.sum.number}  {s.sum.line}" for s in self.sums]
            raise ValueError(
                f"{self.name or 'the model'} ({type(self.owner).__name__}) has several sums of "
                "messages, and its rate names none of them. Choose those that drop, as in "
                f'message_dropout={{"{distinct[0].name}#{distinct[0].sum.number}": 0.1}}, or all '
                f'with "*#*". A normaliser should not drop. The sums are:{"".join(listed)}'
            )
