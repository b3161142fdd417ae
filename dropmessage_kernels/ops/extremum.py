"""Each target's largest or smallest message. Once the winners are known, that is a sum."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import select
from ..backends.interface import Call, Messages
from ..library import empty
from .dispatch import run
from .linear import GatherReduce, gather_reduce
from .primitive import Gradients, Primitive, primitive


def _tie_count(call: Call, x: Tensor, out: Tensor) -> Tensor:
    """Like torch's scatter_reduce, this counts the zero that a result starts from as a tie."""
    return run("tied_sum", torch.ones_like(out), x, out, "target", "target", call) + (out == 0)


@primitive("gather_extremum")
class GatherExtremum(Primitive):
    @staticmethod
    def launch(
        x: Tensor, weight: Tensor | None, reduce: str, shares_ties: bool, call: Call
    ) -> tuple[Tensor, Tensor]:
        if reduce not in ("max", "min"):
            raise ValueError(f"reduce must be max or min, got {reduce!r}")
        m = Messages(call, x, weight, None, weight is not None and weight.dim() == 2)
        out = empty(x, (m.csr.rows, *m.columns))
        winner = empty(x, out.shape, torch.int32)
        if out.numel():
            select(call.backend, m.device).gather_reduce(m, reduce, out, winner)
        return out, winner

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        GatherExtremum.save(ctx, inputs, output := GatherExtremum.launch(*inputs))
        return output

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        x, weight, _, ctx.shares_ties, ctx.call = inputs
        ctx.mark_non_differentiable(output[1])
        if ctx.shares_ties:
            ctx.save_for_backward(x, output[0])
        else:
            ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, output[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor | None) -> Gradients:
        call, grad_x, grad_weight = ctx.call, None, None
        if ctx.shares_ties:
            x, out = [tensor.detach() for tensor in ctx.saved_tensors]
            share = grad / _tie_count(call, x, out)
            grad_x = run("tied_sum", share, x, out, "target", "source", call)
            return grad_x, None, None, None, None
        (x, weight, winner), grad = ctx.saved_tensors, grad.contiguous()
        if ctx.needs_input_grad[0]:
            grad_x = gather_reduce(call, grad, weight, winner, transposed=True)
        if ctx.needs_input_grad[1]:
            grad_weight = run("edge_dot", x, grad, winner, weight.dim() == 2, False, call)
        return grad_x, grad_weight, None, None, None

    @staticmethod
    def tangent(inputs: Sequence[Any], output: Any, tangents: Gradients) -> Tensor | None:
        (x, weight, _, shares_ties, call), (out, winner) = inputs, output
        if shares_ties and tangents[0] is not None:
            x, out = x.detach(), out.detach()
            total = run("tied_sum", tangents[0], x, out, "source", "target", call)
            return total / _tie_count(call, x, out)
        as_sum = (x, weight, None, winner, 1.0, 0.0, False, False, call)
        return GatherReduce.tangent(as_sum, out, (*tangents[:2], None))


def gather_extremum(
    call: Call, x: Tensor, weight: Tensor | None, reduce: str, shares_ties: bool = False
) -> Tensor:
    """A tie's gradient goes to the earliest edge, or with `shares_ties` to all in equal parts.

    Sharing compares `x` with the result, so it needs messages that nothing weighs or drops.
    """
    if shares_ties and (weight is not None or call.mask.seed is not None):
        raise ValueError("ties cannot be shared among messages that are weighed or dropped")
    return run("gather_extremum", x, weight, reduce, shares_ties, call)[0]
