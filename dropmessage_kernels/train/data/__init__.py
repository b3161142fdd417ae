"""Tables, arrays and data sets in, one record out."""

from dataclasses import replace

import torch

from ..config import DATASETS, Config
from ..report import note, say
from .arrays import load_arrays
from .datasets import generated_dataset, load_dataset
from .features import Feature
from .inputs import RandomFeatures, node_vectors
from .own_graph import load_own_graph
from .record import Molecules, NodeData

MAX_RANDOM_ELEMENTS = 2**34
MAX_EMBEDDED = 2**24


def with_stand_in(data: NodeData, kind: str, config: Config) -> NodeData:
    """In place of features."""
    data, nodes = replace(data, featureless=kind, raw_x=None), data.nodes
    if kind == "random":
        if nodes * (width := config.random_features or 0) > MAX_RANDOM_ELEMENTS:
            raise ValueError(f"nodes x --random-features must be at most {MAX_RANDOM_ELEMENTS:,}")
        data.x, words = RandomFeatures((nodes, width)), "random"
    elif kind == "embedding":
        if nodes > MAX_EMBEDDED:
            raise ValueError(f"--featureless embedding takes {MAX_EMBEDDED:,} nodes, got {nodes:,}")
        data.x, words = node_vectors(torch.arange(nodes), nodes), "a learned embedding as"
    else:
        names = ["log in-degree", "log out-degree"] if config.directed else ["log degree"]
        data.x, data.features, words = torch.empty(nodes, 0), [*map(Feature, names)], "degrees as"
    return replace(data, name=f"{data.name} with {words} features")


def _read(config: Config) -> NodeData | Molecules:
    if config.edges is not None:
        return load_own_graph(config)
    if config.array_file:
        return load_arrays(config.array_file, config)
    if config.dataset is None:
        return generated_dataset()
    if config.dataset.lower() in DATASETS:
        return load_dataset(config.dataset.lower(), config.data_dir.expanduser())
    raise ValueError(
        f"--dataset must be an .npz file or one of {', '.join(DATASETS)}, got {config.dataset!r}"
    )


def load(config: Config) -> NodeData | Molecules:
    if isinstance(data := _read(config), NodeData):
        kind = config.stand_in or data.featureless
        data = with_stand_in(data, kind, config) if kind else data
        say(
            f"{data.name}: {data.nodes:,} nodes, {data.edge_index.shape[1]:,} edges, "
            f"{len(data.features) + data.x.shape[1]:,} features, {len(data.classes)} classes"
        )
        return data
    if config.stand_in:
        raise ValueError(f"--random-features or --featureless does not apply to {data.name}")
    say(f"{data.name}: {len(data.y):,} molecules")
    lack = f"{data.name} lacks raw/edge-feat.csv.gz; remove its folder to download it again"
    if data.bond_kinds is None and config.bond_features:
        raise FileNotFoundError(lack)
    if data.bond_kinds is None and "bond_features" not in config.given:
        note(f"warning: training without bond features, because {lack}")
    return data
