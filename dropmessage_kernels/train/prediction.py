"""`dropmessage predict`: a saved run applied to other tables, with nothing fitted again."""

from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from .. import edge_dot
from . import loop, outputs, results, unused
from .classes import class_columns, named
from .data import Features, NodeNumbers
from .featureless import degree_inputs
from .reading.joined import FEATURE_ROLES, Joined, places
from .reading.layout import Files, Layout
from .reading.preparation import Preparation, encode
from .reading.spelling import NEW, codes_among
from .report import listed, note
from .sampled.adjacency import adjacency_of
from .sampled.inference import infer
from .settings import Settings, available_device

Tabular = str | PathLike[str] | pd.DataFrame
_FIXED_BY_TRAINING = ("directed", "exact_spelling")


class Scores(NamedTuple):
    predictions: pd.DataFrame
    embeddings: pd.DataFrame | None


def _preparation(path: Path, saved: dict[str, Any]) -> Preparation:
    if saved["format"] == 1:
        raise ValueError(
            f"{path} has format 1, which lacks the columns' names, means, scales and categories "
            "that predict needs. Train again; load_model still opens this one"
        )
    if saved["preparation"] is None:
        raise ValueError(f"{path} was trained with --dataset, so it knows no columns of tables")
    preparation = Preparation.from_state(saved["preparation"])
    if preparation.featureless == "random":
        raise ValueError(
            f"{path} was trained on --random-features, which say nothing of other tables; "
            "train with --featureless"
        )
    return preparation


def _counted(what: str, counts: dict[str, int]) -> list[str]:
    counts = {column: count for column, count in counts.items() if count}
    return [f"{sum(counts.values()):,} {what} in {listed(counts)}"] if counts else []


def _column_values(joined: Joined, preparation: Preparation) -> list[np.ndarray]:
    features, tables = preparation.features, joined.tables
    present = {c for role in FEATURE_ROLES if role in tables for c in tables[role].columns}
    if lost := [feature.column for feature in features if feature.column not in present]:
        where = listed(str(tables[role].path) for role in FEATURE_ROLES if role in tables)
        remedy = f"are not in {where}" if where else "need --nodes or --feature-file"
        raise ValueError(f"the model was trained on the column(s) {listed(lost)}, which {remedy}")
    exact = joined.layout.exact_spelling
    values = [f.read(joined.holder(f.column, FEATURE_ROLES), exact) for f in features]
    pairs = list(zip(features, values, strict=True))
    new = {f.column: int(f.is_new(cells).sum()) for f, cells in pairs}
    missing = {f.column: int(f.is_missing(cells).sum()) for f, cells in pairs if not f.had_missing}
    if counts := _counted("cell(s) of a new category", new) + _counted("missing cell(s)", missing):
        note(f"not seen in training, and taken as its mean: {'; '.join(counts)}")
    return values


def _inputs(joined: Joined, preparation: Preparation, embedded: list[str] | None) -> Features:
    width = 0 if joined.matrix is None else joined.matrix.shape[1]
    if width != preparation.matrix_width:
        raise ValueError(
            f"the model was trained on {preparation.matrix_width:,} columns of an .npy or .npz "
            f"--feature-file, but got {width:,}"
        )
    if embedded is not None:
        numbers = places(joined.ids, pa.array(embedded))
        if new := int((numbers < 0).sum()):
            note(f"not seen in training, and embedded as zeros: {new:,} node(s)")
        return NodeNumbers(torch.tensor(numbers).long() % (len(embedded) + 1), len(embedded))
    if preparation.featureless == "degrees":
        return degree_inputs(preparation.features, joined.edge_index, len(joined.ids))
    return encode(preparation.features, _column_values(joined, preparation), joined.matrix)


def _node_table(joined: Joined, logits: Tensor, classes: list[str]) -> pd.DataFrame:
    columns: dict[str, Any] = {"id": joined.ids.to_pandas()}
    if (table := joined.label_table()) is not None:
        label = str(joined.layout.label)
        codes = codes_among(table, label, classes, joined.layout.exact_spelling)
        known = pd.Series(named(torch.from_numpy(codes).clamp(min=-1), classes))
        columns["label"] = known.mask(codes == NEW, table.text(label).to_numpy())
    return pd.DataFrame(columns | class_columns(logits, classes))


def _pair_table(joined: Joined, states: Tensor, pairs: np.ndarray) -> pd.DataFrame:
    logits = edge_dot(states, states, torch.from_numpy(pairs))
    source, target = (joined.ids.take(end).to_pandas() for end in pairs)
    return pd.DataFrame({"source": source, "target": target, "p(edge)": logits.float().sigmoid()})


def _source(table: Tabular | None) -> Any:
    return table if table is None or isinstance(table, pd.DataFrame) else Path(table)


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
    """
    known = {field.name for field in fields(Layout)} - set(_FIXED_BY_TRAINING)
    if unknown := reading.keys() - known:
        raise TypeError(f"predict got {listed(unknown)}; it can change {listed(sorted(known))}")
    path = Path(run) / "model.pt" if Path(run).is_dir() else Path(run)
    saved = results.read_model(path)
    preparation = _preparation(path, saved)
    settings = replace(
        Settings(**saved["settings"]), device=str(available_device(device)), backend="auto"
    )
    if (settings.task == "link") != (pairs is not None):
        raise ValueError("--pairs names the pairs that a run of --task link scores, and only that")
    if "weight_column" in reading and preparation.layout.weight_column is None:
        raise ValueError(f"--weight-column: {path} was trained without weights")
    files = Files(*map(_source, (edges, nodes, labels, feature_file)))
    layout = replace(preparation.layout, **reading)
    unused.check_reading_options(set(reading), files, layout)
    embeddings_file = None if isinstance(embeddings, bool) else _source(embeddings)
    paths = _output_paths(_source(out), embeddings_file)
    outputs.claim(paths, [*files, _source(pairs), path])

    joined = Joined(files, layout, index_dtype=np.int32)
    if "label" in reading:
        joined.holder(reading["label"])
    x, count = _inputs(joined, preparation, saved["embedded"]), len(joined.ids)
    asked = None if pairs is None else joined.read_pairs(_source(pairs))
    adjacency = adjacency_of(joined.edge_index, count, joined.edge_weight, settings)
    network: Any = results.restore_model(saved, settings)
    wants_hidden = bool(embeddings) and asked is None
    with loop.precision(settings):
        logits, hidden = infer(network, x, adjacency, getattr(torch, settings.dtype), wants_hidden)
    if wrong := (~logits.isfinite().all(dim=1)).nonzero().flatten().tolist():
        raise ValueError(
            f"the output of {len(wrong):,} node(s) is not finite, first {joined.ids[wrong[0]]!s}: "
            f"inputs near them are too large for {settings.dtype}"
        )

    if asked is None:
        scores = Scores(_node_table(joined, logits, saved["classes"]), None)
    else:  # a pair's score is the dot product of its ends' outputs
        scores = Scores(_pair_table(joined, logits, asked), None)
    if embeddings:
        states = pd.DataFrame((logits if hidden is None else hidden).float().numpy())
        states = pd.concat([joined.ids.to_pandas().rename("id"), states.add_prefix("h")], axis=1)
        scores = scores._replace(embeddings=states)
    for option, file in paths:
        table: Any = scores.predictions if option == "--out" else scores.embeddings
        results.write_table(file, table)
    return scores
