"""The arithmetic under which a recipe stays a recipe. Each function returns None otherwise."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...backends.interface import REAL
from ...ops.gated import Gate, Terms
from .recipe import Recipe, shaped

Change = Callable[[Tensor], Tensor]


def _each(terms: Any, change: Change) -> Terms:
    return Terms(*[None if term is None else change(term) for term in terms[:3]])


def _with(
    recipe: Recipe,
    value: Terms | None = None,
    columns: tuple[int, ...] | None = None,
    dtype: torch.dtype | None = None,
    gate: Gate | None = None,
    weight: Tensor | None = None,
    other: Terms | None = None,
) -> Recipe:
    """Like `_replace`, which is slower and which the compiler does not always follow."""
    return Recipe(
        value or recipe.value,
        recipe.columns if columns is None else columns,
        recipe.axis,
        dtype or recipe.dtype,
        gate or recipe.gate,
        recipe.weight if weight is None else weight,
        other or recipe.other,
    )


def _everywhere(recipe: Recipe, change: Change, **changed: Any) -> Recipe:
    """Changes the terms of the value, the gate and the other factor alike."""
    value, gate, other = _each(recipe.value, change), recipe.gate, recipe.other
    if gate is not None:
        gate = Gate(*_each(gate, change), gate.above, gate.below)
    other = None if other is None else _each(other, change)
    return _with(recipe, value=value, gate=gate, other=other, **changed)


def cast(recipe: Recipe, dtype: torch.dtype) -> Recipe | None:
    if dtype == recipe.dtype:
        return recipe
    return _everywhere(recipe, lambda term: term.to(dtype), dtype=dtype) if dtype in REAL else None


def reshape(recipe: Recipe, shape: tuple[int, ...]) -> Recipe | None:
    """To a shape with as many elements, if that keeps each edge's row to itself."""
    axis = recipe.axis
    if len(shape) <= axis or tuple(shape[:axis]) != recipe.columns[:axis]:
        return None
    columns = (*shape[:axis], *shape[axis + 1 :])
    return _with(recipe, columns=columns) if math.prod(columns) == recipe.width else None


def _broadcast(recipe: Recipe, columns: tuple[int, ...]) -> Recipe | None:
    """To the columns that it has together with others of its rank."""
    if columns == recipe.columns:
        return recipe
    if any(a != b and a != 1 and b != 1 for a, b in zip(recipe.columns, columns, strict=True)):
        return None
    wide = tuple([b if a == 1 else a for a, b in zip(recipe.columns, columns, strict=True)])
    if wide == recipe.columns:
        return recipe
    if not recipe.is_sum or recipe.value.edge is not None:
        return None
    old = recipe.columns
    return _everywhere(recipe, lambda term: shaped(term, old).expand(-1, *wide), columns=wide)


def _align(recipe: Recipe, tensor: Tensor, edges: int) -> tuple[Recipe, Tensor] | None:
    """Both in their common dtype, and the tensor with the edge axis first, of length 1 or E."""
    rank, like = len(recipe.columns) + 1, recipe.tensors()[0]
    if tensor.dim() > rank or tensor.layout != torch.strided or tensor.is_complex():
        return None
    if tensor.device != like.device and tensor.dim():
        return None
    dtype = torch.promote_types(recipe.dtype, tensor.dtype) if tensor.dim() else recipe.dtype
    if tensor.dim() < rank:
        tensor = tensor.to(like.device).reshape((1,) * (rank - tensor.dim()) + tuple(tensor.shape))
    tensor = tensor.movedim(recipe.axis, 0) if recipe.axis else tensor
    promoted = cast(recipe, dtype)
    if promoted is None or not (tensor.shape[0] == edges or tensor.shape[0] == 1):
        return None
    widened = _broadcast(promoted, tuple(tensor.shape[1:]))
    return None if widened is None else (widened, tensor.to(dtype))


def weigh(recipe: Recipe, weight: Tensor) -> Recipe | None:
    if recipe.weight is None:
        return _with(recipe, weight=weight)
    few, many = (weight, recipe.weight)[:: 1 if weight.shape[1] <= recipe.weight.shape[1] else -1]
    if many.shape[1] % few.shape[1]:
        return None
    product = many.unflatten(1, (few.shape[1], -1)) * few.unsqueeze(2)
    return _with(recipe, weight=product.flatten(1))


def scale(recipe: Recipe, change: Change, edges: int) -> Recipe | None:
    """`change` multiplies with a number. It goes to the weight or the nodes, which are small."""
    if recipe.weight is not None:
        return _with(recipe, weight=change(recipe.weight))
    if recipe.value.edge is None:
        return _with(recipe, value=_each(recipe.value, change))
    return weigh(recipe, change(recipe.value.edge.new_ones(edges, 1)))


def multiply_tensor(recipe: Recipe, tensor: Tensor, edges: int, targets: int) -> Recipe | None:
    aligned = _align(recipe, tensor, edges)
    if aligned is None:
        return None
    recipe, tensor = aligned
    if tensor.shape[0] == edges:
        varying = len(recipe.columns)
        while varying and tensor.shape[varying] == 1:
            varying -= 1
        if tuple(tensor.shape[1 : varying + 1]) != recipe.columns[:varying]:
            return None
        heads = math.prod(recipe.columns[:varying])
        if heads == 1 or heads < recipe.width or recipe.columns[-1] == 1:
            return weigh(recipe, shaped(tensor, (heads,)))
        other = Terms(edge=tensor)
    elif recipe.value.edge is None:
        columns = recipe.columns
        return _with(recipe, value=_each(recipe.value, lambda t: shaped(t, columns) * tensor))
    else:
        other = Terms(target=tensor.expand(targets, *recipe.columns))
    return _with(recipe, other=other) if recipe.other is None else None


def _together(a: Recipe, b: Recipe) -> tuple[Recipe, Recipe] | None:
    if a.axis != b.axis or len(a.columns) != len(b.columns):
        return None
    dtype = torch.promote_types(a.dtype, b.dtype)
    first, second = _broadcast(a, b.columns), _broadcast(b, a.columns)
    if first is None or second is None:
        return None
    first, second = cast(first, dtype), cast(second, dtype)
    return None if first is None or second is None else (first, second)


def multiply_recipes(a: Recipe, b: Recipe) -> Recipe | None:
    pair = _together(a, b) if b.is_sum else _together(b, a)
    if pair is None or not pair[1].is_sum or pair[0].other is not None:
        return None
    return _with(pair[0], other=pair[1].value)


def add_recipes(a: Recipe, b: Recipe) -> Recipe | None:
    pair = _together(a, b) if a.is_sum and b.is_sum else None
    if pair is None:
        return None
    columns = pair[0].columns
    terms = [
        x if y is None else y if x is None else shaped(x, columns) + shaped(y, columns)
        for x, y in zip(pair[0].value, pair[1].value, strict=True)
    ]
    return _with(pair[0], value=Terms(*terms))


def shift(recipe: Recipe, offset: Any) -> Recipe | None:
    """Adds a number, or a row that is the same for every edge, to one term."""
    source, target, edge = recipe.value
    if not recipe.is_sum:
        return None
    if source is not None:
        return _with(recipe, value=Terms(shaped(source, recipe.columns) + offset, target, edge))
    if target is None:
        return None
    return _with(recipe, value=Terms(None, shaped(target, recipe.columns) + offset, edge))


def add_tensor(recipe: Recipe, tensor: Tensor, edges: int) -> Recipe | None:
    aligned = _align(recipe, tensor, edges) if recipe.is_sum else None
    if aligned is None:
        return None
    recipe, tensor = aligned
    if tensor.shape[0] != edges:
        return shift(recipe, tensor)
    if tuple(tensor.shape[1:]) != recipe.columns:
        return None
    return add_recipes(recipe, _with(recipe, value=Terms(edge=tensor)))


def negate(recipe: Recipe, edges: int) -> Recipe | None:
    return scale(recipe, torch.neg, edges)


def on_nodes(recipe: Recipe, change: Change) -> Recipe | None:
    """Any elementwise function, of a value that depends on one end alone."""
    source, target, edge = recipe.value
    if not recipe.is_sum or edge is not None or (source is not None and target is not None):
        return None
    return _with(recipe, value=_each(recipe.value, change))


def rectify(recipe: Recipe, slope: float) -> Recipe | None:
    single = on_nodes(
        recipe, torch.relu if slope == 0 else lambda x: torch.nn.functional.leaky_relu(x, slope)
    )
    if single is not None or not recipe.is_sum:
        return single
    return _with(recipe, gate=Gate(*recipe.value, 1.0, slope))


def map_last_axis(recipe: Recipe, linear: Change) -> Recipe | None:
    """A linear map of the last axis, applied to each node instead of each edge."""
    if not recipe.is_sum or recipe.value.edge is not None or recipe.axis == len(recipe.columns):
        return None
    mapped = _each(recipe.value, lambda term: linear(shaped(term, recipe.columns)))
    like = next(term for term in mapped if term is not None)
    return Recipe(mapped, tuple(like.shape[1:]), recipe.axis, like.dtype)
