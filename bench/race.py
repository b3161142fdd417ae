"""Times contenders in turn, so that a machine's changing speed reaches all of them alike."""

import functools
import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from cpuinfo import get_cpu_info
from torch.profiler import DeviceType, ProfilerActivity, profile

from dropmessage_kernels.library import ISA_VARIABLE, cpu_library
from dropmessage_kernels.train.measure import peak_bytes, seconds

FORMAT_VERSION = 1
Step = Callable[[], Any]


@functools.cache
def machine(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = get_cpu_info()
    return (
        f"{info.get('brand_raw')} (family {info.get('family')}, model {info.get('model')}), "
        f"{cpu_library().isa}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    )


def device_seconds(step: Step, device: torch.device) -> float:
    """The time of a step's kernels, copies and fills on a GPU, without the gaps between them.

    Events around the step would count the gaps in which the GPU waits for Python. In a trial on
    the CPU, the outermost operators stand in for kernels.
    """
    kind = device.type.upper()
    with profile(activities=[getattr(ProfilerActivity, kind)]) as profiler:
        seconds(step, device)
    microseconds = sum(
        event.time_range.elapsed_us()
        for event in profiler.events()
        if event.device_type == getattr(DeviceType, kind)
        and event.cpu_parent is None
        and not event.is_user_annotation
    )
    if not microseconds:
        raise RuntimeError(f"the profiler saw no work on {device}, so there is no device time")
    return microseconds / 1e6


# One process uses one clock: once attached, the profiler can slow later launches.
CLOCKS = {"wall": seconds, "device": device_seconds}


@dataclass
class Race:
    benchmark: Any
    device: torch.device
    rounds: int | None
    keep: Callable[[dict[str, Any]], None]
    clock: str = "wall"

    def __call__(
        self,
        steps: dict[str, Step],
        *,
        rounds: int = 9,
        repeats: int = 1,
        memory: bool = False,
        **facts: Any,
    ) -> None:
        """The steps have been run once and checked. pytest-benchmark times the first; the others
        run before each of its rounds. One timing covers `repeats` calls."""
        times: dict[str, list[float]] = {name: [] for name in steps}
        timer = CLOCKS[self.clock]

        def run(names: list[str]) -> None:
            for name in names:
                taken = timer(functools.partial(_repeat, steps[name], repeats), self.device)
                times[name].append(taken / repeats)

        first, *peers = steps
        rounds = self.rounds or rounds
        self.benchmark.pedantic(lambda: run([first]), setup=lambda: run(peers), rounds=rounds)
        record = {"format": FORMAT_VERSION, "benchmark": self.benchmark.group, **facts}
        if self.clock != "wall":
            record["clock"] = self.clock
        if self.device.type == "cpu" and ISA_VARIABLE in os.environ:
            record["held_to"] = cpu_library().isa
        record |= {"machine": machine(self.device), "rounds": rounds}
        record["seconds"] = {name: round(statistics.median(t), 8) for name, t in times.items()}
        if memory:
            record["bytes"] = {name: peak_bytes(step, self.device) for name, step in steps.items()}
        self.benchmark.extra_info.update(record)
        self.keep(record)


def _repeat(step: Step, repeats: int) -> None:
    for _ in range(repeats):
        step()
