"""What node classification is, on the whole graph or in batches: its loss, score and table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import Graph, diversity_rates
from .data import NodeData, Split
from .metrics import class_score
from .settings import Settings


def finite(outputs: Tensor) -> Tensor:
    if not outputs.isfinite().all():
        raise ValueError("the model's output is not finite; lower --lr or the drop rate")
    return outputs.double()


def node_rates(data: NodeData, edge_index: Tensor, p: float | str) -> Any:
    """One rate, or a tensor with one for each node."""
    if p == "diversity":
        return diversity_rates(Graph(edge_index, data.nodes), data.x.shape[1])
    if not isinstance(p, str):
        return p
    if data.rates is None:
        raise ValueError("the rate 'column' needs --rate-column")
    return data.rates


def named(codes: Tensor, names: Sequence[str]) -> Any:
    """A column of names, with an empty one for -1."""
    return pd.Series([*names, ""]).array.take(codes.numpy())


def part_names(split: Split, count: int) -> Any:
    part = torch.full((count,), -1)
    for number, index in enumerate(split):
        part[index] = number
    return named(part, Split._fields)


def class_columns(logits: Tensor, classes: Sequence[str]) -> dict[str, np.ndarray]:
    probability = logits.float().softmax(dim=1)
    return {
        "prediction": named(probability.argmax(dim=1), classes),
        **{f"p({name})": probability[:, place].numpy() for place, name in enumerate(classes)},
    }


class Classification:
    def __init__(self, data: NodeData, settings: Settings, seed: int) -> None:
        self.data, self.metric, self.split = data, settings.metric, data.split(seed)
        for part, index in self.split._asdict().items():
            if len(index) == 0:
                raise ValueError(f"the split has no labelled node in {part}")
        self.inputs, self.outputs = data.x.shape[1], len(data.classes)
        counts = data.y[self.split.train].bincount(minlength=self.outputs).double()
        self.positive = int(counts[-1] <= counts[0])  # of two classes, the rarer
        # Accuracy counts every node alike. The other metrics count every class alike.
        weight = torch.ones_like(counts) if self.metric == "accuracy" else 1 / counts.clamp(min=1)
        self.class_weight = (weight / (weight * counts).sum()).to(settings.device)

    def loss_of(self, logits: Tensor, y: Tensor) -> Tensor:
        """These nodes' part of the mean over all training nodes."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits, y, self.class_weight.to(logits.dtype), reduction="sum")

    def score_of(self, logits: Tensor, y: Tensor) -> float:
        return class_score(self.metric, y, finite(logits).softmax(dim=1), self.positive)

    def table_of(self, logits: Tensor) -> pd.DataFrame:
        data = self.data
        return pd.DataFrame(
            {
                "id": data.ids or range(data.nodes),
                "split": part_names(self.split, data.nodes),
                "label": named(data.y, data.classes),
                **class_columns(logits, data.classes),
            }
        )
