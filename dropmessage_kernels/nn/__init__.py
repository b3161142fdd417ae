"""PyG's layers with DropMessage fused in, and `convert`, which swaps them into a model."""

from typing import TYPE_CHECKING

from . import released
from .conversion import convert, pyg_layers, revert
from .explanation import explain

if TYPE_CHECKING:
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


def __getattr__(name: str) -> type:
    """Only the layers need PyG."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(pyg_layers(), name)
    return globals()[name]
