"""Inputs for a graph without features."""

from argparse import Namespace

import torch
from torch import Tensor

from .data import EMBEDDING_WIDTH, MAX_DENSE_ELEMENTS, Features, NodeNumbers, RandomFeatures
from .reading.features import Feature, log_degrees, numeric
from .reading.preparation import encode

MAX_RANDOM_ELEMENTS = 2**34


def stand_in_features(
    kind: str, edge_index: Tensor, nodes: int, options: Namespace
) -> tuple[Features, list[Feature], str]:
    """The inputs, what was fitted for them, and the words that the results add to the name."""
    if kind == "random":
        if nodes * options.random_features > MAX_RANDOM_ELEMENTS:
            raise ValueError(f"nodes x --random-features must be at most {MAX_RANDOM_ELEMENTS:,}")
        return RandomFeatures((nodes, options.random_features)), [], " with random features"
    if kind == "embedding":
        if nodes > (most := MAX_DENSE_ELEMENTS // EMBEDDING_WIDTH // 4):  # with Adam's state
            raise ValueError(f"--featureless embedding takes at most {most:,} nodes, got {nodes:,}")
        return NodeNumbers(torch.arange(nodes), nodes), [], " with a learned embedding as features"
    degrees = log_degrees(edge_index, nodes, options.directed)
    features = [numeric(name).fitted(values) for name, values in degrees.items()]
    return encode(features, list(degrees.values()), None), features, " with degrees as features"


def degree_inputs(features: list[Feature], edge_index: Tensor, nodes: int) -> Features:
    """The degrees in other edges, scaled as `stand_in_features` scaled them."""
    degrees = log_degrees(edge_index, nodes, directed=len(features) == 2)
    return encode(features, list(degrees.values()), None)
