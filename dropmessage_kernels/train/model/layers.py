"""The layers of the backbones. Each takes a walk, its input and the first hidden state."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..config import Config
from .sparse import SparseFeatures
from .walk import Rows, Walk


def _glorot(*shape: int) -> Parameter:
    bound = math.sqrt(6 / sum(shape[-2:]))
    return Parameter(torch.empty(shape).uniform_(-bound, bound))


class Linear(Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = _glorot(outputs, inputs)
        self.bias: Any = Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, walk: Walk, x: Rows, first: Rows = None) -> Rows:
        return walk.linear(x, self.weight, self.bias)


def _sends_input(walk: Walk, x: Rows, inputs: int, outputs: int, if_masked: bool) -> bool:
    """Hops and a linear map commute unless there is a mask, and narrower messages are faster."""
    return if_masked if walk.masks else inputs <= outputs and not isinstance(x, SparseFeatures)


class GCN(Module):
    def __init__(self, inputs: int, outputs: int, config: Config) -> None:
        super().__init__()
        self.lin, self.config = Linear(inputs, outputs, bias=False), config
        self.bias: Parameter | None = Parameter(torch.zeros(outputs))

    def hops(self, walk: Walk, x: Rows) -> Rows:
        return walk.send(x)

    def forward(self, walk: Walk, x: Rows, first: Rows) -> Rows:
        weight, bias = self.lin.weight, self.lin.bias if self.bias is None else self.bias
        if _sends_input(walk, x, weight.shape[1], len(weight), self.config.aggregate_first):
            return walk.linear(self.hops(walk, x), weight, bias)
        return walk.each(lambda x: x + bias, self.hops(walk, walk.linear(x, weight)))


class APPNP(GCN):
    """The paper's code runs the hops in each layer."""

    def __init__(self, inputs: int, outputs: int, config: Config) -> None:
        super().__init__(inputs, outputs, config)
        self.lin.bias, self.bias = self.bias, None

    def hops(self, walk: Walk, x: Rows) -> Rows:
        x = start = walk.kept(x)
        for _ in range(self.config.hops):
            x = walk.teleport(x, start, self.config.alpha)
        return x


class SAGE(Module):
    """As PyG's `SAGEConv`."""

    def __init__(self, inputs: int, outputs: int, config: Config) -> None:
        super().__init__()
        self.lin_l, self.lin_r = Linear(inputs, outputs), Linear(inputs, outputs, bias=False)
        self.aggregate_first = config.aggregate_first

    def forward(self, walk: Walk, x: Rows, first: Rows) -> Rows:
        x, weight = walk.kept(x), self.lin_l.weight
        if _sends_input(walk, x, weight.shape[1], len(weight), self.aggregate_first):
            sent = walk.linear(walk.send(x), weight)
        else:
            sent = walk.send(walk.linear(x, weight))
        return walk.each(torch.add, sent, walk.linear(x, self.lin_r.weight, self.lin_l.bias))


class InputGAT(Module):
    """As `dm.nn.InputGATConv`."""

    def __init__(self, inputs: int, outputs: int, heads: int) -> None:
        super().__init__()
        self.att, self.lin = _glorot(heads, inputs), Linear(heads * inputs, outputs)

    def forward(self, walk: Walk, x: Rows, first: Rows) -> Rows:
        x, (heads, inputs), weight = walk.kept(x), self.att.shape, self.lin.weight
        score = walk.linear(x, self.att)
        if _sends_input(walk, x, inputs, len(weight), if_masked=True):
            return self.lin(walk, walk.attend(x, score, score))
        x = walk.linear(x, weight.unflatten(1, (heads, -1)).transpose(0, 1).flatten(0, 1))
        x = walk.attend(walk.each(lambda x: x.unflatten(1, (heads, -1)), x), score, score)
        return walk.each(lambda x: x.unflatten(1, (heads, -1)).sum(dim=1) + self.lin.bias, x)


class GAT(Module):
    """As PyG's `GATConv`."""

    def __init__(self, inputs: int, outputs: int, heads: int) -> None:
        super().__init__()
        self.att_src, self.att_dst = (_glorot(1, heads, outputs // heads) for _ in range(2))
        self.bias, self.lin = Parameter(torch.zeros(outputs)), Linear(inputs, outputs, bias=False)

    def forward(self, walk: Walk, x: Rows, first: Rows) -> Rows:
        shape = self.att_src.shape[1:]
        x = walk.kept(walk.each(lambda x: x.unflatten(1, shape), self.lin(walk, x)))
        source_score = walk.each(lambda x: (x * self.att_src).sum(dim=2), x)
        target_score = walk.each(lambda x: (x * self.att_dst).sum(dim=2), x)
        return walk.each(lambda x: x + self.bias, walk.attend(x, source_score, target_score))


class DAGNN(Module):
    def __init__(self, width: int, hops: int) -> None:
        super().__init__()
        self.gate, self.hops = torch.nn.Linear(width, 1), hops

    def gated(self, x: Tensor, before: Tensor | int = 0) -> Tensor:
        return before + self.gate(x).sigmoid() * x

    def forward(self, walk: Walk, x: Rows, first: Rows) -> Rows:
        x = walk.kept(x)
        out = walk.each(self.gated, x)
        for _ in range(self.hops):
            x = walk.kept(walk.send(x))
            out = walk.kept(walk.each(self.gated, x, out))
        return out


class GCNII(Module):
    def __init__(self, number: int, config: Config) -> None:
        super().__init__()
        self.weight1, self.alpha = _glorot(config.hidden, config.hidden), config.alpha
        self.beta = math.log(config.theta / number + 1)

    def forward(self, walk: Walk, x: Rows, first: Rows) -> Rows:
        x, beta = walk.teleport(x, walk.kept(first), self.alpha), self.beta
        return walk.each(lambda x: torch.addmm(x, x, self.weight1, beta=1 - beta, alpha=beta), x)
