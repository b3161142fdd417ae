"""Hooks on the modules around converted layers, which may memoise their results or trim a Graph."""

from typing import Any

import torch

from ..graph import Graph
from ..torch_internals import remove_hooks
from . import memos
from .context import context
from .dropping import Dropping
from .pyg_internals import TrimToLayer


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


def unhook_parents(model: torch.nn.Module) -> None:
    for module in model.modules():
        remove_hooks(module, open_graphs, begin_visit, end_visit)


def hook_parents(model: torch.nn.Module) -> None:
    """Pickles of converted models name the three hooks."""
    unhook_parents(model)
    for module in model.modules():
        forward = (
            type(module).__dict__.get("forward")
            if isinstance(module, torch.jit.ScriptModule)
            else type(module).forward
        )
        home = getattr(forward, "__module__", None) or "torch."
        is_users = not home.startswith(("torch.", "torch_geometric.", "dropmessage_kernels."))
        is_parent = is_users and any(isinstance(layer, Dropping) for layer in module.modules())
        if isinstance(module, TrimToLayer) or (is_parent and not isinstance(module, Dropping)):
            module.register_forward_pre_hook(open_graphs, with_kwargs=True)
        if is_parent and "_stock_class" not in vars(type(module)):  # entry.py visits those
            module.register_forward_pre_hook(begin_visit)
            module.register_forward_hook(end_visit, always_call=True)
