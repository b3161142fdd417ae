"""The options of `dropmessage train`, `compare` and `predict`."""

import math
from argparse import Action, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

from ..backends import LOADERS
from .settings import ACTIVATIONS, DATASETS, METHODS, METRICS, MODELS, PER_NODE_RATES, TASKS

INPUTS = ("edges", "nodes", "labels", "feature_file")
TABLE_OPTIONS = (
    "labels", "feature_file", "label", "id", "source", "target", "label_id", "feature_id",
    "feature_rows", "weight_column", "skip_unknown", "exact_spelling", "features", "ignore",
    "categorical", "split_column", "rate_column", "sep", "decimal", "encoding", "quotes", "comment",
    "no_header", "missing",
)  # fmt: skip


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Store(Action):
    """Also adds its name to `given`, so that a default can be told from a choice."""

    def __call__(self, _: Any, options: Namespace, values: Any, text: str | None = None) -> None:
        setattr(options, self.dest, self.const if values == [] else values)
        options.given |= {self.dest}


class _Switch(BooleanOptionalAction):
    def __call__(self, parser: Any, options: Namespace, *rest: Any) -> None:
        super().__call__(parser, options, *rest)
        options.given |= {self.dest}


_FLAG: dict[str, Any] = {"nargs": 0, "const": True, "default": False}


def _note_given(parser: ArgumentParser) -> None:
    parser.register("action", None, _Store)
    parser.set_defaults(given=frozenset())


def count(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ArgumentTypeError(f"must be finite and not negative, got {text}")
    return float(text)


def fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ArgumentTypeError(f"must be in [0, 1], got {text}")
    return float(text)


def rate(text: str) -> float | str:
    return text if text in PER_NODE_RATES else fraction(text)


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**31:
        raise ArgumentTypeError(f"must be in [0, 2^31), got {text}")
    return int(text)


def fanout(text: str) -> int:
    return -1 if text in ("all", "-1") else count(text)


def _add_tables(parser: ArgumentParser, edges_required: bool = False) -> None:
    """What training and predicting have in common."""
    add = parser.add_argument_group("your own graph, as CSV, TSV or Parquet").add_argument
    add("--edges", type=Path, required=edges_required, metavar="FILE", help="a row for each edge")
    add("--nodes", type=Path, metavar="FILE", help="a row for each node")
    add("--labels", type=Path, metavar="FILE", help="a row for each labelled node")
    add("--feature-file", type=Path, metavar="FILE", help="a table, an .npy or a sparse .npz")
    add("--label", metavar="COLUMN", help="the class to predict; empty for unlabelled nodes")
    add("--id", metavar="COLUMN", help="the ids in --nodes; guessed if only one column fits")
    add("--label-id", metavar="COLUMN", help="the ids in --labels, likewise")
    add("--feature-id", metavar="COLUMN", help="the ids in --feature-file, likewise")
    add("--source", metavar="COLUMN", help="where an edge starts, likewise")
    add("--target", metavar="COLUMN", help="where an edge ends, likewise")
    add("--weight-column", metavar="COLUMN", help="each edge's weight")
    add("--feature-rows", choices=("table", "id"), help="what a matrix's rows follow in --nodes")
    add("--skip-unknown", **_FLAG, help="count and leave out the rows with unknown ids")

    add = parser.add_argument_group("text files").add_argument
    add("--sep", help="default: a tab in .tsv files, else a comma")
    add("--decimal", default=".", choices=(".", ","), metavar="MARK", help="default: a point")
    add("--encoding", default="utf-8", help="default: utf-8")
    add("--quotes", choices=("enclose", "text"), help="default: they enclose cells, but no rows")
    add("--comment", metavar="MARK", help="skip the lines above a table that start with this")
    add("--missing", nargs="+", metavar="WORD", help="more words for a missing value")
    add(
        "--no-header",
        nargs="*",
        const=["edges"],
        choices=("edges", "nodes", "labels", "features", "none"),
        metavar="TABLE",
        help="edges (the default), nodes, labels, features or none; columns are then 1, 2, ...",
    )


def _add_data(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("data (default: a generated graph)").add_argument
    add("--dataset", metavar="NAME", help=f"{', '.join(DATASETS)}, or an .npz file")
    add("--data-dir", type=Path, default=Path("data"), metavar="DIR", help="default: ./data")
    add("--featureless", choices=("degrees", "embedding"), help="use these in place of features")
    add("--random-features", type=count, metavar="N", help="generate N features for each node")
    add("--directed", **_FLAG, help="do not add each edge of a file in reverse")
    _add_tables(parser)
    add = parser.add_argument_group("columns of the nodes").add_argument
    add("--features", nargs="+", metavar="COLUMN", help="default: all other columns")
    add("--ignore", nargs="+", default=[], metavar="COLUMN", help="columns that are no features")
    add("--categorical", nargs="+", default=[], metavar="COLUMN", help="one-hot encode these")
    add("--exact-spelling", **_FLAG, help="keep 1 and 1.0, or Yes and yes, apart")
    add("--split-column", metavar="COLUMN", help="train, val or test; default: random 60/20/20")
    add("--rate-column", metavar="COLUMN", help="each node's drop rate, for the rate 'column'")


def _add_shared(parser: ArgumentParser) -> None:
    _add_data(parser)
    add = parser.add_argument_group("model and training (default: the paper's)").add_argument
    add("--task", choices=TASKS)
    add("--metric", choices=METRICS)
    add("--model", choices=MODELS)
    for name in ("layers", "hidden", "heads", "hops", "epochs"):
        add(f"--{name}", type=count, metavar="N")
    add("--patience", type=count, metavar="N", help="stop after N epochs without a better score")
    add("--batch-size", type=count, metavar="N", help="train on samples around N nodes a step")
    add("--fanout", nargs="+", type=fanout, metavar="N", help="edges a node and hop, or 'all'")
    add("--alpha", type=fraction, help="the teleport of appnp and gcnii")
    add("--theta", type=amount, help="gcnii's layer k mixes in log(1 + theta / k) of its map")
    add("--activation", choices=ACTIVATIONS)
    add("--lr", type=amount)
    add("--weight-decay", type=amount)
    add("--conv-weight-decay", type=amount, help="of gcnii's convolutions")
    add("--drop-linear-inputs", action=_Switch, help="with --drop message, on dagnn and gcnii")
    add("--raw-features", action=_Switch, help="or normalise the rows of a Planetoid data set")
    add("--batch-norm", action=_Switch)
    add("--aggregate-first", action=_Switch, help="or PyG's order, linear map first")
    add("--bond-features", action=_Switch, help="of molecules; default: with gcn")
    add("--device", help="default: cpu")
    add("--dtype", choices=("float32", "float64", "bfloat16", "float16"))
    add("--backend", choices=("auto", *LOADERS))
    add("--seed", type=seed, default=0, help="of the first run; the others count up from it")
    add = parser.add_argument_group("results").add_argument
    add("--out", type=Path, metavar="DIR", help="default: a new folder in ./runs")
    add("--json", type=Path, metavar="FILE", help="a further copy of the results")
    add("--resume", nargs="?", type=Path, const=True, metavar="DIR", help="default: --out")
    add("--checkpoint-every", type=amount, default=60.0, metavar="SECONDS", help="default: 60")


def add_train(parser: ArgumentParser) -> None:
    _note_given(parser)
    parser.add_argument("--drop", choices=METHODS, help="default: message")
    parser.add_argument(
        "--p", type=rate, help="the drop rate, or for one for each node 'diversity' or 'column'"
    )
    parser.add_argument("--runs", type=count, default=1, metavar="N")
    _add_shared(parser)


def add_compare(parser: ArgumentParser) -> None:
    _note_given(parser)
    parser.add_argument("--drop", nargs="+", choices=METHODS, default=METHODS, help="default: all")
    parser.add_argument(
        "--p", nargs="+", type=rate, help="rates to try; default: the paper's, else 0.1 0.3 0.5"
    )
    parser.add_argument("--runs", type=count, default=3, metavar="N")
    _add_shared(parser)


def add_predict(parser: ArgumentParser) -> None:
    _note_given(parser)
    parser.description = (
        "Columns and text files are read as in training, unless an option is given."
    )
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the folder that train wrote, or its model.pt")
    add("--out", type=Path, required=True, help="a new .csv or .parquet file, or a folder for both")
    add("--embeddings", type=Path, metavar="FILE", help="a new .csv, .parquet or .npy file")
    add("--pairs", type=Path, metavar="FILE", help="for a run of --task link, the pairs to score")
    add("--device", help="default: cpu")
    _add_tables(parser, edges_required=True)
