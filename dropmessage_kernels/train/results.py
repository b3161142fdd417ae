"""What training saves: results, tables of predictions, and the best model."""

import csv
import json
import statistics
import zipfile
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from .. import __version__
from ..backends import resolve
from .config import Config, Settings, available_device
from .data.features import Feature, degrees
from .data.record import NodeData
from .migrations.files import migrate_model
from .model import build_model
from .run.outputs import replacing

FORMAT_VERSION = 1
MODEL_FORMAT_VERSION = 4
PREDICTIONS = ("predictions.parquet", "predictions.csv")


def write_json(path: Path, content: dict[str, Any]) -> None:
    """With one line for each field, and for each element of a list."""

    def dump(value: Any) -> str:
        if not isinstance(value, list):
            return json.dumps(value)
        return "[\n" + ",\n".join(f"  {json.dumps(element)}" for element in value) + "\n ]"

    fields = {"format": FORMAT_VERSION, "version": __version__} | content
    lines = [f" {json.dumps(name)}: {dump(value)}" for name, value in fields.items()]
    with replacing(path) as file:
        file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def summary(name: str, config: Config, records: list[dict[str, Any]]) -> dict[str, Any]:
    """The spread is the sample standard deviation, and 0 for one run."""
    backend = resolve(config.backend, available_device(config.device))
    content: dict[str, Any] = {"dataset": name, "backend": backend, "metric": config.metric}
    for part in ("val", "test"):
        values = [record[part] for record in records]
        content[f"{part}_mean"] = statistics.fmean(values)
        content[f"{part}_std"] = statistics.stdev(values) if len(values) > 1 else 0.0
    if all("threshold" in record for record in records):
        for own in ("average_precision", "precision", "recall"):
            content[f"{own}_mean"] = statistics.fmean(record[own] for record in records)
    if all("baseline" in record for record in records):
        content["baseline"] = {
            kind: statistics.fmean(record["baseline"][kind]["test"] for record in records)
            for kind in ("columns", "with_neighbours")
        }
    return content | {"settings": config.part(Settings), "runs": records}


def _is_formula(cells: "pd.Series[Any]") -> "pd.Series[bool]":
    """For a spreadsheet."""
    if pd.api.types.is_numeric_dtype(cells):
        return pd.Series(False, cells.index)
    texts = cells.astype("string[pyarrow]").fillna("")
    return texts.str.match(r"[\t\r]|[\s\pZ]*[-+=@]") & ~texts.str.fullmatch(r"[-+]?\d+(\.\d+)?")


def csv_problem(config: Config, given: pd.DataFrame, classes: Iterable[str]) -> str | None:
    """Why these ids, labels and classes cannot go into a CSV file until an option chooses how."""
    for cells in () if config.csv_text else (*(given[name] for name in given), pd.Series(classes)):
        if len(formulas := cells[_is_formula(cells)]):
            return (
                f"a spreadsheet would run {formulas.iloc[0]!r} as a formula. Parquet holds it "
                "exactly. For a CSV, pass --csv-text exact, or guarded to put ' before it"
            )
    return None


def write_table(path: Path, table: pd.DataFrame, csv_text: str | None) -> None:
    """An .npy file holds the numbers alone, without the ids."""
    with replacing(path) as file:
        if path.suffix.lower() == ".parquet":
            return table.to_parquet(file, index=False)
        if path.suffix.lower() == ".npy":
            return np.save(file, table.drop(columns="id").to_numpy())
        table, texts = table.copy(deep=False), table.select_dtypes(["object", "string"])
        for name in texts if csv_text == "guarded" else ():
            table[name] = table[name].mask(_is_formula(table[name]), lambda t: "'" + t.astype(str))
        # The csv module quotes none of these, though readers end a row or a cell at them.
        parts = (table.columns.to_series(), *(texts[name].astype(str) for name in texts))
        splits_cells = any(part.str.contains("[\r\t;]").any() for part in parts)
        table.to_csv(file, index=False, quoting=csv.QUOTE_ALL if splits_cells else 0)


def write_model(folder: Path, config: Config, task: Any, model: torch.nn.Module) -> None:
    """In plain types, which `torch.load` opens without running code."""
    data = task.data
    content = {"format": MODEL_FORMAT_VERSION, "settings": config.part(Settings)}
    content |= {"inputs": data.x.shape[1], "outputs": task.outputs, "vectors": data.vectors}
    content |= {"state_dict": model.state_dict(), "preparation": None}
    if isinstance(data, NodeData):
        content["classes"] = data.classes
        content["decision"] = asdict(task.decision) if config.task == "node" else {}
    if isinstance(data, NodeData) and (tables := data.tables):
        degree = degrees(data.edge_index, data.edge_weight, data.nodes)
        content["embedded"] = tables.ids.to_pylist() if data.featureless == "embedding" else None
        content["preparation"] = {
            "layout": tables.layout,
            "features": [asdict(feature) for feature in data.features],
            "edge_columns": [asdict(feature) for feature in tables.edge_columns],
            "degree": asdict(Feature("degree").fitted(degree, degree >= 0, config)[0]),
            "matrix_width": tables.matrix_width,
            "featureless": data.featureless,
            "label_type": tables.label_type,
        }
    with replacing(folder / "model.pt") as file:
        torch.save(content, file)


def read_saved(path: Path | str, kind: str, field: str, newest: int) -> dict[str, Any]:
    """One of our .pt files, which is known by a field. No code in it is run."""
    problem = f"{path} is damaged, or is no {kind} of `dropmessage train`"
    with open(path, "rb") as file:
        try:
            if wrong := zipfile.ZipFile(file).testzip():  # torch.load reads no checksum
                raise ValueError(f"the checksum of {wrong} fails")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # the unpickler fails in any way on bytes that are no pickle
            raise ValueError(problem) from error
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError(problem)
    if content["format"] > newest:
        raise ValueError(f"{path} has format {content['format']}; upgrade dropmessage-kernels")
    if field not in content:
        raise ValueError(problem)
    return content


def read_model(path: Path | str) -> dict[str, Any]:
    content = read_saved(path, "model", "state_dict", MODEL_FORMAT_VERSION)
    migrate_model(content)
    return content


def restore_model(content: dict[str, Any], device: str) -> Any:
    config = Config(**content["settings"] | {"device": device, "backend": "auto"})
    model = build_model(content["inputs"], content["outputs"], config, 0.0, content["vectors"])
    model.load_state_dict(content["state_dict"])
    return model.eval()


def load_model(path: Path | str) -> torch.nn.Module:
    """Opens a `model.pt` of any release, on the CPU, in eval mode, and with rate 0.

    Returns:
        A module from `x` of `[nodes, inputs]` and an `edge_index` to `[nodes, classes]` logits.

    Example:
        >>> logits = load_model("run/model.pt")(x, edge_index)  # doctest: +SKIP
    """
    return restore_model(read_model(path), "cpu")
