"""The runs of one command, and the folder that they are saved in."""

import math
import tempfile
import time
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from . import checkpoint, comparison, loop, outputs, ranks, results
from .data import Molecules, NodeData
from .options import INPUTS
from .report import note, say
from .settings import Settings

_WRITTEN = ("results.json", "model.pt", *results.PREDICTIONS, checkpoint.NAME)
_WRITTEN_BY_COMPARE = ("comparison.md", "comparison.png")
_RUN_LINE = (
    "drop {drop}, p {p}, seed {seed}: val {val:.4f}, test {test:.4f} at epoch {best_epoch} of "
    "{epochs}; {seconds_per_epoch:.3f} s an epoch, peak {peak_megabytes:,.0f} MB"
)


def check_outputs(options: Namespace, resumes: bool) -> None:
    """Before any data is read, so that a bad path costs no time."""
    folder, paths, ours = options.out, list[tuple[str, Path]](), list[Path]()
    if folder is not None:
        if not resumes and (folder / checkpoint.NAME).exists():
            raise FileExistsError(
                f"{folder} holds a {checkpoint.NAME}; pass --resume, or choose another --out"
            )
        if not resumes and (folder / "results.json").exists():
            raise FileExistsError(f"{folder} already holds results; choose another --out")
        names = _WRITTEN + _WRITTEN_BY_COMPARE * (options.command == "compare")
        paths = [("--out", folder / name) for name in names]
        ours = [path for _, path in paths if resumes]
    if options.json and not (folder and options.json.resolve() == paths[0][1].resolve()):
        paths.append(("--json", options.json))
        ours += [options.json] if outputs.holds_our_results(options.json) else []
    inputs = [getattr(options, name) for name in INPUTS] + [Path(options.dataset or "")]
    outputs.claim(paths, inputs, ours)


def _new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    name = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs")).name
    return Path("runs", name)


class Experiments:
    """Runs settings, and after each run saves all results and the model best on validation."""

    def __init__(
        self, data: NodeData | Molecules, options: Namespace, resumed: dict[str, Any] | None
    ) -> None:
        self.data, self.options = data, options
        self.folder = options.out = options.out or ranks.on_first(_new_folder)
        self._fingerprint, self._best = checkpoint.fingerprint(data), -math.inf
        self._records: list[dict[str, Any]] = []  # of all finished runs, in their order
        self._under_way = None
        if resumed is not None:
            if any(ranks.gathered(resumed["data"] != self._fingerprint)):
                raise ValueError(f"the data has changed since {self.folder} was started")
            self._records, self._best = resumed["records"], resumed["best"]
            self._under_way = resumed["training"]
            epochs = self._under_way["progress"]["validated"]
            note(f"resuming {self.folder} after {len(self._records)} run(s) and {epochs} epoch(s)")
        self.summaries: dict[Settings, dict[str, Any]] = {}

    def run(self, grid: list[Settings]) -> None:
        runs, first_seed = self.options.runs, self.options.seed
        for number in range(len(grid) * runs):
            settings, earlier = grid[number // runs], number % runs
            run = None
            if number == len(self._records):
                run = self._train(settings, first_seed + earlier, grid)
                self._records.append(run.record)
            records = self._records[number - earlier : number + 1]
            self.summaries[settings] = results.summary(self.data.name, settings, records)
            if run is not None:
                self._save(settings, run)
                say(_RUN_LINE.format(drop=settings.drop, p=settings.p, **run.record))

    def _train(self, settings: Settings, seed: int, grid: list[Settings]) -> loop.Run:
        def save(training: dict[str, Any]) -> None:
            content = {"data": self._fingerprint, "records": self._records, "best": self._best}
            content |= {"grid": [asdict(other) for other in grid], "training": training}
            if ranks.is_first():
                checkpoint.write(self.folder, self.options, content)
            ranks.on_any(False)  # torchrun ends the others as soon as one rank has left

        saving = loop.Saving(save, self.options.checkpoint_every, self._under_way)
        self._under_way = None
        return loop.run(self.data, settings, seed, saving=saving)

    def _save(self, settings: Settings, run: loop.Run) -> None:
        """The checkpoint has the run's last state by now, so a resumed command does this again."""
        if run.record["val"] > self._best:
            self._best = run.record["val"]
            with torch.no_grad(), loop.precision(settings):
                predictions = run.task.predict(run.model)  # all ranks take part
            if ranks.is_first():
                results.write_model(self.folder, self.data, settings, run)
                results.write_predictions(self.folder, predictions)
        content = self.summaries[settings]
        if self.options.command == "compare":
            summaries = list(self.summaries.values())
            content = {"chosen": comparison.best_rates(summaries), "all": summaries}
        for path in (self.folder / "results.json", self.options.json):
            if path and ranks.is_first():
                results.write_json(path, content)

    def finish(self) -> None:
        if ranks.is_first():
            (self.folder / checkpoint.NAME).unlink()
