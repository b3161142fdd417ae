"""Sums over the messages that tie with their target's extremum.

Which ones tie is a constant to differentiation, so the derivative is such a sum the other way.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..backends.interface import Call
from ..generated.job import Job, Rows, Run, Tensors, Typed
from ..graph.small import SmallEdges
from .dispatch import run
from .jobs import execute
from .primitive import Gradients, Primitive, primitive


def _where_tied(rows: Rows, tensors: Tensors) -> Tensors:
    value, x, best = [tensor for tensor in tensors if tensor is not None]
    return [value.where(x == best, 0)]


@functools.lru_cache(1024)
def _job(of: str, result: Typed, row_bytes: int) -> Job:
    return Job(_where_tied, (of, "source", "target"), (result,), row_bytes)


@primitive("tied_sum")
class TiedSum(Primitive):
    """`value` has a row for each node of the end `of`, and the result for each of the end `to`."""

    @staticmethod
    def launch(value: Tensor, x: Tensor, best: Tensor, of: str, to: str, call: Call) -> Tensor:
        plan, result = call.plan, Typed.of(to, x)
        for name, tensor in (("the value", value), ("the extremum", best)):
            if Typed.of(to, tensor) != result:
                raise ValueError(
                    f"{name} does not fit the graph: it has shape {list(tensor.shape)} and "
                    f"{tensor.dtype}, but x has shape {list(x.shape)} and {x.dtype}"
                )
        if isinstance(plan.edges, SmallEdges):
            plan = plan._replace(edges=plan.edges.general())
        job = _job(of, result, max(x.shape[1:].numel() * x.itemsize, 1))
        (out,) = execute(job, Run(plan, call.backend, ()), [value, x, best])
        assert out is not None
        return out

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        TiedSum.save(ctx, inputs, None)
        return TiedSum.launch(*inputs)

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _, x, best, ctx.of, ctx.to, ctx.call = inputs
        ctx.save_for_backward(x, best)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return run("tied_sum", grad, *ctx.saved_tensors, ctx.to, ctx.of, ctx.call), *[None] * 5

    @staticmethod
    def tangent(inputs: Sequence[Any], output: Any, tangents: Gradients) -> Tensor | None:
        return None if tangents[0] is None else run("tied_sum", tangents[0], *inputs[1:])
