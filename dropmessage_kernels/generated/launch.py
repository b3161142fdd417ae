"""Runs a Schedule: allocates what it writes, and takes its passes over the edges."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph.planner import expand_rows
from ..graph.streams import is_capturing
from ..library import empty
from .job import Job, Run, Tensors
from .schedule import (
    FAULTS,
    Kernel,
    Outer,
    Pass,
    Product,
    Schedule,
    Sink,
    blank_of,
    companions,
    piece_of,
    result_array,
    scattered,
)
from .tracing import ID_ARRAYS
from .values import Array, Strided

Arrays = dict[str, Tensor]


class Stretch(NamedTuple):
    """The slots of one launch, and what it passes by value."""

    first: int
    end: int
    chunk_slots: int
    chunk_rows: int  # of the arrays by chunk. If there are more chunks, they take these in turn.
    reals: Sequence[float]
    integers: Sequence[int]


class Compiled(NamedTuple):
    run: Callable[[Arrays, Stretch], None]
    chunks_per_total: int = 1  # so many chunks add to one row of a shared sum


class Chunking(NamedTuple):
    """How a back end cuts a launch. The chunks' own rows then take a bounded memory."""

    multiple: int  # of a chunk's slots
    least_slots: int
    least_chunks: int  # however much memory they take
    most_bytes: int  # of the chunks' rows

    def cut(self, slots: int, row_bytes: float, staged_bytes: int, room: int) -> tuple[int, int]:
        """A chunk's slots, and the rows of the arrays by chunk. Where each slot stages some bytes,
        the chunks are short enough for the least number of them to fit into the room."""
        most_chunks = max(int(self.most_bytes / max(row_bytes, 1)), self.least_chunks)
        length = max(slots / most_chunks, self.least_slots)
        if staged_bytes:
            length = min(length, room / staged_bytes / self.least_chunks)
        length = math.ceil(length / self.multiple) * self.multiple
        return length, min(-(-slots // length), most_chunks)


def _row_bytes(arrays: Iterable[Array]) -> int:
    return sum(array.size * array.dtype.itemsize for array in arrays)


def viewed(tensor: Tensor, view: Strided) -> Tensor:
    offset = tensor.storage_offset() + view.offset
    return tensor.as_strided(view.shape, view.strides, offset).to(view.dtype)


def _room(like: Tensor, array: Array, rows: int) -> Tensor:
    return empty(like, (rows, array.size), array.dtype)


def _blank(like: Tensor, array: Array, rows: int) -> Tensor:
    return _room(like, array, rows).fill_(blank_of(array))


def _slots(run: Run, by: str, read: Container[str]) -> tuple[Arrays, list[int]]:
    """What there is of each slot, in one end's order, and whether its ids have high halves."""
    edges, is_turned, csr = run.plan.edges, by == "source", run.direction(by).csr
    rows = csr.fence.keep(csr.rows_of_slots, None, expand_rows, csr.ptr, csr.slots)
    arrays = {by: rows, "target" if is_turned else "source": csr.index, "position": csr.position}
    arrays["ptr"] = csr.ptr
    flags = []
    for end, (low, high) in ID_ARRAYS.items():
        by_source = end == "source" and low in read
        ids = csr.source_ids(is_turned, edges.source_id) if by_source else csr.edge_ids
        arrays |= {low: ids.low, high: ids.low if ids.high is None else ids.high}
        flags.append(int(ids.high is not None))
    return arrays, flags


def _tile_arrays(stage: Kernel | Product | Outer) -> tuple[list[Array], list[Array]]:
    """Those that it reads, and those that it writes."""
    if isinstance(stage, Kernel):
        read, written = list(stage.loads.values()), [sink.array for sink in stage.sinks]
        read = [array._replace(kind="tile") for array in read] if stage.sums_a_tile else read
    elif isinstance(stage, Outer):
        read, written = [stage.left, stage.right], []
    else:
        read, written = [stage.left], [stage.out]
    return [a for a in read if a.kind == "tile"], [a for a in written if a.kind == "tile"]


class _Walk:
    """Takes one pass. What no graph changes is worked out once."""

    def __init__(self, own: Pass, compiled: dict[int, Compiled], chunking: Chunking) -> None:
        (self.by, self.stages), self.compiled, self.chunking = own, compiled, chunking
        kernels = [stage for stage in own.stages if isinstance(stage, Kernel)]
        sinks = [(kernel, sink) for kernel in kernels for sink in kernel.sinks]
        self.read = {array.name for kernel in kernels for array in kernel.loads.values()}
        self.sums_tiles = any(kernel.sums_a_tile for kernel in kernels)
        self.staged_bytes = _row_bytes(s.array for kernel in kernels for s in scattered(kernel))
        self.outers = [stage.out for stage in own.stages if isinstance(stage, Outer)]
        totals = {
            s.array: compiled[id(k)].chunks_per_total for k, s in sinks if s.array.kind == "chunk"
        }
        pieces = [piece_of(a) for k, s in sinks if s.array.kind == k.by for a in companions(s)]
        self.totals = [*totals, *self.outers]
        self.shares = totals | dict.fromkeys(pieces, 1)  # so many chunks have one row
        self.chunk_bytes = sum(_row_bytes([a]) / share for a, share in self.shares.items())

        used = [_tile_arrays(stage) for stage in own.stages]
        last = {array: n for n, pair in enumerate(used) for arrays in pair for array in arrays}
        self.lives = []  # for each stage, the tile's arrays that it starts and that it ends
        self.most_held = held = 0  # bytes for each edge of a tile
        for number, (_, written) in enumerate(used):
            ended = [array for array in last if last[array] == number]
            held += _row_bytes(written)
            self.most_held, held = max(self.most_held, held), held - _row_bytes(ended)
            self.lives.append((written, ended))

    def _tiling(self, run: Run, tile_bytes: int) -> tuple[int, Arrays]:
        """A tile's slots, and what a kernel takes that walks a tile by source."""
        count = run.plan.positions
        tile = min(max(tile_bytes // self.most_held, 1), count) if self.most_held else count
        if not self.sums_tiles:
            return tile, {}
        # A power of 2, so that the graph keeps few sorts.
        size = 1 << (count - 1 if tile == count else tile // 2).bit_length()
        sources, places = run.direction(self.by).csr.sort_tiles(size)
        return min(size, count), {"source": sources, "position": places}

    def __call__(self, run: Run, arrays: Arrays, reals: list[float], tile_bytes: int) -> None:
        slots, flags = _slots(run, self.by, self.read)
        own, like, count = arrays | slots, slots[self.by], run.plan.positions
        (tile, by_source), integers = self._tiling(run, tile_bytes), (*flags, *run.numbers)
        length, chunks = self.chunking.cut(tile, self.chunk_bytes, self.staged_bytes, tile_bytes)
        own |= {a.name: _blank(like, a, -(-chunks // share)) for a, share in self.shares.items()}
        own |= {array.name: _blank(like, array, 1) for array in self.outers}
        for first in range(0, count, tile):
            end = min(first + tile, count)
            stretch = Stretch(first, end, length, chunks, reals, integers)
            for stage, (started, ended) in zip(self.stages, self.lives, strict=True):
                own |= {array.name: _room(like, array, end - first) for array in started}
                if isinstance(stage, Kernel):
                    launch = self.compiled[id(stage)].run
                    launch(own | by_source if stage.sums_a_tile else own, stretch)
                else:
                    _multiply(stage, own)
                for array in ended:
                    del own[array.name]
        arrays |= {array.name: own[array.name].sum(0) for array in self.totals}


class Runner:
    def __init__(
        self, job: Job, schedule: Schedule, compiled: dict[int, Compiled], chunking: Chunking
    ) -> None:
        """`compiled` goes by the id of a Kernel."""
        self.job, self.schedule = job, schedule
        self._walks = [_Walk(own, compiled, chunking) for own in schedule.passes]
        self._filled = {
            array
            for kernel in schedule.kernels()
            for sink in filter(kernel.fills, kernel.sinks)
            for array in companions(sink)
        }
        self._results = [
            companions(Sink(result.how, result_array(place, result), ()))
            for place, result in enumerate(job.results)
        ]

    def __call__(self, run: Run, inputs: Tensors, tile_bytes: int) -> Tensors:
        like, plan = run.like, run.plan
        arrays = {f"input{n}": _here(t, like) for n, t in enumerate(inputs) if t is not None}
        for array in self.schedule.arrays:
            if array.kind != "chunk":
                rows = {"source": plan.sources, "target": plan.targets, "edge": plan.positions}
                make = _room if array.kind == "edge" or array in self._filled else _blank
                arrays[array.name] = make(like, array, rows[array.kind])
        for walk in self._walks:
            walk(run, arrays, self.schedule.reals, tile_bytes)
        if FAULTS.name in arrays and not is_capturing(like.device) and arrays[FAULTS.name].item():
            raise IndexError("an edge's index is out of range for the table that it looks up")
        results: list[Tensor | None] = []
        notes: list[Tensor | None] = []
        for place, result in enumerate(self.job.results):
            shape, (array, *own) = result.shape(plan), self._results[place]
            if not self.schedule.present[place]:
                results.append(None)
            elif not array.size:
                results.append(like.new_zeros(shape, dtype=result.dtype))
                notes += [like.new_zeros(shape, dtype=note.dtype) for note in result.notes()]
            elif result.kind == "shared":
                first, *rest = (viewed(arrays[v.name], v) for v in self.schedule.totals[place])
                results.append(sum(rest, first).to(result.dtype).contiguous())
            else:
                results.append(_reshaped(arrays.pop(array.name).to(result.dtype), shape))
                notes += [_reshaped(arrays[note.name], shape) for note in own]
        return [*results, *notes]


def _reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Not as a view: autograd would refuse to let the caller write to that in place."""
    return tensor.view(shape).detach()


def _here(tensor: Tensor, like: Tensor) -> Tensor:
    """A scalar of the host's goes to the device without a wait."""
    if tensor.device == like.device:
        return tensor.contiguous()
    return like.new_full((), tensor.item(), dtype=tensor.dtype)


def _multiply(stage: Product | Outer, arrays: Arrays) -> None:
    left, out = arrays[stage.left.name], arrays[stage.out.name]
    if isinstance(stage, Outer):
        left, right = (t.view(len(t) * stage.rows, -1) for t in (left, arrays[stage.right.name]))
        with torch.autocast(out.device.type, enabled=False):  # it leaves calls with `out=` alone
            out.view(left.shape[1], -1).add_(left.T @ right)
        return
    weight = viewed(arrays[stage.weight.name], stage.weight)
    left, out = left.view(-1, len(weight)), out.view(-1, weight.shape[1])
    if stage.bias is None:
        torch.mm(left, weight, out=out)
    else:
        torch.addmm(viewed(arrays[stage.bias.name], stage.bias), left, weight, out=out)
