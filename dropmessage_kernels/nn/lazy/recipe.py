"""A per-edge tensor, described by the tensors that it would be computed from."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...backends.interface import Call, real_dtype
from ...ops.gated import OPEN, Gate, Terms, gated_dot, gated_sum
from ...ops.linear import dot_messages
from ...ops.message import reduce_messages


class Recipe(NamedTuple):
    """weight * gate * value * other, on each edge.

    Every term is a matrix with the columns flattened. `weight` is `[E, H]`, for H equal groups of
    adjacent columns.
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
        gate = () if self.gate is None else self.gate[:3]
        found = (*self.value, *gate, self.weight, *(self.other or ()))
        return [tensor for tensor in found if isinstance(tensor, Tensor)]


def flatten_columns(tensor: Tensor, axis: int) -> Tensor:
    if axis == 0 and tensor.dim() == 2:
        return tensor
    return tensor.movedim(axis, 0).unsqueeze(-1).flatten(1)


def unflatten_columns(matrix: Tensor, recipe: Recipe) -> Tensor:
    if recipe.axis == 0 and matrix.shape[1:] == recipe.columns:
        return matrix
    return matrix.reshape(matrix.shape[0], *recipe.columns).movedim(0, recipe.axis)


def recipe_of(tensor: Tensor, term: str, axis: int) -> Recipe:
    """`tensor` as the one term: "source", "target" or "edge"."""
    axis, shape = axis % tensor.dim(), tuple(tensor.shape)
    value = Terms(**{term: flatten_columns(tensor, axis)})
    return Recipe(value, shape[:axis] + shape[axis + 1 :], axis, tensor.dtype)


def gather(recipe: Recipe, source: Tensor, target: Tensor) -> Tensor:
    """The tensor itself, in plain torch. `source` and `target` are the edges' ends."""

    def add_up(terms: tuple[Tensor | None, ...]) -> Tensor:
        parts = [
            term if index is None else term.index_select(0, index)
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
        heads = out.unflatten(1, (recipe.weight.shape[1], -1))
        out = (heads * recipe.weight.to(out.dtype).unsqueeze(2)).flatten(1)
    if recipe.other is not None:
        out = out * add_up(recipe.other)
    return unflatten_columns(out, recipe).contiguous()


def _by_head(terms: tuple[Tensor | None, ...], heads: int) -> list[Tensor | None]:
    if heads == 1:
        return list(terms)
    return [None if term is None else term.unflatten(1, (heads, -1)) for term in terms]


def _gate_by_head(gate: Gate | None, heads: int) -> Gate:
    if gate is None:
        return OPEN
    source, target, edge = _by_head(gate[:3], heads)
    return Gate(source, target, edge, gate.above, gate.below)


def _only(terms: Terms, place: int) -> bool:
    return all((term is not None) == (i == place) for i, term in enumerate(terms))


def dot(recipe: Recipe, call: Call) -> Tensor:
    """The sum over the last axis, as `[E, heads]`, without the weight."""
    heads, other = math.prod(recipe.columns[:-1]), recipe.other
    if other is None:
        other = Terms(target=recipe.tensors()[0].new_ones((call.plan.targets, recipe.width)))
    value, other = Terms(*_by_head(recipe.value, heads)), Terms(*_by_head(other, heads))
    if recipe.gate is None and _only(value, 1) and _only(other, 0):
        value, other = other, value
    if recipe.gate is None and _only(value, 0) and _only(other, 1):
        assert value.source is not None
        assert other.target is not None
        out = dot_messages(call, value.source, other.target, heads > 1)
    else:
        out = gated_dot(call, value, other, _gate_by_head(recipe.gate, heads), heads > 1)
    return out.view(-1, heads).to(recipe.dtype)


def can_reduce(recipe: Recipe, reduce: str) -> bool:
    plain = recipe.gate is None and _only(recipe.value, 0)
    return recipe.other is None and (plain or reduce in ("sum", "mean"))


def reduce_recipe(recipe: Recipe, call: Call, reduce: str, shares_ties: bool) -> Tensor:
    """Masks and aggregates in one kernel."""
    weight, heads = recipe.weight, 1
    if weight is not None:
        weight, heads = weight.to(real_dtype(recipe.dtype)), weight.shape[1]
        weight = weight.squeeze(1) if heads == 1 else weight
    value = Terms(*_by_head(recipe.value, heads))
    if recipe.gate is None and value.source is not None and _only(value, 0):
        out = reduce_messages(call, value.source, weight, reduce, shares_ties and weight is None)
    else:
        gate = _gate_by_head(recipe.gate, heads)
        out = gated_sum(call, value, weight, gate, mean=reduce == "mean")
    return unflatten_columns(out, recipe)
