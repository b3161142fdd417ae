"""Every option, once. The flags, the keywords and what a run saves all come from these fields.

A saved run may lack a field, so a default here never changes. defaults.json overrides them.
"""

import re
from argparse import ArgumentParser
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from ..backends import LOADERS
from . import options
from .options import add_flags, amount, column, count, fraction, option, rate, read_value
from .report import listed

PLANETOID = ("cora", "citeseer", "pubmed")
DATASETS = (*PLANETOID, "flickr", "ogbn-arxiv", "tolokers", "ogbg-molhiv", "ogbg-molpcba")
PAPER_MODELS = ("gcn", "gat", "appnp", "dagnn", "gcnii")
MODELS = (*PAPER_MODELS, "sage", "residual")
METHODS = ("none", "dropout", "edge", "node", "message")
FIXED_BY_TRAINING = ("directed", "exact_spelling", "reader")
_FOR_THE_PAPER = {"dataset", "data_dir", "random_features", "rate_column", "raw_features"}
_FOR_THE_PAPER |= {"heads", "hops", "alpha", "theta", "conv_weight_decay", "aggregate_first"}
_FOR_THE_PAPER |= {"drop_linear_inputs", "bond_features"}
Words = tuple[str, ...]


@dataclass(frozen=True)
class Files:
    """Your own graph, as CSV, TSV or Parquet."""

    edges: Any = option(None, Path, "a row for each edge, or a sparse .npz")
    nodes: Any = option(None, Path, "a row for each node")
    labels: Any = option(None, Path, "a row for each labelled node")
    feature_file: Any = option(None, Path, "a table, an .npy or a sparse .npz")


@dataclass(frozen=True)
class Layout:
    """How the tables are read.

    A column that is None is guessed. A saved run holds the guesses, so it makes none again.
    """

    label: str | None = option(None, column, "the class to predict; empty for unlabelled nodes")
    id: str | None = option(None, column, "the ids in --nodes; guessed if only one column fits")
    label_id: str | None = option(None, column, "the ids in --labels, likewise")
    feature_id: str | None = option(None, column, "the ids in --feature-file, likewise")
    source: str | None = option(None, column, "where an edge starts, likewise")
    target: str | None = option(None, column, "where an edge ends, likewise")
    weight_column: str | None = option(None, column, "each edge's weight")
    feature_rows: str | None = option(None, ("table", "id"), "what a matrix's rows follow")
    directed: bool = option(False, bool, "do not add each edge in reverse")
    skip_unknown: bool = option(False, bool, "count and leave out the rows with unknown ids")
    exact_spelling: bool = option(False, bool, "keep 1 and 1.0, or Yes and yes, apart")
    sep: str | None = option(None, str, "default: the comma, semicolon, tab or | that fits")
    decimal: str | None = option(None, (".", ","), "default: the mark that fits", metavar="MARK")
    thousands: str | None = option(None, (",", ".", " ", "'"), "likewise", metavar="MARK")
    date_format: str | None = option(None, str, "such as %%d/%%m/%%Y; default: the one that fits")
    encoding: str = option("utf-8", str, "default: utf-8")
    quotes: str | None = option(None, ("enclose", "text"), "default: they enclose cells, not rows")
    comment: str | None = option(None, str, "skip the lines above a table that start with this")
    missing: Words = option((), str, "more words for a missing value", nargs="+")
    not_missing: Words = option((), str, "words such as NA that are values", nargs="+")
    no_header: Words = option(
        (),
        ("edges", "nodes", "labels", "features", "none"),
        "default: edges; the columns are then 1, 2, ...",
        nargs="*",
    )
    reader: int = 3  # earlier runs keep their rules; 1 takes every column, and fits on all rows

    @property
    def missing_numbers(self) -> list[float]:
        words = self.missing * (self.reader > 1 and not self.exact_spelling)
        words = tuple(word.replace(self.decimal or ".", ".") for word in words)
        return [float(word) for word in words if re.fullmatch(r"[-+]?\d*\.?\d+(e-?\d+)?", word)]


@dataclass(frozen=True)
class Roles:
    """What the columns are for."""

    features: Words = option((), column, "default: all other columns", nargs="+")
    ignore: Words = option((), column, "columns that are no features", nargs="+")
    edge_features: Words = option((), column, "of the edges, summarised for each node", nargs="+")
    categorical: Words = option((), column, "numbers that name categories", nargs="+")
    split_column: str | None = option(
        None, column, "train, val or test; default: such a column, or 60/20/20"
    )
    time_column: str | None = option(None, column, "the oldest nodes train, and the newest test")
    edge_time_column: str | None = option(None, column, "likewise, and hide later edges")
    rate_column: str | None = option(None, column, "each node's drop rate, for the rate 'column'")


@dataclass(frozen=True)
class Data:
    """Without features."""

    dataset: str | None = option(None, str, f"{', '.join(DATASETS)}, or an .npz file")
    data_dir: Path = option(Path("data"), Path, "default: ./data", metavar="DIR")
    featureless: str | None = option(None, ("degrees", "embedding"), "in place of features")
    random_features: int | None = option(None, count, "generate so many features for each node")


@dataclass(frozen=True)
class Settings:
    """Model and training (defaults depend on the data)."""

    task: str = option("node", ("node", "link", "graph"))
    metric: str = option("accuracy", ("accuracy", "f1", "roc_auc", "average_precision"))
    model: str = option("gcn", MODELS, "default: residual for your own data, else gcn")
    drop: str = option("message", METHODS, "default: message")
    p: float | str = option(0.2, rate, "the drop rate; one for each node: 'diversity' or 'column'")
    layers: int = option(2, count)
    hidden: int = option(64, count)
    heads: int = option(1, count)
    hops: int = option(10, count)
    alpha: float = option(0.1, fraction, "the teleport of appnp and gcnii")
    theta: float = option(0.5, amount, "gcnii's layer k mixes in log(1 + theta / k) of its map")
    activation: str = option("relu", ("relu", "elu", "gelu"))
    dropout: float = option(0.0, fraction, "within residual's blocks, besides --drop")
    batch_norm: bool = option(False, bool)
    aggregate_first: bool = option(True, bool, "or PyG's order, linear map first")
    drop_linear_inputs: bool = option(False, bool, "with --drop message, on dagnn and gcnii")
    raw_features: bool = option(False, bool, "or normalise the rows of a Planetoid data set")
    bond_features: bool = option(False, bool, "of molecules; default: with gcn")
    scaling: str = option("standard", ("standard", "quantile"), "of a table's numbers")
    class_weights: bool = option(False, bool, "weigh all classes equally in the loss")
    lr: float = option(0.005, amount)
    weight_decay: float = option(5e-4, amount)
    sparsity: float = option(0.0, amount, "how hard residual tries to do without each column")
    averaging: float = option(0.0, fraction, "score a running mean of the weights, of this decay")
    conv_weight_decay: float | None = option(None, amount, "of gcnii's convolutions")
    epochs: int = option(500, count)
    patience: int | None = option(None, count, "stop after so many epochs without a better score")
    batch_size: int = option(256, count, "train on samples around so many nodes a step")
    fanout: Any = option(None, options.fanout, "edges a node and hop, or 'all'", nargs="+")
    device: str = option("cpu", str, "default: cpu")
    dtype: str = option("float32", ("float32", "float64", "bfloat16", "float16"))
    backend: str = option("auto", ("auto", *LOADERS))


@dataclass(frozen=True)
class Grid:
    """What to compare."""

    drops: Words = option(METHODS, METHODS, "default: all", nargs="+")
    rates: Any = option((), rate, "default: the paper's, else 0.1 0.3 0.5", nargs="+")


@dataclass(frozen=True)
class Runs:
    """Runs and results."""

    runs: int = option(1, count, "default: 1, and 3 for compare")
    seed: int = option(0, options.seed, "of the first run; the others count up from it")
    baseline: bool | None = option(None, bool, "compare with boosted trees; default: on own data")
    importance: bool | None = option(None, bool, "find which columns mattered; likewise")
    out: Any = option(None, Path, "default: a new folder in ./runs", metavar="DIR")
    json: Path | None = option(None, Path, "a further copy of the results")
    csv_text: str | None = option(None, ("exact", "guarded"), "for ids that look like formulas")
    resume: Any = option(None, Path, "default: --out", nargs="?", const=True, metavar="DIR")
    checkpoint_every: float = option(60.0, amount, "default: 60", metavar="SECONDS")


def names(*sections: Any) -> list[str]:
    return [own.name for section in sections for own in fields(section)]


@dataclass(frozen=True, eq=False)
class Config(Files, Layout, Roles, Data, Settings, Grid, Runs):
    __eq__, __hash__ = object.__eq__, object.__hash__  # not those of one section
    command: str = "train"
    given: frozenset[str] = frozenset()  # the options that were chosen

    @staticmethod
    def of(command: str = "train", /, **keywords: Any) -> "Config":
        """From the flags or keywords. None stands for the default."""
        known = {own.name: own for own in fields(Config) if own.metadata}
        if unknown := keywords.keys() - known:
            raise TypeError(f"{command} has no option {listed(sorted(unknown))}")
        chosen = {n: read_value(known[n], v) for n, v in keywords.items() if v is not None}
        if chosen.get("no_header") == ():
            chosen["no_header"] = ("edges",)
        runs: dict[str, Any] = {"runs": 3} if command == "compare" else {}
        return Config(**runs | chosen, command=command, given=frozenset(chosen))

    def part(self, section: Any) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names(section)}

    @property
    def node_roles(self) -> list[str]:
        """The nodes' columns that have another use than as a feature or an id."""
        return [c for c in (self.label, self.split_column, self.time_column, self.rate_column) if c]

    @property
    def edge_roles(self) -> list[str]:
        single = (self.source, self.target, self.weight_column, self.edge_time_column)
        return [*filter(None, single), *self.edge_features]

    @property
    def splits_by_time(self) -> bool:
        return bool(self.time_column or self.edge_time_column)

    @property
    def array_file(self) -> Path | None:
        return Path(self.dataset) if self.dataset and self.dataset.lower()[-4:] == ".npz" else None

    @property
    def stand_in(self) -> str | None:
        """What was asked for in place of features."""
        return "random" if self.random_features else self.featureless

    @property
    def depth(self) -> int:
        """The hops from a node to the farthest that its output depends on."""
        return {"appnp": self.layers * self.hops, "dagnn": self.hops}.get(self.model, self.layers)

    @property
    def averages(self) -> bool:
        """Whether a hop is the neighbours' mean, and not GCN's sum with self-loops."""
        return self.model in ("sage", "residual")

    @property
    def weight_dtype(self) -> torch.dtype:
        """Half precision keeps its parameters in float32."""
        return torch.float64 if self.dtype == "float64" else torch.float32

    def precision(self) -> torch.autocast:
        half = self.dtype in ("bfloat16", "float16")
        dtype = getattr(torch, self.dtype) if half else None
        return torch.autocast(torch.device(self.device).type, dtype, half, cache_enabled=False)


def available_device(name: str | None) -> torch.device:
    """With its index, if it has one."""
    try:
        return torch.empty(0, device=name or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {name} is not available: {error}") from error


def add_options(parser: ArgumentParser, command: str) -> None:
    if command != "predict":
        parser.usage = "%(prog)s --edges FILE [--nodes FILE] --label COLUMN [option ...]"
        compares = command == "compare"
        for section in (Files, Layout, Roles, Data, Settings, *[Grid] * compares, Runs):
            add_flags(parser, section, [*_FOR_THE_PAPER, *("drop", "p") * compares])
        title = "The paper's data sets and models (without any data: a generated graph)"
        add_flags(parser, Config, set(names(Config)) - _FOR_THE_PAPER, title)
        return
    parser.description = "Tables are read as in training, unless an option is given."
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the folder that train wrote, or its model.pt")
    add("--out", type=Path, required=True, help="a new .csv or .parquet file, or a folder for both")
    add("--embeddings", type=Path, metavar="FILE", help="a new .csv, .parquet or .npy file")
    add("--pairs", type=Path, metavar="FILE", help="for a run of --task link, the pairs to score")
    add("--device", help="default: cpu")
    add_flags(parser, Files)
    add_flags(parser, Layout, FIXED_BY_TRAINING)
    add_flags(parser, Runs, set(names(Runs)) - {"csv_text"})
