"""Runs a primitive by the shortest road that its caller allows.

On a small graph torch's dispatcher costs several times the kernel, so a plain eager call goes
straight to the primitive. Only tracers and transforms get its registered op.
"""

from typing import Any

import torch
from torch._C._profiler import _RecordFunctionFast

from ..backends.interface import Call
from ..eager import is_eager, is_transformed
from ..graph.edges import Edges
from ..graph.small import SmallEdges
from .primitive import PRIMITIVES
from .traced import NAMESPACE, run_traced
from .transforms import run_transformed

_RESOLVED = (Edges, SmallEdges)


def run(name: str, *inputs: Any) -> Any:
    call: Call = inputs[-1]
    if (
        not is_eager(*inputs, call.mask.seed, call.mask.thresholds)
        or type(call.plan.edges) not in _RESOLVED
    ):
        return run_transformed(name, inputs) if is_transformed() else run_traced(name, inputs)
    primitive = PRIMITIVES[name]
    differentiated = torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)
    function = primitive.apply_eagerly if differentiated else primitive.launch
    if not torch.autograd._profiler_enabled():
        return function(*inputs)
    with _RecordFunctionFast(f"{NAMESPACE}::{name}"):
        return function(*inputs)
