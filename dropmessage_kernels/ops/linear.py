"""The two primitives behind drop_message. Their derivatives are these two again, to any order.

`x` is `[nodes, width]` or `[nodes, heads, head_width]`. `weight` is `[positions]` or
`[positions, heads]`, in the dtype that sums run in. With `winner`, only the edges that won a
maximum take part.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..backends import select
from ..backends.interface import Call, Messages
from ..library import empty
from ..mask import KEEP_ALL
from .dispatch import run
from .primitive import Gradients, Primitive, add_up, primitive


def per_edge_output(m: Messages, like: Tensor, by_head: bool) -> Tensor:
    """Room for each edge's dot products, with zeros wherever the kernel will not write."""
    out = empty(like, (m.positions, m.heads) if by_head else (m.positions,), m.real)
    return out.zero_() if m.csr.has_gaps or m.width == 0 else out


@primitive("gather_reduce")
class GatherReduce(Primitive):
    @staticmethod
    def launch(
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
        by_head = weight is not None and weight.dim() == 2
        # Only the forward direction has a target's messages in one place, to divide their sum.
        m = Messages(call, x, weight, winner, by_head, transposed, mean and transposed)
        if residual is not None:
            residual = m.features("the residual", residual, m.csr.rows)
        out, backend = empty(x, (m.csr.rows, *m.columns)), select(call.backend, m.device)
        if out.numel():
            reduce = "mean" if mean and not transposed else "sum"
            backend.gather_reduce(m, reduce, out, None, residual, gain, residual_gain)
        return out

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        GatherReduce.save(ctx, inputs, None)
        return GatherReduce.launch(*inputs)

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        x, weight, residual, winner, ctx.gain, ctx.residual_gain = inputs[:6]
        ctx.mean, ctx.transposed, ctx.call, ctx.onto_itself = *inputs[6:], residual is x
        if weight is not None or winner is not None:
            ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, winner)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight, winner = ctx.saved_tensors or (None, None, None)
        needs, gain, mean, call = ctx.needs_input_grad, ctx.gain, ctx.mean, ctx.call
        grad_x = grad_weight = None
        if weight is not None and needs[1]:
            grad = grad.contiguous()  # once for both kernels
            of_source, of_target = (grad, x) if ctx.transposed else (x, grad)
            grad_weight = run(
                "edge_dot", of_source, of_target, winner, weight.dim() == 2, mean, call
            )
            grad_weight = grad_weight if gain == 1 else grad_weight * gain
        if needs[0]:
            # Where the residual is x itself, the kernel adds both parts of its gradient.
            residual, back = grad if ctx.onto_itself else None, not ctx.transposed
            options = (gain, ctx.residual_gain, mean, back, call)
            grad_x = run("gather_reduce", grad, weight, residual, winner, *options)
        grad_residual = grad * ctx.residual_gain if needs[2] and not ctx.onto_itself else None
        return grad_x, grad_weight, grad_residual, None, None, None, None, None, None

    @staticmethod
    def tangent(inputs: Sequence[Any], output: Any, tangents: Gradients) -> Tensor | None:
        (x, weight, _, *rest), (dx, dweight, dresidual) = inputs, tangents[:3]
        return add_up(
            None if dx is None else run("gather_reduce", dx, weight, None, *rest),
            None if dweight is None else run("gather_reduce", x, dweight, None, *rest),
            None if dresidual is None else dresidual * inputs[5],
        )


@primitive("edge_dot")
class EdgeDot(Primitive):
    @staticmethod
    def launch(
        x: Tensor, y: Tensor, winner: Tensor | None, by_head: bool, mean: bool, call: Call
    ) -> Tensor:
        m = Messages(call, x, None, winner, by_head, False, mean)
        y, out = m.features("y", y, m.csr.rows), per_edge_output(m, x, by_head)
        if m.positions and m.width:
            select(call.backend, m.device).edge_dot(m, y, out)
        return out

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        EdgeDot.save(ctx, inputs, None)
        return EdgeDot.launch(*inputs)

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        x, y, winner, _, ctx.mean, ctx.call = inputs
        needs = ctx.needs_input_grad
        ctx.save_for_backward(x if needs[1] else None, y if needs[0] else None, winner)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, y, winner = ctx.saved_tensors
        grad_x = grad_y = None
        if ctx.needs_input_grad[0]:
            grad_x = gather_reduce(ctx.call, y, grad, winner, mean=ctx.mean, transposed=True)
        if ctx.needs_input_grad[1]:
            grad_y = gather_reduce(ctx.call, x, grad, winner, mean=ctx.mean)
        return grad_x, grad_y, None, None, None, None

    @staticmethod
    def tangent(inputs: Sequence[Any], output: Any, tangents: Gradients) -> Tensor | None:
        (x, y, *rest), (dx, dy) = inputs, tangents[:2]
        return add_up(
            None if dx is None else run("edge_dot", dx, y, *rest),
            None if dy is None else run("edge_dot", x, dy, *rest),
        )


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
    return run(
        "gather_reduce", x, weight, residual, winner, gain, residual_gain, mean, transposed, call
    )


def dot_messages(call: Call, x: Tensor, y: Tensor, by_head: bool = False) -> Tensor:
    """Each edge's message of `x`, dotted with its target's row of `y`."""
    return run("edge_dot", x, y, None, by_head, False, call)


def _plain(call: Call) -> Call:
    return Call(call.plan.unweighted(), KEEP_ALL, call.backend)


def sum_edges(call: Call, values: Tensor, by_source: bool = False) -> Tensor:
    """Sums `[positions, heads]` values over each target's edges, or each source's."""
    nodes = call.plan.targets if by_source else call.plan.sources
    ones = values.new_ones((nodes, values.shape[1], 1))
    return gather_reduce(_plain(call), ones, values, transposed=by_source).squeeze(2)


def spread_to_edges(call: Call, values: Tensor, of_source: bool = False) -> Tensor:
    """The transpose of `sum_edges`: each edge's target's, or source's, `[nodes, heads]` values."""
    nodes = call.plan.targets if of_source else call.plan.sources
    ones, values = values.new_ones((nodes, values.shape[1], 1)), values.unsqueeze(2)
    return dot_messages(_plain(call), *((values, ones) if of_source else (ones, values)), True)
