"""The registered ops behind drop_message. Their derivatives are these ops again, to any order.

`x` is `[nodes, width]` or `[nodes, heads, head_width]`. `weight` is `[positions]` or
`[positions, heads]`, in the dtype that sums run in. A maximum is linear once its winners are known,
so its derivatives are sums in which only the winners take part.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.interface import Dot, Messages, Reduction, real_dtype
from ..library import empty
from .registry import Call, Gradients, define_on_graph, dense, prepare


def _by_head(weight: Tensor | None) -> bool:
    return weight is not None and weight.dim() == 2


def gather_reduce(
    call: Call,
    x: Tensor,
    weight: Tensor | None = None,
    winner: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    gain: float = 1.0,
    residual_gain: float = 0.0,
    mean: bool = False,
    transposed: bool = False,
) -> Tensor:
    """gain * (each target's sum of messages) + residual_gain * residual, or its transpose."""
    return _gather_reduce_op(
        x, weight, residual, winner, gain, residual_gain, mean, transposed, call
    )


def gather_extremum(call: Call, x: Tensor, weight: Tensor | None, reduce: str) -> Tensor:
    """Each target's largest or smallest message, column by column."""
    return _gather_extremum_op(x, weight, reduce, call)[0]


def edge_dot(
    call: Call,
    x: Tensor,
    y: Tensor,
    winner: Tensor | None = None,
    *,
    by_head: bool = False,
    mean: bool = False,
) -> Tensor:
    """Each edge's message of `x`, dotted with its target's row of `y`."""
    return _edge_dot_op(x, y, winner, by_head, mean, call)


def per_edge_output(messages: Messages, shape: tuple[int, ...]) -> Tensor:
    """Room for a result of edge_dot, with zeros wherever the kernel will not write."""
    out = empty(messages.x, shape, real_dtype(messages.x.dtype))
    return out.zero_() if messages.csr.slots < shape[0] or messages.width == 0 else out


def _gather_reduce(
    x: Tensor,
    weight: Tensor | None,
    residual: Tensor | None,
    winner: Tensor | None,
    gain: float,
    residual_gain: float,
    mean: bool,
    transposed: bool,
    call: Call,
) -> Tensor:
    # Only the forward direction has a target's messages in one place, to divide their sum.
    backend, messages = prepare(
        call,
        x,
        weight,
        winner,
        by_head=_by_head(weight),
        transposed=transposed,
        mean=mean and transposed,
    )
    out = empty(x, (messages.csr.rows, *x.shape[1:]))
    if out.numel():
        reduce = "mean" if mean and not transposed else "sum"
        to = Reduction(reduce, out, None, dense(residual), gain, residual_gain)
        backend.gather_reduce(messages, None, to)
    return out


def _gather_reduce_fake(x: Tensor, *rest: Any) -> Tensor:
    transposed, (edges, _, _) = rest[-2:]
    return x.new_empty((edges.sources if transposed else edges.targets, *x.shape[1:]))


def _save(ctx: Any, x: Tensor, weight: Tensor | None, winner: Tensor | None) -> None:
    ctx.save_for_backward(
        x if weight is not None and weight.requires_grad else None, weight, winner
    )


def _gather_reduce_save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, weight, _, winner, ctx.gain, ctx.residual_gain, ctx.mean, ctx.transposed, _ = inputs
    _save(ctx, x, weight, winner)


def _differentiate(ctx: Any, grad: Tensor, gain: float, mean: bool, transposed: bool) -> Gradients:
    """The gradients of x and weight."""
    x, weight, winner = ctx.saved_tensors
    grad_x = grad_weight = None
    if ctx.needs_input_grad[1]:
        grad = grad.contiguous()  # once for both kernels
        of_source, of_target = (grad, x) if transposed else (x, grad)
        grad_weight = edge_dot(
            ctx.call, of_source, of_target, winner, by_head=_by_head(weight), mean=mean
        )
        grad_weight = grad_weight if gain == 1 else grad_weight * gain
    if ctx.needs_input_grad[0]:
        grad_x = gather_reduce(
            ctx.call, grad, weight, winner, gain=gain, mean=mean, transposed=not transposed
        )
    return grad_x, grad_weight


def _gather_reduce_backward(ctx: Any, grad: Tensor) -> Gradients:
    grad_residual = grad * ctx.residual_gain if ctx.needs_input_grad[2] else None
    return (*_differentiate(ctx, grad, ctx.gain, ctx.mean, ctx.transposed), grad_residual)


_gather_reduce_op = define_on_graph(
    "gather_reduce(Tensor x, Tensor? weight, Tensor? residual, Tensor? winner, float gain, "
    "float residual_gain, bool mean, bool transposed, Call call) -> Tensor",
    _gather_reduce,
    _gather_reduce_fake,
    _gather_reduce_save,
    _gather_reduce_backward,
)


def _gather_extremum(
    x: Tensor, weight: Tensor | None, reduce: str, call: Call
) -> tuple[Tensor, Tensor]:
    backend, messages = prepare(call, x, weight, by_head=_by_head(weight))
    out = empty(x, (messages.csr.rows, *x.shape[1:]))
    winner = empty(x, out.shape, torch.int32)
    if out.numel():
        backend.gather_reduce(messages, None, Reduction(reduce, out, winner))
    return out, winner


def _gather_extremum_fake(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    shape = (rest[-1].edges.targets, *x.shape[1:])
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)


_gather_extremum_op = define_on_graph(
    "gather_extremum(Tensor x, Tensor? weight, str reduce, Call call) -> (Tensor, Tensor)",
    _gather_extremum,
    _gather_extremum_fake,
    lambda ctx, inputs, output: _save(ctx, inputs[0], inputs[1], winner=output[1]),
    lambda ctx, grad, _: _differentiate(ctx, grad, gain=1.0, mean=False, transposed=False),
)


def _edge_dot(
    x: Tensor, y: Tensor, winner: Tensor | None, by_head: bool, mean: bool, call: Call
) -> Tensor:
    backend, messages = prepare(call, x, winner=winner, by_head=by_head, mean=mean)
    positions = messages.topology.positions
    out = per_edge_output(messages, (positions, messages.heads) if by_head else (positions,))
    if messages.csr.slots and messages.width:
        backend.edge_dot(messages, None, Dot(y.contiguous(), out))
    return out


def _edge_dot_fake(
    x: Tensor, y: Tensor, winner: Tensor | None, by_head: bool, mean: bool, call: Call
) -> Tensor:
    shape = (call.edges.positions, x.shape[1]) if by_head else (call.edges.positions,)
    return x.new_empty(shape, dtype=real_dtype(x.dtype))


def _edge_dot_save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, y, winner, _, ctx.mean, _ = inputs
    ctx.save_for_backward(x, y, winner)


def _edge_dot_backward(ctx: Any, grad: Tensor) -> Gradients:
    x, y, winner = ctx.saved_tensors
    grad_x = grad_y = None
    if ctx.needs_input_grad[0]:
        grad_x = gather_reduce(ctx.call, y, grad, winner, mean=ctx.mean, transposed=True)
    if ctx.needs_input_grad[1]:
        grad_y = gather_reduce(ctx.call, x, grad, winner, mean=ctx.mean)
    return grad_x, grad_y


_edge_dot_op = define_on_graph(
    "edge_dot(Tensor x, Tensor y, Tensor? winner, bool by_head, bool mean, Call call) -> Tensor",
    _edge_dot,
    _edge_dot_fake,
    _edge_dot_save,
    _edge_dot_backward,
)
