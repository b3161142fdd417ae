"""Runs a `forward` that is not ours: it may be given a Graph, and may store what a mask made."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..distributed import Shard
from ..graph import Graph
from ..lazy import calling
from ..lazy.ends import Identity
from ..lazy.functions import tensors_behind
from ..lazy.mode import is_edge_index
from ..lazy.origins import is_same
from ..lazy.sizes import row_bytes
from ..mask import Seed
from ..ops.tiles import tile_bytes
from ..torch_internals import exporter, is_traced, is_under_dynamo, never_compiled
from .context import KnownEdges, Replay, context, report, setting
from .dropping import Dropping
from .memos import visit
from .pyg_internals import are_stock
from .settings import Settings, is_from, needs_revert, subclass
from .sharded import OnShard

_FEW_TILES = 8  # below so many, following a forward would show in its time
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


def _may_defer(layer: Dropping, given: list[Tensor]) -> bool:
    """Whether `forward` may compute a filter for the edges that is larger than a few tiles.

    PyG's own does that only from edge features. Under the compiler, so must any.
    """
    counts = [t.shape[1] for t in given if is_edge_index(t) and t.layout == torch.strided]
    if not counts or context.on_shard is not None:
        return False
    floats, count = [t for t in given if t.is_floating_point() and t.dim()], counts[0]
    if not is_traced():
        if context.log is not None:
            return True
        if count * row_bytes(floats, 0) <= _FEW_TILES * tile_bytes(given[0].device):
            return False
        if not are_stock(layer._stock_class.forward):
            return True
    return any(t.dim() > 1 and is_same(t.shape[0], count) for t in floats)


def _visit(forward: Any, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = (*args, *kwargs.values())

    def run() -> object:
        return forward(layer, *args, **kwargs)

    def follow() -> object:
        given = tensors_behind(inputs)
        if (name := exporter()) is not None:
            raise needs_revert(layer, name)
        if calling.listening_session() is None and not _may_defer(layer, given):
            return run()
        call = layer._new_call()
        call.is_lazy, call.is_optional = context.on_shard is None, True
        return calling.follow(call, given, run, report)

    return visit(layer, True, inputs, follow)


_visit_uncompiled = never_compiled(_visit)


def wrap_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    names = [parameter.name for parameter in parameters]
    # PyG's layers call their weights edge_weight. Anyone else's optional tensor might be them.
    optional = [p.name for p in parameters if p.default is None or p.kind is p.VAR_KEYWORD]
    is_pygs = is_from(forward, "torch_geometric")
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
def converted_class(base: Any) -> type[Settings]:
    """A subclass of any layer that masks its messages."""
    return subclass(base, Dropping, wrap_forward, restore_converted)


def restore_converted(base: type) -> Settings:
    """Pickles of converted models name this function."""
    return object.__new__(converted_class(base))
