"""The options of `dropmessage train` and `dropmessage compare`."""

import math
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from pathlib import Path

from ..backends import LOADERS
from .settings import DATASETS, METHODS, METRICS, MODELS, PER_NODE_RATES, TASKS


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


def _add_data(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("data (default: a generated graph)").add_argument
    add("--dataset", metavar="NAME", help=f"{', '.join(DATASETS)}, or an .npz file")
    add("--data-dir", type=Path, default=Path("data"), metavar="DIR", help="default: ./data")
    add("--random-features", type=count, metavar="N", help="generate N features for each node")
    add("--directed", action="store_true", help="do not add each edge of a file in reverse")

    add = parser.add_argument_group("your own graph, as CSV, TSV or Parquet").add_argument
    add("--edges", type=Path, metavar="FILE", help="one row for each edge")
    add("--nodes", type=Path, metavar="FILE", help="one row for each node")
    add("--label", metavar="COLUMN", help="the class to predict; empty for unlabelled nodes")
    add("--id", metavar="COLUMN", help="default: id, node_id or node, else the first column")
    add("--source", metavar="COLUMN", help="default: source, src or from, else the first column")
    add("--target", metavar="COLUMN", help="default: target, dst or to, else the second column")
    add("--features", nargs="+", metavar="COLUMN", help="default: all other columns")
    add("--ignore", nargs="+", default=[], metavar="COLUMN", help="columns that are no features")
    add("--categorical", nargs="+", default=[], metavar="COLUMN", help="one-hot encode these")
    add("--split-column", metavar="COLUMN", help="train, val or test; default: random 60/20/20")
    add("--rate-column", metavar="COLUMN", help="each node's drop rate, for the rate 'column'")
    add("--sep", help="default: a tab in .tsv files, else a comma")
    add("--decimal", default=".", choices=(".", ","), metavar="MARK", help="default: a point")
    add("--encoding", default="utf-8", help="default: utf-8")


def _add_shared(parser: ArgumentParser) -> None:
    _add_data(parser)
    add = parser.add_argument_group("model and training (default: the paper's)").add_argument
    add("--task", choices=TASKS)
    add("--metric", choices=METRICS)
    add("--model", choices=MODELS)
    for name in ("layers", "hidden", "heads", "hops", "epochs", "batch-size"):
        add(f"--{name}", type=count, metavar="N")
    add("--alpha", type=fraction, help="the teleport of appnp and gcnii")
    add("--lr", type=amount)
    add("--weight-decay", type=amount)
    add("--batch-norm", action=BooleanOptionalAction)
    add("--aggregate-first", action=BooleanOptionalAction, help="or PyG's order, linear map first")
    add("--device", help="default: cpu")
    add("--dtype", choices=("float32", "float64", "bfloat16", "float16"))
    add("--backend", choices=("auto", *LOADERS))
    add("--seed", type=seed, default=0, help="of the first run; the others count up from it")
    add = parser.add_argument_group("results").add_argument
    add("--out", type=Path, metavar="DIR", help="default: a new folder in ./runs")
    add("--json", type=Path, metavar="FILE", help="a further copy of the results")


def add_train(parser: ArgumentParser) -> None:
    parser.add_argument("--drop", choices=METHODS, help="default: message")
    parser.add_argument(
        "--p", type=rate, help="the drop rate, or for one for each node 'diversity' or 'column'"
    )
    parser.add_argument("--runs", type=count, default=1, metavar="N")
    _add_shared(parser)


def add_compare(parser: ArgumentParser) -> None:
    parser.add_argument("--drop", nargs="+", choices=METHODS, default=METHODS, help="default: all")
    parser.add_argument(
        "--p", nargs="+", type=rate, help="rates to try; default: the paper's, else 0.1 0.3 0.5"
    )
    parser.add_argument("--runs", type=count, default=3, metavar="N")
    _add_shared(parser)
