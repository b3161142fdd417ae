"""Every private name of PyG that the package uses, behind names that say what they are for."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.models.rev_gnn import InvertibleModule
from torch_geometric.utils._trim_to_layer import TrimToLayer

from ..torch_internals import is_hooked
from .pyg_attributes import HOOKS, MESSAGE_HOOKS

_STAGES = (
    "message", "aggregate", "update", "message_and_aggregate", "edge_update", "propagate",
    "edge_updater", "_collect", "_lift", "_index_select",
)  # fmt: skip


@torch.compiler.assume_constant_result
def is_generated(method: Any) -> bool:
    """Whether PyG has written this `propagate` or `edge_updater` for one class."""
    return "CollectArgs" in getattr(method, "__globals__", ())


@functools.lru_cache(256)
def _are_stock(methods: tuple[Any, ...]) -> bool:
    written = [method for method in methods if not is_generated(method)]
    homes = [getattr(method, "__globals__", {}).get("__name__", "") for method in written]
    return all(home.startswith(("torch_geometric.", "dropmessage_kernels.nn.")) for home in homes)


@torch.compiler.assume_constant_result
def are_stock(*methods: Any) -> bool:
    """Whether PyG or we wrote them all. A wrapper can copy `__module__`, but not the globals."""
    return _are_stock(methods)


def gathers_by_itself(layer: Any) -> bool:
    """Whether it overrides `propagate`, `edge_updater` or their parts."""
    kind, stock, own = type(layer), layer._stock_class, layer.__dict__
    gathering = (kind._collect, kind._lift, kind._index_select)
    is_patched = "_collect" in own or "_lift" in own or "_index_select" in own
    return is_patched or not are_stock(stock.propagate, stock.edge_updater, *gathering)


def why_gathered(layer: Any) -> str | None:
    """Why someone other than the layer would see its gathered rows or its messages."""
    own = layer.__dict__
    for name in MESSAGE_HOOKS:
        if own[name]:
            return "it has message-passing hooks"
    return "explain is on" if layer._explain else None


def is_trimming(module: torch.nn.Module) -> bool:
    return isinstance(module, TrimToLayer)


def untouched_aggregation(layer: Any) -> Any:
    """The layer's, if all that its stock `forward` would run is PyG's own code, and unwatched."""
    kind, stock, own = type(layer), layer._stock_class, layer.__dict__
    for name in _STAGES:
        # PyG itself binds the class's `propagate` to the instance when `explain` changes.
        if name in own and getattr(own[name], "__func__", None) is not getattr(kind, name):
            return None
    for name in HOOKS:
        if own[name]:
            return None
    module = layer._modules.get("aggr_module")
    # Chunks of columns only save memory, unless each has its mask.
    if layer._explain or module is None or (layer._decomposed_layers > 1 and layer._drops()):
        return None
    is_stock = are_stock(
        *(kind.message, kind.aggregate, kind.update, kind.message_and_aggregate, kind.edge_update),
        *(kind.propagate, kind.edge_updater, kind._collect, kind._lift, kind._index_select),
        *(stock.forward, stock.propagate, stock.edge_updater),
        *(type(module).forward, type(module).reduce),
    )
    return module if is_stock and not is_hooked(module) else None


def plain_aggregation(layer: Any) -> Any:
    """The layer's, if each `propagate` hands it the messages once, and only PyG sees that."""
    module, own, kind = layer._modules.get("aggr_module"), layer.__dict__, type(layer)
    if module is None or "aggregate" in own or layer._decomposed_layers > 1 or is_hooked(module):
        return None
    if layer._propagate_forward_pre_hooks or why_gathered(layer) or gathers_by_itself(layer):
        return None
    is_stock = are_stock(kind.aggregate, type(module).forward, type(module).reduce)
    return module if is_stock and kind.aggregate is MessagePassing.aggregate else None


def is_converted(layer: Any) -> bool:
    """Whether PyG's class made it, and not one of ours."""
    return layer.inspector._cls is layer._stock_class


def stock_method(layer: Any, name: str, plain: bool) -> Callable[..., Any]:
    """The `propagate` or `edge_updater` that the layer would run if it were not ours. `plain` asks
    for PyG's general code, which takes a pair in the order of edge_index's rows."""
    method = getattr(layer._stock_class, name)
    # Generated code has no explanations and no chunks, and knows the `message` of one class.
    plain = plain or (name == "propagate" and (layer._explain or layer._decomposed_layers > 1))
    if (plain or not is_converted(layer)) and is_generated(method):
        return getattr(MessagePassing, name)
    return method


def gather(layer: Any, nodes: Tensor, index: Tensor) -> Tensor:
    return layer._index_select(nodes, index)


class KeepsOurPropagate:
    """PyG replaces a class's `propagate` with generated code, and an instance's when `explain` or
    `decomposed_layers` changes. With this base, ours stays in both places."""

    _stock_class: Any
    propagate: Any

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._orig_propagate = cls._jinja_propagate = cls.propagate  # type: ignore[attr-defined]

    def _set_jittable_templates(self: Any, raise_on_error: bool = False) -> None:
        if is_converted(self):  # and perhaps just unpickled
            stock = object.__new__(self._stock_class)
            vars(stock).update(inspector=self.inspector, fuse=self.fuse)
            stock._set_jittable_templates()


def unbind_propagate(layer: Any) -> None:
    """Removes the instance's `propagate`, if it is PyG that put it there."""
    bound = getattr(vars(layer).get("propagate"), "__func__", None)
    if bound is not None and bound in (
        layer._orig_propagate.__func__,
        layer._jinja_propagate.__func__,
    ):
        del layer.propagate


def restore_propagate(layer: Any) -> None:
    """Sets up a layer whose class is PyG's again."""
    layer.inspector._cls, own = type(layer), vars(layer).pop("propagate", None)
    layer._set_jittable_templates()
    if own is not None:
        layer.propagate = own
    elif layer._explain or layer._decomposed_layers > 1:
        layer.propagate = layer._orig_propagate


class AggregateProxy:
    """Is `self` to PyG's `propagate`, so that PyG finds the arguments, checks the sizes and runs
    the hooks. It hands `aggregate` to `stages`, and is the layer in all else."""

    def __init__(self, layer: Any, stages: Any) -> None:
        self._proxied, self._stages = layer, stages

    def __getattr__(self, name: str) -> Any:
        return getattr(self._proxied, name)

    def aggregate(self, *args: Any, **kwargs: Any) -> Any:
        return self._stages.aggregate(args, kwargs)


class Proxy(AggregateProxy):
    """Hands over every stage, and the gathers."""

    def _check_input(self, edge_index: Any, size: Any) -> Any:
        size = self._proxied._check_input(edge_index, size)
        self._stages.begin(edge_index, size)  # PyG fills in the list as it meets tensors
        return size

    def _index_select(self, src: Tensor, index: Tensor) -> Any:
        return self._stages.ungathered(src) or self._proxied._index_select(src, index)

    def _lift(self, src: Tensor, edge_index: Any, dim: int) -> Any:
        return self._stages.ungathered(src) or self._proxied._lift(src, edge_index, dim)

    def _collect(self, *args: Any, **kwargs: Any) -> Any:
        if not self._stages.defers_gathers:
            return self._proxied._collect(*args, **kwargs)
        return MessagePassing._collect(self, *args, **kwargs)

    def collect(self, *args: Any) -> Any:
        return type(self._proxied).collect(self, *args)

    def edge_collect(self, *args: Any) -> Any:
        return type(self._proxied).edge_collect(self, *args)

    def message(self, *args: Any, **kwargs: Any) -> Any:
        return self._stages.message(args, kwargs)

    def message_and_aggregate(self, *args: Any, **kwargs: Any) -> Any:
        return self._stages.message_and_aggregate(args, kwargs)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        return self._stages.update(args, kwargs)

    def edge_update(self, *args: Any, **kwargs: Any) -> Any:
        return self._stages.edge_update(args, kwargs)


class WholeProxy(Proxy):
    """For a layer's own `propagate`, which may call `super()` and assign attributes."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._proxied)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_proxied", "_stages"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._proxied, name, value)


@functools.cache
def wrap_reversible_blocks(wrap: Callable[..., Any]) -> None:
    """`wrap(block, forward, inverse)` gives the two functions that a block is to run."""
    apply = InvertibleModule._fn_apply

    @functools.wraps(apply)
    def wrapped(block: Any, args: Any, forward: Any, inverse: Any) -> Any:
        return apply(block, args, *wrap(block, forward, inverse))

    InvertibleModule._fn_apply = wrapped
