"""The settings that defaults.json has for a data set, a model and a task."""

import json
from dataclasses import replace
from importlib import resources
from typing import Any

from .checks import check_settings
from .config import PLANETOID, Config

_DEFAULTS = json.loads(resources.files(__package__).joinpath("defaults.json").read_text())


def paper_rate(task: str, family: str, model: str, drop: str) -> float | None:
    return _DEFAULTS["rates"].get(f"{task} {family} {model}", {}).get(drop)


def with_defaults(config: Config, family: str) -> Config:
    """Fills in the settings that were not given."""
    task, model = config.task, config.model
    model = model if "model" in config.given else _DEFAULTS["models"].get(f"{task} {family}", model)
    values: dict[str, Any] = {"model": model}
    values["p"] = paper_rate(task, family, model, config.drop) or config.p
    kinds = ("planetoid", family) if family in PLANETOID else (family,)
    pairs = [f"{kind} {model}" for kind in ("any", *kinds)]
    keys = [model, *kinds, *pairs, task, *[f"{task} {kind}" for kind in kinds]]
    if task == "node" and config.given & {"batch_size", "fanout"}:
        keys += ["sampled", f"sampled {model}"]
    for key in keys:
        values |= _DEFAULTS["settings"].get(key, {})  # each overrides those before it
    if "weight_decay" in config.given:  # which then holds for all weights
        values["conv_weight_decay"] = None
    values = {name: value for name, value in values.items() if name not in config.given}
    values |= {"p": 0.0} if config.drop == "none" else {}
    return check_settings(replace(config, **values))


def settings_for(family: str, **chosen: Any) -> Config:
    """
    Example:
        >>> config = settings_for("cora", drop="edge")
        >>> config.hidden, config.p
        (16, 0.4)
    """
    return with_defaults(Config.of(**chosen), family)
