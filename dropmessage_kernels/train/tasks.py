"""Node classification, link prediction and graph property prediction, each for one run."""

from collections.abc import Iterator
from typing import Any, Protocol

import pandas as pd
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data
from torch_geometric.transforms import RandomLinkSplit
from torch_geometric.utils import is_undirected

from ..distributed import Shard
from ..graph import Graph
from ..mask import Rate
from ..ops import diversity_rates
from . import ranks
from .data import Molecules, NodeData, Split
from .metrics import class_score, mean_over_columns
from .settings import Settings
from .sparse import sparse_if_it_pays


class Task(Protocol):
    inputs: int
    outputs: int
    rate: Rate

    def losses(self, model: Module) -> Iterator[Tensor]:
        """One epoch: a loss for each optimiser step. Over ranks, they add up."""

    def score(self, model: Module, part: str) -> float:
        """The metric on "val" or "test"."""

    def predict(self, model: Module) -> pd.DataFrame: ...


def _finite(outputs: Tensor) -> Tensor:
    if not outputs.isfinite().all():
        raise ValueError("the model's output is not finite; lower --lr or the drop rate")
    return outputs.double()


def _rate(data: NodeData, edge_index: Tensor, p: float | str) -> Rate:
    if p == "diversity":
        return diversity_rates(Graph(edge_index, data.nodes), data.x.shape[1])
    if not isinstance(p, str):
        return p
    if data.rates is None:
        raise ValueError("the rate 'column' needs --rate-column")
    return data.rates


def _features(data: NodeData, rows: slice, settings: Settings) -> Any:
    x = data.x[rows].to(settings.device, getattr(torch, settings.dtype))
    # Attention scores need the dense input, and ranks must drop it alike.
    return x if settings.model == "gat" or dist.is_initialized() else sparse_if_it_pays(x)


def _part_names(split: Split, count: int) -> list[str]:
    part = torch.full((count,), -1)
    for number, index in enumerate(split):
        part[index] = number
    return [(*Split._fields, "")[number] for number in part.tolist()]


class NodeTask:
    """Under torchrun, each rank has a shard of the graph and the features of its own nodes."""

    def __init__(self, data: NodeData, settings: Settings, seed: int) -> None:
        self.data, self.metric, self.split = data, settings.metric, data.split(seed)
        for part, index in self.split._asdict().items():
            if len(index) == 0:
                raise ValueError(f"the split has no labelled node in {part}")
        self.inputs, self.outputs = data.x.shape[1], len(data.classes)
        self.rate, device = _rate(data, data.edge_index, settings.p), settings.device
        self.graph: Any
        if dist.is_initialized():
            self.graph = Shard(data.edge_index, data.nodes, device=device)
            self.rows = slice(self.graph.nodes.start, self.graph.nodes.stop)
            if isinstance(self.rate, Tensor):
                self.rate = self.rate[self.graph.sources.cpu()]
        else:
            self.graph, self.rows = (
                Graph(data.edge_index.to(device), data.nodes),
                slice(0, data.nodes),
            )
        self.x, self.y = _features(data, self.rows, settings), data.y[self.rows].to(device)
        start, stop = self.rows.start, self.rows.stop
        self.own = Split(*((i[(i >= start) & (i < stop)] - start).to(device) for i in self.split))

        counts = data.y[self.split.train].bincount(minlength=self.outputs).double()
        self.positive = int(counts[-1] <= counts[0])  # of two classes, the rarer
        # Accuracy counts every node alike. The other metrics count every class alike.
        weight = torch.ones_like(counts) if self.metric == "accuracy" else 1 / counts.clamp(min=1)
        self.class_weight = (weight / (weight * counts).sum()).to(device)

    def loss_of(self, logits: Tensor, y: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits, y, self.class_weight.to(logits.dtype), reduction="sum")

    def losses(self, model: Module) -> Iterator[Tensor]:
        yield self.loss_of(model(self.x, self.graph)[self.own.train], self.y[self.own.train])

    def score(self, model: Module, part: str) -> float:
        index = getattr(self.own, part)
        logits, y = map(ranks.concatenated, (model(self.x, self.graph)[index], self.y[index]))
        return class_score(self.metric, y, _finite(logits).softmax(dim=1), self.positive)

    def predict(self, model: Module) -> pd.DataFrame:
        data, classes = self.data, [*self.data.classes, ""]
        probability = ranks.concatenated(model(self.x, self.graph)).float().softmax(dim=1)
        return pd.DataFrame(
            {
                "id": data.ids or range(data.nodes),
                "split": _part_names(self.split, data.nodes),
                "label": [classes[y] for y in data.y.tolist()],
                "prediction": [classes[y] for y in probability.argmax(dim=1).tolist()],
                **{f"p({name})": probability[:, i].numpy() for i, name in enumerate(data.classes)},
            }
        )


class LinkTask:
    """Holds out 5% and 10% of the edges. A pair's score is the dot product of its ends' outputs."""

    def __init__(self, data: NodeData, settings: Settings, seed: int) -> None:
        self.data, self.metric, device = data, settings.metric, settings.device
        undirected = is_undirected(data.edge_index, num_nodes=data.nodes)
        split = RandomLinkSplit(0.05, 0.1, undirected, add_negative_train_samples=False)
        parts = split(Data(edge_index=data.edge_index, num_nodes=data.nodes))
        self.parts = {
            name: part.to(device) for name, part in zip(Split._fields, parts, strict=True)
        }
        self.graph = Graph(self.parts["train"].edge_index, data.nodes)
        self.x = _features(data, slice(None), settings)
        self.inputs, self.outputs = data.x.shape[1], settings.hidden
        self.rate = _rate(data, self.graph.edge_index, settings.p)

    def _logits(self, model: Module, pairs: Tensor) -> Tensor:
        states = model(self.x, self.graph)
        return (
            (states.index_select(0, pairs[0]) * states.index_select(0, pairs[1])).sum(dim=1).float()
        )

    def losses(self, model: Module) -> Iterator[Tensor]:
        edges = self.parts["train"].edge_label_index
        logits = self._logits(
            model, torch.cat([edges, torch.randint_like(edges, self.data.nodes)], 1)
        )
        is_edge = torch.arange(len(logits), device=logits.device) < edges.shape[1]
        yield F.binary_cross_entropy_with_logits(logits, is_edge.float())

    def score(self, model: Module, part: str) -> float:
        logits = _finite(self._logits(model, self.parts[part].edge_label_index)).cpu()
        truth = self.parts[part].edge_label.cpu()
        return mean_over_columns(self.metric, truth[:, None], logits.sigmoid()[:, None])

    def predict(self, model: Module) -> pd.DataFrame:
        test, ids = self.parts["test"], pd.Index(self.data.ids or range(self.data.nodes))
        source, target = test.edge_label_index.cpu().numpy()
        probability = self._logits(model, test.edge_label_index).sigmoid().cpu().numpy()
        label = test.edge_label.int().cpu().numpy()
        return pd.DataFrame(
            {"source": ids[source], "target": ids[target], "label": label, "p(edge)": probability}
        )


class GraphTask:
    def __init__(self, data: Molecules, settings: Settings, seed: int) -> None:
        self.data, self.settings = data, settings
        self.inputs, self.outputs = data.x.shape[1], data.y.shape[1]
        self.rate: Rate = float(settings.p)

    def _logits(self, model: Module, chosen: Tensor) -> Tensor:
        return model(*(part.to(self.settings.device) for part in self.data.batch(chosen))).float()

    def _probabilities(self, model: Module, index: Tensor) -> Tensor:
        batches = [self._logits(model, chosen) for chosen in index.split(self.settings.batch_size)]
        return _finite(torch.cat(batches)).sigmoid().cpu()

    def losses(self, model: Module) -> Iterator[Tensor]:
        train = self.data.split.train
        for chosen in train[torch.randperm(len(train))].split(self.settings.batch_size):
            y = self.data.y[chosen].to(self.settings.device)
            if (known := ~y.isnan()).any():
                logits = self._logits(model, chosen)
                yield F.binary_cross_entropy_with_logits(logits[known], y[known])

    def score(self, model: Module, part: str) -> float:
        index = getattr(self.data.split, part)
        probability = self._probabilities(model, index)
        return mean_over_columns(self.settings.metric, self.data.y[index], probability)

    def predict(self, model: Module) -> pd.DataFrame:
        count = len(self.data.y)
        probability = self._probabilities(model, torch.arange(count)).float().numpy()
        columns = {f"p(task {i})": probability[:, i] for i in range(self.outputs)}
        return pd.DataFrame(
            {"id": range(count), "split": _part_names(self.data.split, count), **columns}
        )


def build_task(data: NodeData | Molecules, settings: Settings, seed: int) -> Task:
    if isinstance(data, Molecules) != (settings.task == "graph"):
        raise ValueError(f"--task {settings.task} does not apply to {data.name}")
    if dist.is_initialized() and settings.task != "node":
        raise ValueError("under torchrun, only --task node is supported")
    if isinstance(data, Molecules):
        return GraphTask(data, settings, seed)
    return (NodeTask if settings.task == "node" else LinkTask)(data, settings, seed)
