"""`dropmessage predict`: a saved run applied to other tables, with nothing fitted again."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from .. import edge_dot
from . import results
from .config import FIXED_BY_TRAINING, Config, Layout, available_device, names
from .data.edges import Period
from .data.features import Feature, degrees, encode, log_degrees
from .data.inputs import Features, node_vectors
from .data.joined import FEATURE_ROLES, Joined, join
from .data.nodes import places, read_ends
from .data.table import Table
from .data.types import type_name
from .model.adjacency import Adjacency
from .model.ranges import infer
from .report import listed, note
from .run import outputs
from .tasks.decision import Decision
from .tasks.link import pair_table

Tabular = str | PathLike[str] | pd.DataFrame


class Scores(NamedTuple):
    predictions: pd.DataFrame
    embeddings: pd.DataFrame | None


def _preparation(path: Path, saved: dict[str, Any]) -> dict[str, Any]:
    if saved["format"] == 1:
        raise ValueError(
            f"{path} has format 1, which lacks the columns' names, means, scales and categories "
            "that predict needs. Train again; load_model still opens this one"
        )
    if saved["preparation"] is None:
        raise ValueError(f"{path} was trained with --dataset, so it knows no columns of tables")
    if saved["preparation"]["featureless"] == "random":
        raise ValueError(
            f"{path} was trained on --random-features, which say nothing of other tables; "
            "train with --featureless"
        )
    return saved["preparation"]


def _counted(what: str, counts: dict[str, int]) -> list[str]:
    counts = {column: count for column, count in counts.items() if count}
    return [f"{sum(counts.values()):,} {what} in {listed(counts)}"] if counts else []


def _column_values(joined: Joined, features: list[Feature]) -> list[np.ndarray]:
    tables = [table for role, table in joined.tables.items() if role in FEATURE_ROLES]
    present = {column for table in tables for column in table.columns}
    if lost := [feature.column for feature in features if feature.column not in present]:
        where = listed(str(table.path) for table in tables)
        remedy = f"are not in {where}" if where else "need --nodes or --feature-file"
        raise ValueError(f"the model was trained on the column(s) {listed(lost)}, which {remedy}")
    return [f.read(joined.holder(f.column, FEATURE_ROLES)) for f in features]


def _note_changes(features: list[Feature], values: list[np.ndarray]) -> None:
    pairs = list(zip(features, values, strict=True))
    new = {f.column: int(f.is_new(cells).sum()) for f, cells in pairs}
    missing = {f.column: int(f.is_missing(cells).sum()) for f, cells in pairs if not f.had_missing}
    if counts := _counted("cell(s) of a new category", new) + _counted("missing cell(s)", missing):
        note(f"not seen in training, and taken as its mean: {'; '.join(counts)}")
    if moved := [words for feature, cells in pairs if (words := feature.drift(cells))]:
        more = f" and {len(moved) - 5:,} more" if len(moved) > 5 else ""
        note(
            f"warning: far from training's values, so check the data: {', '.join(moved[:5])}{more}"
        )


def _inputs(joined: Joined, edges: Period, saved: dict[str, Any]) -> Features:
    preparation, width = saved["preparation"], joined.matrix.shape[1]
    if width != preparation["matrix_width"]:
        raise ValueError(
            f"the model was trained on {preparation['matrix_width']:,} columns of an .npy or .npz "
            f"--feature-file, but got {width:,}"
        )
    degree = degrees(edges.edge_index, edges.weight, nodes := len(joined.nodes.ids))
    _note_changes([Feature(**preparation["degree"])], [degree])
    if (embedded := saved["embedded"]) is not None:
        numbers = places(joined.nodes.ids, pa.array(embedded))
        if new := int((numbers < 0).sum()):
            note(f"not seen in training, and embedded as zeros: {new:,} node(s)")
        return node_vectors(torch.tensor(numbers) % (len(embedded) + 1), len(embedded))
    features = [Feature(**feature) for feature in preparation["features"]]
    if preparation["featureless"] == "degrees":
        values = log_degrees(features, edges.edge_index, nodes)
    else:
        values = _column_values(joined, [f for f in features if not f.summarises]) + edges.summaries
        _note_changes(features, values)
    return encode(features, values, joined.matrix)


def _read_pairs(source: Path | pd.DataFrame, joined: Joined) -> torch.Tensor:
    """Of the same nodes, in a table that is laid out as the edges are."""
    config, nodes = joined.config, joined.nodes
    table, ends = Table(source, config, "edges"), (str(config.source), str(config.target))
    table.spell_as(ends)
    codes, texts = read_ends(table, ends)
    numbers = places(texts, nodes.ids)[codes]
    return torch.from_numpy(numbers[:, nodes.known_rows(table, ends, numbers)])


def _source(table: Any) -> Any:
    return Path(table) if isinstance(table, (str, PathLike)) else table


def _output_paths(out: Path | None, embeddings: Path | None) -> list[tuple[str, Path]]:
    paths = [] if embeddings is None else [("--embeddings", embeddings)]
    if out is not None:
        is_folder = out.is_dir() or not out.suffix
        files = [out / name for name in results.PREDICTIONS] if is_folder else [out]
        paths += [("--out", file) for file in files]
    for option, path in paths:
        endings = (".csv", ".parquet", *[".npy"] * (option == "--embeddings"))
        if path.suffix.lower() not in endings:
            raise ValueError(f"{option} must end in {' or '.join(endings)}, got {path}")
    return paths


def predict(
    run: str | PathLike[str],
    *,
    edges: Tabular,
    nodes: Tabular | None = None,
    labels: Tabular | None = None,
    feature_file: Tabular | None = None,
    pairs: Tabular | None = None,
    out: str | PathLike[str] | None = None,
    embeddings: bool | str | PathLike[str] = False,
    device: str | None = None,
    **reading: Any,
) -> Scores:
    """Scores a graph with a model that `dropmessage train` saved.

    Args:
        run: Its folder, or its `model.pt`.
        edges, nodes, labels, feature_file: Files or DataFrames, as in training. Their columns may
            come in any order, and the label may be absent.
        pairs: For a run of `--task link`, the pairs to score, laid out as the edges are.
        out: A new .csv or .parquet file for the predictions, or a folder for both.
        embeddings: Whether to give each node's last hidden state, or a new file to write it to too.
        reading: What differs from the training tables, named as the options are: `sep=";"`.

    Returns:
        The predictions, in the order of the nodes or pairs, and the embeddings if asked for.

    Example:
        >>> scores = predict("run", nodes=accounts, edges=payments).predictions  # doctest: +SKIP
    """
    known = {*names(Layout), "csv_text"} - set(FIXED_BY_TRAINING)
    if unknown := reading.keys() - known:
        raise TypeError(f"predict got {listed(unknown)}; it can change {listed(sorted(known))}")
    path = Path(run) / "model.pt" if Path(run).is_dir() else Path(run)
    preparation = _preparation(path, saved := results.read_model(path))
    files: dict[str, Any] = {"edges": edges, "nodes": nodes, "labels": labels}
    config = Config.of("predict", **files, feature_file=feature_file, **reading)
    layout = {name: v for name, v in preparation["layout"].items() if name not in config.given}
    features = tuple(feature["column"] for feature in preparation["features"])
    edge_columns = [Feature(**feature) for feature in preparation["edge_columns"]]
    edge_features = tuple(feature.column for feature in edge_columns)
    config = replace(config, **layout, features=features, edge_features=edge_features)
    if (saved["settings"]["task"] == "link") != (pairs is not None):
        raise ValueError("--pairs names the pairs that a run of --task link scores, and only that")
    if "weight_column" in config.given and preparation["layout"]["weight_column"] is None:
        raise ValueError(f"--weight-column: {path} was trained without weights")
    network = results.restore_model(saved, str(available_device(device)))
    paths = _output_paths(
        _source(out), None if isinstance(embeddings, bool) else _source(embeddings)
    )
    outputs.claim(paths, map(_source, [*files.values(), feature_file, pairs, path]))

    joined = join(config, edge_columns)
    if "label" in config.given:
        joined.holder(reading["label"])
    given, classes = joined.as_given()[0], saved["classes"]
    for file in (file for _, file in paths if file.suffix.lower() == ".csv"):
        if problem := results.csv_problem(config, given, classes):
            raise ValueError(f"{file} is not written, because {problem}")
    x = _inputs(joined, graph := joined.edges.period(len(given))[0], saved)
    asked = None if pairs is None else _read_pairs(_source(pairs), joined)
    adjacency = Adjacency(graph.edge_index, len(given), graph.weight, network.config)
    with network.config.precision():
        logits, hidden = infer(network, x, adjacency, bool(embeddings) and asked is None)
    if wrong := (~logits.isfinite().all(dim=1)).nonzero().flatten().tolist():
        raise ValueError(
            f"the output of {len(wrong):,} node(s) is not finite, first {given.id[wrong[0]]}: "
            f"inputs near them are too large for {network.config.dtype}"
        )

    if asked is None:
        label_type = preparation["label_type"] or type_name(None, pa.array(classes))
        columns = Decision(**saved["decision"]).columns(logits, classes, label_type)
        scores = Scores(given.join(pd.DataFrame(columns)), None)
    else:
        scores = Scores(pair_table(given["id"].array, asked, edge_dot(logits, logits, asked)), None)
    if embeddings:
        states = pd.DataFrame((logits if hidden is None else hidden).float().numpy())
        scores = scores._replace(embeddings=given[["id"]].join(states.add_prefix("h")))
    for option, file in paths:
        table: Any = scores.predictions if option == "--out" else scores.embeddings
        results.write_table(file, table, config.csv_text)
    return scores
