"""Opens the networks that earlier releases pickled. They name these classes, and become today's."""

import math
from typing import Any

import torch
from torch.nn import Module
from torch_geometric.nn import MessagePassing

from ... import nn
from ..config import Config
from ..model import molecules, network
from .files import migrate_weights


class _BondConv(MessagePassing): ...


class _GCN(nn.GCNConv): ...


class _InputGAT(nn.InputGATConv): ...


class _Propagated(Module): ...


def _settings(layers: Any) -> tuple[int, int, int, dict[str, Any]]:
    """The widths of the input, the first layer and the output, and what else the layers tell."""
    first, last = layers[0], layers[-1]
    found = {"layers": len(layers), "aggregate_first": getattr(first, "aggregate_first", True)}
    if isinstance(first, (nn.GATConv, _InputGAT)):
        width = first.out_channels * (first.heads if isinstance(first, nn.GATConv) else 1)
        found |= {"model": "gat", "heads": first.heads}
        return first.in_channels, width, last.out_channels, found
    if isinstance(first, _Propagated):
        found |= {"model": "appnp", "hops": layers[0].hops.K, "alpha": layers[0].hops.alpha}
    elif isinstance(first, _BondConv):
        found |= {"bond_features": True, "aggregate_first": first.maps_last}
    elif isinstance(last, nn.DAGNN):
        found, last = {"model": "dagnn", "layers": len(layers) - 1, "hops": last.K}, layers[-2]
    elif not isinstance(first, _GCN):
        found = {"model": "gcnii", "layers": len(layers) - 2, "alpha": layers[1].alpha}
        found["theta"] = math.expm1(layers[1].beta)
    first, last = getattr(first, "lin", first), getattr(last, "lin", last)
    return first.in_channels, first.out_channels, last.out_channels, found


class Network(Module):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        inputs, hidden, outputs, found = _settings(self.layers)
        found |= {n: state[n] for n in ("drop", "activation", "drop_linear_inputs") if n in state}
        weights = self.state_dict()
        migrate_weights(weights)
        found["batch_norm"] = "norms.0.weight" in weights
        found["dtype"] = "float64" if next(self.parameters()).dtype == torch.float64 else "float32"
        table = weights.get("embedded.0.weight")
        vectors = [] if table is None else [(len(table) - 1, inputs, 1.0)]
        kind = molecules._BondNetwork if "bond_features" in found else network.Network
        with torch.random.fork_rng([]):
            new = kind(inputs, outputs, Config(**found, hidden=hidden), state["p"], vectors)
        new.load_state_dict(weights, assign=True)
        self.__class__, self.__dict__ = kind, new.train(self.training).__dict__  # type: ignore[assignment]


_BondNetwork = Network


class MoleculeNetwork(Module):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"config": state["_modules"]["network"].config})
        self.__class__ = molecules.MoleculeNetwork  # type: ignore[assignment]
