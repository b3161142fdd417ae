"""Options that contradict each other, or would have no effect.

One that says what the data is gets refused, since the result would not be what was asked for. A
setting that this model or method lacks gets a warning, so that one command line serves a sweep.
"""

from collections.abc import Iterable, Iterator

from .config import PAPER_MODELS, Config, Files, Layout, Roles, names
from .options import PER_NODE_RATES, flag
from .report import note

_MODELS_WITH = {
    "heads": ("gat",),
    "hops": ("appnp", "dagnn"),
    "alpha": ("appnp", "gcnii"),
    "theta": ("gcnii",),
    "conv_weight_decay": ("gcnii",),
    "drop_linear_inputs": ("dagnn", "gcnii"),
    "aggregate_first": ("gcn", "gat", "appnp", "sage"),
    "dropout": ("residual",),
    "sparsity": ("residual",),
    "batch_norm": (*PAPER_MODELS, "sage"),
}


def refuse(config: Config, options: Iterable[str], why: str) -> None:
    if unused := [flag(name) for name in options if name in config.given]:
        raise ValueError(f"{', '.join(unused)}: {why}")


def warn(config: Config, options: Iterable[str], why: str) -> None:
    for name in filter(config.given.__contains__, options):
        note(f"warning: {flag(name)} has no effect, because {why}")


def check_data_options(config: Config) -> None:
    """Before any file is read."""
    if config.random_features:
        refuse(config, ["featureless"], "--random-features stands in for features already")
    if config.stand_in:
        refuse(config, ["feature_file", "edge_features"], "no features are read")
        warn(config, ["features", "ignore", "categorical"], "no features are read")
    if config.dataset is None or config.array_file:
        warn(config, ["data_dir"], "it holds the built-in data sets only")
    if config.task == "link":
        refuse(
            config,
            ["split_column", "time_column", "labels"],
            "--task link holds out edges, not nodes",
        )
        refuse(config, ["batch_size"], "--task link trains on the whole graph")
    if config.splits_by_time:
        refuse(config, ["split_column"], "the times make the split already")
    elif config.task == "link":
        why = "they would hold the links that are held out at random; pass --edge-time-column"
        refuse(config, ["edge_features"], why)
    if config.edges is None:
        warn(config, ["scaling"], "only the columns of tables are scaled")
        for_tables = [name for name in names(Files, Layout, Roles) if name != "directed"]
        refuse(config, for_tables, "only for your own tables, so pass --edges")
        if not config.array_file:
            refuse(config, ["directed"], "only for your own tables, or an .npz file")
    elif config.dataset:
        raise ValueError("pass either --dataset, or --edges and --nodes")
    elif config.label is None and config.task != "link":
        raise ValueError("name the column to predict with --label, or pass --task link")


def check_settings(c: Config) -> Config:
    if c.fanout is not None and c.task != "node":
        raise ValueError(f"--fanout applies to --task node, not to --task {c.task}")
    if c.fanout is not None and len(c.fanout) not in (1, c.depth):
        raise ValueError(
            f"--fanout takes one number, or one for each of this {c.model}'s {c.depth} hops, "
            f"but got {len(c.fanout)}"
        )
    if c.bond_features and (c.task, c.model) != ("graph", "gcn"):
        raise ValueError("--bond-features needs molecules and --model gcn")
    if c.p in PER_NODE_RATES and (c.drop != "message" or c.task == "graph"):
        raise ValueError("per-node rates need --drop message, and a node or link task")
    if c.p in PER_NODE_RATES and c.drop_linear_inputs:
        raise ValueError("--drop-linear-inputs needs one rate for all nodes")
    if c.model == "gat" and not c.aggregate_first and c.hidden % c.heads:
        raise ValueError(f"--hidden {c.hidden} is no multiple of --heads {c.heads}")
    if c.model == "gat" and c.weight_column:
        raise ValueError("--model gat learns its own edge weights; leave out --weight-column")
    return c


def without_effect(grid: list[Config]) -> Iterator[tuple[list[str], str]]:
    """Options, and why these settings do not use them."""
    c = grid[0]
    for name, models in _MODELS_WITH.items():
        if c.model not in models:
            yield [name], f"it applies to {', '.join(models)}, not to {c.model}"
    if c.layers == 1 and c.model not in ("gcnii", "residual"):
        yield ["batch_norm", "activation"], "one layer has no hidden state"
        yield ["hidden"] * (c.task == "node"), "one layer has no hidden state"
        yield ["heads"] * (c.model == "gat"), "the last layer has one head"
    if all(other.drop == "none" for other in grid):
        yield ["p", "rates"], "nothing is dropped"
    elif set(c.rates) - {other.p for other in grid}:
        yield ["rates"], "per-node rates are for --drop message; its other rates are tried"
    if all(other.drop != "message" for other in grid):
        yield ["drop_linear_inputs"], "it is for --drop message"
    if all(other.p != "column" for other in grid):
        yield ["rate_column"], "--p is not 'column'"
    if c.task != "node":
        yield ["class_weights", "baseline", "importance", "sparsity"], "it is for --task node"
    if c.stand_in in ("embedding", "random"):
        yield ["baseline", "importance"], "there are no columns"
    if c.task == "link":
        yield ["label"], "--task link predicts edges; the column is only kept out of the features"
    if (c.patience or 0) >= c.epochs:
        yield ["patience"], f"there are only {c.epochs} epochs"
