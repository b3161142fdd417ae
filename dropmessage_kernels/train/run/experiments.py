"""The runs of one command, and the folder that they are saved in."""

import math
import time
from pathlib import Path
from typing import Any

import torch

from .. import ranks, results
from ..config import Config, Files, names
from ..data.record import Molecules, NodeData
from ..report import note, say
from ..tasks import baseline
from ..tasks.node import Classification
from . import checkpoint, comparison, importance, loop, outputs

_WRITTEN = ("results.json", "model.pt", *results.PREDICTIONS, checkpoint.NAME)
_WRITTEN_BY_COMPARE = ("comparison.md", "comparison.png")
_RUN_LINE = (
    "drop {drop}, p {p}, seed {seed}: val {val:.4f}, test {test:.4f} at epoch {best_epoch} of "
    "{epochs}; {seconds_per_epoch:.3f} s an epoch"
)


def check_outputs(config: Config, resumes: bool) -> None:
    """Before any data is read, so that a bad path costs no time."""
    folder, paths, ours = config.out, list[tuple[str, Path]](), list[Path]()
    if folder is not None:
        if not resumes and (folder / checkpoint.NAME).exists():
            raise FileExistsError(
                f"{folder} holds a {checkpoint.NAME}; pass --resume, or choose another --out"
            )
        if not resumes and (folder / "results.json").exists():
            raise FileExistsError(f"{folder} already holds results; choose another --out")
        written = _WRITTEN + _WRITTEN_BY_COMPARE * (config.command == "compare")
        written += importance.FILES * (config.importance is not False)
        paths = [("--out", folder / name) for name in written]
        ours = [path for _, path in paths if resumes]
    if config.json and not (folder and config.json.resolve() == paths[0][1].resolve()):
        paths.append(("--json", config.json))
        ours += [config.json] if outputs.holds_our_results(config.json) else []
    outputs.claim(
        paths, [*(getattr(config, name) for name in names(Files)), config.array_file], ours
    )


def _with_columns(run: loop.Run, is_asked: bool | None) -> Classification | None:
    """The task, if it has columns to look into. Unless asked, only on own data."""
    if isinstance(task := run.task, Classification) and task.data.featureless in (None, "degrees"):
        return task if is_asked or (is_asked is None and task.data.family == "tables") else None
    return None


class Experiments:
    """Runs a grid, and after each run saves all results and the model best on validation."""

    def __init__(
        self, data: NodeData | Molecules, config: Config, grid: list[Config], resumed: Any
    ) -> None:
        self.data, self.config, self.grid, self.folder = data, config, grid, config.out
        self._fingerprint, self._best = checkpoint.fingerprint(data, config), -math.inf
        self._records: list[dict[str, Any]] = []  # of all finished runs, in their order
        self._under_way, self.mattered = None, ""
        if resumed is not None:
            if any(ranks.gathered(resumed["data"] != self._fingerprint)):
                raise ValueError(f"the data has changed since {self.folder} was started")
            self._records, self._best = resumed["records"], resumed["best"]
            self._under_way = resumed["training"]
            epochs = self._under_way["progress"]["validated"] if self._under_way else 0
            note(f"resuming {self.folder} after {len(self._records)} run(s) and {epochs} epoch(s)")
        self.summaries: dict[Config, dict[str, Any]] = {}
        self._tables = list(results.PREDICTIONS)
        tables = data.tables if isinstance(data, NodeData) else None
        if tables and (problem := results.csv_problem(config, tables.given, ())):
            note(f"{self._tables.pop()} is not written, because {problem}")

    def run(self) -> None:
        runs = self.config.runs
        for number in range(len(self.grid) * runs):
            config, earlier, run = self.grid[number // runs], number % runs, None
            if number == len(self._records):
                start = time.perf_counter()
                run = self._train(config, config.seed + earlier)
                self._add_baseline(config, run)
                self._records.append(run.record)
            records = self._records[number - earlier : number + 1]
            self.summaries[config] = results.summary(self.data.name, config, records)
            if run is not None:
                self._save(config, run, time.perf_counter() - start)
                say(_RUN_LINE.format(drop=config.drop, p=config.p, **run.record))

    def _train(self, config: Config, seed: int) -> loop.Run:
        def save(training: dict[str, Any]) -> None:
            content = {"data": self._fingerprint, "records": self._records, "best": self._best}
            if ranks.is_first():
                checkpoint.write(self.config, self.grid, content | {"training": training})
            ranks.on_any(False)  # torchrun ends the others as soon as one rank has left

        saving = loop.Saving(save, config.checkpoint_every, self._under_way)
        self._under_way = None
        return loop.run(self.data, config, seed, saving=saving)

    def _add_baseline(self, config: Config, run: loop.Run) -> None:
        """The trees depend on the seed, and on no setting that a grid varies."""
        if not (ranks.is_first() and (task := _with_columns(run, config.baseline))):
            return
        seed = run.record["seed"]
        earlier = [record for record in self._records if record["seed"] == seed]
        trees = earlier[0].get("baseline") if earlier else baseline.boosted_trees(task, seed)
        run.record.update({"baseline": trees} if trees else {})

    def _save_importance(self, task: Classification, run: loop.Run, seconds: float) -> None:
        """In a sixth of the run's time, which leaves room for the chart and for a slow pass."""
        config = task.config
        seconds = max(seconds, run.record["epochs"] * run.record["seconds_per_epoch"], 3)
        with torch.no_grad(), config.precision():
            table = importance.measure(task, run.model, run.record["val"], seconds / 6)
        if ranks.is_first():
            numbers, chart = (self.folder / name for name in importance.FILES)
            results.write_table(numbers, table, config.csv_text or "guarded")
            with outputs.replacing(chart) as file:
                importance.plot(table, config.metric, file)
        self.mattered = importance.line(table, config.metric)

    def _save_model(self, config: Config, run: loop.Run) -> None:
        """With its predictions, which are freed before the columns are shuffled."""
        with torch.no_grad(), config.precision():
            predictions = run.task.predict(run.model)  # all ranks take part
        if ranks.is_first():
            results.write_model(self.folder, config, run.task, run.model)
            for name in self._tables:
                results.write_table(self.folder / name, predictions, config.csv_text)

    def _save(self, config: Config, run: loop.Run, seconds: float) -> None:
        """The checkpoint has the run's last state by now, so a resumed command does this again."""
        if is_best := run.record["val"] > self._best:
            self._best = run.record["val"]
            self._save_model(config, run)
        content = self.summaries[config]
        if config.command == "compare":
            summaries = list(self.summaries.values())
            content = {"chosen": comparison.best_rates(summaries), "all": summaries}
        for path in (self.folder / "results.json", config.json):
            if path and ranks.is_first():
                results.write_json(path, content)
        if is_best and (task := _with_columns(run, config.importance)):
            self._save_importance(task, run, seconds)

    def write_comparison(self) -> None:
        if (summaries := list(self.summaries.values())) and ranks.is_first():
            with outputs.replacing(self.folder / "comparison.md") as file:
                file.write(f"{comparison.table(summaries)}\n".encode())
            with outputs.replacing(self.folder / "comparison.png") as file:
                comparison.plot(summaries, file)
