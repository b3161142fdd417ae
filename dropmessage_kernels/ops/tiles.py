"""Runs a Job with torch's own operations, one tile of edges at a time.

This is the reference for generated kernels, and the way for small graphs and for whatever has no
primitive.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.interface import Call, real_dtype
from ..generated.job import EXTREMA, NO_WINNER, SHARING_TIES, Job, Run, Tensors, Typed
from ..graph.plan import Plan
from ..graph.tiles import Tile, tiles_of
from ..library import empty
from ..mask import KEEP_ALL, Mask
from .dispatch import run as run_primitive
from .sinks import send_rows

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


class _TileRows(NamedTuple):
    """The Rows of a tile."""

    tile: Tile
    backend: str
    numbers: Sequence[int]

    @property
    def position(self) -> Tensor:
        return self.tile.position

    def drop(self, rows: Tensor, mask: Mask) -> Tensor:
        return send_rows(Call(self.tile.to_itself, mask, self.backend), rows)

    def is_again(self, rows: Tensor, earlier: Tensor) -> Tensor:
        return rows == earlier


def _take(kind: str, tensor: Tensor, tile: Tile) -> Tensor:
    if kind == "target":
        return tensor[tile.rows].index_select(0, tile.to_targets.edges.target)
    if kind == "shared":
        return tensor
    return tensor.index_select(0, tile.source if kind == "source" else tile.position)


def _add(kind: str, total: Tensor, part: Tensor, tile: Tile, backend: str) -> None:
    part = part.to(total.dtype)
    if kind == "target":
        total[tile.rows] += send_rows(Call(tile.to_targets, KEEP_ALL, backend), part)
    elif kind == "edge":
        total.index_copy_(0, tile.position.long(), part)
    elif kind == "shared":
        total.add_(part)
    elif total.is_cpu:  # each device has one way that sorts, and one with atomics
        total.index_add_(0, tile.source.long(), part)
    else:
        total.index_put_((tile.source,), part, accumulate=True)


def _add_extremum(how: str, totals: list[Tensor], part: Tensor, tile: Tile, backend: str) -> None:
    """`totals` are the result and its notes. An earlier piece of a hub keeps a tie."""
    call, part = Call(tile.to_targets, KEEP_ALL, backend), part.reshape(tile.edges, part[0].numel())
    is_largest = how in ("max", "amax")
    best, winner = run_primitive(
        "gather_extremum", part, None, "max" if is_largest else "min", False, call
    )
    found = [best, tile.position[winner].where(winner >= 0, NO_WINNER)]
    if how in SHARING_TIES:
        is_tied = part == best.index_select(0, tile.to_targets.edges.target)
        found.append(send_rows(call, is_tied.float()).int())
    olds = [total[tile.rows].view(best.shape) for total in totals]
    if tile.is_piece:
        old, holder, *ties = olds
        stays = (holder >= 0) & (old.isnan() | (best <= old if is_largest else best >= old))
        kept = [old, holder, *(count + found[2] * (best == old) for count in ties)]
        found = [a.where(stays, b) for a, b in zip(kept, found, strict=True)]
    for old, new in zip(olds, found, strict=True):
        old.copy_(new)


def _blank(like: Tensor, result: Typed, plan: Plan) -> list[Tensor]:
    is_sum = result.kind != "edge" and result.how == "sum"
    total = empty(like, result.shape(plan), real_dtype(result.dtype) if is_sum else result.dtype)
    notes = [empty(like, total.shape, note.dtype).fill_(NO_WINNER) for note in result.notes()]
    return [total.zero_(), *notes]


def run_in_tiles(job: Job, run: Run, inputs: Tensors) -> Tensors:
    like, source_id = run.like, run.plan.edges.source_id
    tiles = tiles_of(run.direction("target"), source_id, tile_bytes(like.device) // job.row_bytes)
    totals = [_blank(like, result, run.plan) for result in job.results]
    is_reached = [not tiles] * len(totals)
    for tile in tiles:
        pairs = zip(job.inputs, inputs, strict=True)
        taken = [tensor if tensor is None else _take(kind, tensor, tile) for kind, tensor in pairs]
        parts = job.function(_TileRows(tile, run.backend, run.numbers), taken)
        for place, (result, part) in enumerate(zip(job.results, parts, strict=True)):
            if part is not None and result.how in EXTREMA:
                _add_extremum(result.how, totals[place], part, tile, run.backend)
            elif part is not None:
                _add(result.kind, totals[place][0], part, tile, run.backend)
            is_reached[place] |= part is not None
    found = zip(totals, job.results, is_reached, strict=True)
    results = [own[0].to(result.dtype) if reached else None for own, result, reached in found]
    return [*results, *(note for own in totals for note in own[1:])]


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
        results, grads = zip(*used, strict=True)
        leaves = [leaf for place in places if (leaf := inputs[place]) is not None]
        return torch.autograd.grad(results, leaves, grads, create_graph=again, allow_unused=True)

    return backward
