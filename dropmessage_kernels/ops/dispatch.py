"""Runs a primitive by the shortest road that its caller allows.

On a small graph torch's dispatcher costs several times the kernel, so a plain eager call goes
straight to the primitive. Only tracers and transforms get its registered op.
"""

from typing import Any

import torch

from ..backends.interface import Call
from ..graph.edges import Edges
from ..graph.small import SmallEdges
from ..graph.tiles import TileEdges
from ..torch_internals import any_requires_grad, is_eager, is_profiled, is_transformed, profiled_as
from .primitive import PRIMITIVES
from .traced import NAMESPACE, run_traced
from .transforms import run_transformed


def run(name: str, *inputs: Any) -> Any:
    call: Call = inputs[-1]
    kind = type(call.plan.edges)
    if kind is not TileEdges and (  # tiles are inside a kernel already
        not is_eager(*inputs, call.mask.seed, call.mask.thresholds)
        or kind not in (Edges, SmallEdges)
    ):
        return run_transformed(name, inputs) if is_transformed() else run_traced(name, inputs)
    primitive = PRIMITIVES[name]
    differentiated = torch.is_grad_enabled() and any_requires_grad(*inputs)
    function = primitive.apply_eagerly if differentiated else primitive.launch
    if not is_profiled():
        return function(*inputs)
    with profiled_as(f"{NAMESPACE}::{name}"):
        return function(*inputs)
