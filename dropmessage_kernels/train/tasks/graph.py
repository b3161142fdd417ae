"""Properties of whole molecules."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import Config
from ..data.record import Molecules
from .metrics import finite, mean_over_columns
from .task import Task, part_names


class GraphTask(Task):
    def __init__(self, data: Molecules, config: Config) -> None:
        self.data, self.config = data, config
        self.outputs, self.rate = data.y.shape[1], float(config.p)
        self.steps = -(-len(data.split.train) // config.batch_size)

    def _logits(self, model: Any, chosen: Tensor) -> Tensor:
        bonds = [self.data.batch_bonds(chosen)] if self.config.bond_features else []
        parts = (*self.data.batch(chosen), *bonds)
        return model(*(part.to(self.config.device) for part in parts)).float()

    def _probabilities(self, model: Any, index: Tensor) -> Tensor:
        batches = [self._logits(model, chosen) for chosen in index.split(self.config.batch_size)]
        return finite(torch.cat(batches)).sigmoid().cpu()

    def losses(self, model: Any) -> Iterator[Tensor]:
        if not self.pending:
            train = self.data.split.train
            batches = train[torch.randperm(len(train))].split(self.config.batch_size)
            self.pending = [b for b in reversed(batches) if not self.data.y[b].isnan().all()]
        while self.pending:
            chosen = self.pending.pop()
            y, logits = self.data.y[chosen].to(self.config.device), self._logits(model, chosen)
            known = ~y.isnan()
            yield F.binary_cross_entropy_with_logits(logits[known], y[known])

    def score(self, model: Any, part: str) -> float:
        index = getattr(self.data.split, part)
        probability = self._probabilities(model, index)
        return mean_over_columns(self.config.metric, self.data.y[index], probability)

    def predict(self, model: Any) -> pd.DataFrame:
        count = len(self.data.y)
        probability = self._probabilities(model, torch.arange(count)).float().numpy()
        columns = {f"p(task {i})": probability[:, i] for i in range(self.outputs)}
        return pd.DataFrame(
            {"id": range(count), "split": part_names(self.data.split, count), **columns}
        )
