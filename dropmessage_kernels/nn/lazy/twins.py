"""Traced lazy values: the tracer records PyG's gathers, and a recipe runs beside each result.

Where the recipe reaches a kernel, nothing uses the gather, and the compiler removes it.
"""

from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import ComptimeContext, comptime

from ...eager import is_traced
from .recipe import Recipe, recipe_of
from .rules import RULES
from .session import Ends, Session

_answer: list[int | None] = [None]  # carries a fact from `comptime`, which returns nothing


def _inspect(context: ComptimeContext) -> None:
    proxies: Any = context.get_local("tensors").as_proxy()
    twin = proxies[0].node
    made_here = twin.graph is context.graph() and twin.op != "placeholder"
    _answer[0] = sum(p.node.meta["example_value"]._version for p in proxies) if made_here else None


@torch.compiler.assume_constant_result
def _read_answer() -> int | None:
    return _answer[0]


def _count_writes(twin: Tensor, recipe: Recipe) -> int | None:
    """To a twin, to its recipe's tensors and to views of them. None where that cannot be known:
    after a graph break, and inside an autograd.Function or a checkpoint.

    Dynamo shows a mode no `twin[...] = value`, and makes `_version` a symbol, so this asks its
    fake tensors.
    """
    tensors = [twin, *recipe.tensors()]
    if torch.compiler.is_dynamo_compiling():
        comptime(_inspect)
        return _read_answer()
    if not is_traced() or any(tensor.is_inference() for tensor in tensors):
        return None
    return sum(tensor._version for tensor in tensors)


class Traced(Session):
    def __init__(self, ends: Ends) -> None:
        super().__init__(ends)
        self._grad_enabled = torch.is_grad_enabled()
        self._twins: list[tuple[Tensor, Recipe, int | None]] = []

    def _pair(self, twin: Tensor, recipe: Recipe) -> Tensor:
        self._twins.append((twin, recipe, _count_writes(twin, recipe)))
        return twin

    def lift(self, nodes: Tensor, end: str, node_dim: int) -> Tensor:
        index = self.ends.source if end == "source" else self.ends.target
        return self._pair(nodes.index_select(node_dim, index), recipe_of(nodes, end, node_dim))

    def recipe(self, value: Any) -> Recipe | None:
        for twin, recipe, writes in self._twins:
            if value is twin:
                unchanged = writes is not None and _count_writes(twin, recipe) == writes
                return recipe if unchanged else None
        return None

    def shape_after(self, view: Any, recipe: Recipe, args: Any, kwargs: Any) -> tuple[int, ...]:
        twin = next(twin for twin, known, _ in self._twins if known is recipe)
        return tuple(view(twin, *args, **kwargs).shape)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        applies = name in RULES and torch.is_grad_enabled() == self._grad_enabled
        found = [self.recipe(value) for value in args] if applies else []
        if all(recipe is None for recipe in found) or kwargs.get("inplace") or "out" in kwargs:
            return func(*args, **kwargs)
        values = [
            value if known is None else known for known, value in zip(found, args, strict=True)
        ]
        result = RULES[name](self, func, *values, **kwargs)
        if isinstance(result, Tensor):
            return result
        twin = func(*args, **kwargs)
        return twin if result is None else self._pair(twin, result)
