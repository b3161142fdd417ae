"""Node classification, link prediction and graph property prediction, each for one run."""

from collections.abc import Iterator
from dataclasses import replace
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
from ..ops import edge_dot
from . import ranks
from .classes import Classification, finite, node_rates, part_names
from .data import Molecules, NodeData, Split, feature_rows
from .featureless import degree_inputs
from .metrics import mean_over_columns
from .sampled.adjacency import adjacency_of
from .sampled.inference import infer
from .sampled.task import SampledTask
from .settings import Settings
from .sparse import sparse_if_it_pays


class Task(Protocol):
    """One with several steps an epoch also has `steps`, their number, and `pending`, the batches
    that this epoch has left. With `averages_gradients` it combines the ranks' gradients itself."""

    inputs: int
    outputs: int
    rate: Rate

    def losses(self, model: Module) -> Iterator[Tensor]:
        """One epoch: a loss for each optimiser step. Over ranks, they add up."""

    def score(self, model: Module, part: str) -> float:
        """The metric on "val" or "test"."""

    def predict(self, model: Module) -> pd.DataFrame: ...


def _features(data: NodeData, rows: slice, settings: Settings) -> Any:
    x = feature_rows(data.x, rows, settings.device, getattr(torch, settings.dtype))
    is_pygs_gat = settings.model == "gat" and not settings.aggregate_first
    dense = is_pygs_gat or dist.is_initialized() or data.embedded  # ranks must drop it alike
    return x if dense else sparse_if_it_pays(x)


def _graph(edge_index: Tensor, nodes: int, weight: Tensor | None, device: str) -> Graph:
    weight = None if weight is None else weight.to(device)
    return Graph(edge_index.to(device), nodes, edge_weight=weight)


class NodeTask(Classification):
    """Under torchrun, each rank has a shard of the graph and the features of its own nodes."""

    def __init__(self, data: NodeData, settings: Settings, seed: int) -> None:
        super().__init__(data, settings, seed)
        self.settings, device = settings, settings.device
        self.rate = node_rates(data, data.edge_index, settings.p)
        self.graph: Any
        if dist.is_initialized():
            weight = data.edge_weight
            self.graph = Shard(data.edge_index, data.nodes, edge_weight=weight, device=device)
            self.rows = slice(self.graph.nodes.start, self.graph.nodes.stop)
            if isinstance(self.rate, Tensor):
                self.rate = self.rate[self.graph.sources.cpu()]
        else:
            self.graph = _graph(data.edge_index, data.nodes, data.edge_weight, device)
            self.rows = slice(0, data.nodes)
        self.x, self.y = _features(data, self.rows, settings), data.y[self.rows].to(device)
        start, stop = self.rows.start, self.rows.stop
        self.own = Split(*((i[(i >= start) & (i < stop)] - start).to(device) for i in self.split))

    def losses(self, model: Module) -> Iterator[Tensor]:
        yield self.loss_of(model(self.x, self.graph)[self.own.train], self.y[self.own.train])

    def score(self, model: Module, part: str) -> float:
        index = getattr(self.own, part)
        logits, y = map(ranks.concatenated, (model(self.x, self.graph)[index], self.y[index]))
        return self.score_of(logits, y)

    def predict(self, model: Any) -> pd.DataFrame:
        data, settings = self.data, self.settings
        if dist.is_initialized() or data.preparation is None:
            return self.table_of(ranks.concatenated(model(self.x, self.graph)))
        # As `dropmessage predict` computes them, so that it writes the same digits.
        adjacency = adjacency_of(data.edge_index, data.nodes, data.edge_weight, settings)
        return self.table_of(infer(model, data.x, adjacency, getattr(torch, settings.dtype))[0])


class LinkTask:
    """Holds out 5% and 10% of the edges. A pair's score is the dot product of its ends' outputs."""

    def __init__(self, data: NodeData, settings: Settings, seed: int) -> None:
        self.data, self.metric, device = data, settings.metric, settings.device
        undirected = is_undirected(data.edge_index, num_nodes=data.nodes)
        split = RandomLinkSplit(0.05, 0.1, undirected, add_negative_train_samples=False)
        parts = split(
            Data(edge_index=data.edge_index, edge_weight=data.edge_weight, num_nodes=data.nodes)
        )
        self.parts = {
            name: part.to(device) for name, part in zip(Split._fields, parts, strict=True)
        }
        train = self.parts["train"]
        self.graph = _graph(train.edge_index, data.nodes, train.edge_weight, device)
        if data.degrees:  # those of the whole graph would give away the held-out edges
            data = replace(data, x=degree_inputs(data.degrees, train.edge_index.cpu(), data.nodes))
        self.x = _features(data, slice(None), settings)
        self.inputs, self.outputs = data.x.shape[1], settings.hidden
        self.rate = node_rates(data, self.graph.edge_index, settings.p)

    def _logits(self, model: Any, pairs: Tensor) -> Tensor:
        states = model(self.x, self.graph)
        return edge_dot(states, states, Graph(pairs, len(states)), backend=model.backend).float()

    def losses(self, model: Module) -> Iterator[Tensor]:
        edges = self.parts["train"].edge_label_index
        logits = self._logits(
            model, torch.cat([edges, torch.randint_like(edges, self.data.nodes)], 1)
        )
        is_edge = torch.arange(len(logits), device=logits.device) < edges.shape[1]
        yield F.binary_cross_entropy_with_logits(logits, is_edge.float())

    def score(self, model: Module, part: str) -> float:
        logits = finite(self._logits(model, self.parts[part].edge_label_index)).cpu()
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
        self.steps = -(-len(data.split.train) // settings.batch_size)
        self.pending: list[Tensor] = []

    def _logits(self, model: Module, chosen: Tensor) -> Tensor:
        bonds = [self.data.batch_bonds(chosen)] if self.settings.bond_features else []
        parts = (*self.data.batch(chosen), *bonds)
        return model(*(part.to(self.settings.device) for part in parts)).float()

    def _probabilities(self, model: Module, index: Tensor) -> Tensor:
        batches = [self._logits(model, chosen) for chosen in index.split(self.settings.batch_size)]
        return finite(torch.cat(batches)).sigmoid().cpu()

    def losses(self, model: Module) -> Iterator[Tensor]:
        if not self.pending:
            train = self.data.split.train
            batches = train[torch.randperm(len(train))].split(self.settings.batch_size)
            self.pending = [b for b in reversed(batches) if not self.data.y[b].isnan().all()]
        while self.pending:
            chosen = self.pending.pop()
            y, logits = self.data.y[chosen].to(self.settings.device), self._logits(model, chosen)
            known = ~y.isnan()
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
            {"id": range(count), "split": part_names(self.data.split, count), **columns}
        )


def build_task(data: NodeData | Molecules, settings: Settings, seed: int) -> Task:
    if isinstance(data, Molecules) != (settings.task == "graph"):
        raise ValueError(f"--task {settings.task} does not apply to {data.name}")
    if dist.is_initialized() and settings.task != "node":
        raise ValueError("under torchrun, only --task node is supported")
    if isinstance(data, Molecules):
        return GraphTask(data, settings, seed)
    if data.edge_weight is not None and settings.model == "gat":
        raise ValueError("--model gat learns its own edge weights; leave out --weight-column")
    if settings.raw_features and data.raw_x is not None:
        data = replace(data, x=data.raw_x)
    if settings.fanout is not None:
        return SampledTask(data, settings, seed)
    return (NodeTask if settings.task == "node" else LinkTask)(data, settings, seed)
