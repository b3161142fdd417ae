"""What training writes: results, the best model and its predictions."""

import csv
import json
import statistics
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from .. import __version__
from ..backends import resolve
from .loop import Run
from .models import build_model
from .outputs import replacing
from .settings import Settings

FORMAT_VERSION = 1
MODEL_FORMAT_VERSION = 2
PREDICTIONS = ("predictions.parquet", "predictions.csv")
_FORMULA = r"(?![-+]?[0-9]+(?:\.[0-9]+)?\Z)(?:[\t\r]|\s*[-+=@])"


def write_json(path: Path, content: dict[str, Any]) -> None:
    """With one line for each field, and for each element of a list."""

    def dump(value: Any) -> str:
        if not isinstance(value, list):
            return json.dumps(value)
        return "[\n" + ",\n".join(f"  {json.dumps(element)}" for element in value) + "\n ]"

    fields = {"format": FORMAT_VERSION, "version": __version__} | content
    lines = [f" {json.dumps(name)}: {dump(value)}" for name, value in fields.items()]
    with replacing(path) as partial:
        partial.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def summary(name: str, settings: Settings, records: list[dict[str, Any]]) -> dict[str, Any]:
    """The spread is the sample standard deviation, and 0 for one run."""
    device = torch.empty(0, device=settings.device).device
    content = {
        "dataset": name,
        "backend": resolve(settings.backend, device),
        "metric": settings.metric,
    }
    scores: dict[str, Any] = {}
    for part in ("val", "test"):
        values = [record[part] for record in records]
        scores[f"{part}_mean"] = statistics.fmean(values)
        scores[f"{part}_std"] = statistics.stdev(values) if len(values) > 1 else 0.0
    return content | scores | {"settings": asdict(settings), "runs": records}


def _write_csv(path: Path, table: pd.DataFrame) -> None:
    """A leading ' keeps spreadsheets from running a cell."""
    guarded, splits_cells = table.copy(deep=False), False
    for column in filter(lambda name: pd.api.types.is_string_dtype(table[name]), table):
        text = table[column]
        # The csv module quotes none of these, though readers end a row or a cell at them.
        splits_cells |= bool(text.str.contains("[\r\t;]").any())
        if text.str.match(r"[^0-9A-Za-z]").any():
            text = text.astype(object)
            guarded[column] = text.mask(text.str.match(_FORMULA), "'" + text)
    splits_cells |= bool(table.columns.str.contains("[\r\t;]").any())
    guarded.to_csv(path, index=False, quoting=csv.QUOTE_ALL if splits_cells else csv.QUOTE_MINIMAL)


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Parquet holds every id exactly, and .npy holds the numbers alone."""
    with replacing(path) as partial:
        match path.suffix.lower():
            case ".parquet":
                table.to_parquet(partial, index=False)
            case ".npy":
                with partial.open("wb") as file:
                    np.save(file, table.select_dtypes("number").to_numpy())
            case _:
                _write_csv(partial, table)


def write_predictions(folder: Path, predictions: pd.DataFrame) -> None:
    for name in PREDICTIONS:
        write_table(folder / name, predictions)


def write_model(folder: Path, data: Any, settings: Settings, run: Run) -> None:
    preparation = getattr(data, "preparation", None)
    embedded = getattr(data, "embedded", 0)
    content = {
        "format": MODEL_FORMAT_VERSION,
        "settings": asdict(settings),
        "inputs": run.task.inputs,
        "outputs": run.task.outputs,
        "features": getattr(data, "features", None),
        "classes": getattr(data, "classes", None),
        "preparation": preparation and preparation.state(),
        "embedded": data.ids or list(map(str, range(embedded))) if embedded else None,
        "state_dict": run.model.state_dict(),
    }
    with replacing(folder / "model.pt") as partial:
        torch.save(content, partial)


def read_saved(path: Path | str, kind: str, field: str, newest: int) -> dict[str, Any]:
    """One of our .pt files, which is known by a field. No code in it is run."""
    problem = f"{path} is damaged, or is no {kind} of `dropmessage train`"
    with open(path, "rb") as file:
        try:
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
    return read_saved(path, "model", "state_dict", MODEL_FORMAT_VERSION)


def restore_model(content: dict[str, Any], settings: Settings) -> torch.nn.Module:
    embedded = len(content.get("embedded") or [])
    model = build_model(content["inputs"], content["outputs"], settings, embedded=embedded)
    model.load_state_dict(content["state_dict"])
    return model.eval()


def load_model(path: Path | str) -> torch.nn.Module:
    """A model that `dropmessage train` saved: on the CPU, in eval mode, and with rate 0."""
    content = read_model(path)
    settings = replace(Settings(**content["settings"]), device="cpu", backend="auto")
    return restore_model(content, settings)
