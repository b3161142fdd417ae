"""What training writes: results, the best model and its predictions."""

import contextlib
import json
import statistics
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from .. import __version__
from ..backends import resolve
from .loop import Run
from .models import build_model
from .settings import Settings

FORMAT_VERSION = 1
_FORMULA = r"(?![-+]?\d+(?:\.\d+)?$)[-+=@\t\r]"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. It takes the place of `path` only once it is complete."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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


def write_predictions(folder: Path, predictions: pd.DataFrame) -> None:
    """Parquet holds every id exactly. In CSV, a quote keeps spreadsheets from running a cell."""
    with replacing(folder / "predictions.parquet") as partial:
        predictions.to_parquet(partial, index=False)
    guarded = predictions.copy()
    for column in filter(lambda name: pd.api.types.is_string_dtype(guarded[name]), guarded):
        text = guarded[column].astype(object)
        guarded[column] = text.mask(text.str.match(_FORMULA), "'" + text)
    with replacing(folder / "predictions.csv") as partial:
        guarded.to_csv(partial, index=False)


def write_model(folder: Path, data: Any, settings: Settings, run: Run) -> None:
    content = {
        "format": FORMAT_VERSION,
        "settings": asdict(settings),
        "inputs": run.task.inputs,
        "outputs": run.task.outputs,
        "features": getattr(data, "features", None),
        "classes": getattr(data, "classes", None),
        "state_dict": run.model.state_dict(),
    }
    with replacing(folder / "model.pt") as partial:
        torch.save(content, partial)


def load_model(path: Path | str) -> torch.nn.Module:
    """A model that `dropmessage train` saved: on the CPU, in eval mode, and with rate 0."""
    content = torch.load(path, map_location="cpu")
    if content["format"] != FORMAT_VERSION:
        raise ValueError(f"{path} has format {content['format']}; upgrade dropmessage-kernels")
    settings = replace(Settings(**content["settings"]), device="cpu", backend="auto")
    model = build_model(content["inputs"], content["outputs"], settings)
    model.load_state_dict(content["state_dict"])
    return model.eval()
