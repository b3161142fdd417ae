"""All that a run learns from its tables besides the weights. It is saved with the model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import MAX_DENSE_ELEMENTS, SparseRows
from .features import Feature
from .layout import Layout


@dataclass(frozen=True)
class Preparation:
    layout: Layout
    features: list[Feature]  # from columns, or with `featureless` "degrees" from the edges
    matrix_width: int  # the inputs from an .npy or .npz file, which come last and are not scaled
    featureless: str | None  # "degrees", "embedding" or "random"

    def state(self) -> dict[str, Any]:
        """In plain types, which `torch.load` opens without running code."""
        return asdict(self)

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Preparation":
        features = [Feature(**feature) for feature in state["features"]]
        layout = Layout(**state["layout"])
        return Preparation(layout, features, state["matrix_width"], state["featureless"])


def encode(
    features: Sequence[Feature], values: Sequence[np.ndarray], matrix: Tensor | SparseRows | None
) -> Tensor | SparseRows:
    """The model's input, from each feature's values and a matrix."""
    width = sum(len(feature.means) for feature in features)
    if not width:
        if matrix is None:
            raise ValueError("every cell of the feature columns is missing; pass --featureless")
        return matrix
    nodes = len(values[0])
    if nodes * width > MAX_DENSE_ELEMENTS:
        raise ValueError(
            f"{nodes:,} nodes x {width:,} inputs is more than {MAX_DENSE_ELEMENTS:,} numbers; "
            "list columns after --ignore"
        )
    x = np.empty((nodes, width), np.float32)
    inputs = (i for f, cells in zip(features, values, strict=True) for i in f.encode(cells))
    for place, column in enumerate(inputs):
        x[:, place] = column
    if isinstance(matrix, SparseRows):
        return matrix.after(x)
    return torch.from_numpy(x) if matrix is None else torch.cat([torch.from_numpy(x), matrix], 1)
