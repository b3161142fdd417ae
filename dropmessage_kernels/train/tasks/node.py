"""Node classification: its loss, score and table, and training on the whole graph."""

from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
import pyarrow as pa
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ...distributed import Shard, balanced_bounds
from .. import ranks
from ..config import Config
from ..data.inputs import Features, feature_rows
from ..data.record import NodeData, Split
from ..data.types import typed
from ..model.adjacency import Adjacency
from ..model.ranges import infer
from ..report import listed
from .decision import Decision, decide
from .metrics import finite
from .task import Task, node_rates, part_names, whole_features, whole_graph

_FITTED_CELLS = 2**24


class Classification(Task):
    """`seen` has the data with the edges that each part may see, and `data` has them all."""

    def __init__(self, data: NodeData, config: Config, seed: int) -> None:
        self.config, self.split, self.outputs = config, data.split(seed), len(data.classes)
        for part, index in self.split._asdict().items():
            if len(index) == 0:
                raise ValueError(f"the split has no labelled node in {part}")
        self.held_out = torch.cat(self.split[1:]) if data.held_out is None else data.held_out
        train = data.within(data.earlier["train"]) if data.earlier else data
        self.seen = dict.fromkeys(Split._fields, train := train.fitted(self.held_out, config))
        if data.earlier:
            self.seen["val"] = train.within(data.earlier["val"])
            self.seen["test"] = train.within(data.whole)
        self.data, self.rate = self.seen["test"], node_rates(train, config)
        counts = data.y[self.split.train].bincount(minlength=self.outputs).double()
        if counts.count_nonzero() < 2:
            lacking = listed(name for name, n in zip(data.classes, counts, strict=True) if not n)
            raise ValueError(f"the split has no node of the class {lacking} in train")
        self.positive = int(counts[-1] <= counts[0])  # of two classes, the rarer
        weight = 1 / counts.clamp(min=1) if config.class_weights else torch.ones_like(counts)
        self.class_weight = (weight / (weight * counts).sum()).to(config.device)
        self.decision, self._counts, shares = Decision(), counts, counts / counts.sum()
        self._noise = float((1 - shares.square().sum()) / counts.sum()) ** 0.5  # of a gradient

    def each_graph(self, make: Callable[[NodeData], Any]) -> dict[str, Any]:
        """For each part. Those with the same edges share one result."""
        made = {id(data): data for data in self.seen.values()}
        made = {key: make(data) for key, data in made.items()}
        return {part: made[id(data)] for part, data in self.seen.items()}

    def logits(self, model: Any, part: str) -> tuple[Tensor, Tensor]:
        """Of a part's nodes, and their classes, on the host."""
        raise NotImplementedError

    def val_logits(self, model: Any, x: Features) -> Tensor:
        """Of all nodes, on validation's graph with other inputs."""
        raise NotImplementedError

    def prepare(self, model: Any) -> None:
        if self.config.model != "residual":
            return
        # It starts at the classes' shares, since learning a rare one's would take many steps.
        model.layers[-1].bias.detach().copy_(
            (self._counts.to(self.class_weight).clamp(min=1) * self.class_weight).log()
        )
        train, rows = self.seen["train"], self.split.train
        width, codes = train.x.shape[1], len(train.vectors)
        if train.featureless is None:
            rows = rows[:: len(rows) * width // _FITTED_CELLS + 1]
            x = feature_rows(train.x, rows, self.config.device, self.config.weight_dtype)
            if x.shape[1] > codes:
                model.layers[0].fit(x[:, codes:])

    def penalty(self, model: Any) -> Tensor | float:
        if self.config.model != "residual":
            return 0.0
        ranks_adding = 1 if self.averages_gradients else ranks.count()
        return self.config.sparsity * self._noise / ranks_adding * model.layers[0].penalty()

    def loss_of(self, logits: Tensor, y: Tensor) -> Tensor:
        """These nodes' part of the mean over all training nodes."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits, y, self.class_weight.to(logits.dtype), reduction="sum")

    def score(self, model: Any, part: str) -> float:
        return self.score_of(*self.logits(model, part))

    def score_of(self, logits: Tensor, y: Tensor) -> float:
        logits, metric = finite(logits), self.config.metric
        return decide(logits, y, metric, self.positive).score(metric, logits, y)

    def finish(self, model: Any) -> dict[str, Any]:
        (logits, y), metric = self.logits(model, "val"), self.config.metric
        prior = -(self.class_weight / self.class_weight.max()).log().cpu().numpy()
        self.decision = decide(finite(logits), y, metric, self.positive, prior)
        logits, y = self.logits(model, "test")
        record: dict[str, Any] = {"test": self.decision.score(metric, logits := finite(logits), y)}
        if self.outputs == 2 and 0 < y.sum() < len(y):
            record |= {
                "positive": self.data.classes[self.positive],
                "threshold": self.decision.threshold,
            }
            for name in ("average_precision", "precision", "recall"):
                record[name] = self.decision.score(name, logits, y)
        return record

    def table_of(self, logits: Tensor) -> pd.DataFrame:
        data, y = self.data, self.data.y.numpy()
        labels = (
            data.tables.given["label"] if data.tables else typed(pa.array(y, mask=y < 0), "int64")
        )
        columns = {"id": data.ids, "split": part_names(self.split, data.nodes), "label": labels}
        label_type = data.tables.label_type if data.tables else "int64"
        return pd.DataFrame(columns | self.decision.columns(logits, data.classes, label_type))


class NodeTask(Classification):
    """Under torchrun, each rank has a shard of the graph and the features of its own nodes."""

    def __init__(self, data: NodeData, config: Config, seed: int) -> None:
        super().__init__(data, config, seed)
        device, degrees = config.device, data.edge_index[1].bincount(minlength=data.nodes)
        bounds = balanced_bounds(degrees, ranks.count())
        start, stop = bounds[ranks.rank() : ranks.rank() + 2]
        self.rows = slice(start, stop)

        def inputs(data: NodeData) -> tuple[Any, Any]:
            x, weight = whole_features(data, self.rows, config), data.edge_weight
            if not dist.is_initialized():
                return x, whole_graph(data, config)
            return x, Shard(
                data.edge_index, data.nodes, edge_weight=weight, bounds=bounds, device=device
            )

        self.inputs = self.each_graph(inputs)
        self.x, self.graph = self.inputs["train"]
        if isinstance(self.rate, Tensor) and isinstance(self.graph, Shard):
            self.rate = self.rate[self.graph.sources]
        self.y = data.y[start:stop].to(device)
        self.own = Split(*((i[(i >= start) & (i < stop)] - start).to(device) for i in self.split))
        self._is_seen = torch.ones(data.nodes, dtype=torch.bool).index_fill(0, self.held_out, False)
        self._is_seen = self._is_seen[start:stop].to(device)

    def prepare(self, model: Any) -> None:
        super().prepare(model)
        if self.data.family == "tables" and self.config.reader > 2:  # the paper's count all rows
            for norm in model.norms:
                norm.rows = self._is_seen.nonzero().flatten()

    def losses(self, model: Any) -> Iterator[Tensor]:
        yield self.loss_of(model(self.x, self.graph)[self.own.train], self.y[self.own.train])

    def logits(self, model: Any, part: str) -> tuple[Tensor, Tensor]:
        logits = model(*self.inputs[part])[index := getattr(self.own, part)]
        return ranks.concatenated(logits), ranks.concatenated(self.y[index])

    def val_logits(self, model: Any, x: Features) -> Tensor:
        own = feature_rows(x, self.rows, self.config.device, getattr(torch, self.config.dtype))
        return ranks.concatenated(model(own, self.inputs["val"][1]))

    def predict(self, model: Any) -> pd.DataFrame:
        if dist.is_initialized() or (data := self.data).tables is None:
            return self.table_of(ranks.concatenated(model(*self.inputs["test"])))
        # As `dropmessage predict` computes them, so that it writes the same digits.
        adjacency = Adjacency(data.edge_index, data.nodes, data.edge_weight, self.config)
        return self.table_of(infer(model, data.x, adjacency)[0])
