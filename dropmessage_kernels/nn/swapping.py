"""What `convert` and `revert` do to a PyG layer, and to no other module."""

import torch
import torch_geometric.nn as pyg
from torch.nn.utils import parametrize

from . import propagation
from .entry import converted_class
from .gat import GATConv
from .gat import InputGATConv as InputGATConv
from .gcn import APPNP, GCN2Conv, GCNConv
from .gcn import DAGNN as DAGNN
from .neighbours import GINConv, GraphConv, SAGEConv
from .normalisation import FirstGraph
from .pyg_attributes import CACHED_EDGES, CACHED_MATRIX
from .pyg_internals import restore_propagate
from .pyg_internals import unbind_propagate as unbind_propagate
from .relations import RGCNConv
from .shortcut import check_linear

# Exact classes only: a subclass may have changed its `forward`.
_OURS = {
    ours._stock_class: ours
    for ours in (APPNP, GATConv, GCN2Conv, GCNConv, GINConv, GraphConv, RGCNConv, SAGEConv)
}


def class_for(base: type) -> type:
    return _OURS.get(base) or converted_class(base)


def why_built(layer: torch.nn.Module) -> str | None:
    return propagation.why_built(layer) if isinstance(layer, pyg.MessagePassing) else None


def check_aggregate_first(layer: torch.nn.Module) -> None:
    base = parametrize.type_before_parametrizations(layer)
    if issubclass(_OURS.get(base, base), (GCNConv, GATConv)):
        check_linear(layer)


def set_aggregate_first(layer: torch.nn.Module, given: bool | None) -> None:
    if isinstance(layer, (GCNConv, GATConv)):
        layer.aggregate_first = getattr(layer, "aggregate_first", False) if given is None else given


def is_whole_layer(stock: type) -> bool:
    return stock not in (pyg.MessagePassing, torch.nn.Module)


def restore(layer: torch.nn.Module) -> None:
    """Its class is PyG's again."""
    state = vars(layer)
    if parametrize.type_before_parametrizations(layer) in _OURS:
        state.pop("aggregate_first", None)
    if isinstance(state.get(CACHED_EDGES), FirstGraph):
        state[CACHED_EDGES] = tuple(state[CACHED_EDGES])
    if isinstance(state.get(CACHED_MATRIX), FirstGraph):
        state[CACHED_MATRIX] = None
    restore_propagate(layer)
