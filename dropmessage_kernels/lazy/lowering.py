"""Computes what is asked of a record's steps: in a kernel if there is one, and else in tiles."""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_true, guard_scalar

from ..backends.interface import REAL, Call
from ..mask import KEEP_ALL, Mask
from ..ops.program import run_program
from ..ops.rowwise import VIEWS
from ..ops.sinks import MASKING
from . import kernels
from .record import NARROW, Record, Step, ancestry

_HARMLESS = (*VIEWS, "cast", "neg", "clone", "repeat", "cat")  # backward multiplies with nothing


class Wanted(NamedTuple):
    how: str  # as in a program's Sink
    steps: list[Step]


def on_nodes(record: Record, step: Step) -> Tensor:
    """The value of a step that depends on one end alone, for each node instead of each edge."""
    for earlier in ancestry([step]):
        if earlier.nodes is None and not earlier.parents:
            earlier.nodes = earlier.args[0], not torch.is_grad_enabled()
        elif earlier.nodes is None:
            earlier.nodes = _apply_to_nodes(record, earlier)
    assert step.nodes is not None
    return step.nodes[0]


def _safe_to_keep(record: Record, nodes: Tensor) -> Tensor:
    """A gather keeps nothing for backward, so stock PyG allows `x += conv(x)`. A product that the
    layer has just made is not worth the copy: autograd raises if that changes."""
    if torch.compiler.is_compiling() or not record.modes[0]:
        return nodes
    is_product = nodes.grad_fn is not None and nodes.grad_fn.name().startswith(("Addmm", "Mm"))
    if is_product or (nodes.is_leaf and nodes.requires_grad):
        return nodes
    if id(nodes) not in record.copies:
        record.copies[id(nodes)] = nodes, nodes.clone()
    return record.copies[id(nodes)][1]


def _apply_to_nodes(record: Record, step: Step) -> tuple[Tensor, bool]:
    """Also whether the result has no rows that could spoil a gradient without being read."""
    parents: Any = step.parents
    for parent in parents if step.op not in _HARMLESS else []:
        if not parent.nodes[1]:
            nodes = record.ends.without_unread(parent.nodes[0], step.end)
            parent.nodes = _safe_to_keep(record, nodes) if nodes is parent.nodes[0] else nodes, True
    value = step.apply(lambda parent: parent.nodes[0], record.ends)  # type: ignore[index]
    return value, all(parent.nodes[1] for parent in parents)


def _compute(record: Record, step: Step) -> Tensor:
    return on_nodes(record, step) if step.rows is None else step.rows


def _pays_on_nodes(record: Record, step: Step) -> bool:
    """The compiler may not know the count of edges, as after `remove_self_loops`."""
    return step.end != "edge" and guard_or_true(record.ends.nodes[step.end] < record.edges)


def _columns_side_by_side(record: Record, step: Step) -> list[Step] | None:
    """The parts of a concatenation along the last axis, also after the same index on each."""
    if step.rows is None and step.op == "cat" and step.options["dim"] == len(step.columns):
        return [p for part in step.parents for p in _columns_side_by_side(record, part) or [part]]
    if (
        step.rows is None
        and step.op == "index"
        and len(step.args[1]) <= len(step.parents[0].columns)
    ):
        parts = _columns_side_by_side(record, step.parents[0])
        return parts and [record.step("index", part, step.args[1]) for part in parts]
    return None


def split_linear(record: Record, step: Step) -> Step:
    """Linear(cat(...)) as a sum, in which the parts of each end meet their weights on the nodes.

    Not in half precision: one product rounds its sum once, and parts that cancel would lose digits.
    """
    is_wide = step.dtype in (torch.float32, torch.float64)
    if step.cheaper is not None or step.op != "linear" or step.rows is not None or not is_wide:
        return step.cheaper or step
    x, weight, bias = step.args
    groups: dict[str, list[Any]] = {"source": [], "target": [], "edge": []}
    start = 0
    for part in _columns_side_by_side(record, x) or []:
        size = part.columns[-1]
        moves = _pays_on_nodes(record, part) and size > NARROW
        part = part if part.dtype == x.dtype else record.step("cast", part, x.dtype)
        groups[part.end if moves else "edge"].append((part, weight[:, start : start + size]))
        start += size
    total = None
    for group in groups.values() if groups["source"] or groups["target"] else []:
        if group:
            parts, weights = [part for part, _ in group], torch.cat([w for _, w in group], 1)
            rows = record.step("cat", *parts, dim=len(x.columns)) if len(parts) > 1 else parts[0]
            term = record.step("linear", rows, weights, bias if total is None else None)
            total = term if total is None else record.step("add", total, term)
    step.cheaper = total
    return total or step


@torch.compiler.assume_constant_result
def _as_text(program: list[Any]) -> str:
    return json.dumps(program)


class _Writer:
    """Writes steps down as the program that ops/program.py runs."""

    def __init__(self, record: Record) -> None:
        self.record, self.row_bytes = record, 1
        self.kinds: list[str] = []
        self.tensors: list[Tensor] = []
        self.steps: list[Any] = []
        self._written: dict[int, Any] = {}

    def _input(self, kind: str, tensor: Tensor) -> Any:
        for place, known in enumerate(self.tensors):
            if known is tensor and self.kinds[place] == kind:
                return {"input": place}
        self.kinds.append(kind)
        self.tensors.append(tensor)
        return {"input": len(self.tensors) - 1}

    def literal(self, value: Any) -> Any:
        if isinstance(value, Step):
            return self._value(value)
        if isinstance(value, Tensor):
            return self._input("shared", value)
        if isinstance(value, (list, tuple)):
            return [self.literal(entry) for entry in value]
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        return value if value is None or isinstance(value, str) else guard_scalar(value)

    def mask(self, mask: Mask) -> list[Any]:
        seed, threshold, thresholds, step, mode = mask
        if seed is not None and not isinstance(seed, Tensor):
            seed = torch.full((1,), seed, dtype=torch.int64, device=self.record.device)
        kind = "source" if thresholds is not None and thresholds.dim() else "shared"
        sources = self.record.ends.nodes["source"]
        if thresholds is not None and kind == "source" and thresholds.shape[0] != sources:
            raise ValueError(
                f"p holds {thresholds.shape[0]} rates, but there are {sources} sources"
            )
        rates = None if thresholds is None else self._input(kind, thresholds)
        return [self.literal(seed), self.literal(threshold), rates, self.literal(step), mode]

    def _is_input(self, step: Step) -> bool:
        # A view or a copy is as cheap on a tile, and then shares one gather with its base.
        moves = _pays_on_nodes(self.record, step) and step.op not in (
            *VIEWS,
            "repeat",
            "zeros_like",
        )
        return step.rows is not None or moves or not step.parents

    def _value(self, last: Step) -> Any:
        waiting = [last]  # a stack of its own, since Dynamo spends dozens of frames on one call
        while waiting:
            step = waiting.pop()
            if step.number in self._written:
                continue
            is_input = self._is_input(step)
            cheaper = step if is_input else split_linear(self.record, step)
            needed = [] if is_input else step.parents if cheaper is step else [cheaper]
            if missing := [earlier for earlier in needed if earlier.number not in self._written]:
                waiting += [step, *missing]
                continue
            self.row_bytes = max(self.row_bytes, guard_scalar(step.width) * step.dtype.itemsize)
            own = self._write(step, is_input) if cheaper is step else self._written[cheaper.number]
            self._written[step.number] = own
        return self._written[last.number]

    def _write(self, step: Step, is_input: bool) -> Any:
        if step.rows is not None:
            return self._input("edge", step.rows)
        if is_input:
            nodes = on_nodes(self.record, step)
            return self._input(
                step.end, nodes if step.parents else _safe_to_keep(self.record, nodes)
            )
        if step.op == "drop":
            args = [self._value(step.args[0]), *self.mask(step.args[1])]
        else:
            args = self.literal(step.args)
        self.steps.append([step.op, args, self.literal(list(step.options.items()))])
        return {"step": len(self.steps) - 1}


def _without_mask(step: Step) -> tuple[Step, Mask]:
    fuses = step.op == "drop" and step.rows is None
    return (step.args[0], step.args[1]) if fuses else (step, KEEP_ALL)


def _in_tiles(record: Record, wanted: list[Wanted]) -> list[Tensor]:
    plan, writer, sinks = record.ends.plan(), _Writer(record), []
    for how, steps in wanted:
        first, mask = steps[0], KEEP_ALL
        if how in MASKING and len(wanted) == 1:
            first, mask = _without_mask(first)
        values, kind = (
            writer.literal([first, *steps[1:]]),
            writer.literal([first.columns, first.dtype]),
        )
        sinks.append([how, values, writer.mask(mask), *kind])
    record.tiled = True
    program = [writer.kinds, writer.steps, sinks, writer.row_bytes, writer.literal(record.modes[1])]
    return run_program(_as_text(program), plan, record.ends.backend, writer.tensors)


def _bypass(steps: list[Step]) -> None:
    for step in ancestry(steps):
        step.is_bypassed = step.rows is None


def rows_of(record: Record, step: Step) -> Tensor:
    """The value itself. Nothing wider than it is built on the way, nor anything as wide if it is
    no score."""
    if step.rows is not None:
        return step.rows
    ends, found = record.ends, kernels.match_dot(step) if step.end == "edge" else None
    is_tail = step.is_narrow and all(parent.width <= step.width for parent in step.parents)
    if is_tail or step.op in VIEWS or not step.parents or step.dtype not in REAL:
        return record.settle(step, step.apply(lambda parent: rows_of(record, parent), ends))
    _bypass(step.parents)
    ends.plan()
    if _pays_on_nodes(record, step):
        rows = on_nodes(record, step).index_select(0, ends.index(step.end))
    elif found is not None:
        call = Call(ends.plan(), KEEP_ALL, ends.backend)
        rows = kernels.dot(call, found, lambda term: _compute(record, term))
        rows = rows.to(step.dtype).view(record.edges, *step.columns)
    else:
        (rows,) = _in_tiles(record, [Wanted("edges", [step])])
    if step.is_narrow:
        record.avoided += record.edges * step.parents[0].width * step.dtype.itemsize
    return record.settle(step, rows)


def reduce(record: Record, wanted: list[Wanted]) -> list[Tensor]:
    """One tensor for each: `[targets, ...]`, or `[2, ...]` for the "moments" of all edges."""
    plan, calls = record.ends.plan(), []
    for how, steps in wanted:
        step, mask = _without_mask(steps[0])
        product = kernels.match(step)
        if product is not None and kernels.can_reduce(product, how, mask):
            calls.append((Call(plan, mask, record.ends.backend), product, step, how))
    _bypass([step for _, steps in wanted for step in steps])
    if len(calls) < len(wanted):
        return _in_tiles(record, wanted)
    of_terms, of_weights = lambda step: _compute(record, step), lambda step: rows_of(record, step)
    return [kernels.reduce_product(*call, of_terms, of_weights) for call in calls]


def dropped(record: Record, step: Step, mask: Mask) -> Step:
    return step if mask.seed is None else record.step("drop", step, mask)


def extremum(how: str, mask: Mask) -> str:
    """The name under which ties share a gradient as in torch's scatter, if nothing is dropped."""
    return f"a{how}" if how in ("max", "min") and mask.seed is None else how
