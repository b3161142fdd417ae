"""Registers ops with torch, and turns their shared arguments into a back end's.

An op on a graph takes its own arguments, then a `Call`: the graph, the mask and the back end.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..backends import select
from ..backends.interface import Backend, Messages, SlotMask, real_dtype
from ..graph.cache import EDGES_SCHEMA, Edges, is_eager, plan_of
from ..mask import MASK_SCHEMA, PER_COLUMN_MODES, PER_SOURCE_MODES, Mask

NAMESPACE = "dropmessage"
_CALL_SCHEMA = f"{EDGES_SCHEMA}, {MASK_SCHEMA}, str backend"
_EDGES = len(Edges._fields)
_CALL_LENGTH = _EDGES + len(Mask._fields) + 1
_PLAIN_KEYS = functools.reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr()
        for device in ("CPU", "CUDA")
        for key in (device, f"Autograd{device}", f"Autocast{device}", "ADInplaceOrView")
    ),
)

Gradients = tuple[Tensor | None, ...]

_library = torch.library.Library(NAMESPACE, "DEF")


class Call(NamedTuple):
    edges: Edges
    mask: Mask
    backend: str


def _with_call(flat: Sequence[Any]) -> tuple[Any, ...]:
    """A registered op's arguments, with the last ones gathered into a Call."""
    own, rest = flat[:-_CALL_LENGTH], flat[-_CALL_LENGTH:]
    return (*own, Call(Edges(*rest[:_EDGES]), Mask(*rest[_EDGES:-1]), rest[-1]))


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


def _are_plain(tensors: list[Tensor]) -> bool:
    """Whether the dispatcher has nothing to do: no lazy or batched tensor, and no profiler."""
    keys = 0
    for tensor in tensors:
        keys |= torch._C._dispatch_keys(tensor).raw_repr()
    return not (keys & ~_PLAIN_KEYS or torch.autograd._profiler_enabled())


def define_on_graph(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[[Any, Sequence[Any], Any], None] | None = None,
    backward: Callable[..., Gradients] | None = None,
) -> Callable[..., Any]:
    """Registers an op whose last argument is a Call, and returns a function that runs it.

    `backward` finds the Call in `ctx.call`, and returns the gradients of the leading arguments.
    On a small graph the dispatcher would cost several times the kernel, so plain eager calls go
    straight to the same `kernel`, `save` and `backward`.
    """

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        # A Graph's tensors stay out of save_for_backward, where a hook could part them from it.
        ctx.call = inputs[-1]
        if save is not None:
            save(ctx, inputs, output)

    def padded(ctx: Any, *grads: Tensor) -> Gradients:
        assert backward is not None
        gradients = backward(ctx, *grads)
        return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients)))

    def forward(ctx: Any, *inputs: Any) -> Any:
        setup_context(ctx, inputs, output := kernel(*inputs))
        return output

    op = define(
        schema.replace("Call call", _CALL_SCHEMA),
        lambda *flat: kernel(*_with_call(flat)),
        lambda *flat: fake(*_with_call(flat)),
        lambda ctx, inputs, output: setup_context(ctx, _with_call(inputs), output),
        backward and padded,
    )
    name = schema.partition("(")[0].title().replace("_", "")
    methods = {"forward": staticmethod(forward), "backward": staticmethod(padded)}
    function: Any = type(name, (torch.autograd.Function,), methods)

    leading = schema.partition("->")[0].count("Tensor")  # an op's tensors come first

    def run(*inputs: Any) -> Any:
        edges, mask, backend = inputs[-1]
        if not torch.compiler.is_compiling():
            tensors = [value for value in inputs[:leading] if value is not None]
            if is_eager(*tensors, edges.edge_index, mask.seed) and _are_plain(tensors):
                if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)):
                    return kernel(*inputs)
                if backward is not None:
                    return function.apply(*inputs)
        return op(*inputs[:-1], *edges, *mask, backend)

    return run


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
