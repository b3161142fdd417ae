"""Turns the layers of a PyG model into ones that drop messages, and back."""

import sys
import warnings
from typing import Any, TypeVar

import torch
import torch_geometric.nn as pyg
from torch.nn.utils import parametrize

from ..backends import check_backend
from ..mask import check_mode
from . import memos, pyg_internals
from .dropping import OWN_ATTRIBUTES, Dropping, read_rate
from .entry import converted_class
from .gat import GATConv
from .gcn import APPNP, GCN2Conv, GCNConv
from .neighbours import GINConv, GraphConv, SAGEConv
from .normalisation import FirstGraph
from .parents import hook_parents, unhook_parents
from .propagation import why_built
from .relations import RGCNConv
from .selection import LayerFilter, LayerModes, LayerRates, choose_layers, choose_values
from .shortcut import check_linear

Model = TypeVar("Model", bound=torch.nn.Module)

# Exact classes only: a subclass may have changed its `forward`.
_OURS = {
    ours._stock_class: ours
    for ours in (APPNP, GATConv, GCN2Conv, GCNConv, GINConv, GraphConv, RGCNConv, SAGEConv)
}
_GRAPH_LAYERS = ("torch_geometric.nn.conv.", "torch_geometric.nn.dense.dense_")


def _is_convertible(layer: torch.nn.Module) -> bool:
    return isinstance(layer, (pyg.MessagePassing, Dropping))


def _has_two_orders(layer: torch.nn.Module) -> bool:
    base = parametrize.type_before_parametrizations(layer)
    return issubclass(_OURS.get(base, base), (GCNConv, GATConv))


def _set_class(layer: Any, cls: type) -> None:
    pyg_internals.unbind_propagate(layer)
    own = type(layer)
    if parametrize.is_parametrized(layer):  # its properties are on a subclass that torch made
        cls = type(own.__name__, (cls,), dict(vars(own)))
    layer.__class__ = cls


def _read_mode(mode: str | None) -> str | None:
    if mode is not None:
        check_mode(mode)
    return mode


def _check_names(name: str, layer: torch.nn.Module) -> None:
    for attribute in () if isinstance(layer, Dropping) else OWN_ATTRIBUTES:
        if hasattr(layer, attribute):
            raise ValueError(
                f"{_label(name, layer)} has an attribute {attribute} of its own, which converting "
                "would replace; rename it, or leave the layer out with layers="
            )


def _label(name: str, layer: torch.nn.Module) -> str:
    return f"{name or 'the model'} ({type(layer).__name__})"


def _check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _is_out_of_reach(layer: torch.nn.Module) -> bool:
    """Whether it may aggregate over a graph in a way that `convert` cannot get at."""
    if isinstance(layer, torch.jit.ScriptModule):
        return True
    is_graph_layer = not isinstance(layer, torch.nn.Sequential) and any(
        base.__module__.startswith(_GRAPH_LAYERS) for base in type(layer).__mro__
    )
    return is_graph_layer and not any(map(_is_convertible, layer.modules()))


def _report(model: torch.nn.Module, layers: dict[str, Any], verbose: bool, filtered: bool) -> None:
    fused, notes = [], []
    for name, layer in layers.items():
        reason = why_built(layer) if isinstance(layer, pyg.MessagePassing) else None
        if reason is not None:
            notes.append(f"{_label(name, layer)} is masked but not fused: {reason}")
            layer._warned = (*layer._warned, reason)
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
    if notes:
        warnings.warn(f"dm.convert: {'; '.join(notes)}", RuntimeWarning, stacklevel=3)


def convert(
    model: Model,
    message_dropout: LayerRates = 0.0,
    *,
    layers: LayerFilter = None,
    drop_mode: LayerModes = None,
    aggregate_first: bool | None = None,
    backend: str | None = None,
    verbose: bool = True,
) -> Model:
    """Gives the message-passing layers of a model DropMessage, in place. Returns the model.

    Parameter objects and `state_dict` keys stay. A layer that has to build its message matrix warns
    once, and says why; `explain` lists them all. A setting that is not given stays as it is in a
    layer that has it.

    Args:
        message_dropout: One rate for all layers, a dict from patterns to rates (the first match
            counts; other layers get 0), or a function of a layer's name and the layer.
        layers: Which to convert: a pattern, several, or a function of a name and a layer. A pattern
            is the name of a layer or of a module around it, and may hold `*`. Default: all.
        drop_mode: As `mode` in the ops, chosen in the same ways as the rate. Default: "message".
        aggregate_first: For GCNConv and GATConv, as in their constructors.
        verbose: Print the names of the converted layers to standard error.

    Example:
        >>> model = convert(pyg.GCN(16, 32, num_layers=2), {"convs.0": 0.2}, verbose=False)
        >>> [conv.message_dropout for conv in model.convs]
        [0.2, 0.0]
    """
    _check_model(model)
    check_backend(backend or "auto")
    found = {name: layer for name, layer in model.named_modules() if _is_convertible(layer)}
    chosen = choose_layers(found, layers)
    rates: dict[str, Any] = choose_values(
        chosen, message_dropout, "message_dropout", read_rate, 0.0
    )
    modes = choose_values(chosen, drop_mode, "drop_mode", _read_mode, None)
    for name, layer in chosen.items():  # before anything has changed
        _check_names(name, layer)
        if aggregate_first and _has_two_orders(layer):
            check_linear(layer)

    for name, layer in chosen.items():
        if not isinstance(layer, Dropping):
            base: Any = parametrize.type_before_parametrizations(layer)
            _set_class(layer, _OURS.get(base) or converted_class(base))
        mode = modes[name] or getattr(layer, "drop_mode", "message")
        layer._configure(rates[name], mode, backend or getattr(layer, "backend", "auto"))
        if isinstance(layer, (GCNConv, GATConv)):
            before = getattr(layer, "aggregate_first", False)
            layer.aggregate_first = before if aggregate_first is None else aggregate_first
    hook_parents(model)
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
            ours: Any = parametrize.type_before_parametrizations(layer)
            stock = vars(ours).get("_stock_class")
            if stock in (None, pyg.MessagePassing, torch.nn.Module):
                raise ValueError(f"{_label(name, layer)} has no counterpart in PyG to revert to")
            layers[layer] = stock

    unhook_parents(model)
    for module in model.modules():
        memos.forget(module)
    for layer, stock in layers.items():
        state, edges, matrix = vars(layer), pyg_internals.CACHED_EDGES, pyg_internals.CACHED_MATRIX
        for name in (*OWN_ATTRIBUTES, *["aggregate_first"] * (stock in _OURS)):
            state.pop(name, None)
        if isinstance(state.get(edges), FirstGraph):
            state[edges] = tuple(state[edges])
        if isinstance(state.get(matrix), FirstGraph):
            state[matrix] = None
        _set_class(layer, stock)
        pyg_internals.restore_propagate(layer)
    return model
