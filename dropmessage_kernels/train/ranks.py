"""What training needs from torch.distributed. With one process, all of it does nothing."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_first() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Joins the job that torchrun started, if any. Gives this rank's device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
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


def concatenated(tensor: Tensor) -> Tensor:
    """Every rank's rows, on the CPU."""
    if not dist.is_initialized():
        return tensor.cpu()
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, tensor.cpu())
    return torch.cat(parts)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return add_up(tensor.clone())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return add_up(grad.clone(memory_format=torch.contiguous_format))


class BatchNorm(torch.nn.BatchNorm1d):
    """Takes its statistics over the rows of all ranks. torch's SyncBatchNorm needs GPUs."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and dist.is_initialized()):
            return super().forward(input)
        assert self.running_mean is not None
        assert self.running_var is not None
        assert self.momentum is not None
        x = input.to(self.weight.dtype)
        rows = add_up(torch.tensor(len(x), device=x.device))
        mean = _Sum.apply(x.sum(dim=0)) / rows
        variance = _Sum.apply((x - mean).square().sum(dim=0)) / rows
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * rows / (rows - 1), self.momentum)
        return ((x - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias).to(
            input.dtype
        )
