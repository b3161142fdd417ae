"""Writes a kernel in C++, for template.h.

A block of edges goes through stages. Pointwise values of one size share a loop and stay in
registers, and whatever another stage reads goes to scratch memory. A wide loop takes one edge at a
time. A narrow one runs along the whole block, so that scalars fill the lanes too.
"""

import math
import re
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import torch

from .job import EXTREMA
from .moves import copies_of
from .schedule import Kernel, Sink, companions, piece_of, staged_of
from .toolchain import Target
from .values import COMPARISONS, FUNCTIONS, Array, Strided, Value

_STORED = {
    torch.float32: "float", torch.float64: "double", torch.float16: "Half",
    torch.bfloat16: "BFloat16", torch.int64: "int64_t", torch.int32: "int32_t",
    torch.int16: "int16_t", torch.int8: "int8_t", torch.uint8: "uint8_t", torch.bool: "bool",
}  # fmt: skip
_HELD = _STORED | {torch.bool: "int32_t"}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_RELATIONS = dict(zip(COMPARISONS, ("<", "<=", ">", ">=", "==", "!="), strict=True))
_POINTWISE = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _SYMBOLS.items()},
    **{op: f"convert<int32_t>({{0}} {symbol} {{1}})" for op, symbol in _RELATIONS.items()},
    "shift_right": "{0} >> {1}",
    "neg": "-{0}",
    "not": "~{0}",
    "where": "where({0}, {1}, {2})",
    "cast": "convert<{type}>({0})",
    "to_float16": "to_float16({0})",
    "to_bfloat16": "to_bfloat16({0})",
}
_INDEX = {"source": "source", "target": "target", "edge": "position"}
_SCATTER = "const Launch& launch, const int32_t* source, const int32_t* slots, int count"
_WIDE = 16
"""From this size on, a value's loop takes one edge at a time."""
BLOCK_SLOTS = 48
"""A multiple of every kernel's block, and of a product's patches."""


class Source(NamedTuple):
    text: str
    arrays: list[str]  # in the order in which it takes them
    matrices: dict[str, tuple[Strided, torch.dtype]]  # those among them that the launch must make


def _bytes(dtype: torch.dtype) -> int:
    return max(dtype.itemsize, 4)


def _literal(value: Value) -> str:
    if value.dtype == torch.bool:
        return "-1" if value.detail else "0"
    if not value.dtype.is_floating_point:
        return f"{_HELD[value.dtype]}({value.detail % 2**64}u)"
    special = {"inf": "__builtin_inf()", "-inf": "-__builtin_inf()", "nan": '__builtin_nan("")'}
    return special.get(repr(value.detail), repr(value.detail))


def _fuses(arg: Value, user: Value) -> bool:
    same = (arg.size, arg.varies) == (user.size, user.varies)
    return same and arg.is_pointwise and user.is_pointwise


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _scope(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *_indented(lines), "}"]


def _each_edge(lines: Iterable[str], varies: bool = True) -> list[str]:
    return _scope("for (int e = 0; e < count; ++e)" if varies else "", lines)


class _Writer:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        has_products = any(v.op == "linear" and v not in kernel.loads for v in kernel.values)
        has_products |= any(sink.how == "outer" for sink in kernel.sinks)
        self.block = BLOCK_SLOTS if has_products else BLOCK_SLOTS // 3
        self.arrays: dict[str, torch.dtype] = {}
        self.matrices: dict[str, tuple[Strided, torch.dtype]] = {}
        self.functions: dict[str, str] = {}  # the library's, with their declarations
        self.constants: list[str] = []
        self.stages: dict[bool, list[list[str]]] = {False: [], True: []}  # by whether they vary
        self.scratch: dict[str, tuple[torch.dtype, int]] = {}  # with its number of elements
        self.places: dict[Value, str] = {}  # where the elements of edge `e` are
        self.blocks: dict[tuple[Value, int, bool], str] = {}  # see `block_of`
        self.merges: list[str] = []
        self.scatters: list[str] = []

    def array(self, array: Array) -> str:
        if array.name != "position":  # which every kernel has
            self.arrays[array.name] = array.dtype
        return array.name

    def row(self, array: Array, slot: str = "slot + e") -> str:
        rows = {kind: f"int64_t{{{index}[{slot}]}}" for kind, index in _INDEX.items()}
        rows |= {"shared": "0", "slot": f"({slot})", "tile": f"({slot} - tile)"}
        rows["round"] = f"({slot} - chunk.round_first)"
        return f"{self.array(array)} + {rows.get(array.kind, 'chunk.number')} * {array.size}"

    def matrix(self, view: Strided, dtype: torch.dtype) -> str:
        known = (name for name, own in self.matrices.items() if own == (view, dtype))
        name = next(known, f"matrix{len(self.matrices)}")
        self.matrices[name], self.arrays[name] = (view, dtype), dtype
        return name

    def allocate(self, value: Value, size: int, varies: bool) -> str:
        name = f"s{len(self.scratch)}"
        self.scratch[name] = value.dtype, size * self.block if varies else -(-size // _WIDE) * _WIDE
        self.blocks[value, size, varies] = name
        return name

    def result(self, value: Value) -> str:
        name = self.allocate(value, value.size, value.varies)
        self.places[value] = f"{name} + e * {value.size}" if value.varies else name
        return name

    def block_of(self, value: Value, size: int | None = None, varies: bool = True) -> str:
        """Scratch with `size` elements of the value, for each edge of the block if it `varies`."""
        size = size or value.size
        if (value, size, varies) not in self.blocks:
            to = self.allocate(value, size, varies) + f" + e * {size}" * varies
            copy = f"copy<{_HELD[value.dtype]}, {size}, 1, {int(size == value.size)}>"
            self.stages[varies].append(_each_edge([f"{copy}({to}, {self.places[value]});"], varies))
        return self.blocks[value, size, varies]

    def expression(self, value: Value, args: list[str]) -> str:
        if value.op in _POINTWISE:
            return _POINTWISE[value.op].format(*args, type=_HELD[value.dtype])
        name = value.op + "f" * (value.dtype == torch.float32)
        symbol = value.op in FUNCTIONS and self.target.vector_function(name, value.dtype, len(args))
        if not symbol:
            names = [f"x{place}" for place in range(len(args))]
            call = f"return __builtin_{name}({', '.join(names)});"
            return f"each_lane([](auto {', auto '.join(names)}) {{ {call} }}, {', '.join(args)})"
        whole = f"Vec<{_HELD[value.dtype]}, kWidest<{_HELD[value.dtype]}>>"
        self.functions[symbol] = f"{whole} {symbol}({', '.join([whole] * len(args))})"
        return f"all_lanes({symbol}, {', '.join(args)})"

    def loop(self, values: list[Value], leaving: set[Value], prefetches: list[str]) -> None:
        size, varies = values[0].size, values[0].varies
        operands = list(dict.fromkeys(a for v in values for a in v.args if a not in values))
        lanes = self.target.vector_bytes // max(_bytes(v.dtype) for v in (*values, *operands))
        by_edge = varies and size >= _WIDE
        names = {value: f"v{place}" for place, value in enumerate((*operands, *values))}
        before: list[str] = []
        once, body = list(prefetches), []
        for value in operands:
            declared, kind = f"const auto {names[value]} =", f"<{_HELD[value.dtype]}, {lanes}>"
            if value.size == 1 and (by_edge or not value.varies):
                (once if value.varies else before).append(
                    f"{declared} spread{kind}({self.places[value]});"
                )
            elif by_edge:
                once.append(f"const auto* at_{names[value]} = {self.places[value]};")
                body.append(f"{declared} load{kind}(at_{names[value]} + c);")
            else:
                body.append(f"{declared} load{kind}({self.block_of(value, size, varies)} + c);")
        for value in values:
            own = self.expression(value, [names[arg] for arg in value.args])
            body.append(f"const auto {names[value]} = {own};")
        for value in (value for value in values if value in leaving):
            name = self.result(value)
            body.append(f"store({self.places[value] if by_edge else name} + c, {names[value]});")
        if by_edge:  # the last vector may overlap the one before it
            body.insert(0, f"const int c = next < {size - lanes} ? next : {size - lanes};")
            lines = _scope(f"for (int next = 0; next < {size}; next += {lanes})", body)
            lines = _each_edge([*once, *lines])
        else:
            lines = _scope(f"for (int c = 0; c < {'count * ' * varies}{size}; c += {lanes})", body)
        self.stages[varies].append(_scope("", [*before, *lines]))

    def move(self, value: Value) -> list[str]:
        copies, lines = copies_of(value), []
        source, _, start, outer, inner = copies[0]
        if len(copies) == 1 and outer.count == 1 and inner.from_step == 1:
            self.places[value] = f"{self.places[source]} + {start}"
            return []
        self.result(value)
        for source, to, start, outer, inner in copies:
            lines.append(
                f"for (int i = 0; i < {outer.count}; ++i) "
                f"copy<{_HELD[value.dtype]}, {inner.count}, {inner.to_step}, {inner.from_step}>("
                f"{self.places[value]} + {to} + i * {outer.to_step}, "
                f"{self.places[source]} + {start} + i * {outer.from_step});"
            )
        return _each_edge(lines, value.varies)

    def reduce(self, value: Value) -> list[str]:
        how, outer, count, inner = value.detail
        given, to = self.block_of(value.args[0], None, value.varies), self.result(value)
        how, groups = how.title(), outer * (self.block if value.varies else 1)
        if inner == 1:
            return [f"reduce_runs<{how}, {groups}, {count}>({to}, {given});"]
        rows = f"{to} + g * {inner}, {given} + g * {count * inner}, {count}"
        line = f"reduce_rows<{how}, {inner}, {inner}>({rows});"
        return _scope(f"for (int g = 0; g < {groups}; ++g)", [line])

    def linear(self, value: Value) -> list[str]:
        rows, weight, bias = value.detail
        (k, n), held = weight.shape, _HELD[value.dtype]
        given, to = self.block_of(value.args[0]), self.result(value)
        product = f"Product<{held}, {n}, {k}, 1, false>::run<{self.block * rows}>"
        lines = [f"{product}({to}, {given}, {self.matrix(weight, value.dtype)}, {k});"]
        if bias is not None:
            line = f"add<{held}, {n}>({to} + i * {n}, {self.matrix(bias, value.dtype)});"
            lines += _scope(f"for (int i = 0; i < count * {rows}; ++i)", [line])
        return lines

    def compute(self, value: Value) -> None:
        """Any but a pointwise value."""
        lines, held = [], _HELD[value.dtype]
        if value in self.kernel.loads:
            self.places[value] = self.row(self.kernel.loads[value])
        elif value.op in ("number", "constant"):
            numbers = "reals" if value.dtype.is_floating_point else "integers"
            own = _literal(value) if value.op == "constant" else f"launch.{numbers}[{value.detail}]"
            self.places[value] = f"&c{len(self.constants)}"
            self.constants.append(f"const {held} c{len(self.constants)} = {own};")
        elif value.op == "iota":
            lines = [f"for (int c = 0; c < {value.size}; ++c) {self.result(value)}[c] = c;"]
        elif value.op == "look_up":
            start, table = (self.places[arg] for arg in value.args)
            self.places[value] = f"{table} + *({start})"
        else:
            lines = {"move": self.move, "reduce": self.reduce, "linear": self.linear}[value.op](
                value
            )
        self.stages[value.varies] += [lines] if lines else []

    def sink(self, sink: Sink) -> list[str]:
        how, array, (value, *others), offset, rows, _ = sink
        size, held, given = value.size, _HELD[value.dtype], self.places[value]
        if how == "store":
            return _each_edge([f"copy<{held}, {size}>({self.row(array)}, {given});"])
        if how == "outer":
            m, n = size // rows, others[0].size // rows
            factors = f"{self.block_of(value)}, {self.block_of(others[0])}, count * {rows}"
            return [f"Product<{held}, {n}, 1, {m}, true>::run<{m}>({self.row(array)}, {factors});"]
        if array.kind == "chunk":
            lines = [
                f"{held} total[{size}];",
                f"reduce_rows<Sum, {size}, {size}>(total, {self.block_of(value)}, count);",
                f"add<{held}, {size}>({self.row(array)} + {offset}, total);",
            ]
            return _scope("", lines)
        if array.kind != self.kernel.by:
            staged = staged_of(array)
            both = f"{self.array(array)}, {self.array(staged)}"
            self.scatters.append(f"scatter<{held}, {size}>({both}, source, slots, count);")
            return _each_edge([f"copy<{held}, {size}>({self.row(staged)}, {given});"])
        pairs = [(self.array(own), self.array(piece_of(own))) for own in companions(sink)]
        own = ", ".join(f"chunk.row<{size}>({a}, {b}, {array.kind}[slot + e])" for a, b in pairs)
        whole = ", ".join(f"{a} + int64_t{{chunk.resumed}} * {size}" for a, _ in pairs)
        piece = ", ".join(f"{b} + chunk.number * {size}" for _, b in pairs)
        if self.kernel.fills(sink):
            begin = [
                f"begin_rows<{size}>({a}, launch, {array.kind}, slot, count);" for a, _ in pairs
            ]
            self.stages[True].insert(0, begin)  # early, so that the lines arrive meanwhile
        if how not in EXTREMA:
            self.merges.append(f"merge_sum<{held}, {size}>({whole}, {piece});")
            return _each_edge([f"add<{held}, {size}>({own}, {given});"])
        extremum = f"Extremum<{held}, {size}, {str(how in ('max', 'amax')).lower()}>"
        self.merges.append(f"{extremum}{{{whole}}}.merge({{{piece}}});")
        return _each_edge([f"{extremum}{{{own}}}.take_edge({given}, position[slot + e]);"])

    def prefetches(self) -> list[str]:
        """Of the rows that the next block reads or writes out of order."""
        stored = [sink.array for sink in self.kernel.sinks if sink.how == "store"]
        arrays = [*self.kernel.loads.values(), *stored]
        far = [array for array in arrays if array.kind in _INDEX and array.kind != self.kernel.by]
        ahead = f"slot + e + {max(self.block, 32)}"
        lines = [f"prefetch<{array.size}>({self.row(array, 'ahead')});" for array in far]
        return [f"const int64_t ahead = {ahead} < last ? {ahead} : last;", *lines] if far else []

    def write_stages(self) -> None:
        """Each value is computed as late as it can be, so that it joins its users' loop."""
        kernel = self.kernel
        height = dict.fromkeys(kernel.values, 0)
        edges = [(a, v) for v in reversed(kernel.values) if v not in kernel.loads for a in v.args]
        for arg, user in edges:
            joins = _fuses(arg, user) and arg not in kernel.loads
            height[arg] = max(height[arg], height[user] + (not joins))
        leaving = {value for sink in kernel.sinks for value in sink.values}
        leaving |= {arg for arg, user in edges if height[arg] != height[user]}
        groups: dict[tuple[int, int, bool] | Value, list[Value]] = {}
        for value in sorted(kernel.values, key=lambda value: -height[value]):
            is_loop = value.is_pointwise and value not in kernel.loads
            key = (height[value], value.size, value.varies) if is_loop else value
            groups.setdefault(key, []).append(value)
        loops = [own for key, own in groups.items() if isinstance(key, tuple)]
        wide = [own for own in loops if own[0].varies and own[0].size >= _WIDE]
        longest = max(wide, key=lambda own: len(own) * own[0].size, default=None)
        if longest is None:
            self.stages[True].append(_each_edge(self.prefetches()))
        for key, own in groups.items():
            if isinstance(key, tuple):
                self.loop(own, leaving, self.prefetches() if own is longest else [])
            else:
                self.compute(own[0])
        for sink in kernel.sinks:
            lines = self.sink(sink)
            self.stages[True].append(lines)

    def lay_out_scratch(self) -> tuple[list[str], int]:
        """Values whose lives do not overlap share memory, so that a block stays in the cache."""
        lives: dict[str, tuple[float, float]] = {}
        for number, stage in enumerate([chain(*self.stages[False]), *self.stages[True]]):
            for name in re.findall(r"\bs\d+\b", "\n".join(stage)):
                first = lives.get(name, (number,))[0]
                lives[name] = first, number if first else math.inf
        taken: list[tuple[int, int, float]] = []  # first byte, end, last stage
        lines, total = [], 0
        for name, (first, last) in lives.items():
            dtype, elements = self.scratch[name]
            start, size = 0, elements * _bytes(dtype)
            taken = sorted(entry for entry in taken if entry[2] >= first)
            for begin, end, _ in taken:
                start = start if start + size <= begin else max(start, end)
            taken.append((start, start + size, last))
            total = max(total, start + size)
            lines.append(
                f"auto* const {name} = reinterpret_cast<{_HELD[dtype]}*>(scratch + {start});"
            )
        return lines, total


def write(kernel: Kernel, target: Target) -> Source:
    """All of its text is ours. Names are numbered, and of the user's it holds only integers."""
    writer = _Writer(kernel, target)
    writer.write_stages()
    scratch, scratch_bytes = writer.lay_out_scratch()
    arrays = [
        f"auto* const {name} = static_cast<{_STORED[dtype]}*>(launch.arrays[{place}]);"
        for place, (name, dtype) in enumerate(writer.arrays.items())
    ]
    block = [
        f"const int count = chunk.end - slot < {writer.block} ? chunk.end - slot : {writer.block};"
    ]
    block += [line for stage in writer.stages[True] for line in stage]
    walk = [
        *(f"const int32_t* const {index} = launch.{index};" for index in _INDEX.values()),
        "const int64_t tile = launch.first, last = launch.end - 1;",
        *arrays,
        *scratch,
        *writer.constants,
        *(line for stage in writer.stages[False] for line in stage),
        *_scope(
            f"for (int64_t slot = chunk.first; slot < chunk.end; slot += {writer.block})", block
        ),
    ]
    members = [
        f"static constexpr int64_t kScratchBytes = {scratch_bytes};",
        f"static constexpr bool kScatters = {int(bool(writer.scatters))};",
        f"static const int32_t* rows(const Launch& launch) {{ return launch.{kernel.by}; }}",
        *_scope("static void walk(const Launch& launch, const Chunk chunk, char* scratch)", walk),
        *_scope(
            "static void merge(const Launch& launch, const Chunk chunk)", [*arrays, *writer.merges]
        ),
        *_scope(f"static void scatter_staged({_SCATTER})", [*arrays, *writer.scatters]),
    ]
    lines = [
        *(f'extern "C" __attribute__((const, nothrow)) {f};' for f in writer.functions.values()),
        *("namespace {", "struct Kernel {", *_indented(members), "};", "}"),
        'extern "C" bool dm_generated(const Launch* launch) { return run<Kernel>(*launch); }',
    ]
    return Source("\n".join(lines) + "\n", list(writer.arrays), writer.matrices)
