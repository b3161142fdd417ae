"""Which torch functions keep a lazy value lazy, by their names.

A rule takes the session, the function and its arguments, in which recipes stand for lazy values.
It returns a recipe, a real tensor, or None to have the values gathered.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import algebra
from .recipe import Recipe, dot, shaped

Result = Recipe | Tensor | None
Rule = Callable[..., Result]
RULES: dict[str, Rule] = {}

VIEWS = ("view", "reshape", "flatten", "unflatten", "unsqueeze", "squeeze", "__getitem__")
"""Their result shares memory with their argument."""


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _keeps_all(index: Any) -> bool:
    whole = isinstance(index, slice) and (index.start, index.stop, index.step) == (None,) * 3
    return whole or index is None or index is Ellipsis


@_rule(*VIEWS)
def _view(session: Any, func: Any, x: Any, *args: Any, **kwargs: Any) -> Result:
    if not isinstance(x, Recipe) or any(isinstance(a, (torch.dtype, Tensor, Recipe)) for a in args):
        return None
    if func.__name__ == "__getitem__":
        indices = args[0] if isinstance(args[0], tuple) else args
        if not all(_keeps_all(index) for index in indices):
            return None
    if "dtype" in kwargs:
        return None
    return algebra.reshape(x, session.shape_after(func, x, args, kwargs))


@_rule("to", "float", "double", "half", "bfloat16", "type_as", "contiguous")
def _cast(session: Any, func: Any, x: Any, *args: Any, **kwargs: Any) -> Result:
    if not isinstance(x, Recipe) or "copy" in kwargs or "memory_format" in kwargs:
        return None
    probe = x.tensors()[0].new_empty(0)
    others = [a.tensors()[0] if isinstance(a, Recipe) else a for a in args]
    result = func(probe, *others, **kwargs)
    return algebra.cast(x, result.dtype) if result.device == probe.device else None


@_rule("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")
def _new(session: Any, func: Any, x: Any, *args: Any, **kwargs: Any) -> Result:
    lazy_arguments = any(isinstance(value, Recipe) for value in args)
    return None if lazy_arguments else func(x.tensors()[0], *args, **kwargs)


@_rule("dropout")
def _dropout(
    session: Any, func: Any, x: Recipe, p: float = 0.5, training: bool = True, **kwargs: Any
) -> Result:
    return x if p == 0 or not kwargs.get("train", training) else None


def _is_narrow(recipe: Recipe, beside: Recipe) -> bool:
    return recipe.width < beside.width and recipe.columns[-1:] == (1,)


@_rule("mul", "multiply", "__mul__", "__rmul__")
def _multiply(session: Any, func: Any, a: Any, b: Any = None, **kwargs: Any) -> Result:
    if not isinstance(a, Recipe) or (isinstance(b, Recipe) and _is_narrow(a, b)):
        a, b = b, a
    if isinstance(b, Recipe) and _is_narrow(b, a):
        b = session.gather(b)  # one number for each edge and head: a weight
    if kwargs:
        return None
    if isinstance(b, Recipe):
        return algebra.multiply_recipes(a, b)
    if isinstance(b, Tensor):
        return algebra.multiply_tensor(a, b, session.edges, session.targets)
    return algebra.scale(a, lambda t: t * b, session.edges) if isinstance(b, (int, float)) else None


@_rule("div", "divide", "true_divide", "__truediv__")
def _divide(session: Any, func: Any, a: Any, b: Any = None, **kwargs: Any) -> Result:
    if kwargs or not isinstance(a, Recipe):
        return None
    if isinstance(b, (int, float)):
        return algebra.scale(a, lambda t: t / b, session.edges) if b != 0 else None
    if isinstance(b, Recipe) and _is_narrow(b, a):
        b = session.gather(b)
    if not isinstance(b, Tensor) or (b.dim() and b.shape[-1] != 1) or b.is_complex():
        return None
    dtype = torch.promote_types(a.dtype, b.dtype) if b.dim() else a.dtype
    return _multiply(session, func, a, b.to(dtype).reciprocal())


@_rule("neg", "negative", "__neg__")
def _negate(session: Any, func: Any, x: Any, **kwargs: Any) -> Result:
    if isinstance(x, Recipe):
        return None if kwargs else algebra.negate(x, session.edges)
    return -x if isinstance(x, (int, float)) or x.dtype != torch.bool else None


@_rule("add", "__add__", "__radd__")
def _add(session: Any, func: Any, a: Any, b: Any = None, **kwargs: Any) -> Result:
    a, b = (a, b) if isinstance(a, Recipe) else (b, a)
    if kwargs or a is None:
        return None
    if isinstance(b, Recipe):
        return algebra.add_recipes(a, b)
    if isinstance(b, Tensor):
        return algebra.add_tensor(a, b, session.edges)
    return algebra.shift(a, b) if isinstance(b, (int, float)) else None


@_rule("sub", "subtract", "__sub__", "rsub", "__rsub__")
def _subtract(session: Any, func: Any, a: Any, b: Any = None, **kwargs: Any) -> Result:
    a, b = (b, a) if func.__name__ in ("rsub", "__rsub__") else (a, b)
    if kwargs or a is None or not isinstance(b, (Recipe, Tensor, int, float)):
        return None
    if isinstance(b, Tensor) and not b.is_floating_point():
        return None
    return _add(session, func, a, _negate(session, func, b))


@_rule("relu")
def _relu(session: Any, func: Any, x: Recipe, inplace: bool = False) -> Result:
    return None if inplace else algebra.rectify(x, 0.0)


@_rule("leaky_relu")
def _leaky_relu(
    session: Any, func: Any, x: Recipe, negative_slope: float = 0.01, inplace: bool = False
) -> Result:
    return None if inplace else algebra.rectify(x, float(negative_slope))


@_rule("tanh", "sigmoid")
def _squash(session: Any, func: Any, x: Recipe, **kwargs: Any) -> Result:
    return None if kwargs else algebra.on_nodes(x, func)


def _maps(x: Any, matrix: Any, side: int) -> bool:
    is_matrix = isinstance(matrix, Tensor) and matrix.dim() == 2
    return is_matrix and isinstance(x, Recipe) and x.columns[-1:] == (matrix.shape[side],)


@_rule("linear")
def _linear(session: Any, func: Any, x: Any, weight: Any = None, bias: Any = None) -> Result:
    if not _maps(x, weight, 1) or isinstance(bias, Recipe):
        return None
    mapped = algebra.map_last_axis(x, lambda nodes: F.linear(nodes, weight))
    if mapped is None or bias is None:
        return mapped
    return algebra.add_tensor(mapped, bias.to(mapped.dtype), session.edges)


@_rule("matmul", "__matmul__")
def _matmul(session: Any, func: Any, x: Any, matrix: Any = None, **kwargs: Any) -> Result:
    if kwargs or not _maps(x, matrix, 0):
        return None
    return algebra.map_last_axis(x, lambda nodes: nodes @ matrix)


@_rule("sum")
def _sum(
    session: Any, func: Any, x: Recipe, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Result:
    rank = len(x.columns) + 1
    if kwargs or x.axis != 0 or rank < 2 or not isinstance(dim, int) or dim not in (-1, rank - 1):
        return None
    if x.is_sum:
        return algebra.map_last_axis(x, lambda nodes: nodes.sum(-1, keepdim))
    heads = math.prod(x.columns[:-1])
    if not session.can_plan or (x.weight is not None and heads % x.weight.shape[1]):
        return None
    out = dot(x, session.unmasked_call())
    session.note_dot(x)
    if x.weight is not None:
        groups = x.weight.shape[1]
        out = shaped(out, (groups, heads // groups)) * x.weight.to(x.dtype).unsqueeze(2)
    out = shaped(out, (*x.columns[:-1], *[1] * keepdim))
    return out if out.is_cpu else out.to(out.new_empty(0).sum().dtype)  # autocast sums in float32
