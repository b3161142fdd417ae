"""Fused gather, mask, scale and scatter kernels for DropMessage."""

import importlib
from typing import TYPE_CHECKING, Any

from . import distributed
from .backends import available_backends
from .graph import Graph
from .mask import Rates
from .ops import (
    diversity_rates,
    drop_attention,
    drop_message,
    drop_rows,
    drop_scatter,
    edge_dot,
    message_mask,
)
from .ops.tiles import set_tile_bytes

if TYPE_CHECKING:
    from . import nn as nn
    from .lazy.mapping import map_messages as map_messages
    from .nn import convert as convert
    from .nn import explain as explain
    from .nn import revert as revert

__version__ = "0.3.0"
__all__ = [
    "Graph",
    "Rates",
    "available_backends",
    "distributed",
    "diversity_rates",
    "drop_attention",
    "drop_message",
    "drop_rows",
    "drop_scatter",
    "edge_dot",
    "map_messages",
    "message_mask",
    "set_tile_bytes",
]


def __getattr__(name: str) -> Any:
    """Loads what needs torch_geometric or torch's compiler only when it is used."""
    if name == "map_messages":
        return importlib.import_module(".lazy.mapping", __name__).map_messages
    if name == "nn":
        return importlib.import_module(".nn", __name__)
    if name in ("convert", "explain", "revert"):
        return getattr(importlib.import_module(".nn", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
