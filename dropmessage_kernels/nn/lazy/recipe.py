"""A per-edge tensor, described by the tensors that it would be computed from."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends.interface import Call, real_dtype
from ...ops.gated import OPEN, Gate, Terms, gated_dot, gated_sum
from ...ops.linear import dot_messages
from ...ops.message import reduce_messages


class Recipe(NamedTuple):
    """weight * gate * value * other, on each edge.

    A term has one row for each node or edge, in any shape: a view changes `columns` alone, and
    costs no operation. `weight` is `[E, H]`, for H equal groups of adjacent columns.
    """

    value: Terms
    columns: tuple[int, ...]  # the tensor's shape without the edge axis
    axis: int  # where that axis is
    dtype: torch.dtype
    gate: Gate | None = None
    weight: Tensor | None = None
    other: Terms | None = None

    @property
    def width(self) -> int:
        return math.prod(self.columns)

    @property
    def is_sum(self) -> bool:
        """Whether it is the plain sum of its terms."""
        return self.gate is None and self.weight is None and self.other is None

    def shape(self, edges: int) -> tuple[int, ...]:
        return (*self.columns[: self.axis], edges, *self.columns[self.axis :])

    def tensors(self) -> list[Tensor]:
        value, _, _, _, gate, weight, other = self
        found = (*value, *(() if gate is None else gate[:3]), weight, *(other or ()))
        return [tensor for tensor in found if tensor is not None]


def shaped(term: Tensor, columns: tuple[int, ...]) -> Tensor:
    same = term.dim() == len(columns) + 1 and term.shape[1:] == columns
    return term if same else term.reshape(term.shape[0], *columns)


def _in_place_of(recipe: Recipe, rows: Tensor) -> Tensor:
    rows = shaped(rows, recipe.columns)
    return rows.movedim(0, recipe.axis) if recipe.axis else rows


def recipe_of(tensor: Tensor, term: str, axis: int) -> Recipe:
    """`tensor` as the one term: "source", "target" or "edge"."""
    axis %= tensor.dim()
    rows = tensor.movedim(axis, 0) if axis else tensor
    return Recipe(Terms(**{term: rows}), tuple(rows.shape[1:]), axis, tensor.dtype)


def gather(recipe: Recipe, source: Tensor, target: Tensor) -> Tensor:
    """The tensor itself, in plain torch. `source` and `target` are the edges' ends."""

    def add_up(terms: tuple[Tensor | None, ...]) -> Tensor:
        parts = [
            shaped(term if index is None else term.index_select(0, index), recipe.columns)
            for term, index in zip(terms, (source, target, None), strict=True)
            if term is not None
        ]
        return sum(parts[1:], parts[0])

    out, gate = add_up(recipe.value), recipe.gate
    if gate is not None:
        same = all(a is b for a, b in zip(gate[:3], recipe.value, strict=True))
        if same:
            out = out.relu() if gate.below == 0 else torch.nn.functional.leaky_relu(out, gate.below)
        else:
            out = out.where(add_up(gate[:3]) > 0, out * gate.below)
    if recipe.weight is not None:
        heads = recipe.weight.shape[1]
        out = shaped(out, (heads, recipe.width // heads)) * recipe.weight.to(out.dtype).unsqueeze(2)
    if recipe.other is not None:
        out = shaped(out, recipe.columns) * add_up(recipe.other)
    return _in_place_of(recipe, out).contiguous()


def _for_kernel(recipe: Recipe, heads: int) -> tuple[Terms, Gate, Terms]:
    """The value, the gate and the other factor, in one shape that has `heads` if there are any."""
    columns = recipe.columns
    if heads > 1 or len(columns) not in (1, 2):
        columns = (heads, recipe.width // heads)
    gate, other = recipe.gate or OPEN, recipe.other or Terms()
    terms: Any = [
        t if t is None else shaped(t, columns) for t in (*recipe.value, *gate[:3], *other)
    ]
    return Terms(*terms[:3]), Gate(*terms[3:6], *gate[3:]), Terms(*terms[6:])


def _is_source(terms: Terms) -> bool:
    return terms.target is None and terms.edge is None


def _is_target(terms: Terms) -> bool:
    return terms.source is None and terms.edge is None


def dot(recipe: Recipe, call: Call) -> Tensor:
    """The sum over the last axis, as `[E, heads]` or `[E]`, without the weight."""
    heads = math.prod(recipe.columns[:-1])
    value, gate, other = _for_kernel(recipe, heads)
    if recipe.other is None:
        like = next(term for term in value if term is not None)
        other = Terms(target=like.new_ones((call.plan.targets, *like.shape[1:])))
    if recipe.gate is None and _is_target(value) and _is_source(other):
        value, other = other, value
    if recipe.gate is None and _is_source(value) and _is_target(other):
        assert value.source is not None
        assert other.target is not None
        return dot_messages(call, value.source, other.target, heads > 1).to(recipe.dtype)
    return gated_dot(call, value, other, gate, heads > 1).to(recipe.dtype)


def can_reduce(recipe: Recipe, reduce: str) -> bool:
    plain = recipe.gate is None and _is_source(recipe.value)
    return recipe.other is None and (plain or reduce in ("sum", "mean"))


def reduce_recipe(recipe: Recipe, call: Call, reduce: str, shares_ties: bool) -> Tensor:
    """Masks and aggregates in one kernel."""
    weight, heads = recipe.weight, 1
    if weight is not None:
        weight, heads = weight.to(real_dtype(recipe.dtype)), weight.shape[1]
        weight = weight.squeeze(1) if heads == 1 else weight
    value, gate, _ = _for_kernel(recipe, heads)
    if recipe.gate is None and value.source is not None and _is_source(value):
        out = reduce_messages(call, value.source, weight, reduce, shares_ties and weight is None)
    else:
        out = gated_sum(call, value, weight, gate, mean=reduce == "mean")
    return _in_place_of(recipe, out)
