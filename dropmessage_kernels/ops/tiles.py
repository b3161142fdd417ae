"""Runs a function of edges one tile at a time, and keeps nothing of a tile for backward.

A tensor's kind says which of its rows a tile has. Taking those rows and adding to them are each
other's transposes, so the derivative of a function in tiles is a function in tiles, to any order.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.interface import Call, real_dtype
from ..graph.tiles import Tile
from ..library import empty
from ..mask import KEEP_ALL
from ..torch_internals import for_each_sample, without_modes
from .linear import gather_reduce

CPU_TILE_BYTES = 2 << 20
"""A few values of this size stay in the cache, and one takes longer than the call that makes it."""
GPU_TILE_BYTES = 128 << 20
"""Launches cost more than traffic there."""

_chosen: list[int | None] = [None]


class set_tile_bytes:
    """Sets the size of a tile's widest value, for all threads. None restores the defaults.

    As a context manager, it puts the earlier size back at the end.

    Example:
        >>> with set_tile_bytes(1 << 20):
        ...     tile_bytes(torch.device("cpu"))
        1048576
    """

    def __init__(self, size: int | None) -> None:
        if size is not None and type(size) is not int:
            raise TypeError(f"size must be an int or None, got {size!r}")
        if size is not None and size < 1:
            raise ValueError(f"size must be at least 1 byte, got {size}")
        self._before, _chosen[0] = _chosen[0], size

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        _chosen[0] = self._before


def tile_bytes(device: torch.device) -> int:
    return _chosen[0] or (CPU_TILE_BYTES if device.type == "cpu" else GPU_TILE_BYTES)


Tensors = Sequence[Any]  # None where a tensor is absent


class Result(NamedTuple):
    kind: str
    shape: Sequence[int]
    dtype: torch.dtype


class Job(NamedTuple):
    """A tile has these rows of a tensor of each kind:

    - "source", "target", "edge": one for each of its edges
    - "row": one for each of its targets
    - "tile": one, at its number
    - "shared": the whole tensor
    """

    function: Callable[[Tile, Tensors], Tensors]
    inputs: Sequence[str]  # their kinds
    results: Sequence[Result]
    tiles: Sequence[Tile]
    backend: str
    is_derivative: bool = False  # then a result that nothing reaches is None


def _take(kind: str, tensor: Tensor, tile: Tile) -> Tensor:
    if kind == "target":
        return tensor[tile.rows].index_select(0, tile.to_targets.edges.target)
    if kind in ("source", "edge"):
        return tensor.index_select(0, tile.source if kind == "source" else tile.position)
    if kind == "tile":
        return tensor[tile.number : tile.number + 1]
    return tensor[tile.rows] if kind == "row" else tensor


def _add(kind: str, total: Tensor, part: Tensor, tile: Tile, backend: str) -> None:
    part = part.to(total.dtype)
    if kind == "target":
        call, rows = (
            Call(tile.to_targets, KEEP_ALL, backend),
            part.reshape(tile.edges, part[0].numel()),
        )
        total[tile.rows].flatten().add_(gather_reduce(call, rows).flatten())
    elif kind == "edge":
        total.index_copy_(0, tile.position.long(), part)
    elif kind != "source":
        _take(kind, total, tile).add_(part)
    elif total.is_cpu:  # each device has one way that sorts, and one with atomics
        total.index_add_(0, tile.source.long(), part)
    else:
        total.index_put_((tile.source,), part, accumulate=True)


def backward_of(function: Callable[..., Tensors], wanted: Sequence[bool]) -> Callable[..., Tensors]:
    """From `function(context, inputs)`, one that takes the inputs and then the results' gradients,
    and gives the gradients of the wanted inputs."""

    def backward(context: Any, tensors: Tensors) -> Tensors:
        again, inputs = torch.is_grad_enabled(), list(tensors[: len(wanted)])
        places = [place for place, needed in enumerate(wanted) if needed]
        with torch.enable_grad():
            for place, tensor in enumerate(inputs):
                if tensor is not None and again and tensor.requires_grad:
                    inputs[place] = tensor.view_as(tensor)  # so that one given twice counts once
                elif tensor is not None:
                    inputs[place] = tensor.detach().requires_grad_(wanted[place])
            pairs = zip(function(context, inputs), tensors[len(wanted) :], strict=True)
        used = [(r, g) for r, g in pairs if r is not None and g is not None and r.requires_grad]
        if not used:
            return [None] * len(places)
        (results, grads), leaves = zip(*used, strict=True), [inputs[place] for place in places]
        return torch.autograd.grad(results, leaves, grads, create_graph=again, allow_unused=True)

    return backward


class InTiles(torch.autograd.Function):
    """Takes a Job, the tiles whose results are needed, and the Job's inputs."""

    @staticmethod
    def forward(ctx: Any, job: Job, tiles: Sequence[Tile], *inputs: Any) -> Tensors:
        ctx.job = job
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        with without_modes():
            like, totals = next(tensor for tensor in inputs if tensor is not None), []
            for kind, shape, dtype in job.results:
                sums = kind in ("source", "target", "shared")
                totals.append(empty(like, shape, real_dtype(dtype) if sums else dtype).zero_())
            is_reached = [not (job.is_derivative and tiles)] * len(totals)
            for tile in tiles:
                pairs = zip(job.inputs, inputs, strict=True)
                parts = job.function(
                    tile, [t if t is None else _take(k, t, tile) for k, t in pairs]
                )
                for place, (result, part) in enumerate(zip(job.results, parts, strict=True)):
                    if part is not None:
                        _add(result.kind, totals[place], part, tile, job.backend)
                        is_reached[place] = True
            found = zip(totals, job.results, is_reached, strict=True)
            return tuple(t.to(result.dtype) if reached else None for t, result, reached in found)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        job, inputs, wanted = ctx.job, ctx.saved_tensors, ctx.needs_input_grad[2:]
        described = zip(job.inputs, inputs, wanted, strict=True)
        backward = job._replace(
            function=backward_of(job.function, wanted),
            inputs=[*job.inputs, *[result.kind for result in job.results]],
            results=[Result(kind, t.shape, t.dtype) for kind, t, needed in described if needed],
            is_derivative=True,
        )
        found = iter(
            for_each_sample(lambda *g: InTiles.apply(backward, job.tiles, *inputs, *g), grads)
        )
        return None, None, *[next(found) if needed else None for needed in wanted]
