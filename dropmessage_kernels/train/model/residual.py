"""The default model for tables: blocks that add to a node's state, which so keeps its columns."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import LayerNorm, Module

from ..config import Config
from .layers import Linear
from .walk import Rows, Walk


class Input(Linear):
    """Also takes the logarithm of the degree, which a mean hides."""

    centre: Tensor
    shrink: Tensor

    def __init__(self, inputs: int, config: Config) -> None:
        super().__init__(inputs, config.hidden)
        self.degree, self.config = torch.nn.Linear(1, config.hidden, bias=False), config
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("shrink", torch.ones(inputs))

    def fit(self, x: Tensor) -> None:
        """To training rows of the last columns. A matrix comes unscaled, and may hold anything."""
        own = slice(len(self.centre) - x.shape[1], None)
        self.centre[own], self.shrink[own] = x.mean(0), 1 / x.std(0, correction=0).clamp(min=1)

    def penalty(self) -> Tensor:
        """A group lasso, under which a column is either of use or left out, as it is by trees."""
        return self.weight.norm(dim=0).sum()

    def forward(self, walk: Walk, x: Rows, first: Rows = None) -> Rows:
        rate, activation = self.config.dropout * self.training, getattr(F, self.config.activation)

        def step(x: Tensor, degree: Tensor) -> Tensor:
            x = walk.dropped(torch.addcmul(-self.centre * self.shrink, x, self.shrink), rate / 2)
            x = F.linear(x, self.weight, self.bias) + self.degree(degree.log1p() / 4)
            return walk.dropped(activation(x), rate)

        return walk.each(step, x, walk.degrees())


class Block(Module):
    """`x + MLP(n, the neighbours' mean of n)`, where `n` is `x` normalised."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.config = config.hidden, config
        self.norm = LayerNorm(width)
        self.mix, self.out = torch.nn.Linear(2 * width, width), torch.nn.Linear(width, width)

    def forward(self, walk: Walk, x: Rows, first: Rows) -> Rows:
        def update(x: Tensor, own: Tensor, mean: Tensor) -> Tensor:
            hidden = getattr(F, self.config.activation)(self.mix(torch.cat([own, mean], dim=1)))
            return x + self.out(walk.dropped(hidden, self.config.dropout * self.training))

        x = walk.kept(x)
        own = walk.each(self.norm, x)
        return walk.each(update, x, own, walk.send(own))


class Output(Linear):
    def __init__(self, outputs: int, config: Config) -> None:
        super().__init__(config.hidden, outputs)
        self.norm = LayerNorm(config.hidden)
        # Adam's first step moves all states one way. Through weights of the usual size, the loss
        # would grow tenfold, and a weak signal be lost for longer than the patience.
        self.weight.detach().mul_(0.1)

    def forward(self, walk: Walk, x: Rows, first: Rows = None) -> Rows:
        return super().forward(walk, walk.each(self.norm, x))
