"""The two primitives with a gate, on messages that are a sum of terms.

A gate is a constant to differentiation, like the winners of a maximum. What is left is linear in
the terms, in the weight and in what they are dotted with, so each derivative is one of these two.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..backends import select_gated
from ..backends.interface import Call, Gated, Messages, SlotTerms
from ..library import empty
from .dispatch import run
from .linear import per_edge_output
from .primitive import Gradients, Primitive, add_up, primitive


class Terms(NamedTuple):
    """Stands for source[j] + target[i] + edge[e], on each edge e from j to i."""

    source: Tensor | None = None
    target: Tensor | None = None
    edge: Tensor | None = None


class Gate(NamedTuple):
    """A factor for each element: `above` where the sum of the terms is positive, else `below`."""

    source: Tensor | None = None
    target: Tensor | None = None
    edge: Tensor | None = None
    above: float = 1.0
    below: float = 1.0


OPEN = Gate()


def _any(terms: Sequence[Tensor | None]) -> Tensor:
    return next(term for term in terms if term is not None)


def _by_slot(m: Messages, terms: Sequence[Tensor | None]) -> SlotTerms:
    rows = (m.direction.sources, m.direction.targets, m.positions)
    source, target, edge = (
        None if term is None else m.features(f"the {name} term", term, count)
        for name, term, count in zip(Terms._fields, terms, rows, strict=False)
    )
    return SlotTerms(*((target, source) if m.direction.transposed else (source, target)), edge)


def _to_each(
    needs: Sequence[bool],
    ctx: Any,
    terms: Sequence[Any],
    weight: Tensor | None,
    gate: Sequence[Any],
) -> list[Tensor | None]:
    """The gradients of three terms, given the terms that they were multiplied with."""
    options = (*gate, ctx.above, ctx.below, ctx.mean)
    return [
        run("gated_sum", *terms, weight, *options, to, ctx.call) if needed else None
        for to, needed in zip(Terms._fields, needs, strict=True)
    ]


def _unless_absent(name: str, varied: Sequence[Tensor | None], *inputs: Any) -> Tensor | None:
    return None if all(tangent is None for tangent in varied) else run(name, *inputs)


@primitive("gated_sum")
class GatedSum(Primitive):
    """Inputs: three terms, weight, the gate's five fields, mean, to, call."""

    @staticmethod
    def launch(*inputs: Any) -> Tensor:
        value, weight, gate, (mean, to, call) = inputs[:3], inputs[3], inputs[4:9], inputs[9:]
        like, by_head = _any(value), weight is not None and weight.dim() == 2
        m = Messages(call, like, weight, None, by_head, to == "source", mean, gathered=False)
        terms = Gated(_by_slot(m, value), _by_slot(m, gate), SlotTerms(), *gate[3:])
        out = empty(like, (m.positions if to == "edge" else m.csr.rows, *m.columns))
        if m.positions == 0 or (to == "edge" and m.csr.has_gaps):
            out.zero_()
        if m.positions and out.numel():
            select_gated(call.backend, m.device).gated(
                m, terms, "edges" if to == "edge" else "rows", out
            )
        return out

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        GatedSum.save(ctx, inputs, None)
        return GatedSum.launch(*inputs)

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.above, ctx.below, ctx.mean, ctx.to, ctx.call = inputs[7:]
        ctx.save_for_backward(
            *(inputs[:3] if ctx.needs_input_grad[3] else [None] * 3), *inputs[3:7]
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        value, weight, gate = saved[:3], saved[3], saved[4:]
        other, grad_weight = Terms(**{ctx.to: grad.contiguous()}), None
        if needs[3]:
            options = (ctx.above, ctx.below, ctx.mean, weight.dim() == 2, ctx.call)
            grad_weight = run("gated_dot", *value, *other, *gate, *options)
        return (*_to_each(needs[:3], ctx, other, weight, gate), grad_weight, *[None] * 8)

    @staticmethod
    def tangent(inputs: Sequence[Any], output: Any, tangents: Gradients) -> Tensor | None:
        return add_up(
            _unless_absent("gated_sum", tangents[:3], *tangents[:3], *inputs[3:]),
            _unless_absent("gated_sum", tangents[3:4], *inputs[:3], tangents[3], *inputs[4:]),
        )


@primitive("gated_dot")
class GatedDot(Primitive):
    """Inputs: three terms, three others, the gate's five fields, mean, by_head, call."""

    @staticmethod
    def launch(*inputs: Any) -> Tensor:
        value, other, gate, (mean, by_head, call) = (
            inputs[:3],
            inputs[3:6],
            inputs[6:11],
            inputs[11:],
        )
        m = Messages(call, _any(value), None, None, by_head, False, mean, gathered=False)
        terms = Gated(_by_slot(m, value), _by_slot(m, gate), _by_slot(m, other), *gate[3:])
        out = per_edge_output(m, _any(value), by_head)
        if m.positions and m.width:
            select_gated(call.backend, m.device).gated(m, terms, "dots", out)
        return out

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        GatedDot.save(ctx, inputs, None)
        return GatedDot.launch(*inputs)

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.above, ctx.below, ctx.mean, _, ctx.call = inputs[9:]
        ctx.save_for_backward(*inputs[:9])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        saved, needs, grad = ctx.saved_tensors, ctx.needs_input_grad, grad.contiguous()
        value, other, gate = saved[:3], saved[3:6], saved[6:]
        of_value = _to_each(needs[:3], ctx, other, grad, gate)
        return (*of_value, *_to_each(needs[3:6], ctx, value, grad, gate), *[None] * 8)

    @staticmethod
    def tangent(inputs: Sequence[Any], output: Any, tangents: Gradients) -> Tensor | None:
        return add_up(
            _unless_absent("gated_dot", tangents[:3], *tangents[:3], *inputs[3:]),
            _unless_absent("gated_dot", tangents[3:6], *inputs[:3], *tangents[3:6], *inputs[6:]),
        )


def _constant(gate: Gate) -> list[Any]:
    terms = [None if term is None else term.detach() for term in gate[:3]]
    return [*terms, float(gate.above), float(gate.below)]


def gated_sum(
    call: Call,
    value: Terms,
    weight: Tensor | None = None,
    gate: Gate = OPEN,
    *,
    mean: bool = False,
    to: str = "target",
) -> Tensor:
    """The messages weight * keep * scale * gate * value, summed by "source", "target" or "edge"."""
    return run("gated_sum", *value, weight, *_constant(gate), mean, to, call)


def gated_dot(call: Call, value: Terms, other: Terms, gate: Gate, by_head: bool) -> Tensor:
    """Each edge's keep * scale * gate * value, dotted with its `other`."""
    return run("gated_dot", *value, *other, *_constant(gate), False, by_head, call)
