"""Writes a kernel in Triton, and launches it.

A program walks a few chunks of slots side by side, one edge of each in a turn. A value is
`[chunks, its size up to a power of 2]`, or has one row if all edges share it. The chunks are
equally long whatever the rows, so hubs need no list of work. As in template.h, a row that began in
an earlier chunk goes to a piece.
"""

import functools
import hashlib
import linecache
from typing import NamedTuple

import torch
import triton

from ..backends.triton import INTERPRETED, Triton
from .job import EXTREMA, NO_WINNER
from .launch import Arrays, Chunking, Compiled, Stretch
from .moves import Copy, copies_of
from .schedule import Kernel, Sink, blank_of, companions, piece_of
from .triton_template import NAMES, blank_empty_rows_kernel, merge_pieces_kernel
from .values import COMPARISONS, FUNCTIONS, Array, Value

CHUNKING = Chunking(1, least_slots=4 if INTERPRETED else 16, least_chunks=4096, most_bytes=16 << 20)

_UNFUSED: dict[str, int] = {"enable_fp_fusion": False}
"""A value must be the same in every kernel that computes it, so nothing is contracted."""

_TYPES = {
    torch.float32: "tl.float32", torch.float64: "tl.float64", torch.int32: "tl.int32",
    torch.int64: "tl.int64", torch.bool: "tl.int1",
}  # fmt: skip
_SYMBOLS = {"and": "&", "or": "|", "xor": "^", "shift_right": ">>"}
_SYMBOLS |= dict(zip(COMPARISONS, ("<", "<=", ">", ">=", "==", "!="), strict=True))
_POINTWISE = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _SYMBOLS.items()},
    **{op: f"tl.{op}({{0}}, {{1}}, sanitize_overflow=False)" for op in ("add", "sub", "mul")},
    **{op: f"library.{op}({{all}})" for op in (*FUNCTIONS, "floor", "ceil", "trunc", "rint")},
    "div": "divide({0}, {1})",
    "sqrt": "square_root({0})",
    "neg": "{0} * -1",
    "not": "~{0}",
    "where": "tl.where({0}, {1}, {2})",
    "cast": "{0}.to({type})",
    "to_float16": "{0}.to(tl.float16).to(tl.float32)",
    "to_bfloat16": "to_bfloat16({0})",
}
_INDEX = {"source": "source", "target": "target", "edge": "position"}
_WARP, _WARPS, _MOST_WARPS = 32, 4, 16
COLUMNS = 4
"""Of the widest value, for each thread. With more, half precision would get a layout of its own."""
_MERGED_COLUMNS, _BLANKED_ROWS = 128, 32
_MOST_REGISTERS, _BLOCK_REGISTERS = 255, 65536
_padded = triton.next_power_of_2


class Source(NamedTuple):
    text: str
    arrays: list[str]  # in the order in which it takes them
    numbers: list[Value]  # likewise, after the slots
    chunks: int  # of one program
    warps: int


def _within(copy: Copy, size: int, column: str) -> tuple[str, str]:
    """Which columns a copy writes, and where each comes from. Kept simple for Triton's analysis."""
    outer, inner = copy.outer, copy.inner
    rest = f"({column} - {copy.to})" if copy.to else column
    tests, terms = [f"({column} >= {copy.to})"] * (copy.to > 0), [str(copy.start)]
    if outer.count > 1:
        tests.append(f"({rest} < {outer.count * outer.to_step})")
        terms.append(f"{rest} // {outer.to_step} * {outer.from_step}")
        rest = f"({rest} % {outer.to_step})"
    if inner.to_step > 1:
        tests.append(f"({rest} % {inner.to_step} == 0)")
        rest = f"({rest} // {inner.to_step})"
    tests.append(f"({rest} < {inner.count})")
    terms.append(rest if inner.from_step == 1 else f"{rest} * {inner.from_step}")
    is_whole = outer.count * inner.count == size
    return f"({column} < {size})" if is_whole else " & ".join(tests), " + ".join(terms)


class _Writer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        widest = _padded(max(v.size for v in kernel.values if v.varies or v not in kernel.loads))
        self.warps = min(max(widest // (COLUMNS * _WARP), _WARPS), _MOST_WARPS)
        threads = self.warps * _WARP
        self.chunks = 16 if INTERPRETED else min(max(threads * COLUMNS // widest, 1), threads)
        self.arrays: dict[str, None] = dict.fromkeys(_INDEX.values())
        self.numbers: list[Value] = []
        self.lines: dict[bool, list[str]] = {False: [], True: []}  # by whether they are in the loop
        self.after: list[str] = []
        self.names: dict[Value, str] = {}
        self.pointers: dict[Value, str] = {}  # to the rows of those that lie in memory
        self._known: dict[str, str] = {}

    def let(self, expression: str, varies: bool = False) -> str:
        if expression not in self._known:
            self._known[expression] = f"v{len(self._known)}"
            self.lines[varies].append(f"{self._known[expression]} = {expression}")
        return self._known[expression]

    def columns(self, size: int) -> str:
        return self.let(f"tl.arange(0, {_padded(size)})[None, :]")

    def shape(self, value: Value, *columns: int) -> tuple[int, ...]:
        return (self.chunks if value.varies else 1, *(columns or [_padded(value.size)]))

    def row(self, array: Array) -> str:
        self.arrays[array.name] = None
        if array.kind == "shared":
            return array.name
        row = {"slot": "slot", "tile": "(slot - first)", "chunk": "chunk"}.get(array.kind)
        row = row or self.let(f"tl.load({_INDEX[array.kind]} + slot)", True)
        return f"{array.name} + {row}.to(tl.int64) * {array.size}"

    def take(self, value: Value, index: str, wanted: str) -> str:
        """Some columns of a value. Those that are not wanted are arbitrary."""
        if value in self.pointers:
            loaded = f"tl.load({self.pointers[value]} + ({index}), {wanted})"
            return self.let(f"{loaded}.to({_TYPES[value.dtype]})", value.varies)
        if value.size == 1:
            return self.names[value]
        return self.let(
            f"take({self.names[value]}, {self.let(f'tl.where({wanted}, {index}, 0)')})",
            value.varies,
        )

    def name(self, value: Value) -> str:
        if value not in self.pointers:
            return self.names[value]
        column = self.columns(value.size)
        return self.take(
            value,
            column,
            "None" if value.size == _padded(value.size) else f"{column} < {value.size}",
        )

    def move(self, value: Value) -> str:
        column, copies, result = self.columns(value.size), copies_of(value), ""
        for source in value.args:
            (wanted, index), *others = (
                _within(c, value.size, column) for c in copies if c.source is source
            )
            for inside, own in others:
                index = self.let(f"tl.where({inside}, {own}, {index})")
                wanted = self.let(f"{wanted} | {inside}")
            part = self.name(source) if source.size == 1 else self.take(source, index, wanted)
            result = (
                self.let(f"tl.where({wanted}, {part}, {result})", value.varies) if result else part
            )
        return f"tl.broadcast_to({result}, {self.shape(value)})"

    def reduce(self, value: Value) -> str:
        (given,), (how, outer, count, inner) = value.args, value.detail
        padded = tuple(map(_padded, (outer, count, inner)))
        column = self.columns(padded[0] * padded[1] * padded[2])
        if inner == padded[2] and (count == padded[1] or outer == 1):
            wanted, terms = f"{column} < {given.size}", self.name(given)
        else:
            o, k, i = (
                f"{column} // {padded[1] * padded[2]}",
                f"{column} // {padded[2]} % {padded[1]}",
                f"{column} % {padded[2]}",
            )
            wanted = self.let(f"({o} < {outer}) & ({k} < {count}) & ({i} < {inner})")
            terms = self.take(given, f"({o} * {count} + {k}) * {inner} + {i}", wanted)
        neutral = "0" if how == "sum" else 'float("-inf")'
        terms = f"tl.where({wanted}, {terms}, {neutral})"
        if outer == inner == 1:
            return f"tl.{how}({terms}, 1, keep_dims=True)"
        total = f"tl.{how}(tl.reshape({terms}, {self.shape(value, *padded)}), 2)"
        total = f"tl.reshape({total}, {self.shape(value, padded[0] * padded[2])})"
        if inner == padded[2] or outer == 1:
            return total
        column = self.columns(value.size)
        index = f"{column} // {inner} * {padded[2]} + {column} % {inner}"
        return f"take({total}, {self.let(f'tl.where({column} < {value.size}, {index}, 0)')})"

    def expression(self, value: Value) -> str:
        kind = _TYPES[value.dtype]
        if value.op == "number":
            self.numbers.append(value)
            return f"tl.full((1, 1), number{len(self.numbers) - 1}, {kind})"
        if value.op == "constant":
            scalar = (
                f'float("{value.detail}")' if value.dtype.is_floating_point else int(value.detail)
            )
            return f"tl.full((1, 1), {scalar}, {kind})"
        if value.op == "iota":
            return self.columns(value.size)
        if not value.is_pointwise:
            return {"move": self.move, "reduce": self.reduce}[value.op](value)
        args = [self.name(arg) for arg in value.args]
        return _POINTWISE[value.op].format(*args, all=", ".join(args), type=kind)

    def compute(self, value: Value) -> None:
        if value in self.kernel.loads:
            self.pointers[value] = self.row(self.kernel.loads[value])
        elif value.op == "look_up":
            start, table = value.args
            self.pointers[value] = f"{self.pointers[table]} + {self.name(start)}"
        else:
            self.names[value] = self.let(self.expression(value), value.varies)

    def sink(self, number: int, sink: Sink) -> None:
        how, array, (value,), offset, *_ = sink
        column, given, body = self.columns(value.size), self.name(value), self.lines[True]
        inside, shape = f"({column} < {value.size})", (self.chunks, _padded(value.size))
        if how == "store":
            given = f"tl.broadcast_to({given}, {shape})"
            body.append(f"store_rounded({self.row(array)} + {column}, {given}, is_edge & {inside})")
            return
        total, winner, ties = own = [f"{name}{number}" for name in ("total", "winner", "ties")]
        self.lines[False].append(f"{total} = tl.zeros({shape}, {_TYPES[value.dtype]})")
        if array.kind == "chunk":
            self.arrays[array.name] = None
            body.append(f"{total} += tl.where(is_edge, {given}, 0)")
            at = (
                f"{array.name} + tl.program_id(0).to(tl.int64) * {array.size} + {offset} + {column}"
            )
            added = f"tl.load({at}, {inside}) + tl.sum({total}, 0, keep_dims=True)"
            self.after.append(f"tl.store({at}, {added}, {inside})")
            return
        if how in EXTREMA:
            self.lines[False] += [
                f"{name} = tl.full({shape}, {NO_WINNER}, tl.int32)" for name in (winner, ties)
            ]
            position = self.let("tl.load(position + slot)", True)
            taken = f"{given}, {position}, 1, {how in ('max', 'amax')}"
            body.append(f"{', '.join(own)} = keep_extremum({', '.join(own)}, {taken})")
        else:
            body.append(f"{total} += {given}")
        for name, whole in zip(own, companions(sink), strict=False):
            to, when = f"{self.row(whole)} + {column}", f"ends_row & {inside}"
            earlier = f" + tl.load({to}, {when})" * self.kernel.sums_a_tile
            body.append(f"tl.store({to}, {name}{earlier}, {when})")
            to = f"{self.row(piece_of(whole))} + {column}"
            body.append(f"tl.store({to}, {name}, ends_piece & {inside})")
        name, blank = (winner, NO_WINNER) if how in EXTREMA else (total, 0)
        body.append(f"{name} = tl.where(is_last, {blank}, {name})")


def write(kernel: Kernel) -> Source:
    """All of its text is ours. Names are numbered, and of the user's it holds only integers."""
    writer, rows = _Writer(kernel), kernel.by
    row = writer.let(f"tl.load({rows} + slot)", True)
    writer.lines[True] += [
        f"is_last = is_edge & (tl.load({rows} + slot + 1, turn + 1 < count, -1) != {row})",
        f"ends_piece, ends_row = is_last & ({row} == resumed), is_last & ({row} != resumed)",
    ]
    for value in kernel.values:
        writer.compute(value)
    for number, sink in enumerate(kernel.sinks):
        writer.sink(number, sink)
    data = {"first": "tl.int32", "end": "tl.int32", "chunk_slots": "tl.int32"}
    for place, value in enumerate(writer.numbers):
        data[f"number{place}"] = "tl.float64" if value.dtype.is_floating_point else "tl.int64"
    loop = [
        "is_edge = turn < count",
        "slot = tl.where(is_edge, begin + turn, first)",
        *writer.lines[True],
    ]
    body = [
        f"chunk = tl.arange(0, {writer.chunks})[:, None]",
        f"chunk = chunk + tl.program_id(0).to(tl.int64) * {writer.chunks}",
        "begin = tl.minimum(chunk * chunk_slots + first, end).to(tl.int32)",
        "count = tl.minimum(-begin + end, chunk_slots)",
        f"resumed = tl.load({rows} + begin - 1, begin > 0, -1)",
        *writer.lines[False],
        "turn = 0",
        "while turn < chunk_slots:",
        *(f"    {line}" for line in (*loop, "turn += 1")),
        *writer.after,
    ]
    parameters = [*writer.arrays, *(f"{name}: {kind}" for name, kind in data.items())]
    lines = [
        f"@triton.jit(do_not_specialize={list(data)})",
        f"def generated_kernel({', '.join(parameters)}):",
        *(f"    {line}" for line in body),
    ]
    return Source(
        "\n".join(lines) + "\n", list(writer.arrays), writer.numbers, writer.chunks, writer.warps
    )


@functools.cache
def _function_of(text: str) -> triton.JITFunction:
    """Triton reads a function's source through `linecache`, and has a cache on disk of its own."""
    name = f"<dropmessage {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(True), name
    scope = {"__name__": __name__, **NAMES}
    exec(compile(text, name, "exec"), scope)
    return scope["generated_kernel"]


def compile_kernel(kernel: Kernel, backend: Triton) -> Compiled:
    source = write(kernel)
    function = _function_of(source.text)
    by_row = [sink for sink in kernel.sinks if sink.array.kind == kernel.by]
    merged = [(s, [a.name for own in companions(s) for a in (own, piece_of(own))]) for s in by_row]
    filled = [array for sink in filter(kernel.fills, by_row) for array in companions(sink)]
    warps = max(source.warps * _WARP // backend.target.warp_size, 1)

    options = _UNFUSED | {"num_warps": warps}
    if backend.target.backend == "cuda":  # left to itself, ptxas spills to gain occupancy
        options["maxnreg"] = min(_BLOCK_REGISTERS // (warps * _WARP), _MOST_REGISTERS)

    def run(arrays: Arrays, stretch: Stretch) -> None:
        rows, slots = arrays[kernel.by], stretch[:3]
        chunks = triton.cdiv(stretch.end - stretch.first, stretch.chunk_slots)
        numbers = [
            (stretch.reals if value.dtype.is_floating_point else stretch.integers)[value.detail]
            for value in source.numbers
        ]
        for array in filled if stretch.first == 0 else ():
            out = arrays[array.name]
            grid = (triton.cdiv(len(out), _BLANKED_ROWS), triton.cdiv(array.size, _MERGED_COLUMNS))
            sizes = {"ROWS": _BLANKED_ROWS, "COLUMNS": _MERGED_COLUMNS, "BLANK": blank_of(array)}
            blanked = (arrays["ptr"], out, *out.shape)
            backend.start(blank_empty_rows_kernel, rows.device, grid, blanked, _UNFUSED | sizes)
        arguments = (*(arrays[name] for name in source.arrays), *slots, *numbers)
        backend.start(
            function, rows.device, (triton.cdiv(chunks, source.chunks),), arguments, options
        )
        for sink, names in merged:
            tensors = (*(arrays[name] for name in names), *[None] * (6 - len(names)))
            grid = (chunks, triton.cdiv(sink.array.size, _MERGED_COLUMNS))
            fixed = {"LARGEST": sink.how in ("max", "amax"), "COLUMNS": _MERGED_COLUMNS}
            arguments = (rows, *slots, sink.array.size, *tensors)
            backend.start(
                merge_pieces_kernel,
                rows.device,
                grid,
                arguments,
                options | fixed | {"num_warps": 1},
            )

    return Compiled(run, source.chunks)
