"""One method for each table or figure of the paper. Its defaults are what the docs report."""

import dataclasses
import functools
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch_geometric import seed_everything

from dropmessage_kernels.train.config import METHODS, Config, Settings
from dropmessage_kernels.train.data.datasets import load_dataset
from dropmessage_kernels.train.defaults import settings_for
from dropmessage_kernels.train.run import loop
from dropmessage_kernels.train.tasks import build_task

from . import perturb, probes, theory
from .cells import cells
from .store import Record, Store

SECTIONS = (
    "nodes", "links", "rates", "added", "rewired", "deep", "augmented", "molecules", "depth",
    "attack", "theory",
)  # fmt: skip
SEARCHED_RATES = (0.1, 0.4, 0.7)
DEEP_RATES = (0.4, 0.6, 0.8)
GCNII_LAYERS = {"cora": 64, "citeseer": 32}
"""As its authors have it, and 16 on other data."""
SMALL_MOLECULE_MODEL = {"layers": 3, "hidden": 64, "epochs": 8}


def setup_of(settings: Config) -> str:
    """The settings that decide a score, as far as the rest of a record's key does not hold them."""
    named = ("model", "drop", "p", "epochs", "device", "backend")
    own = settings.part(Settings).items() - dataclasses.asdict(Settings()).items()
    return " ".join(f"{name}={value}" for name, value in sorted(own) if name not in named)


class Sections:
    def __init__(self, options: Namespace, store: Store) -> None:
        self.options, self.store = options, store
        self.data = functools.cache(lambda name: load_dataset(name, options.data_dir))
        self.runs = cells(store.path.stem, options)

    def _cells(self) -> Iterator[Record]:
        for dataset, model in self.runs:
            yield {"dataset": dataset, "model": model, "variant": ""}

    def _seeds(self, cell: Record) -> range:
        return range(self.runs[cell["dataset"], cell["model"]])

    def _train(
        self,
        cell: Record,
        method: str,
        seed: int,
        change: Callable[[Any], Any] = lambda data: data,
        task_of: Callable[..., Any] = build_task,
        probe: Callable[[loop.Run], Record] = lambda run: {},
        **chosen: Any,
    ) -> Record:
        chosen = {"drop": method, "model": cell["model"], "device": self.options.device} | chosen
        chosen |= {"epochs": self.options.epochs} if self.options.epochs else {}
        settings = settings_for(cell["dataset"], **chosen)

        def compute() -> Record:
            seed_everything(seed)
            run = loop.run(change(self.data(cell["dataset"])), settings, seed, task_of)
            return {name: run.record[name] for name in ("val", "test", "best_epoch")} | probe(run)

        key = {"method": method, "p": settings.p, "epochs": settings.epochs, "seed": seed}
        return self.store.get(cell | key | {"setup": setup_of(settings)}, compute)

    def _all_methods(self, cell: Record, **more: Any) -> None:
        for seed in self._seeds(cell):
            for method in METHODS:
                self._train(cell, method, seed, **more)

    def _search(self, cell: Record, method: str, rates: Sequence[Any], **more: Any) -> None:
        """Trains at the rate that is best on validation with the first seed."""
        tried = [self._train(cell, method, 0, p=p, **more) for p in rates]
        best = max(tried, key=lambda record: record["val"])
        for seed in self._seeds(cell):
            self._train(cell, method, seed, p=best["p"], **more)

    def nodes(self) -> None:
        """Table 2, node classification."""
        for cell in self._cells():
            self._all_methods(cell)

    def links(self) -> None:
        """Table 2, link prediction."""
        for cell in self._cells():
            self._all_methods(cell, task="link", metric="roc_auc")

    def rates(self) -> None:
        """Table 3: each node's bound, against rates from 0.6 to 0.9 at random."""

        def at_random(data: Any) -> Any:
            return dataclasses.replace(data, rates=0.6 + 0.3 * torch.rand(data.nodes))

        for cell in self._cells():
            for seed in self._seeds(cell):
                self._train(cell, "average", seed, at_random, drop="message", p="column")
                self._train(cell, "nodewise", seed, drop="message", p="diversity")

    def _noise(self, removes: bool) -> None:
        def change(ratio: float, data: Any) -> Any:
            edge_index = perturb.noisy(data.edge_index, data.nodes, ratio, ratio * removes)
            return dataclasses.replace(data, edge_index=edge_index)

        for cell in self._cells():
            for ratio in (0.1, 0.2, 0.3):
                variant = cell | {"variant": f"{ratio:.0%}"}
                self._all_methods(variant, change=functools.partial(change, ratio))

    def added(self) -> None:
        """Table 8."""
        self._noise(removes=False)

    def rewired(self) -> None:
        """Table 12."""
        self._noise(removes=True)

    def deep(self) -> None:
        """Table 9: DAGNN and GCNII."""
        for cell in self._cells():
            is_gcnii = cell["model"] == "gcnii"
            depth = {"layers": GCNII_LAYERS.get(cell["dataset"], 16) if is_gcnii else None}
            self._search(cell, "message", DEEP_RATES, drop_linear_inputs=True, **depth)
            for method in METHODS[:-1]:
                self._search(cell, method, DEEP_RATES, **depth)
            self._search(cell, "message, hops only", DEEP_RATES, drop="message", **depth)

    def augmented(self) -> None:
        """Table 10. Each augmentation changes a fifth of the graph."""
        for cell in self._cells():
            for seed in self._seeds(cell):
                for method in ("none", "message"):
                    self._train(cell, method, seed)
                for kind in perturb.AUGMENTATIONS:
                    task_of = functools.partial(perturb.AugmentedTask, kind, 0.2)
                    self._train(cell, kind, seed, task_of=task_of, drop="none")

    def molecules(self) -> None:
        """Table 11."""
        full_size = self.options.full_size or self.options.all
        size = {} if full_size else SMALL_MOLECULE_MODEL
        for cell in self._cells():
            cell |= {"variant": "full size" if full_size else ""}
            self._all_methods(cell, task="graph", metric=self.data(cell["dataset"]).metric, **size)

    def depth(self) -> None:
        """Figure 2: MADGap and accuracy by depth, and the training loss."""

        def probe(run: loop.Run) -> Record:
            first = run.record["seed"] == 0 and len(run.model.layers) == 2
            losses = {"losses": [round(loss, 3) for loss in run.losses]} if first else {}
            return probes.mad_gap(run) | losses

        for cell in self._cells():
            self._all_methods(cell | {"variant": "2 layers"}, layers=2, probe=probe)
            for layers in (3, 4, 6):  # the paper's rates are for two
                deeper = cell | {"variant": f"{layers} layers"}
                for method in METHODS:
                    rates = [None, *SEARCHED_RATES]
                    self._search(deeper, method, rates, layers=layers, probe=probe)

    def attack(self) -> None:
        """Figure 3."""
        for cell in self._cells():
            self._all_methods(cell, probe=probes.attacked)

    def theory(self) -> None:
        """Theorem 1, Definition 1 with Theorem 3, and Appendix 8.5."""
        check: Any
        checks: list[tuple[Any, str, Any]] = [(theory.entropy, "none", 0.0)]
        for check in (theory.regulariser, theory.diversity, theory.entropy):
            checks += [(check, method, p) for p in (0.1, 0.5) for method in theory.MODES]
        for dataset in self.options.datasets or ["cora"]:
            for check, method, p in [*checks, (theory.diversity, "message", "diversity")]:
                key = {"dataset": dataset, "check": check.__name__, "method": method, "p": p}
                self.store.get(key, functools.partial(check, self.data(dataset), method, p))
