"""What defines an experiment, and its defaults from the paper."""

import json
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch

PLANETOID = ("cora", "citeseer", "pubmed")
DATASETS = (*PLANETOID, "flickr", "ogbn-arxiv", "tolokers", "ogbg-molhiv", "ogbg-molpcba")
MODELS = ("gcn", "gat", "appnp", "dagnn", "gcnii")
METHODS = ("none", "dropout", "edge", "node", "message")
TASKS = ("node", "link", "graph")
METRICS = ("accuracy", "f1", "roc_auc", "average_precision")
ACTIVATIONS = ("relu", "elu")
PER_NODE_RATES = ("diversity", "column")
OTHER_RATE = 0.2
"""For a data set or model that the paper has no rate for."""
SAMPLING = {"batch_size": 1024, "fanout": (25,), "epochs": 50}
"""The defaults once a node task has --batch-size or --fanout."""

_DEFAULTS = json.loads(resources.files(__package__).joinpath("defaults.json").read_text())


@dataclass(frozen=True)
class Settings:
    task: str = "node"
    metric: str = "accuracy"
    model: str = "gcn"
    drop: str = "message"
    p: float | str = OTHER_RATE  # or one of PER_NODE_RATES
    layers: int = 2
    hidden: int = 64
    heads: int = 1
    hops: int = 10
    alpha: float = 0.1
    batch_norm: bool = False
    aggregate_first: bool = True
    lr: float = 0.005
    weight_decay: float = 5e-4
    epochs: int = 500
    batch_size: int = 256
    device: str = "cpu"
    dtype: str = "float32"
    backend: str = "auto"
    fanout: tuple[int, ...] | None = None  # None trains on the whole graph
    patience: int | None = None
    bond_features: bool = False
    # A model.pt may lack the fields below, so their defaults here must never change.
    activation: str = "relu"
    theta: float = 0.5
    conv_weight_decay: float | None = None  # of GCNII's convolutions; None is weight_decay
    drop_linear_inputs: bool = False  # DropMessage also masks the input of a layer without edges
    raw_features: bool = False  # of a data set whose rows are otherwise normalised

    def __post_init__(self) -> None:
        if self.fanout is not None:
            object.__setattr__(self, "fanout", tuple(self.fanout))  # JSON has it as a list
            if self.task != "node":
                raise ValueError(f"--fanout applies to --task node, not to --task {self.task}")
            if len(self.fanout) not in (1, self.depth):
                raise ValueError(
                    f"--fanout takes one number, or one for each of this {self.model}'s "
                    f"{self.depth} hops, but got {len(self.fanout)}"
                )
        if self.bond_features and (self.task, self.model) != ("graph", "gcn"):
            raise ValueError("--bond-features needs molecules and --model gcn")
        if self.p in PER_NODE_RATES and (self.drop != "message" or self.task == "graph"):
            raise ValueError("per-node rates need --drop message, and a node or link task")
        if self.p in PER_NODE_RATES and self.drop_linear_inputs:
            raise ValueError("--drop-linear-inputs needs one rate for all nodes")
        if self.model == "gat" and not self.aggregate_first and self.hidden % self.heads:
            raise ValueError(f"--hidden {self.hidden} is no multiple of --heads {self.heads}")

    @property
    def depth(self) -> int:
        """The hops from a node to the farthest that its output depends on."""
        return {"appnp": self.layers * self.hops, "dagnn": self.hops}.get(self.model, self.layers)

    @property
    def fanouts(self) -> tuple[int, ...]:
        """For each hop, from the batch outwards."""
        assert self.fanout is not None
        return self.fanout * (self.depth // len(self.fanout))


def available_device(name: str | None) -> torch.device:
    """With its index, if it has one."""
    try:
        return torch.empty(0, device=name or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {name} is not available: {error}") from error


def paper_rate(task: str, family: str, model: str, drop: str) -> float | None:
    return _DEFAULTS["rates"].get(f"{task} {family} {model}", {}).get(drop)


def settings_for(family: str, **chosen: Any) -> Settings:
    """The defaults for a data set, and what was chosen. None stands for the default.

    Example:
        >>> settings = settings_for("cora", drop="edge")
        >>> settings.hidden, settings.p
        (16, 0.4)
    """
    values = {"task": Settings.task, "model": Settings.model, "drop": Settings.drop}
    chosen = {name: value for name, value in chosen.items() if value is not None}
    task, model, drop = (chosen.get(name, default) for name, default in values.items())
    defaults: dict[str, Any] = {"p": paper_rate(task, family, model, drop) or OTHER_RATE}
    kinds = ("planetoid", family) if family in PLANETOID else (family,)
    pairs = [f"{kind} {model}" for kind in ("any", *kinds)]
    for key in (model, *kinds, *pairs, task, *[f"{task} {kind}" for kind in kinds]):
        defaults |= _DEFAULTS["settings"].get(key, {})  # each overrides those before it
    if "weight_decay" in chosen:  # which then holds for all weights
        defaults["conv_weight_decay"] = None
    if task == "node" and chosen.keys() & {"batch_size", "fanout"}:
        defaults |= SAMPLING
    if drop == "none":
        chosen["p"] = 0.0
    return Settings(**defaults | chosen)
