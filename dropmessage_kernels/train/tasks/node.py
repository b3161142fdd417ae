"""Node classification: its loss, score and table, and training on the whole graph."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import pyarrow as pa
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ...distributed import Shard
from .. import ranks
from ..config import Config
from ..data.record import NodeData, Split
from ..data.types import typed
from ..model.adjacency import Adjacency
from ..model.ranges import infer
from .metrics import class_score, finite
from .task import Task, node_rates, part_names, whole_features, whole_graph


def class_columns(logits: Tensor, classes: list[str], label_type: str) -> dict[str, Any]:
    probability = logits.float().softmax(dim=1)
    return {
        "prediction": typed(pa.array(classes).take(probability.argmax(dim=1).numpy()), label_type),
        **{f"p({name})": probability[:, place].numpy() for place, name in enumerate(classes)},
    }


class Classification(Task):
    def __init__(self, data: NodeData, config: Config, seed: int) -> None:
        self.config, self.split, self.outputs = config, data.split(seed), len(data.classes)
        for part, index in self.split._asdict().items():
            if len(index) == 0:
                raise ValueError(f"the split has no labelled node in {part}")
        self.data = data.fitted(torch.cat(self.split[1:]), config)
        self.rate = node_rates(self.data, config)
        counts = data.y[self.split.train].bincount(minlength=self.outputs).double()
        self.positive = int(counts[-1] <= counts[0])  # of two classes, the rarer
        # Accuracy counts every node alike. The other metrics count every class alike.
        weight = torch.ones_like(counts) if config.metric == "accuracy" else 1 / counts.clamp(min=1)
        self.class_weight = (weight / (weight * counts).sum()).to(config.device)

    def loss_of(self, logits: Tensor, y: Tensor) -> Tensor:
        """These nodes' part of the mean over all training nodes."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits, y, self.class_weight.to(logits.dtype), reduction="sum")

    def score_of(self, logits: Tensor, y: Tensor) -> float:
        return class_score(self.config.metric, y, finite(logits).softmax(dim=1), self.positive)

    def table_of(self, logits: Tensor) -> pd.DataFrame:
        data, y = self.data, self.data.y.numpy()
        labels = (
            data.tables.given["label"] if data.tables else typed(pa.array(y, mask=y < 0), "int64")
        )
        columns = {"id": data.ids, "split": part_names(self.split, data.nodes), "label": labels}
        label_type = data.tables.label_type if data.tables else "int64"
        return pd.DataFrame(columns | class_columns(logits, data.classes, label_type))


class NodeTask(Classification):
    """Under torchrun, each rank has a shard of the graph and the features of its own nodes."""

    def __init__(self, data: NodeData, config: Config, seed: int) -> None:
        super().__init__(data, config, seed)
        data, device, start, stop = self.data, config.device, 0, data.nodes
        self.graph: Any
        if dist.is_initialized():
            weight = data.edge_weight
            self.graph = Shard(data.edge_index, data.nodes, edge_weight=weight, device=device)
            start, stop = self.graph.nodes.start, self.graph.nodes.stop
            if isinstance(self.rate, Tensor):
                self.rate = self.rate[self.graph.sources]
        else:
            self.graph = whole_graph(data, config)
        self.x = whole_features(data, slice(start, stop), config)
        self.y = data.y[start:stop].to(device)
        self.own = Split(*((i[(i >= start) & (i < stop)] - start).to(device) for i in self.split))

    def losses(self, model: Any) -> Iterator[Tensor]:
        yield self.loss_of(model(self.x, self.graph)[self.own.train], self.y[self.own.train])

    def score(self, model: Any, part: str) -> float:
        index = getattr(self.own, part)
        logits, y = map(ranks.concatenated, (model(self.x, self.graph)[index], self.y[index]))
        return self.score_of(logits, y)

    def predict(self, model: Any) -> pd.DataFrame:
        if dist.is_initialized() or (data := self.data).tables is None:
            return self.table_of(ranks.concatenated(model(self.x, self.graph)))
        # As `dropmessage predict` computes them, so that it writes the same digits.
        adjacency = Adjacency(data.edge_index, data.nodes, data.edge_weight, self.config)
        return self.table_of(infer(model, data.x, adjacency)[0])
