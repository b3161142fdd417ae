"""A graph in an .npz file: `edge_index`, `y`, and optionally `x` and three masks."""

import zipfile
from pathlib import Path

import numpy as np
import torch
from torch_geometric.utils import to_undirected

from ..graph import Graph
from ..graph.inputs import check_shape
from .data import MAX_CLASSES, UNLABELLED, NodeData, RandomFeatures, Split
from .settings import DATASETS

_MASKS = [f"{part}_mask" for part in Split._fields]


def load_arrays(path: Path, random_features: int | None, directed: bool) -> NodeData:
    wanted = ["edge_index", "y", *([] if random_features else ["x"])]
    try:
        with np.load(path) as file:
            arrays = {
                name: torch.from_numpy(file[name]) for name in wanted + _MASKS if name in file
            }
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not an .npz file of numeric arrays: {error}") from error
    for name in wanted + (_MASKS if arrays.keys() & _MASKS else []):
        if name not in arrays:
            remedy = "; pass --random-features N to generate features" if name == "x" else ""
            raise ValueError(f"{path} has no array {name!r}{remedy}")

    nodes = len(arrays["y"])
    for name in arrays.keys() & ["y", *_MASKS]:
        check_shape(arrays[name], name, (nodes,), (nodes, 1))
    y = arrays["y"].flatten().double().nan_to_num(UNLABELLED).clamp(min=UNLABELLED)
    if not nodes or (y != y.round()).any() or y.max() >= MAX_CLASSES:
        raise ValueError(f"{path}: y must hold classes below {MAX_CLASSES}, or -1 for no label")
    if arrays["edge_index"].is_floating_point():
        raise ValueError(f"{path}: edge_index must hold integers")
    edge_index = Graph(arrays["edge_index"].long(), nodes).edge_index
    x = RandomFeatures((nodes, random_features)) if random_features else arrays["x"].float()
    if isinstance(x, torch.Tensor):
        check_shape(x, "x", (nodes, x.shape[-1]))
        if not x.isfinite().all():
            raise ValueError(
                f"{path}: x is not finite in row {int((~x.isfinite()).nonzero()[0, 0])}"
            )
    masks = [arrays[name].flatten().bool() & (y != UNLABELLED) for name in _MASKS if name in arrays]
    return NodeData(
        path.name,
        path.stem if path.stem in DATASETS else "tables",
        edge_index if directed else to_undirected(edge_index),
        x,
        y.long(),
        [Split.of_masks(*masks)] if masks else [],
    )
