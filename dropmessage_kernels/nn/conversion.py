"""Turns the layers of a PyG model into ones that drop messages, and back."""

import sys
import warnings
from typing import Any, TypeVar

import torch
import torch_geometric.nn as pyg

from ..backends import check_backend
from ..mask import check_mode
from .dropping import Dropping
from .fused import Fused, check_linear
from .gat import GATConv
from .gcn import APPNP, GCN2Conv, GCNConv
from .masked import Masked, is_generated, masked_class
from .neighbours import GINConv, GraphConv, SAGEConv
from .normalisation import FirstGraph
from .selection import LayerFilter, LayerRates, choose_layers, choose_rates
from .surroundings import let_trim_graphs, stop_trimming_graphs

Model = TypeVar("Model", bound=torch.nn.Module)

# Exact classes only: a subclass may have changed its `forward`.
_FUSED = {
    getattr(pyg, ours.__name__): ours
    for ours in (APPNP, GATConv, GCN2Conv, GCNConv, GINConv, GraphConv, SAGEConv)
}
_STOCK: dict[type, type] = {ours: theirs for theirs, ours in _FUSED.items()}
_GRAPH_LAYERS = ("torch_geometric.nn.conv.", "torch_geometric.nn.dense.dense_")
_OUR_ATTRIBUTES = (
    "_rate", "drop_mode", "backend", "aggregate_first", "_warned", "_templated", "_escapes",
    "_stores",
)  # fmt: skip


def _is_convertible(layer: torch.nn.Module) -> bool:
    return isinstance(layer, (pyg.MessagePassing, Dropping))


def _has_two_orders(layer: torch.nn.Module) -> bool:
    return issubclass(_FUSED.get(type(layer), type(layer)), (GCNConv, GATConv))


def _swap_class(layer: Any) -> None:
    base: Any = type(layer)
    layer.__dict__.pop("propagate", None)  # PyG binds one when `explain` changes
    if base not in _FUSED:
        layer._templated = is_generated(base.propagate)
    layer.__class__ = _FUSED.get(base) or masked_class(base)


def _label(name: str, layer: torch.nn.Module) -> str:
    return f"{name or 'the model'} ({type(layer).__name__})"


def _check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _is_out_of_reach(layer: torch.nn.Module) -> bool:
    """Whether it may aggregate over a graph in a way that `convert` cannot get at."""
    if isinstance(layer, torch.jit.ScriptModule):
        return True
    is_graph_layer = any(base.__module__.startswith(_GRAPH_LAYERS) for base in type(layer).__mro__)
    return is_graph_layer and not any(map(_is_convertible, layer.modules()))


def _report(model: torch.nn.Module, layers: dict[str, Any], verbose: bool, filtered: bool) -> None:
    fused, lazy, notes = [], [], []
    for name, layer in layers.items():
        reason = layer.why_unfused() if isinstance(layer, Masked) else None
        if reason is not None:
            notes.append(f"{_label(name, layer)} is masked but not fused: {reason}")
            layer._warned = (*layer._warned, reason)
        elif isinstance(layer, Masked) and not (isinstance(layer, Fused) and not layer._replaced):
            lazy.append(_label(name, layer))
        else:
            fused.append(_label(name, layer))
    if not filtered:
        modules = model.named_modules()
        notes += [
            f"{_label(*named)} drops nothing" for named in modules if _is_out_of_reach(named[1])
        ]
    if not layers:
        notes.append("no layer was chosen" if filtered else "the model has no MessagePassing layer")
    if verbose and fused:
        print(f"dm.convert: fused {', '.join(fused)}", file=sys.stderr)
    if verbose and lazy:
        print(f"dm.convert: fused, unless they warn when run: {', '.join(lazy)}", file=sys.stderr)
    if notes:
        warnings.warn(f"dm.convert: {'; '.join(notes)}", RuntimeWarning, stacklevel=3)


def convert(
    model: Model,
    message_dropout: LayerRates = 0.0,
    *,
    layers: LayerFilter = None,
    drop_mode: str = "message",
    aggregate_first: bool = False,
    backend: str = "auto",
    verbose: bool = True,
) -> Model:
    """Gives the message-passing layers of a model DropMessage, in place. Returns the model.

    Parameter objects and `state_dict` keys stay. A layer that has to build its message matrix warns
    once, and says why; `explain` lists them all. Converting again changes the settings.

    Args:
        message_dropout: One rate for all layers, a dict from patterns to rates (the first match
            counts; other layers get 0), or a function of a layer's name and the layer.
        layers: Which to convert: a pattern, several, or a function of a name and a layer. A pattern
            is the name of a layer or of a module around it, and may hold `*`. Default: all.
        aggregate_first: For GCNConv and GATConv, as in their constructors.
        verbose: Print the names of the converted layers to standard error.

    Example:
        >>> model = convert(pyg.GCN(16, 32, num_layers=2), {"convs.0": 0.2}, verbose=False)
        >>> [conv.message_dropout for conv in model.convs]
        [0.2, 0.0]
    """
    _check_model(model)
    check_mode(drop_mode)
    check_backend(backend)
    found = {name: layer for name, layer in model.named_modules() if _is_convertible(layer)}
    chosen = choose_layers(found, layers)
    rates = choose_rates(chosen, message_dropout)
    if aggregate_first:  # before anything has changed
        for layer in filter(_has_two_orders, chosen.values()):
            check_linear(layer)

    for name, layer in chosen.items():
        if not isinstance(layer, Dropping):
            _swap_class(layer)
        layer._configure(rates[name], drop_mode, backend)
        if isinstance(layer, (GCNConv, GATConv)):
            layer.aggregate_first = aggregate_first
    let_trim_graphs(model)
    _report(model, chosen, verbose, layers is not None)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place: plain PyG layers with the same parameters. Returns the model.

    It can then be scripted, traced, exported to ONNX, or unpickled without this package.

    Example:
        >>> model = revert(convert(pyg.GCN(16, 32, num_layers=2), 0.2, verbose=False))
        >>> type(model.convs[0]) is pyg.GCNConv
        True
    """
    _check_model(model)
    layers: dict[Any, type] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, Dropping):
            stock = _STOCK.get(type(layer)) or vars(type(layer)).get("_stock_class")
            if stock is None:
                raise ValueError(f"{_label(name, layer)} has no counterpart in PyG to revert to")
            layers[layer] = stock

    for layer, stock in layers.items():
        state = layer.__dict__
        for name in (*_OUR_ATTRIBUTES, "propagate"):
            state.pop(name, None)
        if isinstance(state.get("_cached_edge_index"), FirstGraph):
            state["_cached_edge_index"] = tuple(state["_cached_edge_index"])
        if isinstance(state.get("_cached_adj_t"), FirstGraph):
            state["_cached_adj_t"] = None
        layer.__class__ = layer.inspector._cls = stock
        layer._set_jittable_templates()
        if layer._explain or layer._decomposed_layers > 1:
            layer.propagate = stock._orig_propagate.__get__(layer)  # type: ignore[attr-defined]
    stop_trimming_graphs(model)
    return model
