"""What training needs from torch.distributed. With one process, all of it does nothing."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def launched() -> int:
    """How many ranks torchrun started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_first() -> bool:
    return rank() == 0


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Joins the job that torchrun started, if any. Gives this rank's device."""
    if launched() == 1:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        gc.collect()  # DDP can deadlock at exit if it outlives the group
        dist.destroy_process_group()


@contextlib.contextmanager
def in_turn() -> Iterator[None]:
    """The first rank of each machine goes first, so that it alone downloads."""
    waits = int(os.environ.get("LOCAL_RANK", 0)) > 0
    if dist.is_initialized() and waits:
        dist.barrier()
    yield
    if dist.is_initialized() and not waits:
        dist.barrier()


def add_up(tensor: Tensor) -> Tensor:
    """Sums over the ranks, in place."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def gathered(value: Any) -> list[Any]:
    """Every rank's value."""
    values = [value] * count()
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def from_first(value: Any) -> Any:
    """The first rank's value."""
    values = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(values)
    return values[0]


def on_first(action: Callable[[], Any]) -> Any:
    """What the first rank alone finds in its files. If it refuses them, all ranks do."""
    result: Any = None
    try:
        result = action() if is_first() else None
    except (ValueError, OSError) as error:
        result = error
    if isinstance(result := from_first(result), Exception):
        raise result
    return result


def on_any(*flags: bool) -> list[bool]:
    """Which flags are set on some rank."""
    if not dist.is_initialized():
        return list(flags)
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    return add_up(torch.tensor(flags, dtype=torch.int32, device=device)).bool().tolist()


def concatenated(tensor: Tensor) -> Tensor:
    """Every rank's rows, on the CPU."""
    return torch.cat(gathered(tensor.cpu())) if dist.is_initialized() else tensor.cpu()


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return add_up(tensor.clone())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return add_up(grad.clone(memory_format=torch.contiguous_format))


class BatchNorm(torch.nn.BatchNorm1d):
    """Takes its statistics over the `rows` of all ranks. torch's SyncBatchNorm needs GPUs."""

    rows: Tensor | None = None  # all, unless some are held out

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and (dist.is_initialized() or self.rows is not None)):
            return super().forward(input)
        assert self.running_mean is not None
        assert self.running_var is not None
        assert self.momentum is not None
        x = input.to(self.weight.dtype)
        seen = x if self.rows is None else x[self.rows]
        rows = add_up(torch.tensor(len(seen), device=x.device))
        mean = _Sum.apply(seen.sum(dim=0)) / rows
        variance = _Sum.apply((seen - mean).square().sum(dim=0)) / rows
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * rows / (rows - 1), self.momentum)
        return ((x - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias).to(
            input.dtype
        )
