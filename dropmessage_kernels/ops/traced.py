"""The registered ops: schemas, fakes and the flattened Call. Only tracers come here.

Each primitive has two overloads. The default takes a caller's edges, and looks up their plan when
it runs. "sorted" takes the arrays of a prepared Graph and reads nothing else, so the compiler may
capture it in a CUDA graph. It may also capture the ops named "_diagonal", whose graph has one edge
from each row to itself and needs no look-up.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.interface import Call, real_dtype
from ..graph.cache import find_edges, remember_address
from ..graph.edges import Edges, RawEdges
from ..graph.form import PLAIN, Form, prepared_place
from ..graph.plan import Plan
from ..graph.prepared import PreparedEdges
from ..mask import Mask
from ..torch_internals import never_compiled
from .primitive import PRIMITIVES

NAMESPACE = "dropmessage"

_MASK = "Tensor? seed, int threshold, Tensor? thresholds, SymInt step, str mode, str backend"
RAW = (
    "Tensor edge_index, Tensor? constant, Tensor? edge_id, Tensor? source_id, SymInt sources, "
    f"SymInt targets, bool flipped, bool weighted, int loops, float fill, bool gcn, {_MASK}"
)
_SORTED = f"Tensor[] arrays, {_MASK}"
_MASK_LENGTH, RAW_LENGTH = _MASK.count(",") + 1, RAW.count(",") + 1

_library = torch.library.Library(NAMESPACE, "DEF")


def _flatten_mask(call: Call, device: torch.device) -> tuple[Any, ...]:
    seed, threshold, thresholds, step, mode = call.mask
    if seed is not None and not isinstance(seed, Tensor):
        seed = torch.full((1,), seed, dtype=torch.int64, device=device)
    return seed, threshold, thresholds, step, mode, call.backend


def flatten(call: Call) -> tuple[Any, ...]:
    """The end of the default overload's arguments."""
    edges, (flipped, weighted, loops, fill, gcn), sources, targets, _ = call.plan
    if not torch.compiler.is_dynamo_compiling() and type(edges) is Edges:
        remember_address(edges)
    return (
        *(edges.edge_index, edges.weight, edges.edge_id, edges.source_id),
        *((targets, sources) if flipped else (sources, targets)),
        *(flipped, weighted, int(loops), fill, gcn),
        *_flatten_mask(call, edges.edge_index.device),
    )


def unflatten(flat: Sequence[Any], resolve: bool = False) -> tuple[Any, ...]:
    """A primitive's inputs, from the default overload's arguments."""
    own, graph, mask = flat[:-RAW_LENGTH], flat[-RAW_LENGTH:-_MASK_LENGTH], flat[-_MASK_LENGTH:]
    raw, size = RawEdges(*graph[:4]), (graph[4], graph[5])
    plan = Plan(
        find_edges(raw, size) if resolve else raw, PLAIN, *size, raw.edge_index.shape[1]
    ).in_form(Form(*graph[6:]))
    return (*own, Call(plan, Mask(*mask[:-1]), mask[-1]))


def _unflatten_sorted(flat: Sequence[Any], resolve: bool = False) -> tuple[Any, ...]:
    own, (arrays, *mask, backend) = flat[: -_MASK_LENGTH - 1], flat[-_MASK_LENGTH - 1 :]
    edges = PreparedEdges(arrays)
    return (*own, Call(Plan(edges, PLAIN, *edges.sizes()), Mask(*mask), backend))


def _sorted_arrays(plan: Plan, inputs: Sequence[Any]) -> list[Tensor] | None:
    edges = plan.edges
    if isinstance(edges, PreparedEdges):
        return edges.arrays
    place = prepared_place(plan.form)
    if isinstance(edges, RawEdges) or place is None or place >= len(edges.prepared):
        return None
    for value in inputs:
        if isinstance(value, Tensor) and value.dtype == torch.float64:
            return None  # the prepared weights are float32
    return edges.prepared[place]


def run_traced(name: str, inputs: Sequence[Any]) -> Any:
    op, own, call = getattr(torch.ops.dropmessage, name), inputs[:-1], inputs[-1]
    compiled = torch.compiler.is_compiling() or isinstance(call.plan.edges, PreparedEdges)
    arrays = _sorted_arrays(call.plan, own) if compiled else None
    if arrays is None:
        if call.plan.edges.edge_index.shape[0] == 0:
            op = getattr(torch.ops.dropmessage, f"{name}_diagonal")
        return op.default(*own, *flatten(call))
    return op.sorted(*own, arrays, *_flatten_mask(call, arrays[0].device))


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    capturable: bool = False,
    derivative: tuple[Callable[..., Any], Callable[..., Any]] | None = None,
) -> Any:
    """Registers an op and returns it. `derivative` is its `setup_context` and its `backward`."""
    name, unsafe = schema.partition("(")[0], () if capturable else (torch.Tag.cudagraph_unsafe,)
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *unsafe))
    _library.impl(name, never_compiled(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    if derivative is not None:
        save, backward = derivative
        qualified = f"{NAMESPACE}::{name}"
        torch.library.register_autograd(qualified, backward, setup_context=save, lib=_library)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.dropmessage, packet), overload or "default")


def define_composite(schema: str, function: Callable[..., Any]) -> None:
    """Registers an op that Dynamo takes as one call, and that later tracers look into."""
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(schema.partition("(")[0], never_compiled(function), "CompositeImplicitAutograd")


def _define_overload(
    name: str, schema: str, fake: Callable[..., Any], inputs_of: Callable[..., tuple[Any, ...]]
) -> None:
    is_sorted = inputs_of is _unflatten_sorted

    def kernel(*flat: Any) -> Any:
        return PRIMITIVES[name].launch(*inputs_of(flat, resolve=True))

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        PRIMITIVES[name].save(ctx, inputs_of(inputs), output)

    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        own = PRIMITIVES[name].backward(ctx, *grads)[:-1]
        if is_sorted:
            return (*own, [None] * len(ctx.call.plan.edges.arrays), *[None] * _MASK_LENGTH)
        return (*own, *[None] * RAW_LENGTH)

    capturable, derivative = not schema.startswith(f"{name}("), (setup_context, backward)
    define(schema, kernel, lambda *flat: fake(*inputs_of(flat)), capturable, derivative)


def _primitive(name: str, own: str, returns: str) -> Callable[[Callable[..., Any]], None]:
    """Registers the overloads of a primitive, with the decorated function as their fake."""

    def register(fake: Callable[..., Any]) -> None:
        _define_overload(name, f"{name}({own}, {RAW}) -> {returns}", fake, unflatten)
        if name in ("gather_reduce", "edge_dot"):
            _define_overload(name, f"{name}_diagonal({own}, {RAW}) -> {returns}", fake, unflatten)
        _define_overload(
            name, f"{name}.sorted({own}, {_SORTED}) -> {returns}", fake, _unflatten_sorted
        )

    return register


def _per_edge(like: Tensor, by_head: bool, call: Call) -> Tensor:
    shape = (call.plan.positions, like.shape[1]) if by_head else (call.plan.positions,)
    return like.new_empty(shape, dtype=real_dtype(like.dtype))


@_primitive(
    "gather_reduce",
    "Tensor x, Tensor? weight, Tensor? residual, Tensor? winner, float gain, float residual_gain, "
    "bool mean, bool transposed",
    "Tensor",
)
def _gather_reduce(x: Tensor, *rest: Any) -> Tensor:
    transposed, plan = rest[-2], rest[-1].plan
    return x.new_empty((plan.sources if transposed else plan.targets, *x.shape[1:]))


@_primitive(
    "gather_extremum", "Tensor x, Tensor? weight, str reduce, bool shares_ties", "(Tensor, Tensor)"
)
def _gather_extremum(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    shape = (rest[-1].plan.targets, *x.shape[1:])
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)


@_primitive("edge_dot", "Tensor x, Tensor y, Tensor? winner, bool by_head, bool mean", "Tensor")
def _edge_dot(x: Tensor, y: Tensor, winner: Any, by_head: bool, mean: bool, call: Call) -> Tensor:
    return _per_edge(x, by_head, call)


@_primitive(
    "attention",
    "Tensor x, Tensor score_src, Tensor score_dst, float negative_slope",
    "(Tensor, Tensor, Tensor)",
)
def _attention(x: Tensor, score_src: Tensor, score_dst: Tensor, *_: Any) -> tuple[Tensor, ...]:
    shape = score_dst.shape
    return x.new_empty((*shape, x.shape[2])), score_dst.new_empty(shape), score_dst.new_empty(shape)


@_primitive(
    "attention_gradients",
    "Tensor x, Tensor grad, Tensor delta, Tensor score_src, Tensor score_dst, Tensor peak, "
    "Tensor total, float negative_slope, bool for_x",
    "(Tensor, Tensor, Tensor)",
)
def _attention_gradients(x: Tensor, grad: Tensor, delta: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape if rest[-2] else 0), *(t.new_empty(t.shape) for t in rest[:2])


@_primitive("tied_sum", "Tensor value, Tensor x, Tensor best, str of, str to", "Tensor")
def _tied_sum(value: Tensor, x: Tensor, best: Tensor, of: str, to: str, call: Call) -> Tensor:
    return x.new_empty(x.shape if to == "source" else best.shape)


@_primitive(
    "sparse_messages",
    "Tensor? value, Tensor? weight, Tensor? y, Tensor ptr, Tensor column, SymInt width, bool mean, "
    "str to",
    "Tensor",
)
def _sparse_messages(*inputs: Any) -> Tensor:
    value, _, y, _, column, width, _, to, call = inputs
    shapes = {"rows": (call.plan.targets, width), "dots": (call.plan.positions,)}
    return (y if value is None else value).new_empty(shapes.get(to, column.shape))
