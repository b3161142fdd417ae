"""PyG's layers with DropMessage fused in, and `convert`, which swaps them into a model."""

from . import released
from .conversion import convert, revert
from .explanation import explain
from .gat import GATConv, InputGATConv
from .gcn import APPNP, DAGNN, GCN2Conv, GCNConv
from .neighbours import GINConv, GraphConv, SAGEConv
from .relations import RGCNConv

released.add_moved_modules()

__all__ = [
    "APPNP",
    "DAGNN",
    "GATConv",
    "GCN2Conv",
    "GCNConv",
    "GINConv",
    "GraphConv",
    "InputGATConv",
    "RGCNConv",
    "SAGEConv",
    "convert",
    "explain",
    "revert",
]
