"""A program of row-wise steps, run in tiles. It is text, so a registered op can take it.

The text is JSON. Among arguments, `{"input": n}` and `{"step": n}` stand for the rows of an input
and the result of a step, and `{"dtype": name}` for a dtype.
"""

import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.interface import Call, real_dtype
from ..graph.edges import Edges
from ..graph.plan import Plan
from ..graph.tiles import Tile, tiles_of
from ..mask import KEEP_ALL, Mask
from ..torch_internals import autograd_in_a_kernel, is_eager
from . import sinks, traced
from .rowwise import OPERATIONS
from .tiles import InTiles, Job, Result, Tensors, backward_of, tile_bytes


class Sink(NamedTuple):
    how: str  # "edges", "moments" or one of sinks.PARTS
    values: list[Any]
    mask: list[Any]  # the fields of a Mask, or none
    columns: list[int]
    dtype: torch.dtype

    def result(self, plan: Plan) -> Result:
        if self.how == "moments":
            return Result("shared", (2, *self.columns), real_dtype(self.dtype))
        kind, rows = ("edge", plan.positions) if self.how == "edges" else ("row", plan.targets)
        return Result(kind, (rows, *self.columns), self.dtype)

    def results_in_tiles(self, plan: Plan, tiles: int) -> list[Result]:
        kind, shape, dtype = self.result(plan)
        if self.how == "moments":
            return [Result("tile", (tiles, *shape), dtype)]
        of_pieces = Result("tile", (tiles, *self.columns), real_dtype(dtype))
        return [Result(kind, shape, dtype), *[of_pieces] * sinks.PARTS.get(self.how, 0)]


class Program(NamedTuple):
    inputs: list[str]  # their kinds, as in a Job
    steps: list[Any]  # each an operation's name, its arguments and its keywords
    sinks: list[Sink]
    row_bytes: int  # of the widest value
    autocast: torch.dtype | None


class _Value(int):
    pass


def _decode(found: dict[str, Any]) -> Any:
    """The inputs come last among a tile's values, in reverse."""
    ((key, value),) = found.items()
    return getattr(torch, value) if key == "dtype" else _Value(value if key == "step" else ~value)


@functools.lru_cache(256)
def read_program(text: str) -> Program:
    inputs, steps, ends, *rest = json.loads(text, object_hook=_decode)
    steps = [(name, arguments, dict(keywords)) for name, arguments, keywords in steps]
    return Program(inputs, steps, [Sink(*sink) for sink in ends], *rest)


def _run_tile(program: Program, backend: str, tile: Tile, inputs: Tensors) -> Tensors:
    values: list[Any] = [*[None] * len(program.steps), *reversed(inputs)]
    device = tile.source.device.type

    def given(arguments: list[Any]) -> list[Any]:
        return [values[a] if type(a) is _Value else a for a in arguments]

    with torch.autocast(device, program.autocast, program.autocast is not None, False):
        for place, (name, arguments, keywords) in enumerate(program.steps):
            if name == "drop":
                rows, *mask = given(arguments)
                values[place] = sinks.send_rows(Call(tile.to_itself, Mask(*mask), backend), rows)
            else:
                values[place] = OPERATIONS[name](*given(arguments), **keywords)

    results: list[Tensor | None] = []
    sums = sinks.TileSums(tile, backend)
    for how, numbers, mask, _, _ in program.sinks:
        rows = given(numbers)
        if how not in sinks.PARTS:
            results.append(rows[0] if how == "edges" else sinks.moments(rows[0]))
            continue
        parts = sums.parts(how, rows, Mask(*given(mask)))
        finished, absent = None if tile.is_piece else sinks.finish(how, parts), [None]
        results += [finished, *(parts if tile.is_piece else absent * sinks.PARTS[how])]
    return results


def _with_hubs(how: str, out: Tensor, parts: Sequence[Tensor], tiles: Sequence[Tile]) -> Tensor:
    runs = [list(run) for _, run in itertools.groupby(tiles, lambda tile: tile.rows.start)]
    of_runs = zip(runs, *[part.split([len(run) for run in runs]) for part in parts], strict=True)
    hubs = {
        run[0].rows.start: sinks.finish(how, sinks.merge(how, pieces))
        for run, *pieces in of_runs
        if run[0].is_piece
    }
    rows = torch.cat(list(hubs.values())).to(out.dtype)
    return out.index_copy_(0, torch.tensor(list(hubs), device=out.device), rows)


def _run(program: Program, for_values: bool, call: Call, inputs: Tensors) -> list[Tensor]:
    """Without `for_values` only the results' derivatives are right, which spares a pass."""
    most = tile_bytes(call.plan.edges.edge_index.device) // program.row_bytes
    tiles = tiles_of(call.plan, most)
    results = [sink.results_in_tiles(call.plan, len(tiles)) for sink in program.sinks]
    function = functools.partial(_run_tile, program, call.backend)
    job = Job(function, program.inputs, [*itertools.chain(*results)], tiles, call.backend)
    pieces = [tile for tile in tiles if tile.is_piece]
    whole = for_values or any(sink.how == "moments" for sink in program.sinks)
    found, outs = iter(InTiles.apply(job, tiles if whole else pieces, *inputs)), []
    for (how, *_), own in zip(program.sinks, results, strict=True):
        out, *parts = itertools.islice(found, len(own))
        if how == "moments":
            out = sinks.merge_moments(out, tiles)
        outs.append(_with_hubs(how, out, parts, tiles) if parts and pieces else out)
    return outs


def _wanted(derivatives: str) -> list[list[bool]]:
    """Each word is one differentiation, with a 1 for each tensor whose gradient is wanted."""
    return [[digit == "1" for digit in word] for word in derivatives.split()]


def _fake(text: str, derivatives: str, tensors: list[Tensor], *graph: Any) -> list[Tensor]:
    if derivatives:
        wanted = itertools.compress(tensors, _wanted(derivatives)[-1])
        return [tensor.new_empty(tensor.shape) for tensor in wanted]
    results = [sink.result(traced.unflatten(graph)[0].plan) for sink in read_program(text).sinks]
    return [graph[0].new_empty(shape, dtype=dtype) for _, shape, dtype in results]


def _kernel(text: str, derivatives: str, tensors: list[Tensor], *graph: Any) -> list[Tensor]:
    function: Any = functools.partial(_run, read_program(text), not derivatives)
    for wanted in _wanted(derivatives):
        function = backward_of(function, wanted)
    with autograd_in_a_kernel(), torch.no_grad():
        found = function(traced.unflatten(graph, resolve=True)[0], tensors)
    blanks = _fake(text, derivatives, tensors, *graph) if None in found else found
    return [blank.zero_() if t is None else t for t, blank in zip(found, blanks, strict=True)]


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.text, ctx.derivatives, tensors, *ctx.graph = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    wanted = ctx.needs_input_grad[2]
    derivatives = f"{ctx.derivatives} {''.join(str(int(needed)) for needed in wanted)}"
    found = iter(_op(ctx.text, derivatives, [*ctx.saved_tensors, *grads], *ctx.graph))
    of_tensors = [next(found) if needed else None for needed in wanted]
    return None, None, of_tensors, *[None] * len(ctx.graph)


_op = traced.define(
    f"in_tiles(str program, str derivatives, Tensor[] tensors, {traced.RAW}) -> Tensor[]",
    _kernel,
    _fake,
    derivative=(_save, _backward),
)


def run_program(text: str, plan: Plan, backend: str, inputs: list[Tensor]) -> list[Tensor]:
    """One result for each sink."""
    call = Call(plan, KEEP_ALL, backend)
    if is_eager(*inputs) and type(plan.edges) is Edges:
        return _run(read_program(text), True, call, inputs)
    return torch.ops.dropmessage.in_tiles.default(text, "", inputs, *traced.flatten(call))
