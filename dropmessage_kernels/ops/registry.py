"""Registers ops with torch, and turns their shared arguments into a back end's.

Each op takes its own arguments, then a `Call`: the graph, the mask and the back end's name.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..backends import select
from ..backends.interface import Backend, Messages, SlotMask, real_dtype
from ..graph.cache import EDGES_SCHEMA, Edges, plan_of
from ..mask import MASK_SCHEMA, PER_COLUMN_MODES, PER_SOURCE_MODES, Mask

NAMESPACE = "dropmessage"
CALL_SCHEMA = f"{EDGES_SCHEMA}, {MASK_SCHEMA}, str backend"
_EDGES, _MASK = len(Edges._fields), len(Mask._fields)
CALL_LENGTH = _EDGES + _MASK + 1

_library = torch.library.Library(NAMESPACE, "DEF")


class Call(NamedTuple):
    edges: Edges
    mask: Mask
    backend: str

    def flat(self) -> tuple[Any, ...]:
        return (*self.edges, *self.mask, self.backend)

    @staticmethod
    def of(arguments: Sequence[Any]) -> "Call":
        """From the end of an op's arguments."""
        flat = arguments[-CALL_LENGTH:]
        return Call(Edges(*flat[:_EDGES]), Mask(*flat[_EDGES:-1]), flat[-1])


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Any:
    """Registers an op and returns it. Without `backward`, differentiating through it raises."""
    name = schema.partition("(")[0]
    # The compiler's own CUDA graphs would copy a graph's tensors and skip the look-up of its plan.
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
    _library.impl(name, kernel, "CompositeExplicitAutograd")

    def refuse(*_: Any) -> None:
        raise NotImplementedError(f"{NAMESPACE}::{name} has no derivative")

    qualified = f"{NAMESPACE}::{name}"
    torch.library.register_fake(qualified, fake, lib=_library)
    torch.library.register_autograd(
        qualified, backward or refuse, setup_context=setup_context, lib=_library
    )
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def refuse_forward_ad(*tensors: Tensor | None) -> None:
    """A registered op would drop a tangent without a word."""
    if forward_ad._current_level >= 0 and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    ):
        raise NotImplementedError("dropmessage-kernels does not support forward-mode AD")


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def prepare(
    call: Call,
    x: Tensor,
    edge_weight: Tensor | None = None,
    winner: Tensor | None = None,
    *,
    by_head: bool,
    transposed: bool = False,
    mean: bool = False,
) -> tuple[Backend, Messages]:
    """The back end and its messages. `mean` divides each message by its target's degree."""
    backend, plan, mask = select(call.backend, x.device), plan_of(call.edges), call.mask
    topology = plan.topology
    if mask.seed is None:
        slot_mask = SlotMask(winner=dense(winner))
    else:
        threshold, thresholds = mask.threshold, mask.thresholds
        if thresholds is not None and thresholds.dim() == 0:
            threshold, thresholds = int(thresholds), None
        slot_mask = SlotMask(
            mask.seed,
            *topology.slot_ids(transposed, mask.mode in PER_SOURCE_MODES),
            dense(thresholds),
            threshold,
            mask.step,
            mask.mode in PER_COLUMN_MODES,
            dense(winner),
        )
    shape = x.shape
    heads, head_width = (shape[1], shape[2]) if by_head else (1, shape[1:].numel())
    slot_weight = plan.slot_weight(transposed, real_dtype(x.dtype), mean)
    return backend, Messages(
        topology,
        topology.csr(transposed),
        slot_mask,
        slot_weight,
        dense(edge_weight),
        x.contiguous(),
        heads,
        head_width,
    )
