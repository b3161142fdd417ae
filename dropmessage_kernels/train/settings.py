"""What defines an experiment, and its defaults from the paper."""

import json
from dataclasses import dataclass
from importlib import resources
from typing import Any

DATASETS = (
    "cora", "citeseer", "pubmed", "flickr", "ogbn-arxiv", "tolokers", "ogbg-molhiv", "ogbg-molpcba",
)  # fmt: skip
MODELS = ("gcn", "gat", "appnp", "dagnn", "gcnii")
METHODS = ("none", "dropout", "edge", "node", "message")
TASKS = ("node", "link", "graph")
METRICS = ("accuracy", "f1", "roc_auc", "average_precision")
PER_NODE_RATES = ("diversity", "column")
OTHER_RATE = 0.2
"""For a data set or model that the paper has no rate for."""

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

    def __post_init__(self) -> None:
        if self.p in PER_NODE_RATES and (self.drop != "message" or self.task == "graph"):
            raise ValueError("per-node rates need --drop message, and a node or link task")
        if self.model == "gat" and not self.aggregate_first and self.hidden % self.heads:
            raise ValueError(f"--hidden {self.hidden} is no multiple of --heads {self.heads}")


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
    for key in (model, family, f"{family} {model}", task):
        defaults |= _DEFAULTS["settings"].get(key, {})
    if drop == "none":
        chosen["p"] = 0.0
    return Settings(**defaults | chosen)
