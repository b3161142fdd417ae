"""Recognises the steps that one kernel can compute.

No digit is lost on the way. A factor or a map never moves across a sum, and the kernels add their
terms in the order in which the steps do.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.interface import REAL, Call, real_dtype
from ..mask import Mask
from ..ops.gated import OPEN, Gate, Terms, gated_dot, gated_sum
from ..ops.linear import dot_messages
from ..ops.message import reduce_messages
from .record import Step

Compute = Callable[[Step], Tensor]
"""Gives a step's value: for each node if it depends on one end alone, and else for each edge."""


class Product(NamedTuple):
    """The factors, times the sum of the terms after a leaky ReLU."""

    terms: dict[str, tuple[Step, bool]]  # by end; whether it is subtracted
    slope: float | None = None
    factors: tuple[tuple[Any, bool], ...] = ()  # a number, a tensor or a step; whether it divides


def _same_elements(step: Step) -> Step:
    """Looks through the steps that change only the shape, or widen the dtype."""
    while step.end == "edge" and step.rows is None and step.op in ("reshape", "cast"):
        (parent,) = step.parents
        if parent.dtype not in REAL or torch.promote_types(parent.dtype, step.dtype) != step.dtype:
            break
        step = parent
    return step


def _terms(step: Step) -> dict[str, tuple[Step, bool]] | None:
    step = _same_elements(step)
    if step.dtype not in REAL:
        return None
    if step.end != "edge" or step.rows is not None:
        return {step.end: (step, False)}
    if step.op not in ("add", "sub") or len(step.parents) != 2:
        return None
    first, second = [_terms(p) if p.width == step.width else None for p in step.parents]
    if first is None or second is None or any(end in first for end in second):
        return None
    if any("edge" in part and len(part) > 1 for part in (first, second)):
        return None  # a kernel adds the edge's term last
    if step.op == "sub" and "edge" in second:
        return None  # negating it would build a matrix
    subtracts = step.op == "sub"
    return {**first, **{end: (s, minus != subtracts) for end, (s, minus) in second.items()}}


def _heads(factor: Any, columns: tuple[int, ...]) -> int | None:
    """Over how many groups of adjacent columns a factor varies, if it is a weight."""
    if not isinstance(factor, Step):
        return 1 if not isinstance(factor, Tensor) or factor.numel() == 1 else None
    varying = len(columns)
    while varying and factor.columns[varying - 1] == 1:
        varying -= 1
    fits = factor.columns[:varying] == columns[:varying] and (varying < len(columns) or not columns)
    return factor.width if fits else None


def match(step: Step) -> Product | None:
    step = _same_elements(step)
    terms = _terms(step)
    if terms is not None or step.dtype not in REAL:
        return None if terms is None else Product(terms)
    if step.op in ("relu", "leaky_relu"):
        terms, given = _terms(step.args[0]), [*step.args[1:], *step.options.values(), 0.01]
        return None if terms is None else Product(terms, 0.0 if step.op == "relu" else given[0])
    if step.op == "neg":
        pairs = [(step.args[0], -1)]
    elif step.op in ("mul", "truediv"):
        pairs = [(step.args[0], step.args[1]), (step.args[1], step.args[0])][
            : 1 + (step.op == "mul")
        ]
    else:
        return None
    for wide, factor in pairs:
        heads = _heads(factor, step.columns)
        if heads is None or not isinstance(wide, Step) or (wide.width == 1 and step.width > 1):
            continue
        if wide.width == step.width:
            found = match(wide)
        else:  # all heads send the same columns
            shared = wide.end != "edge" and wide.dtype in REAL and wide.width * heads == step.width
            found = Product({wide.end: (wide, False)}) if shared else None
        counts = [] if found is None else [getattr(f, "width", 1) for f, _ in found.factors]
        if found is not None and all(count in (1, heads) or heads == 1 for count in counts):
            return Product(*found[:2], (*found.factors, (factor, step.op == "truediv")))
    return None


def _tensors(terms: Any, compute: Compute, like: Step, heads: int) -> Terms:
    """In the shape `[rows, heads, columns]`, or without the heads if there is one."""
    found, shape = {}, (heads, like.width // heads) if heads > 1 else (like.width,)
    for end, (step, minus) in terms.items():
        term = compute(step).to(like.dtype)
        if step.width != like.width:
            term = term.reshape(term.shape[0], 1, -1).expand(-1, heads, -1)
        elif step.columns != shape:
            term = term.reshape(term.shape[0], *shape)
        found[end] = -term if minus else term
    return Terms(**found)


def _gate(product: Product, terms: Terms) -> Gate:
    return OPEN if product.slope is None else Gate(*terms, 1.0, product.slope)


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
    if how in ("sum", "mean"):
        return True
    # Ties are found by comparing x with the result, which a weight or a mask rules out.
    is_scaled = bool(product.factors) or mask.seed is not None
    shares = how in ("amax", "amin") and not (is_scaled and torch.is_grad_enabled())
    plain = product.slope is None and list(product.terms) == ["source"]
    return plain and (shares or how in ("max", "min"))


def reduce_product(
    call: Call, product: Product, like: Step, how: str, compute: Compute, rows_of: Compute
) -> Tensor:
    """Masks and reduces in one kernel."""
    weight = _weight(product, rows_of, like, call.plan.positions)
    heads = 1 if weight is None else weight.shape[1]
    weight = weight.squeeze(1) if weight is not None and heads == 1 else weight
    terms = _tensors(product.terms, compute, like, heads)
    if product.slope is None and terms.source is not None and len(product.terms) == 1:
        shares = how[0] == "a" and weight is None and call.mask.seed is None
        out = reduce_messages(call, terms.source, weight, how.removeprefix("a"), shares)
    else:
        out = gated_sum(call, terms, weight, _gate(product, terms), mean=how == "mean")
    return out if out.shape[1:] == like.columns else out.view(out.shape[0], *like.columns)


def match_dot(step: Step) -> tuple[Step, Product, Any] | None:
    """For a sum over the last axis: what is summed, and its two factors. The second is terms, a
    tensor that all edges share, or None."""
    if step.op != "sum" or step.options["dim"] != len(step.parents[0].columns):
        return None
    summed = step.parents[0]
    pairs: list[Any] = [(summed, None)]
    if summed.op == "mul" and summed.rows is None:
        pairs = [(summed.args[0], summed.args[1]), (summed.args[1], summed.args[0])]
    for value, other in pairs if summed.dtype in REAL else []:
        whole = [isinstance(s, Step) and s.width == summed.width for s in (value, other)]
        product = match(value) if whole[0] else None
        second = _terms(other) if whole[1] else other if isinstance(other, Tensor) else None
        if product is not None and not product.factors and (second is not None or other is None):
            return summed, product, second
    return None


def dot(call: Call, summed: Step, product: Product, second: Any, compute: Compute) -> Tensor:
    heads = math.prod(summed.columns[:-1])
    value = _tensors(product.terms, compute, summed, heads)
    like = next(term for term in value if term is not None)
    if isinstance(second, dict):
        other = _tensors(second, compute, summed, heads)
    else:
        row = like.new_ones(()) if second is None else second.to(like.device, like.dtype)
        row = row.expand(1, *summed.columns).reshape(1, *like.shape[1:])
        other = Terms(target=row.expand(call.plan.targets, *like.shape[1:]))
    for x, y in ((value, other), (other, value)) if product.slope is None else ():
        if all(term is None for term in (x.target, x.edge, y.source, y.edge)):
            assert x.source is not None
            assert y.target is not None
            return dot_messages(call, x.source, y.target, heads > 1)
    return gated_dot(call, value, other, _gate(product, value), heads > 1)
