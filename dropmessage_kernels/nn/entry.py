"""Wraps any layer's `forward`: it may be given a Graph, and must not cache what a mask made."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..distributed import Shard
from ..graph import Graph
from ..graph.inputs import is_torch_sparse
from .context import KnownEdges, context
from .dropping import warn


def cache_names(layer: Any) -> tuple[str, ...]:
    return tuple([name for name in (*layer.__dict__, *layer._buffers) if "cache" in name])


def _features_in_caches(layer: Any, inputs: list[Any]) -> dict[str, Tensor]:
    """The attributes that are caches by name, and hold a row of floats for each node."""
    found = {}
    # The compiler cannot list attributes in torch 2.11.
    for name in layer._stores if torch.compiler.is_dynamo_compiling() else cache_names(layer):
        value = getattr(layer, name, None)
        if isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 1:
            x = next((t for t in inputs if isinstance(t, Tensor) and t.dim() > 1), value)
            if value.size(layer.node_dim) == x.size(layer.node_dim):
                found[name] = value
    return found


def _minding_caches(layer: Any, inputs: list[Any], run: Callable[[], Any]) -> Any:
    """While a layer drops, it must neither find nor leave propagated features, like SGConv's
    `_cached_x`. What else someone has put under such a name is an input, and stays."""
    before, drops = _features_in_caches(layer, inputs), layer._drops()
    hidden = [n for n in before if drops and (n.startswith("_cached_") or n in layer._filled)]
    for name in hidden:
        setattr(layer, name, None)
    try:
        return run()
    finally:
        for name, value in _features_in_caches(layer, inputs).items():
            if value is not before.get(name) and name not in layer._filled:
                layer._filled = (*layer._filled, name)
            if value is not before.get(name) and drops:
                setattr(layer, name, None)
        for name in hidden:
            setattr(layer, name, before[name])


def _open_graphs_in(value: Any) -> Any:
    """A heterogeneous layer takes a dict of graphs."""
    if not (isinstance(value, dict) and any(isinstance(v, Graph) for v in value.values())):
        return value
    return {key: v.edge_index if isinstance(v, Graph) else v for key, v in value.items()}


def _open_graph(
    layer: Any, graph: Graph | Shard, names: list[str], args: list[Any], kwargs: dict[str, Any]
) -> KnownEdges:
    """Puts the graph's edge_index in its place, and its weights in any `edge_weight`."""
    if isinstance(graph, Shard):
        raise NotImplementedError(
            f"{type(layer).__name__} cannot run on a Shard; only the classes of dm.nn can"
        )
    edges, edge_index = graph._plan.edges, graph.edge_index
    args[:] = [edge_index if value is graph else value for value in args]
    kwargs.update({name: edge_index for name, value in kwargs.items() if value is graph})
    if edges.weight is not None and "edge_weight" in names:
        place, own = names.index("edge_weight"), edges.weight.clone()
        given = args[place] if place < len(args) else kwargs.get("edge_weight")
        weight = own if given is None else given * own.view_as(given)
        if place < len(args):
            args[place] = weight
        else:
            kwargs["edge_weight"] = weight
    return KnownEdges(edge_index, graph._plan, edges.edge_id, edges.source_id)


def wrap_forward(forward: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """`names` are forward's parameters after `self`."""

    def on_tensors(self: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if context.replayed is not None:
            context.replayed.hops[id(self)] = 0
        watches = self._drops() and not torch.compiler.is_compiling()
        if watches:
            context.propagated = False
        inputs = [*args, *kwargs.values()]
        out = _minding_caches(self, inputs, lambda: forward(self, *args, **kwargs))
        if watches and not context.propagated:
            warn(f"{type(self).__name__}.forward did not call propagate, so it dropped nothing")
        return out

    untraced = torch._disable_dynamo(on_tensors)

    @functools.wraps(forward)
    def converted_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        known, positional = None, [_open_graphs_in(value) for value in args]
        kwargs = {name: _open_graphs_in(value) for name, value in kwargs.items()}
        run = on_tensors
        for value in (*args, *kwargs.values()):
            if isinstance(value, (Graph, Shard)):
                known = _open_graph(self, value, names, positional, kwargs)
            elif is_torch_sparse(value):  # the compiler takes neither that nor a view of it
                run = untraced
        if known is None:
            return run(self, positional, kwargs)
        outer, context.known = context.known, known
        try:
            return run(self, positional, kwargs)
        finally:
            context.known = outer

    return converted_forward
