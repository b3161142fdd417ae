"""Hooks on the modules that are not converted, around those that are or inside them."""

from collections.abc import Iterator
from typing import Any

import torch

from ..graph import Graph
from ..lazy import calling
from ..torch_internals import remove_hooks
from . import memos
from .by_hand import has_own_forward, is_by_hand
from .context import context
from .settings import Settings, is_converted_class, is_from, is_layer, is_pyg_loaded

_KNOWN = ("torch_geometric", "dropmessage_kernels")


def _as_edge_index(value: Any) -> Any:
    if isinstance(value, dict) and any(isinstance(graph, Graph) for graph in value.values()):
        return {key: _as_edge_index(graph) for key, graph in value.items()}
    if not isinstance(value, Graph):
        return value
    edges = value._plan.edges
    if edges.weight is not None or edges.edge_id is not None or edges.source_id is not None:
        raise ValueError(
            "trim_to_layer would lose this Graph's weights or ids; pass edge_index and edge_weight"
        )
    return value.edge_index


def _counts_hops(value: Any) -> bool:
    if isinstance(value, dict):
        return any(_counts_hops(counts) for counts in value.values())
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], int)


def open_graphs(module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """`trim_to_layer` slices a tensor, and needs the counts of nodes and edges in each hop."""
    counts = 0
    for value in (*args, *kwargs.values()):
        counts += isinstance(value, (list, dict)) and _counts_hops(value)
    if counts < 2:
        return None
    opened = {name: _as_edge_index(value) for name, value in kwargs.items()}
    return tuple([_as_edge_index(value) for value in args]), opened


def begin_visit(module: torch.nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        memos.Visit(module, False)


def end_visit(module: torch.nn.Module, args: Any, out: Any) -> None:
    visit = None if torch.compiler.is_compiling() else context.visit
    if visit is not None and visit.module is module:
        visit.end(out, has_failed=out is None)


def step_aside(module: torch.nn.Module, args: object, kwargs: dict[str, object]) -> None:
    reason = f"it hands a gathered value to {type(module).__name__}, which is not followed"
    calling.step_aside(module, [args, kwargs], reason)


def step_back(module: torch.nn.Module, args: object, out: object) -> None:
    calling.step_back(module, out)


def unhook_parents(model: torch.nn.Module) -> None:
    for module in model.modules():
        remove_hooks(module, open_graphs, begin_visit, end_visit, step_aside, step_back)


def _left_out(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The parts of a followed module whose sums must not count as its own."""
    for part in module.children():
        is_followed = is_converted_class(part)
        if not is_followed and has_own_forward(part):
            yield part
        elif not is_followed:
            yield from _left_out(part)


def _is_trimming(module: torch.nn.Module) -> bool:
    if not is_pyg_loaded():
        return False
    from .pyg_internals import is_trimming

    return is_trimming(module)


def hook_parents(model: torch.nn.Module) -> None:
    """Pickles of converted models name the five hooks."""
    unhook_parents(model)
    for module in model.modules():
        is_users = has_own_forward(module) and not is_from(type(module).forward, *_KNOWN)
        parts = (
            [part for part in module.modules() if isinstance(part, Settings)] if is_users else []
        )
        if _is_trimming(module) or (any(map(is_layer, parts)) and not is_layer(module)):
            module.register_forward_pre_hook(open_graphs, with_kwargs=True)
        if parts and not is_converted_class(module):  # whose `forward` visits it
            module.register_forward_pre_hook(begin_visit)
            module.register_forward_hook(end_visit, always_call=True)
    for part in {p for module in model.modules() if is_by_hand(module) for p in _left_out(module)}:
        part.register_forward_pre_hook(step_aside, with_kwargs=True)
        part.register_forward_hook(step_back, always_call=True)
