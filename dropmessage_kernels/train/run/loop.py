"""One training run, which can be saved after any step and taken up again."""

import contextlib
import copy
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import seed_everything

from .. import ranks, stopping
from ..config import Config, available_device
from ..measure import resident_bytes
from ..model import build_model, parameter_groups
from ..report import progress_bar
from ..tasks import Task, build_task


class Run(NamedTuple):
    record: dict[str, Any]  # what the results keep
    losses: list[float]  # of each epoch
    model: Any  # as it was at the best validation score, in eval mode
    task: Task


class Saving(NamedTuple):
    """Where a run's state goes: at intervals, when it is stopped, and after its last epoch."""

    save: Callable[[dict[str, Any]], None]
    seconds: float
    resumed: dict[str, Any] | None  # a state that `save` was given


@dataclass
class _Progress:
    losses: list[float] = field(default_factory=list)  # of each epoch that has been trained
    seconds: list[float] = field(default_factory=list)
    validated: int = 0  # epochs; one fewer than have been trained while validation runs
    best: float = -math.inf
    best_epoch: int = 0
    best_state: dict[str, Tensor] = field(default_factory=dict)
    seconds_so_far: float = 0.0  # of the epoch in progress
    steps: int = 0
    average: list[Tensor] = field(default_factory=list)  # of each parameter


class _Training:
    def __init__(self, model: Any, task: Any, config: Config, saving: Saving | None) -> None:
        self.model, self.task, self.config, self.saving = model, task, config, saving
        self.device = available_device(config.device)
        self.optimiser = torch.optim.Adam(
            parameter_groups(model, config),
            config.lr,
            weight_decay=config.weight_decay,
            decoupled_weight_decay=config.model == "residual",
            fused=True,
        )
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=config.dtype == "float16")
        self.progress, self.step_losses = _Progress(), list[Tensor]()
        self._saved_at = time.monotonic()
        if saving is not None and saving.resumed is not None:
            self._restore(saving.resumed)

    def _parts(self) -> dict[str, Any]:
        return {"model": self.model, "optimiser": self.optimiser, "scaler": self.scaler}

    def _generators(self) -> list[torch.Generator]:
        if self.device.type != "cuda":
            return [torch.default_generator]
        return [torch.default_generator, torch.cuda.default_generators[self.device.index]]

    def save(self) -> None:
        if self.saving is None:
            return
        own = {
            "generators": [generator.get_state() for generator in self._generators()],
            # Copies, because pickle would write a view's whole storage, once for each view.
            "pending": [batch.clone() for batch in self.task.pending],
            "step_losses": [loss.cpu() for loss in self.step_losses],
        }
        state = {name: part.state_dict() for name, part in self._parts().items()}
        self.saving.save(state | {"progress": vars(self.progress), "ranks": ranks.gathered(own)})
        self._saved_at = time.monotonic()

    def _restore(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.progress, own = _Progress(**state["progress"]), state["ranks"][ranks.rank()]
        self.step_losses = [loss.to(self.device) for loss in own["step_losses"]]
        self.progress.average = [mean.to(self.device) for mean in self.progress.average]
        if own["pending"]:
            self.task.pending = own["pending"]
        for generator, saved in zip(self._generators(), own["generators"], strict=True):
            generator.set_state(saved)

    def _pause(self) -> None:
        """A place to stop at, and to save at if that is due."""
        waited = time.monotonic() - self._saved_at
        if stopping.poll(self.saving is not None and waited >= self.saving.seconds):
            self.save()

    def _step(self, steps: Any) -> bool:
        with self.config.precision():
            loss = next(steps, None)
        if loss is None:
            return False
        self.optimiser.zero_grad()
        self.scaler.scale(loss + self.task.penalty(self.model)).backward()
        if not self.task.averages_gradients:
            for parameter in self.model.parameters():
                ranks.add_up(parameter.grad)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.step_losses.append(loss.detach())
        self._average()
        return True

    def _average(self) -> None:
        progress, weights = self.progress, [weight.detach() for weight in self.model.parameters()]
        if self.config.averaging:
            share = max(1 - self.config.averaging, 4 / (4 + progress.steps))  # forgets the start
            pairs = zip(progress.average or weights, weights, strict=True)
            progress.average = [mean.lerp(weight, share) for mean, weight in pairs]
        progress.steps += 1

    def _swap_average(self) -> None:
        for place, weight in zip(
            range(len(self.progress.average)), self.model.parameters(), strict=False
        ):
            weight.data, self.progress.average[place] = self.progress.average[place], weight.data

    def _validate(self) -> None:
        progress = self.progress
        self._swap_average()
        try:
            with torch.no_grad(), self.config.precision():
                val = self.task.score(self.model.eval(), "val")
            progress.validated += 1
            if val > progress.best:
                progress.best, progress.best_epoch = val, progress.validated
                progress.best_state = copy.deepcopy(self.model.state_dict())
        finally:
            self._swap_average()

    def _train_epoch(self) -> None:
        progress, total = self.progress, self.task.steps
        name, start = f"epoch {len(progress.losses) + 1}", time.perf_counter()
        with (
            contextlib.closing(loss for loss in self.task.losses(self.model.train())) as steps,
            progress_bar(name, total, total > 1, initial=len(self.step_losses), unit="step") as bar,
        ):
            while self._step(steps):
                bar.update()
                if self.task.pending:
                    progress.seconds_so_far += time.perf_counter() - start
                    self._pause()
                    start = time.perf_counter()
        progress.losses.append(float(ranks.add_up(torch.stack(self.step_losses).mean())))
        progress.seconds.append(progress.seconds_so_far + time.perf_counter() - start)
        self.step_losses, progress.seconds_so_far = [], 0.0

    def _is_finished(self) -> bool:
        epoch, patience = self.progress.validated, self.config.patience or math.inf
        return epoch >= self.config.epochs or epoch - self.progress.best_epoch >= patience

    def train(self, name: str) -> None:
        progress = self.progress
        with progress_bar(name, self.config.epochs, initial=progress.validated) as bar:
            while not self._is_finished():
                self._pause()
                if len(progress.losses) == progress.validated:
                    self._train_epoch()
                self._validate()
                bar.set_postfix(loss=progress.losses[-1], val=progress.best, refresh=False)
                bar.update()


def run(
    data: Any,
    config: Config,
    seed: int,
    task_of: Callable[..., Task] = build_task,
    saving: Saving | None = None,
) -> Run:
    """Trains with Adam, and scores on the test set once, at the best validation epoch."""
    seed_everything(seed)
    if torch.device(config.device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(config.device)
    task = task_of(data, config, seed)
    model = build_model(task.data.x.shape[1], task.outputs, config, task.rate, task.data.vectors)
    task.prepare(model)
    training = _Training(model, task, config, saving)
    try:
        training.train(f"{config.model}, drop {config.drop}, seed {seed}")
    except stopping.Stopped:
        training.save()
        raise
    training.save()
    progress = training.progress
    model.load_state_dict(progress.best_state)
    with torch.no_grad(), config.precision():
        scores = task.finish(model.eval())
    record = {
        "seed": seed,
        "val": progress.best,
        **scores,
        "best_epoch": progress.best_epoch,
        "epochs": progress.validated,
        "seconds_per_epoch": statistics.median(progress.seconds),
        "process_peak_megabytes": resident_bytes("VmHWM") / 1e6,
    }
    if training.device.type == "cuda":
        record["peak_megabytes"] = torch.cuda.max_memory_allocated(training.device) / 1e6
    return Run(record, progress.losses, model, task)
