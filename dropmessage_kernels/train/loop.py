"""One training run."""

import copy
import math
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch_geometric import seed_everything
from tqdm import tqdm

from . import ranks
from .models import build_model
from .settings import Settings
from .tasks import Task, build_task


class Run(NamedTuple):
    record: dict[str, Any]  # what the results keep
    losses: list[float]  # of each epoch
    model: torch.nn.Module  # as it was at the best validation score, in eval mode
    task: Task


def precision(settings: Settings) -> torch.autocast:
    """Half precision keeps its parameters in float32."""
    half = settings.dtype in ("bfloat16", "float16")
    dtype = getattr(torch, settings.dtype) if half else None
    return torch.autocast(
        torch.device(settings.device).type, dtype, enabled=half, cache_enabled=False
    )


def _peak_megabytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def _train_epoch(model: Any, task: Task, optimiser: Any, scaler: Any, settings: Settings) -> float:
    steps = task.losses(model.train())
    losses: list[torch.Tensor] = []
    while True:
        with precision(settings):
            loss = next(steps, None)
        if loss is None:
            return float(ranks.add_up(torch.stack(losses).mean()))
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        for parameter in model.parameters():
            ranks.add_up(parameter.grad)
        scaler.step(optimiser)
        scaler.update()
        losses.append(loss.detach())


def run(data: Any, settings: Settings, seed: int, task_of: Callable[..., Task] = build_task) -> Run:
    """Trains with Adam, and scores on the test set once, at the best validation epoch."""
    seed_everything(seed)
    device, task = torch.device(settings.device), task_of(data, settings, seed)
    model = build_model(task.inputs, task.outputs, settings, task.rate)
    optimiser = torch.optim.Adam(
        model.parameters(), settings.lr, weight_decay=settings.weight_decay
    )
    scaler = torch.amp.GradScaler(device.type, enabled=settings.dtype == "float16")

    def score(part: str) -> float:
        with torch.no_grad(), precision(settings):
            return task.score(model.eval(), part)

    best, best_epoch, state, losses, seconds = -math.inf, 0, model.state_dict(), [], []
    name = f"{settings.model}, drop {settings.drop}, seed {seed}"
    with tqdm(
        total=settings.epochs, desc=name, leave=False, mininterval=0.5, disable=not ranks.is_first()
    ) as bar:
        for epoch in range(1, settings.epochs + 1):
            start = time.perf_counter()
            losses.append(_train_epoch(model, task, optimiser, scaler, settings))
            seconds.append(time.perf_counter() - start)
            if (val := score("val")) > best:
                best, best_epoch, state = val, epoch, copy.deepcopy(model.state_dict())
            bar.set_postfix(loss=losses[-1], val=best, refresh=False)
            bar.update()
    model.load_state_dict(state)
    record = {
        "seed": seed,
        "val": best,
        "test": score("test"),
        "best_epoch": best_epoch,
        "seconds_per_epoch": statistics.median(seconds),
        "peak_megabytes": _peak_megabytes(device),
    }
    return Run(record, losses, model, task)
