"""Runs a Job, in generated kernels or in tiles, and keeps nothing of an edge for backward.

Taking an edge's rows and adding to them are each other's transposes, so the derivative of a Job is
a Job, to any order.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import generated
from ..backends.interface import real_dtype
from ..generated.job import EXTREMA, SHARING_TIES, Job, Rows, Run, Tensors, Typed
from ..torch_internals import for_each_sample, is_asked_for, without_modes
from .tiles import backward_of, run_in_tiles, tile_bytes


def signature(job: Job, inputs: Tensors) -> generated.Signature:
    pairs = zip(job.inputs, inputs, strict=True)
    return tuple(tensor if tensor is None else Typed.of(kind, tensor) for kind, tensor in pairs)


def execute(job: Job, run: Run, inputs: Tensors) -> Tensors:
    """Below autograd."""
    with without_modes():
        typed, device = signature(job, inputs), run.like.device
        for own, tensor in zip(typed, inputs, strict=True):
            if own is not None and tensor is not None:
                _check(own, tensor, run, device)
        runner = generated.runner_for(job, run, typed)
        if isinstance(runner, str):
            return run_in_tiles(job, run, inputs)
        return runner(run, inputs, tile_bytes(device))


def _check(typed: Typed, tensor: Tensor, run: Run, device: torch.device) -> None:
    """Kernels trust their pointers."""
    shape = typed.shape(run.plan)
    if tensor.shape != shape or (tensor.dim() and tensor.device != device):
        raise ValueError(
            f"a tensor of the {typed.kind}s does not fit the graph: it has shape "
            f"{list(tensor.shape)} on {tensor.device}, but needs {list(shape)} on {device}"
        )


def kept_of(job: Job, outputs: Tensors) -> list[Tensor | None]:
    """What a derivative needs of a Job's results and notes."""
    notes, kept = iter(outputs[len(job.results) :]), []
    for result, value in zip(job.results, outputs, strict=False):
        kept += [next(notes) for _ in result.notes()]
        kept += [value] * (result.how in SHARING_TIES)
    return kept


def _share(rows: Rows, message: Tensor, how: str, kept: Any) -> Tensor:
    """Once the winners are known, an extremum has the derivatives of this one's sum."""
    wins = next(kept) == rows.position.view(-1, *[1] * (message.dim() - 1))
    if how not in SHARING_TIES:
        return message.where(wins, 0)
    ties, best = next(kept), next(kept)
    wins = wins | (ties > 1) & rows.is_again(message.detach(), best)
    # Like torch's scatter_reduce, this counts the zero that a result starts from as one of them.
    count = (ties + (best == 0)).clamp(min=1).to(real_dtype(message.dtype))
    return (message.where(wins, 0) / count).to(message.dtype)


@functools.lru_cache(1024)
def derivative(job: Job, wanted: tuple[Typed | None, ...]) -> Job:
    """It takes the inputs, what was kept, and the results' gradients. It gives the gradients of the
    inputs that are wanted."""
    count = len(job.inputs)
    kept_count = sum(len(result.notes()) + (result.how in SHARING_TIES) for result in job.results)

    def as_sums(rows: Rows, tensors: Tensors) -> Tensors:
        kept, parts = iter(tensors[count:]), job.function(rows, tensors[:count])
        return [
            _share(rows, part, result.how, kept)
            if part is not None and result.how in EXTREMA
            else part
            for part, result in zip(parts, job.results, strict=True)
        ]

    function = backward_of(as_sums, [typed is not None for typed in wanted] + [False] * kept_count)
    kinds = (*job.inputs, *["target"] * kept_count, *(result.kind for result in job.results))
    return Job(function, kinds, tuple(typed for typed in wanted if typed), job.row_bytes)


def derivative_for(job: Job, inputs: Tensors, needed: Sequence[bool]) -> Job:
    pairs = zip(signature(job, inputs), needed, strict=True)
    return derivative(job, tuple(typed if is_needed else None for typed, is_needed in pairs))


class Differentiable(torch.autograd.Function):
    """Takes a Job, a Run and the Job's inputs."""

    @staticmethod
    def forward(ctx: Any, job: Job, run: Run, *inputs: Tensor | None) -> Tensors:
        ctx.job, ctx.run, outputs = job, run, execute(job, run, inputs)
        ctx.save_for_backward(*inputs, *kept_of(job, outputs))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        job, saved, nodes = ctx.job, ctx.saved_tensors, iter(ctx.next_functions)
        inputs, kept = saved[: len(job.inputs)], [t.detach() for t in saved[len(job.inputs) :]]
        # Forces need no gradient of a parameter, though each of those requires one.
        needed = [
            t is not None and (node := next(nodes)[0]) is not None and is_asked_for(node)
            for t in inputs
        ]
        run = functools.partial(
            Differentiable.apply, derivative_for(job, inputs, needed), ctx.run, *inputs, *kept
        )
        found = iter(for_each_sample(run, grads[: len(job.results)]))
        return None, None, *[next(found) if is_needed else None for is_needed in needed]
