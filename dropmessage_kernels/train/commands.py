"""`dropmessage train` and `compare`, and the function `train`."""

import contextlib
import json
import shlex
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from . import checks, data, measure, ranks, stopping
from .config import Config, Grid, Settings, available_device, names
from .data.record import Molecules, NodeData
from .defaults import paper_rate, with_defaults
from .report import note, say
from .run import checkpoint, comparison, outputs
from .run.experiments import Experiments, check_outputs

COMPARED_RATES = (0.1, 0.3, 0.5)
_SUMMARY_LINE = (
    "test {metric} {score} over {count} run(s) on the {backend} back end; saved in {folder}"
)
_TWO_CLASSES_LINE = (
    "{positive!r} on the test set: average precision {average_precision_mean:.4f}; from a "
    "probability of {threshold}, precision {precision_mean:.4f} and recall {recall_mean:.4f}"
)
_BASELINE_LINE = (
    "boosted trees on {rows:,} training rows: test {metric} {baseline[columns]:.4f} on the nodes' "
    "columns, {baseline[with_neighbours]:.4f} with their neighbours' means"
)


class Trained(NamedTuple):
    results: dict[str, Any]
    predictions: pd.DataFrame
    folder: Path


def _grid(config: Config, source: NodeData | Molecules) -> list[Config]:
    """The settings to run."""
    found: dict[str, Any] = {"metric": "roc_auc" if config.task == "link" else source.metric}
    if isinstance(source, Molecules):
        is_gcn = config.model == "gcn" and source.bond_kinds is not None
        found |= {"task": "graph", "bond_features": is_gcn}
    elif source.raw_x is None:
        checks.warn(config, ["raw_features"], "only cora, citeseer and pubmed have two forms")
    config = replace(config, **{name: found[name] for name in found.keys() - config.given})
    if config.command == "train":
        if config.rate_column and "p" not in config.given:
            config = replace(config, p="column", given=config.given | {"p"})
        return [with_defaults(config, source.family)]
    grid = []
    for drop in dict.fromkeys(config.drops):
        usual = with_defaults(replace(config, drop=drop), source.family)
        known = paper_rate(usual.task, source.family, usual.model, drop)
        rates = [0.0] if drop == "none" else config.rates or ([known] if known else COMPARED_RATES)
        # Per-node rates exist for DropMessage only.
        rates = [p for p in rates if drop == "message" or not isinstance(p, str)] or [usual.p]
        grid += [checks.check_settings(replace(usual, p=p)) for p in dict.fromkeys(rates)]
    return grid


def _open_folder(config: Config, held: contextlib.ExitStack) -> Any:
    """Locks it, and gives what there is to resume: a checkpoint, finished results or None."""
    folder = config.out
    if folder is not None and not folder.is_dir() and not isinstance(config.resume, Path):
        check_outputs(config, resumes=False)  # which makes it
    if folder is not None and folder.is_dir():
        held.enter_context(outputs.locked(folder))
        outputs.clear_partial_files(folder)
    if config.resume and (folder / checkpoint.NAME).exists():
        return checkpoint.read(folder)
    if config.resume and outputs.holds_our_results(folder / "results.json"):
        return json.loads((folder / "results.json").read_text())
    if isinstance(config.resume, Path):
        raise FileNotFoundError(f"{folder} has no {checkpoint.NAME} to resume from")
    if config.resume:
        note(f"{folder} has no {checkpoint.NAME} yet, so training starts from the beginning")
    return None


def _new_folder(held: contextlib.ExitStack) -> Path:
    Path("runs").mkdir(exist_ok=True)
    name = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs")).name
    held.enter_context(outputs.locked(Path("runs", name)))
    return Path("runs", name)


def _check_finished(config: Config, results: dict[str, Any]) -> None:
    """That they are this command's, as far as they tell."""
    first = results.get("all", [results])[0]
    command, runs = "compare" if "all" in results else "train", first["runs"]
    saved = Config(**first["settings"], command=command, seed=runs[0]["seed"], runs=len(runs))
    compared = {*names(Settings), "seed", "runs"} - {"device", *["p"] * (saved.drop == "none")}
    checkpoint.refuse_changes(config, saved, config.given & compared)
    note(f"{config.out} holds finished results, so nothing is trained again")


def _report(config: Config, summaries: list[dict[str, Any]]) -> None:
    summary, runs = summaries[0], summaries[0]["runs"]
    if config.command == "compare":
        say(f"\n{comparison.table(summaries)}\n")
    elif "recall_mean" in summary:
        low, *_, high = sorted(2 * [f"{run['threshold']:.3f}" for run in runs])
        threshold = low if low == high else f"{low} to {high}"
        say(_TWO_CLASSES_LINE.format(**summary, positive=runs[0]["positive"], threshold=threshold))
    if "baseline" in summary:
        say(_BASELINE_LINE.format(**summary, rows=runs[0]["baseline"]["training_rows"]))
    line = "saved in {folder}" if config.command == "compare" else _SUMMARY_LINE
    score, limit = comparison.score(summary, "test"), summary["settings"]["epochs"]
    if config.command == "train" and any(run["best_epoch"] > 0.9 * limit for run in runs):
        note(f"the best epoch was among the last of {limit:,}, so more --epochs may help")
    say(line.format(**summary, score=score, count=len(runs), folder=config.out))


def _run(experiments: Experiments) -> None:
    config = experiments.config
    try:
        with stopping.deferred():
            try:
                experiments.run()
            finally:
                if config.command == "compare":
                    experiments.write_comparison()
            if ranks.is_first():
                (config.out / checkpoint.NAME).unlink()
    except KeyboardInterrupt:
        if (config.out / checkpoint.NAME).exists():
            note(f"to go on: dropmessage {config.command} --resume {shlex.quote(str(config.out))}")
        raise
    if experiments.mattered:
        say(experiments.mattered)
    _report(config, list(experiments.summaries.values()))


def execute(config: Config) -> Path:
    """Checks what it can, reads the data, and runs the command. Gives the folder of its results."""
    if config.resume:
        folder = config.out if config.resume is True else config.resume
        if folder is None or (config.out and config.out.resolve() != folder.resolve()):
            raise ValueError("name one folder to go on in: --resume DIR, or --out DIR --resume")
        config = replace(config, out=folder)
    with ranks.joined(available_device(config.device)) as device, contextlib.ExitStack() as held:
        resumed = ranks.on_first(lambda: _open_folder(config, held))
        if resumed is not None and "training" not in resumed:
            _check_finished(config, resumed)
            _report(config, resumed.get("all", [resumed]))
            return config.out
        if resumed is None:
            checks.check_data_options(config)
        else:
            config = checkpoint.resumed_config(config, resumed)
            if available_device(config.device).type != device.type:
                if ranks.count() > 1:
                    raise ValueError(f"under torchrun, pass --device {config.device} with --resume")
                device = available_device(config.device)
        ranks.on_first(lambda: check_outputs(config, resumed is not None))
        with ranks.in_turn():
            source = data.load(config)
        if resumed is None:
            grid = _grid(config, source)
            for options, why in checks.without_effect(grid):
                checks.warn(config, options, why)
        else:  # a later release may have other defaults
            grid = [replace(config, **settings) for settings in resumed["grid"]]
        config = replace(config, out=config.out or ranks.on_first(lambda: _new_folder(held)))
        _run(Experiments(source, config, [replace(c, device=str(device)) for c in grid], resumed))
        is_trial = source.family == "generated" and config.command == "train"
        if is_trial and not config.featureless and ranks.is_first():
            measure.show_fused_and_unfused(source, device, config.backend)
    return config.out


def train(**options: Any) -> Trained:
    """Does what `dropmessage train` does, and saves the same files.

    Args:
        options: The command's options, with `_` for `-`. `edges`, `nodes`, `labels` and
            `feature_file` take paths or DataFrames. `edges` and `feature_file` also take a matrix.

    Returns:
        What `results.json` holds, the best run's predictions with a row for each node, and the
        folder, which `predict` takes.

    Example:
        >>> run = train(nodes=accounts, edges=payments, label="fraud")  # doctest: +SKIP
        >>> run.results["test_mean"], run.predictions.set_index("id")  # doctest: +SKIP
    """
    if unknown := options.keys() & names(Grid):
        raise TypeError(f"train has no option {min(unknown)!r}")
    folder = execute(Config.of("train", **options))
    results = json.loads((folder / "results.json").read_text())
    return Trained(results, pd.read_parquet(folder / "predictions.parquet"), folder)
