"""Writes steps down as the program that ops/program.py runs."""

import json
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..mask import Mask
from ..ops.rowwise import VIEWS
from .ends import Ends
from .nodes import on_nodes, pays_on_nodes, safe_to_keep
from .record import Record, Step
from .rewrites import cheaper_step
from .sizes import holds


@torch.compiler.assume_constant_result
def as_text(program: list[Any]) -> str:
    return json.dumps(program)


class Writer:
    def __init__(self, record: Record, ends: Ends) -> None:
        self.record, self.ends, self.row_bytes = record, ends, 1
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
            seed = torch.full((1,), seed, dtype=torch.int64, device=self.ends.edge_index.device)
        kind = "source" if thresholds is not None and thresholds.dim() else "shared"
        sources = self.ends.nodes["source"]
        if thresholds is not None and kind == "source" and thresholds.shape[0] != sources:
            raise ValueError(
                f"p holds {thresholds.shape[0]} rates, but there are {sources} sources"
            )
        rates = None if thresholds is None else self._input(kind, thresholds)
        return [self.literal(seed), self.literal(threshold), rates, self.literal(step), mode]

    def _is_input(self, step: Step) -> bool:
        # A view or a copy is as cheap on a tile, and then shares one gather with its base.
        moves = pays_on_nodes(self.ends, step) and step.op not in (*VIEWS, "repeat")
        return step.rows is not None or moves or not step.parents

    def _value(self, last: Step) -> Any:
        waiting = [last]  # a stack of its own, since Dynamo spends dozens of frames on one call
        while waiting:
            step = waiting.pop()
            if step.number in self._written:
                continue
            is_input = self._is_input(step)
            cheaper = step if is_input else cheaper_step(self.record, self.ends, step)
            needed = [] if is_input else step.parents if cheaper is step else [cheaper]
            if missing := [earlier for earlier in needed if earlier.number not in self._written]:
                waiting += [step, *missing]
                continue
            self.row_bytes = max(
                self.row_bytes, int(guard_scalar(step.width)) * step.dtype.itemsize
            )
            own = self._write(step, is_input) if cheaper is step else self._written[cheaper.number]
            self._written[step.number] = own
        return self._written[last.number]

    def _write(self, step: Step, is_input: bool) -> Any:
        if step.rows is not None:
            return self._input("edge", step.rows)
        if is_input and pays_on_nodes(self.ends, step):
            nodes = on_nodes(self.record, self.ends, step)
            return self._input(step.end, safe_to_keep(self.record, step, nodes))
        if is_input and holds(step.args[0].shape[0] >= step.count, if_unknown=True):
            return self._input("edge", step.apply(lambda tensor: tensor))  # less than the table
        if is_input:  # by an index that is neither end's
            table = safe_to_keep(self.record, step, step.args[0])
            args = [self._input("edge", step.args[1]), self._input("shared", table)]
            self.steps.append(["look_up", args, []])
            return {"step": len(self.steps) - 1}
        if step.op == "drop":
            args = [self._value(step.args[0]), *self.mask(step.args[1])]
        else:
            args = self.literal(step.args)
        self.steps.append([step.op, args, self.literal(list(step.options.items()))])
        return {"step": len(self.steps) - 1}
