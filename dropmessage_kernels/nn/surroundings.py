"""The parts of PyG around a layer that must know about it: reversible blocks, and trimming."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch_geometric.nn.models.rev_gnn import InvertibleModule
from torch_geometric.utils._trim_to_layer import TrimToLayer

from ..graph import Graph
from .context import Replay, context
from .dropping import Dropping


def _replaying(replay: Replay, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        replay.hops.clear()
        outer, context.replayed = context.replayed, replay
        try:
            return function(*args)
        finally:
            context.replayed = outer

    return run


def _with_one_mask(apply: Callable[..., Any]) -> Callable[..., Any]:
    """A reversible block runs its layers three times for one step: forward, inverted, and again."""

    @functools.wraps(apply)
    def apply_with_one_mask(block: Any, args: Any, forward: Any, inverse: Any) -> Any:
        if any(isinstance(layer, Dropping) and layer._drops() for layer in block.modules()):
            replay = context.replayed or Replay()
            forward, inverse = _replaying(replay, forward), _replaying(replay, inverse)
        return apply(block, args, forward, inverse)

    return apply_with_one_mask


# On the class, since a block may hold layers of dm.nn that `convert` has never seen.
InvertibleModule._fn_apply = _with_one_mask(InvertibleModule._fn_apply)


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


def open_graphs(module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook: `trim_to_layer` slices a tensor. Pickles of models name this function."""
    if isinstance(module, TrimToLayer) and len(args) > 1 and args[1] is None:
        return None  # nothing will be trimmed
    opened = {name: _as_edge_index(value) for name, value in kwargs.items()}
    return tuple([_as_edge_index(value) for value in args]), opened


def _trims(module: torch.nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "trim_to_layer" in code.co_names


def let_trim_graphs(model: torch.nn.Module) -> None:
    for module in filter(_trims, model.modules()):
        if open_graphs not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(open_graphs, with_kwargs=True)


def stop_trimming_graphs(model: torch.nn.Module) -> None:
    for module in model.modules():
        for key, hook in list(module._forward_pre_hooks.items()):
            if hook is open_graphs:
                del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
