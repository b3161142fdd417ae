"""A graph in an .npz file: `edge_index`, `y`, and optionally `x` and three masks."""

from pathlib import Path

import numpy as np
import torch

from ..config import Config
from .edges import edges_as_read
from .matrix import UNREADABLE
from .record import MAX_CLASSES, UNLABELLED, NodeData, Split

_MASKS = [f"{part}_mask" for part in Split._fields]


def load_arrays(path: Path, config: Config) -> NodeData:
    def check_shape(name: str, fits: bool, wanted: str) -> None:
        if not fits:
            raise ValueError(f"{path}: {name} has shape {list(arrays[name].shape)}, not {wanted}")

    wanted = ["edge_index", "y", *["x"] * (reads_x := not config.stand_in)]
    try:
        with np.load(path) as file:
            arrays = {
                name: torch.from_numpy(file[name]) for name in wanted + _MASKS if name in file
            }
    except UNREADABLE as error:
        raise ValueError(f"{path} is not an .npz file of numeric arrays: {error}") from error
    for name in wanted + (_MASKS if arrays.keys() & _MASKS else []):
        if name not in arrays:
            remedy = "; pass --featureless or --random-features N" if name == "x" else ""
            raise ValueError(f"{path} has no array {name!r}{remedy}")

    check_shape("y", arrays["y"].dim() > 0, "[nodes]")
    nodes = len(arrays["y"])
    for name in arrays.keys() & ["y", *_MASKS]:
        check_shape(name, arrays[name].shape in ((nodes,), (nodes, 1)), f"[{nodes}]")
    y = arrays["y"].flatten().double().nan_to_num(UNLABELLED).clamp(min=UNLABELLED)
    if not nodes or (y != y.round()).any() or y.max() >= MAX_CLASSES:
        raise ValueError(f"{path}: y must hold classes below {MAX_CLASSES}, or -1 for no label")
    ends = arrays["edge_index"].numpy()
    if ends.dtype.kind not in "iu":
        raise ValueError(f"{path}: edge_index must hold integers")
    check_shape("edge_index", ends.ndim == 2 and len(ends) == 2, "[2, edges]")
    if ends.size and not 0 <= ends.min() <= ends.max() < nodes:
        raise ValueError(
            f"{path}: edge_index runs from {ends.min()} to {ends.max()}, but y has {nodes} nodes"
        )
    ends = ends.astype(np.int32, copy=False)
    del arrays["edge_index"]
    x = arrays["x"].float() if reads_x else torch.empty(nodes, 0)
    if reads_x:
        check_shape("x", x.dim() == 2 and len(x) == nodes and x.numel() > 0, f"[{nodes}, features]")
        if not torch.stack(x.aminmax()).isfinite().all():  # without a copy of x
            raise ValueError(
                f"{path}: x is not finite in row {int((~x.isfinite()).nonzero()[0, 0])}"
            )
    masks = [arrays[name].flatten().bool() & (y != UNLABELLED) for name in _MASKS if name in arrays]
    edge_index = edges_as_read(ends, None, config)[0]
    splits = [Split.of_masks(*masks)] if masks else []
    metric = "roc_auc" if y.max() == 1 else "accuracy"
    return NodeData(path.name, "tables", edge_index, x, y.long(), splits, metric)
