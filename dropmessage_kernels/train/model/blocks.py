"""The walk through sampled blocks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import Graph, drop_message
from ..config import Config
from .adjacency import Block
from .walk import Walk, attention


class ThroughBlocks(Walk):
    """Each hop takes one block, and leaves the rows of its targets, which come first."""

    def __init__(self, blocks: list[Block], rate: Any, config: Config) -> None:
        self.blocks, self.backend, self.outermost = iter(blocks), config.backend, blocks[0]
        self.rate = rate if config.drop == "message" else 0.0
        self.masks = isinstance(self.rate, Tensor) or self.rate > 0

    def each(self, step: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        count = min(map(len, rows))
        return step(*(x if len(x) == count else x[:count] for x in rows))

    def degrees(self) -> Tensor:
        return self.outermost.degrees[:, None]

    def _next(self) -> tuple[Graph, dict[str, Any]]:
        graph, sources, _ = next(self.blocks)
        p = self.rate[sources] if isinstance(self.rate, Tensor) else self.rate
        return graph, {"p": p, "backend": self.backend}

    def send(self, x: Tensor) -> Tensor:
        graph, options = self._next()
        return drop_message(x, graph, **options)

    def attend(self, x: Tensor, source_score: Tensor, target_score: Tensor) -> Tensor:
        graph, options = self._next()
        return attention(x, graph, source_score, target_score[: graph.size[1]], **options)
