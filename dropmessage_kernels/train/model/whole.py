"""The walk on all edges at once: those of a graph, or of this rank's shard."""

from typing import Any

import torch
from torch import Tensor

from ... import Graph, distributed, drop_message, drop_rows
from ...backends import select
from ...backends.interface import Nonzeros
from ...backends.native import Cpu
from ...distributed import Shard
from ...nn.gat import attention_hop
from ...nn.gcn import normalised_hop, teleport
from ...nn.hop import Hop, send
from ...ops.attention import attend, attention_weights
from . import sparse
from .sparse import SparseFeatures
from .walk import SLOPE, Rows, Walk, for_heads


class Whole(Walk):
    """Its rows may be `SparseFeatures`, whose masked sums stay `Nonzeros` while that pays."""

    def __init__(self, network: Any, x: Rows, graph: Any, weight: Tensor | None = None) -> None:
        self.config, self.sender, self.weight = network.config, network.sender, weight
        self.graph = self.full_graph = graph
        self.shard = graph if isinstance(graph, Shard) else None
        has_rate = isinstance(network.p, Tensor) or network.p > 0
        self.masks = network.training and self.config.drop == "message" and has_rate
        self.drops_edges = network.training and self.config.drop == "edge"
        self.p, self.backend = network.p, self.config.backend
        self.like = x if isinstance(x, Tensor) else x.dense  # has the rows of what is sent

    def linear(self, x: Rows, weight: Tensor, bias: Tensor | None = None) -> Rows:
        if isinstance(x, Tensor):
            return super().linear(x, weight, bias)
        times: Any = sparse.times if isinstance(x, Nonzeros) else SparseFeatures.times
        out = times(x, weight, self.backend)
        return out if bias is None else out + bias

    def kept_edges(self, graph: Graph) -> Tensor:
        shared: dict[str, Any] = {"backend": self.backend}
        if (shard := self.shard) is not None:
            shared |= {"seed": shard.shared_seed(), "edge_id": shard.edges.to(graph.device)}
        return drop_rows(torch.ones(graph.num_edges, device=graph.device), self.p, **shared) > 0

    def begin_layer(self) -> None:
        if self.drops_edges and self.shard is not None:
            self.graph = self.shard.select_edges(self.kept_edges(self.shard.graph))
        elif self.drops_edges:
            keep, graph = self.kept_edges(self.full_graph), self.full_graph
            weight = None if (weights := graph.edge_weight) is None else weights[keep]
            self.graph = Graph(graph.edge_index[:, keep], graph.size, edge_weight=weight)

    def _to_send(self, x: Rows) -> Tensor | Nonzeros:
        """Only the CPU's kernels send non-zeros."""
        if isinstance(x, Nonzeros):  # each hop fills in more of the matrix
            pays = sparse.density(x) <= sparse.MAX_SENT_DENSITY
            return x if pays else sparse.to_dense(x).to(self.like.dtype)
        self.like = dense = x if isinstance(x, Tensor) else x.dense
        is_sent = x is not dense and isinstance(select(self.backend, dense.device), Cpu)
        return x.by_row if is_sent else dense

    def _hop(self) -> Hop:
        return normalised_hop(self.sender, self.like, self.graph, self.weight, None)[0]

    def _weights_into(self, graph: Any, reduce: str) -> Tensor:
        graph, sources = (
            (graph.graph, len(graph.sources)) if self.shard else (graph, len(self.like))
        )
        ones = self.like.new_ones((sources, 1), dtype=self.config.weight_dtype)
        return drop_message(ones, graph, self.weight, 0.0, reduce=reduce, backend=self.backend)

    def degrees(self) -> Tensor:
        return self._weights_into(self.full_graph, "sum")

    def _mean(self, x: Tensor) -> Tensor:
        op: Any = drop_message if self.shard is None else distributed.drop_message
        rate, own = self.sender.message_dropout, self.graph.graph if self.shard else self.graph
        x = op(x, self.graph, self.weight, rate, self.masks, reduce="mean", backend=self.backend)
        if self.weight is None and getattr(own, "edge_weight", None) is None:
            return x
        return x * self._weights_into(self.graph, "mean").reciprocal().nan_to_num(posinf=0)

    def send(self, x: Rows) -> Rows:
        if self.config.averages:
            return self._mean(x if isinstance(x, Tensor) else x.dense)
        x, hop = self._to_send(x), self._hop()
        return send(hop, x) if isinstance(x, Tensor) else sparse.send(hop.call, x, hop.weight)

    def teleport(self, x: Rows, start: Rows, alpha: float) -> Rows:
        x, hop = self._to_send(x), self._hop()
        if isinstance(x, Tensor):
            return teleport(hop, x, start if isinstance(start, Tensor) else start.dense, alpha)
        return sparse.send(hop.call, x, hop.weight, 1 - alpha, start.by_row, alpha)

    def attend(self, x: Rows, source_score: Rows, target_score: Rows) -> Rows:
        x, hop = self._to_send(x), attention_hop(self.sender, self.like, self.graph, None)
        scores = hop.sources(source_score), target_score
        if isinstance(x, Nonzeros):
            return sparse.send(hop.call, x, attention_weights(hop.call, *scores, SLOPE))
        return attend(hop.call, for_heads(hop.sources(x), target_score), *scores, SLOPE).flatten(1)
