"""Node classification on batches of nodes and samples of their neighbourhoods."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import ranks
from ..config import Config
from ..data.inputs import Features, feature_rows
from ..data.record import NodeData
from ..model.adjacency import Adjacency, Block
from ..model.blocks import ThroughBlocks
from ..model.ranges import infer
from .node import Classification


def _mean_in_rank_order(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP regroups its buckets after one step, which changes the order of all_reduce's sums."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(ranks.count())]
    dist.all_gather(parts, bucket.buffer())
    mean: torch.futures.Future[Tensor] = torch.futures.Future()
    mean.set_result(sum(parts[1:], parts[0]) / len(parts))
    return mean


class _Scored(NamedTuple):
    val: float
    state: list[Tensor]
    logits: Tensor


class SampledTask(Classification):
    """Under torchrun, each rank has the whole graph and takes its share of each batch."""

    averages_gradients = True

    def __init__(self, data: NodeData, config: Config, seed: int) -> None:
        super().__init__(data, config, seed)
        self.graphs = self.each_graph(
            lambda d: Adjacency(d.edge_index, d.nodes, d.edge_weight, config)
        )
        self.adjacency = self.graphs["train"]
        self._best: _Scored | None = None
        self._last = torch.empty(0)  # the outputs of all nodes

        # Each rank needs a node, and batch normalisation needs two.
        nodes, least = len(self.split.train), max(ranks.count(), 1 + config.batch_norm)
        if min(config.batch_size, nodes) < least:
            raise ValueError(
                f"a batch needs at least {least} nodes here, but --batch-size is "
                f"{config.batch_size} and {nodes} nodes are for training"
            )
        self.steps = min(-(-nodes // config.batch_size), nodes // least)
        if not ranks.is_first():  # its own samples and masks; DDP copies the first rank's weights
            torch.manual_seed(seed + 0x9E3779B1 * ranks.rank())

    def sample(self, batch: Tensor) -> list[Block]:
        """In the order of the hops, so from the outermost in."""
        config, blocks = self.config, list[Block]()
        edge_dropout = float(config.p) if config.drop == "edge" else 0.0
        targets = batch.to(self.adjacency.device)
        for fanout in config.fanout * (config.depth // len(config.fanout)):
            blocks.insert(0, self.adjacency.sample(targets, fanout, edge_dropout))
            targets = blocks[0].sources
        return blocks

    def _loss(self, network: Any, batch: Tensor) -> Tensor:
        blocks, device = self.sample(batch), self.adjacency.device
        x = feature_rows(
            self.seen["train"].x, blocks[0].sources.cpu(), device, getattr(torch, self.config.dtype)
        )
        walk = ThroughBlocks(blocks, self.rate, self.config)
        loss = self.loss_of(network(x, walk), self.data.y[batch].to(device)) * self.steps
        if dist.is_initialized():  # the ranks' losses add up, but DDP takes the mean
            loss.register_hook(lambda grad: grad * ranks.count())
        return loss

    def losses(self, model: Any) -> Iterator[Tensor]:
        if not self.pending:
            train = self.split.train
            order = ranks.from_first(train[torch.randperm(len(train))])
            batches = order.tensor_split(self.steps)
            self.pending = [batch[ranks.rank() :: ranks.count()] for batch in batches]
        if dist.is_initialized():
            model = DistributedDataParallel(model)
            if self.adjacency.device.type == "cpu":  # where a resumed run has the same bits
                model.register_comm_hook(None, _mean_in_rank_order)
        while self.pending:
            yield self._loss(model, self.pending.pop())

    def _all_logits(self, model: Any, part: str) -> Tensor:
        """Those of the best epoch are asked for again, for the test score and the predictions."""
        best = self._best if self.seen[part] is self.seen["val"] else None
        if best and all(map(torch.equal, best.state, model.state_dict().values())):
            return best.logits
        return infer(model, self.seen[part].x, self.graphs[part])[0]

    def logits(self, model: Any, part: str) -> tuple[Tensor, Tensor]:
        index, self._last = getattr(self.split, part), self._all_logits(model, part)
        return self._last[index], self.data.y[index]

    def val_logits(self, model: Any, x: Features) -> Tensor:
        return infer(model, x, self.graphs["val"])[0]

    def score(self, model: Any, part: str) -> float:
        score = super().score(model, part)
        if self._best is None or score > self._best.val:
            self._best = _Scored(
                score, [v.clone() for v in model.state_dict().values()], self._last
            )
        return score

    def predict(self, model: Any) -> pd.DataFrame:
        return self.table_of(self._all_logits(model, "test"))
