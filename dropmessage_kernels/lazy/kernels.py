"""Recognises the steps that a kernel written by hand computes: the sources' rows times weights,
and the dot product of a source's row with a target's. All others become a generated kernel.

No digit is lost on the way: a factor or a map never moves across a sum.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.interface import REAL, Call, real_dtype
from ..mask import Mask
from ..ops.linear import dot_messages
from ..ops.message import reduce_messages
from .record import Step, ancestry

Compute = Callable[[Step], Tensor]
"""Gives a step's value: for each node if it depends on one end alone, and else for each edge."""
Factor = Step | Tensor | float


class Product(NamedTuple):
    source: Step
    factors: tuple[tuple[Factor, bool], ...]  # each with whether it divides


class Dot(NamedTuple):
    """Of each head."""

    source: Step
    target: Step
    like: Step  # their product


def _same_elements(step: Step) -> Step:
    """Looks through the steps that change only the shape, or widen the dtype."""
    while step.end == "edge" and step.rows is None and step.op in ("reshape", "cast"):
        (parent,) = step.parents
        if parent.dtype not in REAL or torch.promote_types(parent.dtype, step.dtype) != step.dtype:
            break
        step = parent
    return step


def _heads(factor: Factor, columns: tuple[int, ...]) -> int | None:
    """Over how many groups of adjacent columns a factor varies, if it is a weight."""
    if not isinstance(factor, Step):
        return 1 if not isinstance(factor, Tensor) or factor.numel() == 1 else None
    varying = len(columns)
    while varying and factor.columns[varying - 1] == 1:
        varying -= 1
    fits = factor.columns[:varying] == columns[:varying] and (varying < len(columns) or not columns)
    return factor.width if fits else None


def _weighed(step: Step) -> tuple[Step, Factor, int] | None:
    """What the step multiplies or divides by a weight, that weight, and its number of heads."""
    if step.rows is not None or step.op not in ("neg", "mul", "truediv"):
        return None
    first, second = (step.args[0], -1) if step.op == "neg" else step.args
    pairs = [(first, second), (second, first)] if step.op == "mul" else [(first, second)]
    if isinstance(second, Step) and second.end == "source":
        pairs = pairs[::-1]  # in a message of one column, either may be the weight
    for wide, factor in pairs:
        heads = _heads(factor, step.columns)
        if heads is None or not isinstance(wide, Step) or (wide.width == 1 and step.width > 1):
            continue
        all_heads_share = wide.end == "source" and wide.width * heads == step.width
        if wide.width == step.width or all_heads_share:
            return wide, factor, heads
    return None


def _learns_from_nodes(factors: list[tuple[Factor, bool]]) -> bool:
    """Then building the weights would take a gather, whose gradient a GPU adds up with atomics."""
    steps = ancestry([factor for factor, _ in factors if isinstance(factor, Step)])
    gathers = [step for step in steps if step.op == "gather" and step.rows is None]
    return any([gather.sample.requires_grad for gather in gathers])  # noqa: C419


def match(last: Step) -> Product | None:
    step, heads = _same_elements(last), 1
    factors: list[tuple[Factor, bool]] = []
    while step.end == "edge" and step.dtype in REAL:
        if (found := _weighed(step)) is None:
            return None
        wide, factor, own = found
        if own > 1 and heads not in (1, own):
            return None
        factors.append((factor, step.op == "truediv"))
        step, heads = _same_elements(wide), max(heads, own)
    fits = step.end == "source" and step.dtype in REAL and not _learns_from_nodes(factors)
    return Product(step, tuple(factors[::-1])) if fits else None


def _by_head(nodes: Tensor, like: Step, heads: int) -> Tensor:
    """In the shape `[rows, heads, columns]`, or without the heads if there is one."""
    nodes, shape = (
        nodes.to(like.dtype),
        (heads, like.width // heads) if heads > 1 else (like.width,),
    )
    if math.prod(nodes.shape[1:]) != like.width:
        return nodes.reshape(nodes.shape[0], 1, -1).expand(-1, heads, -1)
    return nodes if nodes.shape[1:] == shape else nodes.reshape(nodes.shape[0], *shape)


def _weight(product: Product, rows_of: Compute, like: Step, edges: int) -> Tensor | None:
    """`[edges, heads]`. A quotient's derivative holds a square, which float32 may not."""
    weight, real = None, real_dtype(like.dtype)
    wide = torch.float64 if any(divides for _, divides in product.factors) else real
    for factor, divides in product.factors:
        if isinstance(factor, Step):
            factor = rows_of(factor).reshape(edges, factor.width)
        elif not isinstance(factor, Tensor):
            factor = torch.ones((), dtype=wide, device=like.sample.device) * factor
        factor = factor.to(like.sample.device, wide)
        factor = factor if factor.dim() == 2 else factor.reshape(1, 1)
        factor = factor.reciprocal() if divides else factor
        weight = factor if weight is None else weight * factor
    return None if weight is None else weight.to(real).expand(edges, -1)


def can_reduce(product: Product, how: str, mask: Mask) -> bool:
    # Ties are found by comparing x with the result, which a weight or a mask rules out.
    is_scaled = len(product.factors) > 0 or mask.seed is not None
    shares = how in ("amax", "amin") and not (is_scaled and torch.is_grad_enabled())
    return shares or how in ("sum", "mean", "max", "min")


def reduce_product(
    call: Call, product: Product, like: Step, how: str, nodes: Tensor, rows_of: Compute
) -> Tensor:
    """Masks and reduces in one kernel."""
    weight = _weight(product, rows_of, like, call.plan.positions)
    heads = 1 if weight is None else weight.shape[1]
    weight = weight.squeeze(1) if weight is not None and heads == 1 else weight
    x = _by_head(nodes, like, heads)
    shares = how in ("amax", "amin") and weight is None and call.mask.seed is None
    out = reduce_messages(call, x, weight, how.removeprefix("a"), shares)
    return out if out.shape[1:] == like.columns else out.view(out.shape[0], *like.columns)


def match_dot(step: Step) -> Dot | None:
    """A sum over the last axis."""
    if step.op != "sum" or step.options["dim"] != len(step.parents[0].columns):
        return None
    summed = step.parents[0]
    if summed.op != "mul" or summed.rows is not None or summed.dtype not in REAL:
        return None
    whole = [_same_elements(parent) for parent in summed.parents if parent.width == summed.width]
    by_end = {factor.end: factor for factor in whole if factor.dtype in REAL}
    has_both = "source" in by_end and "target" in by_end
    return Dot(by_end["source"], by_end["target"], summed) if has_both else None


def dot(call: Call, found: Dot, compute: Compute) -> Tensor:
    heads = math.prod(found.like.columns[:-1])
    x = _by_head(compute(found.source), found.like, heads)
    y = _by_head(compute(found.target), found.like, heads)
    return dot_messages(call, x, y, heads > 1)
