"""Rules for the functions that are not row-wise, and yet need no matrix.

Statistics over the edges are a pass of their own. A random step becomes a mask of ours, which
every replay draws alike.
"""

from typing import Any

import torch.nn.functional as F

from ..backends.interface import REAL
from ..ops.arguments import read_mask
from .functions import Function, rule
from .lowering import Wanted, reduce
from .record import Step
from .rules import is_shared


@rule("dropout")
def _dropout(
    record: Any, function: Function, x: Any, p: Any = 0.5, training: bool = True, **options: Any
) -> Any:
    if not isinstance(x, Step) or not 0 <= p <= 1:
        return None
    if p == 0 or not options.get("train", training):
        return x
    if x.is_narrow or x.dtype not in REAL or not record.sets.is_certain(x.count):
        return None
    if record.fits_one_tile(x):  # then torch's own numbers can be kept
        noise = F.dropout(record.nothing(x.dtype).new_ones(x.shape()), p)
        return record.step("mul", x, record.leaf(noise, x.axis))
    mask = read_mask(p, True, "message", None, 0, None, record.device)
    return record.step("drop", x, mask, record.calls[-1].ends_for(x.count))


@rule("batch_norm")
def _batch_norm(
    record: Any,
    function: Function,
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
    if (
        function.path != "torch.nn.functional.batch_norm"
        or not isinstance(x, Step)
        or x.axis
        or x.dtype not in REAL
    ):
        return None
    if not all(is_shared(record, tensor) for tensor in tensors):
        return None
    if not training:
        return record.step("batch_norm", x, *tensors, False, 0.0, eps)
    if len(x.columns) != 1 or x.count < 2 or not record.can_compute(x):
        return None
    if (ends := record.ends_of(x)) is None:
        return None
    mean, variance = reduce(record, ends, [Wanted("moments", [x])])[0].unbind()
    unbiased = variance.detach() * (x.count / (x.count - 1))
    for running, now in ((running_mean, mean.detach()), (running_var, unbiased)):
        if running is not None:
            record.before_write([running])
            # Unseen by autograd, as in torch's own, which other calls have saved these for.
            running.data.copy_(running * (1 - momentum) + now * momentum)
    scale = (variance + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    return record.step("normalise", x, mean, scale, mean * 0 if bias is None else bias)
