"""Node classification on batches of nodes and samples of their neighbourhoods."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pandas as pd
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ... import Graph, drop_attention, drop_message
from .. import ranks
from ..classes import Classification, node_rates
from ..data import NodeData, feature_rows
from ..settings import Settings
from . import walk
from .adjacency import Block, adjacency_of
from .inference import infer


class _ThroughBlocks:
    """Each hop takes one block, and leaves the rows of its targets, which come first."""

    def __init__(self, blocks: list[Block], rate: Any, backend: str) -> None:
        self.blocks, self.rate, self.backend = iter(blocks), rate, backend
        self.masks = isinstance(rate, Tensor) or rate > 0

    def each(self, step: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        count = min(map(len, rows))
        return step(*(x if len(x) == count else x[:count] for x in rows))

    def kept(self, x: Tensor) -> Tensor:
        return x

    def _next(self) -> tuple[Graph, dict[str, Any]]:
        graph, sources = next(self.blocks)
        p = self.rate[sources] if isinstance(self.rate, Tensor) else self.rate
        return graph, {"p": p, "backend": self.backend}

    def send(self, x: Tensor) -> Tensor:
        graph, options = self._next()
        return drop_message(x, graph, **options)

    def attend(self, x: Tensor, source_score: Tensor, target_score: Tensor, slope: float) -> Tensor:
        graph, options = self._next()
        x, scores = x.expand(-1, source_score.shape[1], -1), target_score[: graph.size[1]]
        return drop_attention(x, graph, source_score, scores, negative_slope=slope, **options)


class OnBlocks(Module):
    """A `Network` that takes the features of the first block's sources, and the blocks."""

    def __init__(self, network: Any, rate: Any) -> None:
        super().__init__()
        self.network, self.rate = network, rate if network.drop == "message" else 0.0

    def forward(self, x: Tensor, blocks: Callable[[], list[Block]]) -> Tensor:
        """`blocks` is a function, because DDP would take a list apart to move its tensors."""
        through = _ThroughBlocks(blocks(), self.rate, self.network.backend)
        return walk.forward(through, self.network, x)[0]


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

    def __init__(self, data: NodeData, settings: Settings, seed: int) -> None:
        super().__init__(data, settings, seed)
        self.settings, self.dtype = settings, getattr(torch, settings.dtype)
        self.rate = node_rates(data, data.edge_index, settings.p)
        if isinstance(self.rate, Tensor):
            self.rate = self.rate.to(settings.device)
        self.adjacency = adjacency_of(data.edge_index, data.nodes, data.edge_weight, settings)
        self.pending: list[Tensor] = []
        self._best: _Scored | None = None

        # Each rank needs a node, and batch normalisation needs two.
        nodes, least = len(self.split.train), max(ranks.count(), 1 + settings.batch_norm)
        if min(settings.batch_size, nodes) < least:
            raise ValueError(
                f"a batch needs at least {least} nodes here, but --batch-size is "
                f"{settings.batch_size} and {nodes} nodes are for training"
            )
        self.steps = min(-(-nodes // settings.batch_size), nodes // least)
        if not ranks.is_first():  # its own samples and masks; DDP copies the first rank's weights
            torch.manual_seed(seed + 0x9E3779B1 * ranks.rank())

    def sample(self, batch: Tensor) -> list[Block]:
        """In the order of the hops, so from the outermost in."""
        settings, blocks = self.settings, list[Block]()
        edge_dropout = float(settings.p) if settings.drop == "edge" else 0.0
        targets = batch.to(self.adjacency.device)
        for fanout in settings.fanouts:
            blocks.insert(0, self.adjacency.sample(targets, fanout, edge_dropout))
            targets = blocks[0].sources
        return blocks

    def _loss(self, network: Module, batch: Tensor) -> Tensor:
        blocks, device = self.sample(batch), self.adjacency.device
        x = feature_rows(self.data.x, blocks[0].sources.cpu(), device, self.dtype)
        loss = self.loss_of(network(x, lambda: blocks), self.data.y[batch].to(device)) * self.steps
        if dist.is_initialized():  # the ranks' losses add up, but DDP takes the mean
            loss.register_hook(lambda grad: grad * ranks.count())
        return loss

    def losses(self, model: Module) -> Iterator[Tensor]:
        if not self.pending:
            train = self.split.train
            order = ranks.from_first(train[torch.randperm(len(train))])
            batches = order.tensor_split(self.steps)
            self.pending = [batch[ranks.rank() :: ranks.count()] for batch in batches]
        network: Any = OnBlocks(model, self.rate)
        if dist.is_initialized():
            network = DistributedDataParallel(network)
            if self.adjacency.device.type == "cpu":  # where a resumed run has the same bits
                network.register_comm_hook(None, _mean_in_rank_order)
        while self.pending:
            yield self._loss(network, self.pending.pop())

    def _logits(self, model: Any) -> Tensor:
        """Those of the best epoch are asked for again, for the test score and the predictions."""
        if self._best and all(map(torch.equal, self._best.state, model.state_dict().values())):
            return self._best.logits
        return infer(model, self.data.x, self.adjacency, self.dtype)[0]

    def score(self, model: Module, part: str) -> float:
        index, logits = getattr(self.split, part), self._logits(model)
        score = self.score_of(logits[index], self.data.y[index])
        if part == "val" and (self._best is None or score > self._best.val):
            self._best = _Scored(score, [v.clone() for v in model.state_dict().values()], logits)
        return score

    def predict(self, model: Module) -> pd.DataFrame:
        return self.table_of(self._logits(model))
