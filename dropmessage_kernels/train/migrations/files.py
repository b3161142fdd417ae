"""The content of a model.pt or a checkpoint.pt, brought to today's format in place."""

import math
from typing import Any

from torch import Tensor

from ..report import note


def migrate_weights(state: dict[str, Tensor]) -> None:
    if "embedded.weight" in state:
        state["embedded.0.weight"] = state.pop("embedded.weight")


def migrate_model(content: dict[str, Any]) -> None:
    preparation = content.get("preparation")
    if content["format"] < 3:
        content["decision"] = {}
        migrate_weights(content["state_dict"])
        content["vectors"] = [(len(ids), 64, 1.0)] if (ids := content.get("embedded")) else []
        if preparation:
            preparation["layout"]["reader"], preparation["label_type"] = 1, None
    if content["format"] < 4 and preparation:
        preparation |= {"degree": {"column": "degree"}, "edge_columns": []}
        for feature in preparation["features"]:
            kind = "dates" if feature.pop("is_date", False) else "numbers"
            feature["kind"] = kind if feature["categories"] is None else "categories"


def migrate_checkpoint(content: dict[str, Any]) -> None:
    options, training = content["options"], content["training"]
    if content["format"] < 3:
        options.setdefault("decimal", ".")
        options["importance"] = False  # the folder may hold a user's files of those names
    if content["format"] > 1:
        return
    # Format 1 has all options, and not only those that were given.
    content["command"], content["reader"] = options.pop("command"), 1
    if content["command"] == "compare":
        options["drops"], options["rates"] = options.pop("drop"), options.pop("p")
    content["options"] = {name: value for name, value in options.items() if value != []}
    content["options"]["baseline"] = False
    for settings in content["grid"]:
        settings["class_weights"] = settings["metric"] != "accuracy"
    for state in (training["model"], training["progress"]["best_state"]):
        migrate_weights(state)
    if options["task"] == "link" and options["directed"]:
        note("these runs were trained on the reverses of their held-out links, so they start again")
        content |= {"training": None, "records": [], "best": -math.inf}
