"""A graph in one form: what the public functions resolve once, and pass down to the kernels."""

from typing import Any, NamedTuple

import torch

from .form import Form


class Plan(NamedTuple):
    edges: Any  # Edges or SmallEdges; under a tracer also RawEdges or PreparedEdges
    form: Form
    sources: int  # as the messages flow
    targets: int
    positions: int  # the length of a per-edge tensor: the edges, then the form's self-loops

    def in_form(self, form: Form) -> "Plan":
        edges, old, sources, targets, positions = self
        if form.flipped != old.flipped:
            sources, targets = targets, sources
        if bool(form.loops) != bool(old.loops):
            smaller: Any = min if type(sources) is int and type(targets) is int else torch.sym_min
            positions = positions + smaller(sources, targets) * (1 if form.loops else -1)
        return Plan(edges, form, sources, targets, positions)

    def unweighted(self) -> "Plan":
        flipped, weighted, loops, _, gcn = self.form
        if not (weighted or gcn):
            return self
        return Plan(self.edges, Form(flipped, False, loops), *self[2:])
