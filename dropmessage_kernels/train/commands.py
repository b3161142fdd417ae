"""`dropmessage train` and `dropmessage compare`."""

import copy
import dataclasses
import math
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch_geometric.nn import GCN

from ..nn import convert
from . import comparison, loop, measure, ranks, results
from .arrays import load_arrays
from .data import Molecules, NodeData, RandomFeatures
from .datasets import generated_dataset, load_dataset
from .own_graph import load_own_graph
from .settings import DATASETS, Settings, paper_rate, settings_for

COMPARED_RATES = (0.1, 0.3, 0.5)
MAX_RANDOM_ELEMENTS = 2**34
_RUN_LINE = (
    "drop {drop}, p {p}, seed {seed}: val {val:.4f}, test {test:.4f} at epoch {best_epoch}; "
    "{seconds_per_epoch:.3f} s an epoch, peak {peak_megabytes:,.0f} MB"
)
_SUMMARY_LINE = (
    "test {metric} {test_mean:.4f} ± {test_std:.4f} over {count} run(s) on the {backend} back end; "
    "saved in {folder}"
)


def _say(text: str) -> None:
    if ranks.is_first():
        print(text, flush=True)


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {name} is not available: {error}") from error


def _read(options: Namespace) -> NodeData | Molecules:
    name = options.dataset
    if options.edges or options.nodes:
        if name:
            raise ValueError("pass either --dataset, or --edges and --nodes")
        return load_own_graph(options)
    if name is None:
        return generated_dataset()
    if name.lower().endswith(".npz"):
        return load_arrays(Path(name), options.random_features, options.directed)
    if name.lower() not in DATASETS:
        raise ValueError(
            f"--dataset must be an .npz file or one of {', '.join(DATASETS)}, got {name!r}"
        )
    return load_dataset(name.lower(), options.data_dir.expanduser())


def _load(options: Namespace) -> NodeData | Molecules:
    with ranks.in_turn():
        data = _read(options)
    if isinstance(data, Molecules):
        if options.random_features:
            raise ValueError(f"--random-features does not apply to {data.name}")
        _say(f"{data.name}: {len(data.y):,} molecules")
        return data
    if options.random_features:
        if data.nodes * options.random_features > MAX_RANDOM_ELEMENTS:
            raise ValueError(f"nodes x --random-features must be at most {MAX_RANDOM_ELEMENTS:,}")
        data.x = RandomFeatures((data.nodes, options.random_features))
        data.name += " with random features"
    _say(
        f"{data.name}: {data.nodes:,} nodes, {data.edge_index.shape[1]:,} edges, "
        f"{data.x.shape[1]:,} features, {len(data.classes)} classes"
    )
    return data


def _settings(data: NodeData | Molecules, options: Namespace, **chosen: Any) -> Settings:
    chosen = {
        field.name: vars(options)[field.name] for field in dataclasses.fields(Settings)
    } | chosen
    chosen["task"] = options.task or ("graph" if isinstance(data, Molecules) else "node")
    chosen["metric"] = options.metric or ("roc_auc" if options.task == "link" else data.metric)
    return settings_for(data.family, **chosen)


def _folder(options: Namespace) -> Path:
    """Made before training starts, so that a bad path costs no time."""
    if not ranks.is_first():
        return Path()
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.touch()
    if options.out is None:
        Path("runs").mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs"))
    if (options.out / "results.json").exists():
        raise FileExistsError(f"{options.out} already holds results; choose another --out")
    options.out.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=options.out).close()
    return options.out


class _Experiments:
    """Runs settings, and after each run saves all results and the model best on validation."""

    def __init__(self, data: NodeData | Molecules, options: Namespace) -> None:
        self.data, self.options, self.folder = data, options, _folder(options)
        self.summaries: dict[Settings, dict[str, Any]] = {}
        self._best = -math.inf

    def run(self, settings: Settings) -> dict[str, Any]:
        records = []
        for seed in range(self.options.seed, self.options.seed + self.options.runs):
            run = loop.run(self.data, settings, seed)
            records.append(run.record)
            self.summaries[settings] = results.summary(self.data.name, settings, records)
            self._save(settings, run)
            _say(_RUN_LINE.format(drop=settings.drop, p=settings.p, **run.record))
        return self.summaries[settings]

    def _save(self, settings: Settings, run: loop.Run) -> None:
        content = self.summaries[settings]
        if self.options.command == "compare":
            summaries = list(self.summaries.values())
            content = {"chosen": comparison.best_rates(summaries), "all": summaries}
        for path in (self.folder / "results.json", self.options.json):
            if path and ranks.is_first():
                results.write_json(path, content)
        if run.record["val"] > self._best:
            self._best = run.record["val"]
            with torch.no_grad(), loop.precision(settings):
                predictions = run.task.predict(run.model)  # all ranks take part
            if ranks.is_first():
                results.write_model(self.folder, self.data, settings, run)
                results.write_predictions(self.folder, predictions)


def _show_fused_and_unfused(data: NodeData, settings: Settings) -> None:
    device, p = torch.device(settings.device), 0.3
    x, edge_index = data.x[:].to(device), data.edge_index.to(device)
    model = GCN(x.shape[1], 64, 2, len(data.classes)).to(device)
    fused = convert(copy.deepcopy(model), p, backend=settings.backend, verbose=False)
    _say(f"One forward and backward step of PyG's 2-layer GCN, dropping messages at p = {p}:")
    for name, contender in (("fused", fused), ("unfused", measure.with_unfused_dropout(model, p))):

        def step(contender: torch.nn.Module = contender) -> None:
            contender(x, edge_index).sum().backward()

        fastest = min(measure.seconds(step, device) for _ in range(3))
        _say(f"  {name:8}{1e3 * fastest:8.1f} ms{measure.peak_bytes(step, device) / 1e6:8.0f} MB")


def train(options: Namespace) -> None:
    with ranks.joined(_device(options.device)) as device:
        data = _load(options)
        p = "column" if options.p is None and options.rate_column else options.p
        settings = _settings(data, options, device=str(device), p=p)
        experiments = _Experiments(data, options)
        summary = experiments.run(settings)
        _say(_SUMMARY_LINE.format(**summary, count=options.runs, folder=experiments.folder))
        if isinstance(data, NodeData) and data.family == "generated" and ranks.is_first():
            _show_fused_and_unfused(data, settings)


def compare(options: Namespace) -> None:
    with ranks.joined(_device(options.device)) as device:
        data, grid = _load(options), []
        for drop in options.drop:
            usual = _settings(data, options, device=str(device), drop=drop, p=None)
            known = paper_rate(usual.task, data.family, usual.model, drop)
            rates = [0.0] if drop == "none" else options.p or ([known] if known else COMPARED_RATES)
            # Per-node rates exist for DropMessage only.
            rates = [p for p in rates if drop == "message" or not isinstance(p, str)] or [usual.p]
            grid += [dataclasses.replace(usual, p=p) for p in rates]
        experiments = _Experiments(data, options)
        try:
            for settings in dict.fromkeys(grid):
                experiments.run(settings)
        finally:
            if (summaries := list(experiments.summaries.values())) and ranks.is_first():
                table = comparison.table(summaries)
                (experiments.folder / "comparison.md").write_text(table + "\n", encoding="utf-8")
                comparison.plot(summaries, experiments.folder / "comparison.png")
                _say(f"\n{table}\n\nsaved in {experiments.folder}")
