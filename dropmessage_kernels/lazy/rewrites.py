"""Cheaper steps with the same result, which lose no digit."""

from typing import Any

import torch

from .ends import Ends
from .nodes import pays_on_nodes
from .origins import NARROW
from .record import Record, Step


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


def cheaper_step(record: Record, ends: Ends, step: Step) -> Step:
    """Or the step itself. It keeps the answer, so that several passes share the nodes' part."""
    if step.cheaper is None:
        step.cheaper = _split_linear(record, ends, step)
    return step.cheaper or step
