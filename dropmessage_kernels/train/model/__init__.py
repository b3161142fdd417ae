"""The backbones, written once, and the walks that carry them out on a graph."""

from typing import Any

from torch.nn import Module

from ...mask import Rate
from ..config import Config
from .layers import GCNII
from .molecules import MoleculeNetwork
from .network import Network, Vectors


def build_model(
    inputs: int, outputs: int, config: Config, p: Rate = 0.0, vectors: Vectors = ()
) -> Any:
    if config.task == "graph":
        return MoleculeNetwork(inputs, outputs, config, p).to(config.device, config.weight_dtype)
    return Network(inputs, outputs, config, p, vectors).to(config.device, config.weight_dtype)


def parameter_groups(model: Module, config: Config) -> list[dict[str, Any]]:
    """For the optimiser. GCNII's convolutions may decay at a rate of their own."""
    if config.conv_weight_decay is None:
        return [{"params": list(model.parameters())}]
    own = dict.fromkeys(layer.weight1 for layer in model.modules() if isinstance(layer, GCNII))
    rest = [weight for weight in model.parameters() if weight not in own]
    return [{"params": rest}, {"params": list(own), "weight_decay": config.conv_weight_decay}]
