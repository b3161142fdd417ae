"""Turns the layers of a model into ones that drop messages, and back."""

import importlib
import sys
import warnings
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from ..backends import check_backend
from . import memos
from .by_hand import by_hand_class, is_by_hand, outside_layers
from .parents import hook_parents, unhook_parents
from .selection import LayerFilter, LayerModes, LayerRates, choose_layers, choose_values
from .settings import OWN_ATTRIBUTES, Settings, is_layer, read_mode, read_rate

Model = TypeVar("Model", bound=torch.nn.Module)

_GRAPH_LAYERS = ("torch_geometric.nn.conv.", "torch_geometric.nn.dense.dense_")


def pyg_layers() -> ModuleType:
    """It imports PyG, which a model without layers does not need."""
    importlib.import_module(".pyg_versions", __package__).check_features()
    return importlib.import_module(".swapping", __package__)


def _set_class(module: Any, cls: type) -> None:
    if is_layer(module):
        pyg_layers().unbind_propagate(module)
    own = type(module)
    if parametrize.is_parametrized(module):  # its properties are on a subclass that torch made
        cls = type(own.__name__, (cls,), dict(vars(own)))
    module.__class__ = cls


def _check_names(name: str, layer: torch.nn.Module) -> None:
    for attribute in () if isinstance(layer, Settings) else OWN_ATTRIBUTES:
        if hasattr(layer, attribute) and attribute != memos.ATTRIBUTE:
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
    return is_graph_layer and not any(map(is_layer, layer.modules()))


def _report(model: torch.nn.Module, chosen: dict[str, Any], verbose: bool, filtered: bool) -> None:
    """Whether a layer is fused is known only once it runs."""
    layers, notes = {name: layer for name, layer in chosen.items() if is_layer(layer)}, []
    for name, layer in layers.items():
        if (reason := pyg_layers().why_built(layer)) is not None:
            notes.append(f"{_label(name, layer)} is masked but not fused: {reason}")
            layer._warned = (*layer._warned, reason)
    if not filtered:
        modules = model.named_modules()
        notes += [
            f"{_label(*named)} drops nothing" for named in modules if _is_out_of_reach(named[1])
        ]
    if not chosen:
        nothing = "the model has no MessagePassing layer, nor a forward to follow by hand"
        notes.append("no layer was chosen" if filtered else nothing)
    kinds = dict.fromkeys(type(module).__name__ for module in chosen.values() if is_by_hand(module))
    done = [f"converted {', '.join(_label(*named) for named in layers.items())}"] * bool(layers)
    done += [f"follows the gathers and scatters of {', '.join(kinds)}"] * bool(kinds)
    if verbose and done:
        print(f"dm.convert: {'; '.join(done)}", file=sys.stderr)
    if notes:
        warnings.warn(f"dm.convert: {'; '.join(notes)}", RuntimeWarning, stacklevel=3)


def _convertible(model: torch.nn.Module, by_hand: bool | None) -> dict[str, torch.nn.Module]:
    if by_hand is None and any(map(is_layer, model.modules())):
        others = set(filter(is_by_hand, model.modules()))
    else:
        others = {module for _, module in outside_layers(model) if by_hand is not False}
    return {name: m for name, m in model.named_modules() if is_layer(m) or m in others}


def convert(
    model: Model,
    message_dropout: LayerRates = 0.0,
    *,
    by_hand: bool | None = None,
    layers: LayerFilter = None,
    drop_mode: LayerModes = None,
    aggregate_first: bool | None = None,
    backend: str | None = None,
    verbose: bool = True,
) -> Model:
    """Gives the message passing of a model DropMessage, in place. Returns the model.

    Parameter objects and `state_dict` keys stay. A layer that has to build its message matrix warns
    once, and says why; `explain` lists them all. A setting that is not given stays as it is in a
    layer that has it.

    Args:
        message_dropout: One rate for all layers, a dict from patterns to rates (the first match
            counts; other layers get 0), or a function of a layer's name and the layer. The pattern
            `name#k` stands for sum k of a module that has several, and `name#*` for all.
        by_hand: Also follow gathers and scatters outside PyG's layers. Each module with a `forward`
            of its own then counts as a layer. Default: only if the model has no PyG layer.
        layers: Which to convert: a pattern, several, or a function of a name and a layer. A pattern
            is the name of a layer or of a module around it, and may hold `*`. Default: all.
        drop_mode: As `mode` in the ops, chosen in the same ways as the rate. Default: "message".
        aggregate_first: For GCNConv and GATConv, as in their constructors.
        verbose: Print the names of the converted layers to standard error.

    Example:
        >>> from torch_geometric.nn import GCN
        >>> model = convert(GCN(16, 32, num_layers=2), {"convs.0": 0.2}, verbose=False)
        >>> [conv.message_dropout for conv in model.convs]
        [0.2, 0.0]
    """
    _check_model(model)
    check_backend(backend or "auto")
    if not isinstance(by_hand, bool | None):
        raise TypeError(f"by_hand must be True, False or None, got {by_hand!r}")
    chosen = choose_layers(_convertible(model, by_hand), layers)
    rates: dict[str, Any] = choose_values(
        chosen, message_dropout, "message_dropout", read_rate, 0.0
    )
    modes = choose_values(chosen, drop_mode, "drop_mode", lambda m: m and read_mode(m), None)
    for name, layer in chosen.items():  # before anything has changed
        _check_names(name, layer)
        if aggregate_first and is_layer(layer):
            pyg_layers().check_aggregate_first(layer)

    for module in filter(is_by_hand, model.modules() if by_hand is False else ()):
        _restore(module, vars(type(module))["_stock_class"])
    for name, layer in chosen.items():
        if not isinstance(layer, Settings):
            base = parametrize.type_before_parametrizations(layer)
            _set_class(layer, (pyg_layers().class_for if is_layer(layer) else by_hand_class)(base))
        mode = modes[name] or getattr(layer, "drop_mode", "message")
        layer._configure(rates[name], mode, backend or getattr(layer, "backend", "auto"))
        layer._converted_as = name
        if is_layer(layer):
            pyg_layers().set_aggregate_first(layer, aggregate_first)
    hook_parents(model)
    _report(model, chosen, verbose, layers is not None)
    return model


def _restore(module: torch.nn.Module, stock: type) -> None:
    for name in OWN_ATTRIBUTES:
        vars(module).pop(name, None)
    _set_class(module, stock)
    if is_layer(module):
        pyg_layers().restore(module)


def revert(model: Model) -> Model:
    """Undoes `convert`, in place: the plain classes with the same parameters. Returns the model.

    It can then be scripted, traced, exported to ONNX, or unpickled without this package.

    Example:
        >>> from torch_geometric.nn import GCN, GCNConv
        >>> model = revert(convert(GCN(16, 32, num_layers=2), 0.2, verbose=False))
        >>> type(model.convs[0]) is GCNConv
        True
    """
    _check_model(model)
    stocks: dict[torch.nn.Module, type] = {}
    for name, module in model.named_modules():
        if isinstance(module, Settings):
            stock = vars(parametrize.type_before_parametrizations(module)).get("_stock_class")
            if stock is None or (is_layer(module) and not pyg_layers().is_whole_layer(stock)):
                raise ValueError(f"{_label(name, module)} has no counterpart in PyG to revert to")
            stocks[module] = stock

    unhook_parents(model)
    for module in model.modules():
        memos.forget(module)
    for module, stock in stocks.items():
        _restore(module, stock)
    return model
