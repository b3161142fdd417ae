"""What the training loop needs from a task, and what the tasks share."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
import torch.distributed as dist
from torch import Tensor

from ... import Graph, diversity_rates
from ...mask import Rate
from ..config import Config
from ..data.inputs import feature_rows
from ..data.record import NodeData, Split
from ..model.sparse import sparse_if_it_pays


class Task:
    data: Any
    outputs: int
    rate: Rate
    steps = 1  # of an epoch
    pending: Any = ()  # the batches that this epoch has left
    averages_gradients = False  # of the ranks, by itself

    def losses(self, model: Any) -> Iterator[Tensor]:
        """One epoch: a loss for each optimiser step. Over ranks, they add up."""
        raise NotImplementedError

    def score(self, model: Any, part: str) -> float:
        """The metric on "val" or "test"."""
        raise NotImplementedError

    def penalty(self, model: Any) -> Tensor | float:
        """Added to each step's loss."""
        return 0.0

    def prepare(self, model: Any) -> None:
        """Before a new model's first step."""

    def finish(self, model: Any) -> dict[str, Any]:
        """What the results keep of the best model, with its "test" score."""
        return {"test": self.score(model, "test")}

    def predict(self, model: Any) -> pd.DataFrame:
        raise NotImplementedError


def node_rates(data: NodeData, config: Config) -> Any:
    """One rate, or a tensor with one for each node."""
    if config.p == "diversity":
        return diversity_rates(Graph(data.edge_index, data.nodes), data.x.shape[1]).to(
            config.device
        )
    if config.p != "column":
        return config.p
    if data.rates is None:
        raise ValueError("the rate 'column' needs --rate-column")
    return data.rates.to(config.device)


def whole_features(data: NodeData, rows: slice, config: Config) -> Any:
    x = feature_rows(data.x, rows, config.device, getattr(torch, config.dtype))
    # Ranks must drop it alike, and the residual model centres it.
    dense = dist.is_initialized() or data.vectors or config.model == "residual"
    return x if dense else sparse_if_it_pays(x)


def whole_graph(data: NodeData, config: Config) -> Graph:
    weight = None if data.edge_weight is None else data.edge_weight.to(config.device)
    return Graph(data.edge_index.to(config.device), data.nodes, edge_weight=weight)


def part_names(split: Split, count: int) -> Any:
    part = torch.full((count,), -1)
    for number, index in enumerate(split):
        part[index] = number
    return pd.Series([*Split._fields, ""]).array.take(part.numpy())
