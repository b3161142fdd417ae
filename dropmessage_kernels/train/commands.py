"""`dropmessage train`, `compare` and `predict`."""

import contextlib
import copy
import dataclasses
import shlex
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.nn import GCN

from ..nn import convert
from . import checkpoint, comparison, measure, outputs, prediction, ranks, stopping, unused
from .arrays import load_arrays
from .data import Molecules, NodeData
from .datasets import generated_dataset, load_dataset
from .experiments import Experiments, check_outputs
from .featureless import stand_in_features
from .own_graph import load_own_graph
from .report import note, say
from .settings import DATASETS, Settings, available_device, paper_rate, settings_for

COMPARED_RATES = (0.1, 0.3, 0.5)
_SUMMARY_LINE = (
    "test {metric} {test_mean:.4f} ± {test_std:.4f} over {count} run(s) on the {backend} back end; "
    "saved in {folder}"
)


def _read(options: Namespace) -> NodeData | Molecules:
    # Whole-graph training goes through PyG's tools, which need int64.
    is_sampled = (options.batch_size or options.fanout) and options.task != "link"
    index_dtype = np.int32 if is_sampled else np.int64
    if options.edges or options.nodes:
        return load_own_graph(options, index_dtype)
    name, stand_in = options.dataset, "random" if options.random_features else options.featureless
    data: NodeData | Molecules
    if name is None:
        data = generated_dataset()
    elif name.lower().endswith(".npz"):
        width = options.random_features or (1 if stand_in else None)  # so that x is not read
        data = load_arrays(Path(name), width, options.directed, index_dtype)
    elif name.lower() in DATASETS:
        data = load_dataset(name.lower(), options.data_dir.expanduser())
    else:
        raise ValueError(
            f"--dataset must be an .npz file or one of {', '.join(DATASETS)}, got {name!r}"
        )
    if stand_in:
        if isinstance(data, Molecules):
            raise ValueError(f"--random-features or --featureless does not apply to {data.name}")
        inputs = stand_in_features(stand_in, data.edge_index, data.nodes, options)
        data.x, data.degrees, suffix = inputs
        data.name, data.raw_x = data.name + suffix, None
    return data


def _load(options: Namespace) -> NodeData | Molecules:
    with ranks.in_turn():
        data = _read(options)
    if isinstance(data, Molecules):
        say(f"{data.name}: {len(data.y):,} molecules")
        if data.bond_kinds is None and options.bond_features is not False:
            lack = f"{data.name} lacks raw/edge-feat.csv.gz; remove its folder to download it again"
            if options.bond_features:
                raise FileNotFoundError(lack)
            note(f"warning: training without bond features, because {lack}")
    else:
        say(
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
    if isinstance(data, Molecules) and options.bond_features is None:
        is_gcn = chosen["task"] == "graph" and options.model in (None, "gcn")
        chosen["bond_features"] = is_gcn and data.bond_kinds is not None
    return settings_for(data.family, **chosen)


@contextlib.contextmanager
def _experiments(
    options: Namespace, grid_of: Callable[..., list[Settings]]
) -> Iterator[tuple[Experiments, list[Settings]]]:
    """Checks what it can, reads the data, and gives the settings that `grid_of` makes for it."""
    with ranks.joined(available_device(options.device)) as device:
        resumed = checkpoint.resume(options)
        if available_device(options.device).type != device.type:  # the checkpoint's
            if ranks.count() > 1:
                raise ValueError(f"under torchrun, pass --device {options.device} with --resume")
            device = available_device(options.device)
        unused.check_data_options(options)
        ranks.on_first(lambda: check_outputs(options, resumed is not None))
        data = _load(options)
        grid = grid_of(data, options, str(device))
        if resumed is not None and "grid" in resumed:  # a later release may have other defaults
            grid = [Settings(**saved | {"device": str(device)}) for saved in resumed["grid"]]
        unused.check_settings(options, grid, getattr(data, "raw_x", None) is not None)
        experiments = Experiments(data, options, resumed)
        try:
            with stopping.deferred():
                yield experiments, grid
                experiments.finish()
        except KeyboardInterrupt:
            if (experiments.folder / checkpoint.NAME).exists():
                folder = shlex.quote(str(experiments.folder))
                note(f"to go on: dropmessage {options.command} --resume {folder}")
            raise


def _show_fused_and_unfused(data: NodeData, settings: Settings) -> None:
    device, p = torch.device(settings.device), 0.3
    x, edge_index = data.x[:].to(device), data.edge_index.to(device)
    model = GCN(x.shape[1], 64, 2, len(data.classes)).to(device)
    fused = convert(copy.deepcopy(model), p, backend=settings.backend, verbose=False)
    say(f"One forward and backward step of PyG's 2-layer GCN, dropping messages at p = {p}:")
    for name, contender in (("fused", fused), ("unfused", measure.with_unfused_dropout(model, p))):

        def step(contender: torch.nn.Module = contender) -> None:
            contender(x, edge_index).sum().backward()

        fastest = min(measure.seconds(step, device) for _ in range(3))
        say(f"  {name:8}{1e3 * fastest:8.1f} ms{measure.peak_bytes(step, device) / 1e6:8.0f} MB")


def _one_setting(data: NodeData | Molecules, options: Namespace, device: str) -> list[Settings]:
    p = "column" if options.p is None and options.rate_column else options.p
    return [_settings(data, options, device=device, p=p)]


def train(options: Namespace) -> None:
    with _experiments(options, _one_setting) as (experiments, [settings]):
        experiments.run([settings])
        summary, data = experiments.summaries[settings], experiments.data
        say(_SUMMARY_LINE.format(**summary, count=options.runs, folder=experiments.folder))
        is_generated = isinstance(data, NodeData) and data.family == "generated"
        if is_generated and not options.featureless and ranks.is_first():
            _show_fused_and_unfused(data, settings)  # type: ignore[arg-type]


def _grid(data: NodeData | Molecules, options: Namespace, device: str) -> list[Settings]:
    grid = []
    for drop in options.drop:
        usual = _settings(data, options, device=device, drop=drop, p=None)
        known = paper_rate(usual.task, data.family, usual.model, drop)
        rates = [0.0] if drop == "none" else options.p or ([known] if known else COMPARED_RATES)
        # Per-node rates exist for DropMessage only.
        rates = [p for p in rates if drop == "message" or not isinstance(p, str)] or [usual.p]
        grid += [dataclasses.replace(usual, p=p) for p in rates]
    return list(dict.fromkeys(grid))


def compare(options: Namespace) -> None:
    with _experiments(options, _grid) as (experiments, grid):
        try:
            experiments.run(grid)
        finally:
            if (summaries := list(experiments.summaries.values())) and ranks.is_first():
                table = comparison.table(summaries)
                with outputs.replacing(experiments.folder / "comparison.md") as partial:
                    partial.write_text(table + "\n", encoding="utf-8")
                with outputs.replacing(experiments.folder / "comparison.png") as partial:
                    comparison.plot(summaries, partial)
                say(f"\n{table}\n\nsaved in {experiments.folder}")


def predict(options: Namespace) -> None:
    if ranks.launched() > 1:
        raise ValueError("predict runs in one process; start it without torchrun")
    table = prediction.predict(**{name: getattr(options, name) for name in options.given})[0]
    say(f"{len(table):,} {'pairs' if options.pairs else 'nodes'} scored; saved in {options.out}")
