"""The page's first table, and the list of the published cells that have no run."""

import pandas as pd

from dropmessage_kernels.train.config import METHODS

from ..tables import from_dicts
from .cells import PUBLISHED

SUMMARISED = {"nodes": "node", "deep": "node", "links": "link"}
_KEY = ["section", "dataset", "model", "variant", "method"]


def spread(scores: "pd.Series[float]") -> str:
    deviation = f" ± {100 * scores.std():.1f}" if len(scores) > 1 else ""
    return f"{100 * scores.mean():.1f}{deviation}"


def with_published(runs: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """All sections' runs, each with the paper's `mean` and `std` if it has them."""
    frames = [own.assign(section=section) for section, own in runs.items()]
    every = pd.concat(frames) if frames else pd.DataFrame(columns=_KEY)
    every["shown"], every["variant"] = every["variant"], every["variant"].replace("full size", "")
    return every.merge(PUBLISHED, how="left", on=_KEY)


def _score(runs: pd.DataFrame) -> str:
    paper = runs["mean"].iloc[0]
    return spread(runs["test"]) + ("" if pd.isna(paper) else f" ({paper:.1f})")


def summary(runs: pd.DataFrame) -> str:
    rows = []
    for section, task in SUMMARISED.items():
        own = runs[(runs["section"] == section) & runs["method"].isin(METHODS)]
        for dataset in own["dataset"].unique():
            for (model, _), cell in own[own["dataset"] == dataset].groupby(
                ["model", "epochs"], sort=False
            ):
                by_method = dict(list(cell.groupby("method")))
                counts = sorted({len(seeds) for seeds in by_method.values()})
                row = {"task": task, "data": dataset, "model": model}
                row["runs"] = "/".join(map(str, counts))
                rows.append(row | {m: _score(by_method[m]) for m in METHODS if m in by_method})
    return from_dicts(rows)


def searched(runs: pd.DataFrame) -> str:
    """Table 9's rates, and the scores that the summary has no column for."""
    rows = []
    for (dataset, model), cell in runs[runs["section"] == "deep"].groupby(["dataset", "model"]):
        row = {"data": dataset, "model": model}
        by_method = dict(list(cell.groupby("method")))
        row |= {m: by_method[m]["p"].iloc[0] for m in METHODS[1:] if m in by_method}
        for method in map(str, by_method.keys() - set(METHODS)):
            own = by_method[method]
            row[method] = f"{own['p'].iloc[0]}, scoring {spread(own['test'])}"
        rows.append(row)
    return from_dicts(rows)


def missing(runs: pd.DataFrame) -> str:
    found = PUBLISHED.merge(runs[_KEY].drop_duplicates(), how="left", indicator=True)
    left, rows = found[found["_merge"] == "left_only"], []
    for section, own in left.groupby("section"):
        models = own.groupby("dataset")["model"].agg(lambda names: ", ".join(names.unique()))
        parts = [f"{names} on {', '.join(same.index)}" for names, same in models.groupby(models)]
        rows.append({"section": section, "cells": len(own), "not run": "; ".join(parts)})
    count = f"{len(found) - len(left)} of the {len(found)} cells on public data have runs."
    return f"{from_dicts(rows)}\n\n{count}" if rows else count
