"""PyG's attention layers with cuDNN's GNN attention in place of their message passing."""

import importlib
from collections.abc import Callable
from typing import Any

import torch_geometric.nn as pyg
from torch import Tensor

from .graphs import Workload


def cudnn_gnn() -> Any:
    """`cudnn.gnn` of nvidia-cudnn-frontend, or None."""
    try:
        return importlib.import_module("cudnn.gnn")
    except ImportError:
        return None


def on_cudnn(gnn: Any, layer: Any, work: Workload) -> Callable[[Tensor], Tensor]:
    """A GATv2Conv or TransformerConv with default options, on a graph that has its self-loops."""
    by_target = work.matrices[0]  # its CSR form is what cuDNN calls CSC
    graph = gnn.CscGraph(by_target.crow_indices().int(), by_target.col_indices().int(), work.nodes)

    def gat_v2(x: Tensor) -> Tensor:
        ends, options = (layer.lin_l(x), layer.lin_r(x)), {"activation_alpha": layer.negative_slope}
        out = gnn.mha_gat_v2(graph, ends, layer.att.flatten(), num_heads=layer.heads, **options)
        return out + layer.bias

    def transformer(x: Tensor) -> Tensor:
        features = layer.lin_key(x), layer.lin_query(x), layer.lin_value(x)
        return gnn.mha_simple(graph, *features, num_heads=layer.heads) + layer.lin_skip(x)

    return gat_v2 if isinstance(layer, pyg.GATv2Conv) else transformer
