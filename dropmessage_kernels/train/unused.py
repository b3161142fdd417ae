"""Options that would have no effect.

One that says what the data is gets refused, since the result would not be what was asked for. A
setting that this model or method lacks gets a warning, so that one command line serves a sweep.
"""

from argparse import Namespace
from collections.abc import Iterator

from .options import TABLE_OPTIONS, flag
from .reading.layout import Files, Layout
from .reading.parquet import is_parquet
from .report import note
from .settings import Settings

_TEXT_OPTIONS = ("sep", "encoding", "quotes", "comment")
_MODELS_WITH = {
    "heads": ("gat",),
    "hops": ("appnp", "dagnn"),
    "alpha": ("appnp", "gcnii"),
    "theta": ("gcnii",),
    "conv_weight_decay": ("gcnii",),
    "drop_linear_inputs": ("dagnn", "gcnii"),
    "aggregate_first": ("gcn", "gat", "appnp"),
}


def _refuse(given: set[str], names: tuple[str, ...], why: str) -> None:
    if unused := [flag(name) for name in names if name in given]:
        raise ValueError(f"{', '.join(unused)}: {why}")


def _warn(name: str, why: str) -> None:
    note(f"warning: {flag(name)} has no effect, because {why}")


def check_reading_options(given: set[str], files: Files, layout: Layout) -> None:
    sources = files._replace(features=None) if files.matrix else files
    tables = {role: source for role, source in sources._asdict().items() if source is not None}
    texts = [role for role, source in tables.items() if not is_parquet(source)]
    for name, role in (("id", "nodes"), ("label_id", "labels"), ("feature_id", "features")):
        if role not in tables:
            _refuse(given, (name,), f"there is no table of {role}")
    if not (files.matrix and "nodes" in tables):
        _refuse(given, ("feature_rows",), "only for --nodes with an .npy or .npz --feature-file")
    for role in layout.no_header:
        if role not in (*texts, "none"):
            _refuse(given, ("no_header",), f"no text file of {role} is given")
    for name in _TEXT_OPTIONS:
        if name in given and not texts:
            _warn(name, "no table is a text file")


def check_data_options(options: Namespace) -> None:
    """Before any file is read."""
    given, is_array = set(options.given), str(options.dataset).lower().endswith(".npz")
    if options.random_features:
        _refuse(given, ("featureless",), "--random-features stands in for features already")
    if options.random_features or options.featureless:
        _refuse(given, ("feature_file",), "--featureless and --random-features read no features")
        for name in sorted(given & {"features", "ignore", "categorical"}):
            _warn(name, "no features are read")
    if "data_dir" in given and (options.dataset is None or is_array):
        _warn("data_dir", "it holds the built-in data sets only")
    if options.edges or options.nodes:
        if options.dataset:
            raise ValueError("pass either --dataset, or --edges and --nodes")
        if options.task == "link":
            _refuse(given, ("split_column", "labels"), "--task link holds out edges, not nodes")
        return
    _refuse(given, TABLE_OPTIONS, "only for your own tables, so pass --edges")
    if not is_array:
        _refuse(given, ("directed",), "only for your own tables, or an .npz file")


def _unused_settings(options: Namespace, grid: list[Settings]) -> Iterator[tuple[str, str]]:
    settings = grid[0]
    for name, models in _MODELS_WITH.items():
        if settings.model not in models:
            yield name, f"it applies to {', '.join(models)}, not to {settings.model}"
    if settings.layers == 1 and settings.model != "gcnii":
        yield "batch_norm", "one layer has no hidden state"
        yield "activation", "one layer has no hidden state"
        if settings.task == "node":
            yield "hidden", "one layer has no hidden state"
        if settings.model == "gat":
            yield "heads", "the last layer has one head"
    if all(other.drop == "none" for other in grid):
        yield "p", "nothing is dropped"
    elif options.command == "compare" and set(options.p or []) - {other.p for other in grid}:
        yield "p", "per-node rates are for --drop message; its other rates are tried"
    if all(other.drop != "message" for other in grid):
        yield "drop_linear_inputs", "it is for --drop message"
    if all(other.p != "column" for other in grid):
        yield "rate_column", "--p is not 'column'"
    if settings.task == "link":
        yield "label", "--task link predicts edges; the column is only kept out of the features"
    if (settings.patience or 0) >= settings.epochs:
        yield "patience", f"there are only {settings.epochs} epochs"


def check_settings(options: Namespace, grid: list[Settings], has_raw_features: bool) -> None:
    if "raw_features" in options.given and not has_raw_features:
        _warn("raw_features", "only the features of cora, citeseer and pubmed have two forms")
    if grid[0].task == "link":
        _refuse(set(options.given), ("batch_size",), "--task link trains on the whole graph")
    for name, why in _unused_settings(options, grid):
        if name in options.given:
            _warn(name, why)
