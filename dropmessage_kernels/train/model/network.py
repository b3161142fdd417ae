"""A backbone with any of the five ways of dropping. Its one forward serves every walk."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, ModuleList

from ... import nn
from ...mask import Rate
from ..config import Config
from ..ranks import BatchNorm
from .layers import APPNP, DAGNN, GAT, GCN, GCNII, SAGE, InputGAT, Linear
from .residual import Block, Input, Output
from .sparse import SparseFeatures
from .walk import Rows, Walk
from .whole import Whole

Vectors = Sequence[tuple[int, int, float]]
"""For each of the first input columns, which hold codes: how many there are, and the width and the
initial deviation of the vectors that are learned for them. The code after the last is unknown."""


class Network(Module):
    """From node features to node outputs.

    The baselines act on each layer's input. Dropout and DropNode rescale; DropEdge removes edges
    before they are normalised, and does not.
    """

    def __init__(
        self, inputs: int, outputs: int, config: Config, p: Rate = 0.0, vectors: Vectors = ()
    ) -> None:
        super().__init__()
        self.config, self.p = config, p
        rate = p if config.drop == "message" else 0.0
        # A layer without parameters, whose settings the hops on a whole graph take.
        self.sender: Any = nn.APPNP(1, 0.0, message_dropout=rate, backend=config.backend)
        self.layers = ModuleList(self._layers(inputs, outputs))
        self.hidden_states = len(self.layers) - 1 - (config.model == "dagnn")
        activated = 0 if config.model == "residual" else self.hidden_states
        norm = BatchNorm if config.batch_norm else torch.nn.Identity
        self.norms = ModuleList(norm(config.hidden) for _ in range(activated))
        self.embedded = ModuleList()
        for codes, width, deviation in vectors:
            self.embedded.append(table := torch.nn.Embedding(codes + 1, width, padding_idx=codes))
            table.weight.detach().mul_(deviation)

    def _sizes(self, inputs: int, outputs: int) -> list[tuple[int, int]]:
        hidden = [self.config.hidden] * (self.config.layers - 1)
        return list(itertools.pairwise([inputs, *hidden, outputs]))

    def _layers(self, inputs: int, outputs: int) -> list[Module]:
        c, sizes = self.config, self._sizes(inputs, outputs)
        match c.model:
            case "gcn" | "appnp" | "sage":
                layer = {"gcn": GCN, "appnp": APPNP, "sage": SAGE}[c.model]
                return [layer(*size, c) for size in sizes]
            case "residual":
                return [Input(inputs, c), *(Block(c) for _ in range(c.layers)), Output(outputs, c)]
            case "gat":
                kind = InputGAT if c.aggregate_first else GAT
                return [*(kind(*size, c.heads) for size in sizes[:-1]), kind(*sizes[-1], 1)]
            case "dagnn":
                return [*(Linear(*size) for size in sizes), DAGNN(outputs, c.hops)]
        deep = [GCNII(number + 1, c) for number in range(c.layers)]
        return [Linear(inputs, c.hidden), *deep, Linear(c.hidden, outputs)]

    def _embed(self, x: Tensor) -> Tensor:
        x = x.view(len(x), -1)
        parts = [table(x[:, place].long()) for place, table in enumerate(self.embedded)]
        return torch.cat([*parts, x[:, len(parts) :].to(parts[0].dtype)], dim=1)

    def _activate(self, number: int, x: Tensor) -> Tensor:
        return getattr(F, self.config.activation)(self.norms[number](x))

    def _drop_features(self, walk: Walk, x: Any) -> Any:
        if isinstance(x, SparseFeatures):
            return x.dropped(self.p, self.config.drop == "node", self.config.backend)
        return walk.dropped(x, self.p, self.config.drop == "node")

    def states(self, walk: Walk, x: Rows) -> tuple[Rows, Rows]:
        """The outputs, and the last hidden state. With one layer, that is the outputs too."""
        config, first, hidden = self.config, None, None
        x = walk.each(self._embed, x) if self.embedded else x
        for number, layer in enumerate(self.layers):
            # In a layer without edges, DropMessage is Dropout.
            sends = not isinstance(layer, Linear)
            as_dropout = config.drop == "message" and config.drop_linear_inputs and not sends
            if self.training and (as_dropout or config.drop in ("dropout", "node")):
                x = walk.each(partial(self._drop_features, walk), x)
            if sends:
                walk.begin_layer()
            x = layer(walk, x, first)
            if number < len(self.norms):
                x = walk.each(partial(self._activate, number), x)
            if number == self.hidden_states - 1:
                hidden = x
            if number == 0 and config.model == "gcnii":
                first = x
        return x, x if hidden is None else hidden

    def forward(self, x: Any, graph: Any, edge_weight: Tensor | None = None) -> Tensor:
        """On a `Walk`, a `Shard`, a `Graph` or an `edge_index`."""
        walk = graph if isinstance(graph, Walk) else Whole(self, x, graph, edge_weight)
        return self.states(walk, x)[0]
