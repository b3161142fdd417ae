"""Traced lazy values: the tracer records PyG's gathers, and a recipe runs beside each result.

Where the recipe reaches a kernel, nothing uses the gather, and the compiler removes it.
"""

from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import ComptimeContext, comptime

from .recipe import Recipe, recipe_of
from .rules import RULES
from .session import Ends, Session

_answer = [False]  # carries a fact from `comptime`, which returns nothing, into the trace


def _inspect(context: ComptimeContext) -> None:
    proxy: Any = context.get_local("twin").as_proxy()
    node = proxy.node
    in_this_graph = node.graph is context.graph() and node.op != "placeholder"
    _answer[0] = in_this_graph and node.meta["example_value"]._version == 0


@torch.compiler.assume_constant_result
def _read_answer() -> bool:
    return _answer[0]


def _is_untouched(twin: Tensor) -> bool:
    """Whether nothing has written to it or to a view of it, and no graph break has built it.

    Dynamo shows a mode no `twin[...] = value`, and makes `_version` a symbol, so this asks its
    fake tensor.
    """
    comptime(_inspect)
    return _read_answer()


class Traced(Session):
    def __init__(self, ends: Ends, backend: str) -> None:
        super().__init__(ends, backend)
        self._twins: list[tuple[Tensor, Recipe]] = []
        self._by_dynamo = torch.compiler.is_dynamo_compiling()

    def lift(self, nodes: Tensor, end: str, node_dim: int) -> Tensor:
        twin = nodes.index_select(
            node_dim, self.ends.source if end == "source" else self.ends.target
        )
        # A recipe holds copies, which a later write cannot reach, and which the compiler removes.
        self._twins.append((twin, recipe_of(nodes.clone(), end, node_dim)))
        return twin

    def recipe(self, value: Any) -> Recipe | None:
        if self._by_dynamo != torch.compiler.is_dynamo_compiling():
            return None
        for twin, recipe in self._twins:
            if value is twin:
                untouched = _is_untouched(twin) if self._by_dynamo else twin._version == 0
                return recipe if untouched else None
        return None

    def shape_after(self, view: Any, recipe: Recipe, args: Any, kwargs: Any) -> tuple[int, ...]:
        twin = next(twin for twin, known in self._twins if known is recipe)
        return tuple(view(twin, *args, **kwargs).shape)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        found = [self.recipe(value) for value in args] if name in RULES else []
        if all(recipe is None for recipe in found) or kwargs.get("inplace") or "out" in kwargs:
            return func(*args, **kwargs)
        values = [
            recipe if recipe is not None else value.clone() if isinstance(value, Tensor) else value
            for recipe, value in zip(found, args, strict=True)
        ]
        result = RULES[name](self, func, *values, **kwargs)
        if isinstance(result, Tensor):
            return result
        twin = func(*args, **kwargs)
        if result is not None:
            self._twins.append((twin, result))
        return twin
