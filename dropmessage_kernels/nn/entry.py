"""Runs a `forward` that is not ours: it may be given a Graph, and may store what a mask made."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..distributed import Shard
from ..graph import Graph
from ..lazy.ends import Identity
from ..mask import Seed
from ..torch_internals import is_under_dynamo, never_compiled
from .context import KnownEdges, Replay, context, setting
from .dropping import Dropping
from .memos import Visit
from .sharded import OnShard

_NO_WEIGHTS = ("size", "batch", "return_attention_weights")


def _open(layer: Any, value: Any, known: list[KnownEdges]) -> Any:
    """A heterogeneous layer takes a dict of graphs."""
    if isinstance(value, dict) and any(isinstance(graph, Graph) for graph in value.values()):
        return {key: _open(layer, graph, known) for key, graph in value.items()}
    if not isinstance(value, Graph):
        return value
    edges = value._plan.edges
    known.append(
        KnownEdges(value.edge_index, Identity(value._plan, edges.edge_id, edges.source_id))
    )
    return known[-1].edge_index


def _visit(forward: Any, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if context.replay is not None:
        context.replay.hops[id(layer)] = 0
    visit, out = Visit(layer, True, (*args, *kwargs.values())), None
    try:
        out = forward(layer, *args, **kwargs)
    finally:
        visit.end(out, has_failed=out is None)
    return out


_visit_uncompiled = never_compiled(_visit)


def wrap_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    names = [parameter.name for parameter in parameters]
    # PyG's layers call their weights edge_weight. Anyone else's optional tensor might be them.
    optional = [p.name for p in parameters if p.default is None or p.kind is p.VAR_KEYWORD]
    is_pygs = forward.__module__.startswith("torch_geometric.")
    unclear = [] if is_pygs else [name for name in optional if name not in _NO_WEIGHTS]

    def weigh(layer: Any, own: Tensor, args: list[Any], kwargs: dict[str, Any]) -> None:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if "edge_weight" not in names:
            for name in [name for name in unclear if given.get(name) is None]:
                raise ValueError(
                    f"this Graph has weights, but {type(layer).__name__}.forward has no "
                    f"edge_weight; pass graph.edge_weight as {name}, or a Graph without weights"
                )
            return
        weight, place = given.get("edge_weight"), names.index("edge_weight")
        weight = own.clone() if weight is None else weight * own.view_as(weight)
        if place < len(args):
            args[place] = weight
        else:
            kwargs["edge_weight"] = weight

    @never_compiled
    def on_shard(layer: Any, shard: Shard, args: list[Any], kwargs: dict[str, Any]) -> Any:
        watch = OnShard(layer, shard)
        args = [watch.edge_index if value is shard else value for value in args]
        kwargs = {name: watch.edge_index if v is shard else v for name, v in kwargs.items()}
        if (weight := shard.graph._plan.edges.weight) is not None:
            weigh(layer, weight, args, kwargs)
        with setting("on_shard", watch), watch:
            return _visit(forward, layer, args, kwargs)

    @functools.wraps(forward)
    def converted_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        run, opens = _visit, False
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor) and value.layout != torch.strided:
                run = _visit_uncompiled  # the compiler takes neither that nor a view of it
            opens = opens or isinstance(value, (Graph, Shard, dict))
        if not opens:
            return run(forward, self, args, kwargs)
        shards = [value for value in (*args, *kwargs.values()) if isinstance(value, Shard)]
        if shards:
            return on_shard(self, shards[0], list(args), kwargs)
        known: list[KnownEdges] = []
        positional = [_open(self, value, known) for value in args]
        keywords = {name: _open(self, value, known) for name, value in kwargs.items()}
        if not known:
            return run(forward, self, positional, keywords)
        for weight in [edges.identity.plan.edges.weight for edges in known]:  # type: ignore[union-attr]
            if weight is not None and len(known) > 1 and "edge_weight" in names:
                raise ValueError("several Graphs cannot bring one edge_weight; pass it to the call")
            if weight is not None:
                weigh(self, weight, positional, keywords)
        with setting("known", tuple(known)):
            return run(forward, self, positional, keywords)

    return converted_forward


def other_forward(layer: Any, seed: Seed, *args: Any) -> Any:
    """For a layer of ours that cannot go on with its own `forward`: PyG's.

    Dynamo cannot trace a sparse matrix, and would cut our `forward` into many pieces. So under it,
    that starts again as one uncompiled call.
    """
    return (_uncompiled if is_under_dynamo() else _pygs_forward)(layer, seed, *args)


@never_compiled
def _uncompiled(layer: Any, seed: Seed, *args: Any) -> Any:
    ours: Any = next(kind for kind in type(layer).__mro__ if Dropping in kind.__bases__)
    return ours.forward(layer, *args, seed=seed)


def _pygs_forward(layer: Any, seed: Seed, *args: Any) -> Any:
    kind = type(layer).__name__
    if getattr(layer, "aggregate_first", False) and layer._drops():
        raise ValueError(f"{kind} has to run PyG's forward here, which has no aggregate_first")
    forward = _wrapped(layer._stock_class.forward)
    return (forward if seed is None else Replay(seed).of(forward))(layer, *args)


_wrapped = functools.lru_cache(32)(wrap_forward)


@functools.cache
def converted_class(base: Any) -> type[Dropping]:
    """A subclass of any layer, under the same name, that masks its messages."""

    def reduce(self: Dropping, protocol: int) -> tuple[Any, ...]:
        return restore_converted, (base,), self.__getstate__()

    @functools.wraps(base.forward)
    def forward(self: Dropping, *args: Any, **kwargs: Any) -> Any:
        return base.forward(self, *args, **kwargs)  # whatever that is by now

    return type(
        base.__name__, (Dropping, base), {"__reduce_ex__": reduce, "forward": wrap_forward(forward)}
    )


def restore_converted(base: type) -> Dropping:
    """Pickles of converted models name this function."""
    return object.__new__(converted_class(base))
