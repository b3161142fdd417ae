"""Link prediction. A pair's score is the dot product of its ends' outputs."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from ... import Graph, edge_dot
from ..config import Config
from ..data.edges import Period
from ..data.record import NodeData
from .metrics import finite, mean_over_columns
from .task import Task, node_rates, whole_features, whole_graph

_Held = tuple[Period, Tensor, Sequence[Tensor], Sequence[Tensor]]
"""What training sees, its links, and the links and the other pairs of validation and test."""


def _keys(pairs: Tensor) -> np.ndarray:
    """The same for both directions."""
    return (pairs.amin(dim=0) << 32 | pairs.amax(dim=0)).numpy()


def _distinct(pairs: Tensor) -> Tensor:
    return pairs[:, np.sort(np.unique(_keys(pairs), return_index=True)[1])]


def _without(pairs: Tensor, others: Tensor) -> np.ndarray:
    return ~pd.Index(_keys(pairs)).isin(_keys(others))


def _non_edges(edges: Tensor, nodes: int, count: int, draws: torch.Generator) -> Tensor:
    """Distinct pairs that have no edge in either direction, as far as there are so many."""
    found = edges[:, :0]
    for _ in range(50):
        drawn = torch.randint(nodes, (2, 2 * count + 100), generator=draws)
        drawn = drawn[:, _without(drawn, edges) & (drawn[0] != drawn[1]).numpy()]
        if (found := _distinct(torch.cat([found, drawn], dim=1))).shape[1] >= count:
            break
    return found[:, :count]


def pair_table(ids: Any, pairs: Tensor, logits: Tensor, **more: Any) -> pd.DataFrame:
    source, target = (ids.take(end) for end in pairs.cpu().numpy())
    probability = logits.float().sigmoid().cpu().numpy()
    return pd.DataFrame({"source": source, "target": target, **more, "p(edge)": probability})


def _links(edges: Tensor) -> Tensor:
    return _distinct(edges[:, (edges[0] > edges[1]).argsort(stable=True)])


def _at_random(data: NodeData) -> _Held:
    edges = data.edge_index
    links = _links(edges)
    links = links[:, torch.randperm(count := links.shape[1])]
    sizes = [count // 20, count // 10]
    train, *held_out = links.split([count - sum(sizes), *sizes], dim=1)
    held_out = [part[:, part[0] != part[1]] for part in held_out]  # a loop is no prediction
    wanted = sum(part.shape[1] for part in held_out)
    others = _non_edges(edges, data.nodes, wanted, torch.default_generator)
    keep = _without(edges, torch.cat(held_out, dim=1))
    seen = Period(edges[:, keep], None if data.edge_weight is None else data.edge_weight[keep], [])
    return seen, train, held_out, others.tensor_split([held_out[0].shape[1]], dim=1)


def _newest(data: NodeData) -> _Held:
    """The pairs that are first linked in each later period."""
    periods, held_out, others = [*data.earlier.values(), data.whole], [], []
    draws = torch.Generator().manual_seed(0)  # how many are drawn must not change training's draws
    for before, edges in itertools.pairwise(period.edge_index for period in periods):
        held_out.append(_links(edges[:, _without(edges, before) & (edges[0] != edges[1]).numpy()]))
        others.append(_non_edges(edges, data.nodes, held_out[-1].shape[1], draws))
    return periods[0], _links(periods[0].edge_index), held_out, others


class LinkTask(Task):
    """Holds out 5% and 10% of the linked pairs, with all their edges in both directions."""

    def __init__(self, data: NodeData, config: Config) -> None:
        self.config, self.outputs = config, config.hidden
        seen, train, held_out, others = (_newest if data.earlier else _at_random)(data)
        self.links, self.parts = train.to(config.device), {}
        for name, own, other in zip(("val", "test"), held_out, others, strict=True):
            pairs = torch.cat([own, other], dim=1).to(config.device)
            self.parts[name] = pairs, (torch.arange(pairs.shape[1]) < own.shape[1]).float()
        self.data = data.within(seen).fitted(data.held_out, config)
        self.graph, self.rate = whole_graph(self.data, config), node_rates(self.data, config)
        self.x = whole_features(self.data, slice(None), config)

    def _logits(self, model: Any, pairs: Tensor) -> Tensor:
        states, graph = model(self.x, self.graph), Graph(pairs, self.data.nodes)
        return edge_dot(states, states, graph, backend=self.config.backend).float()

    def losses(self, model: Any) -> Iterator[Tensor]:
        others = torch.randint_like(self.links, self.data.nodes)
        logits = self._logits(model, torch.cat([self.links, others], 1))
        is_edge = torch.arange(len(logits), device=logits.device) < self.links.shape[1]
        yield F.binary_cross_entropy_with_logits(logits, is_edge.float())

    def score(self, model: Any, part: str) -> float:
        pairs, truth = self.parts[part]
        probability = finite(self._logits(model, pairs)).cpu().sigmoid()
        return mean_over_columns(self.config.metric, truth[:, None], probability[:, None])

    def predict(self, model: Any) -> pd.DataFrame:
        pairs, truth = self.parts["test"]
        return pair_table(
            self.data.ids, pairs, self._logits(model, pairs), label=truth.int().numpy()
        )
