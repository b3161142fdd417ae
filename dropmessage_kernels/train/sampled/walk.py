"""A `Network`'s forward pass as hops and steps on single nodes, for a `Walk` to carry out.

The layers' own `forward` needs the whole graph, to add self-loops and to normalise. The tests hold
the two equal.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import nn
from ..models import Network

Rows = Any
"""A value for each node, in whatever form the walk has it."""


class Walk(Protocol):
    masks: bool
    """Whether it drops messages."""

    def each(self, step: Callable[..., Tensor], *rows: Rows) -> Rows:
        """A step that takes each node by itself."""

    def kept(self, x: Rows) -> Rows:
        """The same, for more than one use."""

    def send(self, x: Rows) -> Rows:
        """One hop of the normalised graph."""

    def attend(self, x: Rows, source_score: Rows, target_score: Rows, slope: float) -> Rows:
        """One hop of attention. The rows of `x` are `[1, F]` if all heads share them."""


def _around_hops(walk: Walk, layer: Any, x: Rows, hops: Callable[[Rows], Rows]) -> Rows:
    """Hops and a linear map commute unless there is a mask, and narrower messages are faster."""
    weight = layer.lin.weight
    bias = layer.bias if layer.lin.bias is None else layer.lin.bias
    if layer.aggregate_first if walk.masks else weight.shape[1] <= weight.shape[0]:
        return walk.each(lambda x: F.linear(x, weight, bias), hops(x))
    return walk.each(lambda x: x + bias, hops(walk.each(lambda x: F.linear(x, weight), x)))


def _appnp(walk: Walk, layer: nn.APPNP, x: Rows) -> Rows:
    x = start = walk.kept(x)
    for _ in range(layer.K):
        x = walk.each(lambda x, start: x.lerp(start.to(x.dtype), layer.alpha), walk.send(x), start)
    return x


def _dagnn(walk: Walk, layer: nn.DAGNN, x: Rows) -> Rows:
    def gated(x: Tensor, before: Tensor | int = 0) -> Tensor:
        return before + layer.gate(x).sigmoid() * x

    x = walk.kept(x)
    out = walk.each(gated, x)
    for _ in range(layer.K):
        x = walk.kept(walk.send(x))
        out = walk.kept(walk.each(gated, x, out))
    return out


def _gcnii(walk: Walk, layer: nn.GCN2Conv, x: Rows, first: Rows) -> Rows:
    def mix(x: Tensor, first: Tensor) -> Tensor:
        x = (1 - layer.alpha) * x + layer.alpha * first
        return torch.addmm(x, x, layer.weight1, beta=1 - layer.beta, alpha=layer.beta)

    return walk.each(mix, walk.send(x), walk.kept(first))


def _gat(walk: Walk, layer: nn.GATConv, x: Rows) -> Rows:
    x = walk.kept(walk.each(lambda x: layer.lin(x).unflatten(1, (layer.heads, -1)), x))
    source_score = walk.each(lambda x: (x * layer.att_src).sum(dim=2), x)
    target_score = walk.each(lambda x: (x * layer.att_dst).sum(dim=2), x)
    out = walk.attend(x, source_score, target_score, layer.negative_slope)
    return walk.each(lambda x: x.flatten(1) + layer.bias, out)


def _input_gat(walk: Walk, layer: nn.InputGATConv, x: Rows) -> Rows:
    x = walk.kept(x)
    score = walk.each(lambda x: x @ layer.att.t(), x)
    if walk.masks or layer.in_channels <= layer.heads * layer.out_channels:
        out = walk.attend(walk.each(lambda x: x[:, None], x), score, score, layer.negative_slope)
        return walk.each(lambda x: layer.lin(x.flatten(1)), out)
    weight = layer.lin.weight.unflatten(1, (layer.heads, -1))
    mapped = walk.each(lambda x: torch.einsum("nf,chf->nhc", x, weight), x)
    out = walk.attend(mapped, score, score, layer.negative_slope)
    return walk.each(lambda x: x.sum(dim=1) + layer.lin.bias, out)


def _layer(walk: Walk, layer: Any, x: Rows, first: Rows) -> Rows:
    if isinstance(layer, nn.GCNConv):
        return _around_hops(walk, layer, x, walk.send)
    if isinstance(layer, nn.GCN2Conv):
        return _gcnii(walk, layer, x, first)
    if isinstance(layer, nn.DAGNN):
        return _dagnn(walk, layer, x)
    if isinstance(layer, nn.GATConv):
        return _gat(walk, layer, x)
    if isinstance(layer, nn.InputGATConv):
        return _input_gat(walk, layer, x)
    if isinstance(hops := getattr(layer, "hops", None), nn.APPNP):
        return _around_hops(walk, layer, x, lambda x: _appnp(walk, hops, x))
    return walk.each(layer, x)


def forward(walk: Walk, network: Network, x: Rows) -> tuple[Rows, Rows]:
    """The outputs, and the last hidden state. A network of one layer has its outputs for that."""
    first = hidden = None
    if network.embedding is not None:
        x = walk.each(network.embedding, x)
    for number, layer in enumerate(network.layers):
        if network.training:
            x = walk.each(partial(network.drop_features, layer=layer), x)
        x = _layer(walk, layer, x, first)
        if number < len(network.norms):
            x = walk.each(partial(network.activate, number), x)
        if number == len(network.norms) - 1:
            hidden = x
        if number == 0 and any(isinstance(layer, nn.GCN2Conv) for layer in network.layers):
            first = x
    return x, x if hidden is None else hidden
