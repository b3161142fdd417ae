"""Turns the layers of a PyG model into ones that drop messages."""

import sys
import warnings
from typing import TypeVar

import torch
import torch_geometric.nn as pyg

from ..backends import check_backend
from ..mask import Rate, check_mode
from .dropping import Dropping, read_rate
from .fused import Fused, TwoOrders, check_linear
from .gat import GATConv
from .gcn import APPNP, GCN2Conv, GCNConv
from .masked import Masked, masked_class
from .neighbours import GINConv, GraphConv, SAGEConv

Model = TypeVar("Model", bound=torch.nn.Module)

# Exact classes only: a subclass may have changed what its messages are.
_FUSED = {
    getattr(pyg, ours.__name__): ours
    for ours in (APPNP, GATConv, GCN2Conv, GCNConv, GINConv, GraphConv, SAGEConv)
}
_GRAPH_LAYERS = ("torch_geometric.nn.conv.", "torch_geometric.nn.dense.dense_")


def _is_convertible(layer: torch.nn.Module) -> bool:
    return isinstance(layer, (pyg.MessagePassing, Dropping))


def _has_two_orders(layer: torch.nn.Module) -> bool:
    return issubclass(_FUSED.get(type(layer), type(layer)), TwoOrders)


def _swap_class(layer: pyg.MessagePassing) -> None:
    if type(layer) in _FUSED and hasattr(layer, "_cached_edge_index"):
        layer._cached_edge_index = layer._cached_adj_t = None
    layer.__dict__.pop("propagate", None)  # PyG binds one when `explain` changes
    base: type = type(layer)
    layer.__class__ = _FUSED.get(base) or masked_class(base)


def _why_unfused(layer: Dropping) -> str | None:
    if isinstance(layer, Fused):
        return layer.why_unfused()
    return "it keeps its own message" if isinstance(layer, Masked) else None


def _is_out_of_reach(layer: torch.nn.Module) -> bool:
    """Whether it may aggregate over a graph in a way that `convert` cannot get at."""
    if isinstance(layer, torch.jit.ScriptModule):
        return True
    is_graph_layer = any(base.__module__.startswith(_GRAPH_LAYERS) for base in type(layer).__mro__)
    return is_graph_layer and not any(map(_is_convertible, layer.modules()))


def convert(
    model: Model,
    message_dropout: Rate = 0.0,
    *,
    drop_mode: str = "message",
    aggregate_first: bool = False,
    backend: str = "auto",
    verbose: bool = True,
) -> Model:
    """Gives every message-passing layer of a model DropMessage, in place. Returns the model.

    Parameter objects and `state_dict` keys stay. PyG's GCNConv, GATConv, APPNP, GCN2Conv, SAGEConv,
    GINConv and GraphConv are fused. Any other layer keeps its `message`, whose result is masked;
    a warning names those. Converting again changes the settings.

    Args:
        aggregate_first: For GCNConv and GATConv, as in their constructors.
        verbose: Print the names of the fused layers to standard error.

    Example:
        >>> model = convert(pyg.GCN(16, 32, num_layers=2), message_dropout=0.2, verbose=False)
        >>> model.convs[0].message_dropout
        0.2
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    rate = read_rate(message_dropout)
    check_mode(drop_mode)
    check_backend(backend)
    modules = {
        f"{name or 'the model'} ({type(layer).__name__})": layer
        for name, layer in model.named_modules()
    }
    layers = {name: layer for name, layer in modules.items() if _is_convertible(layer)}
    if aggregate_first:  # before anything has changed
        for layer in filter(_has_two_orders, layers.values()):
            check_linear(layer)

    for layer in layers.values():
        if not isinstance(layer, Dropping):
            _swap_class(layer)
        assert isinstance(layer, Dropping)
        layer._configure(rate, drop_mode, backend)
        if isinstance(layer, TwoOrders):
            layer.aggregate_first = aggregate_first

    reasons = {name: _why_unfused(layer) for name, layer in layers.items()}
    fused = [name for name, reason in reasons.items() if reason is None]
    notes = [f"{name} is masked but not fused: {why}" for name, why in reasons.items() if why]
    notes += [f"{name} drops nothing" for name, layer in modules.items() if _is_out_of_reach(layer)]
    if not layers:
        notes.append("the model has no MessagePassing layer")
    if verbose and fused:
        print(f"dm.convert: fused {', '.join(fused)}", file=sys.stderr)
    if notes:
        warnings.warn(f"dm.convert: {'; '.join(notes)}", RuntimeWarning, stacklevel=2)
    return model
