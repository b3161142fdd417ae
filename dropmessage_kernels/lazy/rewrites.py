"""Cheaper steps with the same result, which lose no digit."""

from typing import Any

import torch

from .ends import Ends
from .nodes import pays_on_nodes
from .origins import NARROW
from .record import Record, Step, ancestry

_ARITHMETIC = ("add", "sub", "mul", "truediv", "neg", "relu", "leaky_relu", "cast")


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


def _split_linear(record: Record, ends: Ends, step: Step) -> Step | None:
    """Linear(cat(...)) as a sum, in which the parts of each end meet their weights on the nodes.

    Not in half precision: one product rounds its sum once, and parts that cancel would lose digits.
    """
    if step.op != "linear" or step.dtype not in (torch.float32, torch.float64):
        return None
    x, weight, bias = step.args
    groups: dict[str, list[Any]] = {"source": [], "target": [], "edge": []}
    start = 0
    for part in _columns_side_by_side(record, x) or []:
        size = part.columns[-1]
        moves = pays_on_nodes(ends, part) and size > NARROW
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
    return total


def _last_columns(step: Step) -> tuple[int, int] | None:
    """Where an "index" starts and stops, if it only takes a range of the last axis."""
    entries = step.args[1] if step.op == "index" and step.rows is None else []
    if len(entries) != len(step.columns) + 1 or not all(isinstance(e, list) for e in entries):
        return None
    taken = range(step.parents[0].columns[-1])[slice(*entries[-1])]
    is_range = taken.step == 1 and step.columns[:-1] == step.parents[0].columns[:-1]
    return (taken.start, taken.stop) if is_range and taken.start < taken.stop else None


def _keeps_columns_apart(step: Step) -> bool:
    if step.rows is not None or not step.parents:
        return False
    if step.op == "reshape":
        return step.columns[-1:] == step.parents[0].columns[-1:]
    return step.op in _ARITHMETIC or step.op.startswith("torch.") or _last_columns(step) is not None


def _slice_first(record: Record, step: Step) -> Step | None:
    """A slice of a linear map's result needs only those weights. This moves it one step up."""
    if (bounds := _last_columns(step)) is None:
        return None
    (start, stop), whole = bounds, step.parents[0]
    above = ancestry([whole], lambda earlier: not _keeps_columns_apart(earlier))
    if not any(s.op == "linear" and s.rows is None and s.end == "edge" for s in above):
        return None

    def cut(value: Any, offset: int = 0) -> Any:
        columns = value.columns if isinstance(value, Step) else getattr(value, "shape", ())
        if not columns or columns[-1] == 1:
            return value
        if not isinstance(value, Step):
            return value[..., start:stop]
        before = [[None, None, None]] * len(columns)
        return record.step("index", value, [*before, [offset + start, offset + stop]])

    if whole.op == "linear":
        x, weight, bias = whole.args
        return record.step("linear", x, weight[start:stop], cut(bias))
    if whole.op == "reshape":
        return record.step("reshape", cut(whole.args[0]), list(step.columns))
    if (earlier := _last_columns(whole)) is not None:
        return cut(whole.args[0], earlier[0])
    return record.call(whole.op, whole.function, [*map(cut, whole.args)], whole.options)


def cheaper_step(record: Record, ends: Ends, step: Step) -> Step:
    """Or the step itself. It keeps the answer, so that several passes share the nodes' part."""
    if step.cheaper is None:
        step.cheaper = _split_linear(record, ends, step) or _slice_first(record, step)
    return step.cheaper or step
