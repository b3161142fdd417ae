"""Rules for the functions that are not row-wise, and yet need no matrix.

Statistics and sums over edges are a pass of their own. A random step becomes a mask of ours, which
every replay draws alike.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.interface import REAL
from ..ops.arguments import read_mask
from .lowering import Wanted, reduce
from .record import Step
from .rules import is_shared, rule


@rule("dropout")
def _dropout(
    record: Any, func: Any, x: Any, p: Any = 0.5, training: bool = True, **options: Any
) -> Any:
    if not isinstance(x, Step) or not 0 <= p <= 1:
        return None
    if p == 0 or not options.get("train", training):
        return x
    if x.is_narrow or x.dtype not in REAL:
        return None
    if record.fits_one_tile(x):  # then torch's own numbers can be kept
        noise = F.dropout(record.nothing(x.dtype).new_ones(x.shape(record.edges)), p)
        return record.step("mul", x, record.leaf("edge", noise, x.axis))
    return record.step("drop", x, read_mask(p, True, "message", None, 0, None, record.device))


@rule("batch_norm")
def _batch_norm(
    record: Any,
    func: Any,
    x: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Step | None:
    tensors = (running_mean, running_var, weight, bias)
    if func is not F.batch_norm or not isinstance(x, Step) or x.axis or x.dtype not in REAL:
        return None
    if not all(is_shared(record, tensor) for tensor in tensors):
        return None
    if not training:
        return record.step("batch_norm", x, *tensors, False, 0.0, eps)
    if len(x.columns) != 1 or record.edges < 2 or not record.can_compute(x):
        return None
    mean, variance = reduce(record, [Wanted("moments", [x])])[0].unbind()
    unbiased = variance.detach() * (record.edges / (record.edges - 1))
    for running, now in ((running_mean, mean.detach()), (running_var, unbiased)):
        if running is not None:
            record.before_write([running], "batch_norm")
            # Unseen by autograd, as in torch's own, which other calls have saved these for.
            running.data.copy_(running * (1 - momentum) + now * momentum)
    scale = (variance + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    return record.step("normalise", x, mean, scale, mean * 0 if bias is None else bias)


def _is_by_target(record: Any, out: Any, dim: Any, index: Any, x: Any) -> bool:
    """Whether row e of `x` goes to the row of `out` of edge e's target."""
    if not (isinstance(x, Step) and isinstance(out, Tensor) and record.end_of(index) == "target"):
        return False
    if x.is_narrow or x.dtype not in REAL or out.dtype != x.dtype or dim % out.dim() != x.axis:
        return False
    if index.dim() > 1:
        others = [i for i in range(index.dim()) if i != x.axis and index.shape[i] > 1]
        if index.shape != x.shape(record.edges) or any(index.stride(i) for i in others):
            return False
    fits = out.shape == x.shape(out.shape[dim]) and record.ends.fits("target", out.shape[dim])
    return fits and record.can_compute(x)


@rule("scatter_add", "scatter_add_", "index_add", "index_add_", "scatter_reduce", "scatter_reduce_")
def _scatter(record: Any, func: Any, out: Any, *args: Any, **options: Any) -> Tensor | None:
    name, how = func.__name__, options.pop("reduce", args[3] if len(args) > 3 else "sum")
    alone = how in ("amax", "amin") and options == {"include_self": False}
    if len(args) < 3 or not (alone or (how == "sum" and not options)):
        return None
    dim, index, x = args[:3]
    if not _is_by_target(record, out, dim, index, x) or (name[0] == "s") != (
        index.dim() == out.dim() > 1
    ):
        return None
    if x.op == "drop" and x.rows is None and alone:
        how = how[1:]
    record.has_summed = True
    part = x.as_given(reduce(record, [Wanted(how, [x])])[0])
    if name[-1] == "_":
        record.before_write([out], name)
    if not alone:
        return out.add_(part) if name[-1] == "_" else out + part
    is_reached = index.new_zeros(out.shape[dim], dtype=torch.bool)
    is_reached = is_reached.index_fill(0, record.ends.index("target"), True)
    result = part.where(is_reached.view(-1, *[1] * (out.dim() - x.axis - 1)), out)
    return out.copy_(result) if name[-1] == "_" else result
