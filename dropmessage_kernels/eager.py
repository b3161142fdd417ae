"""Tells a plain eager call from one that a tracer or a transform must see."""

import functools
import operator

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

_PLAIN = frozenset((type(None), bool, int, float, str))  # quicker than isinstance
_SPECIAL_KEYS = ~functools.reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr()
        for device in ("CPU", "CUDA")
        for key in (device, f"Autograd{device}", f"Autocast{device}", "ADInplaceOrView")
    ),
)


def is_eager(*values: object) -> bool:
    """Whether kernels may read the tensors among `values` without the dispatcher's knowledge."""
    if (
        is_dynamo_compiling()
        # Dynamo has given up on this frame, but would try again on each one below it.
        or torch._C._dynamo.eval_frame.get_eval_frame_callback()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    ):
        return False
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            if torch._C._dispatch_keys(value).raw_repr() & _SPECIAL_KEYS:  # type: ignore[arg-type]
                return False
        elif kind not in _PLAIN and isinstance(value, Tensor):
            return False
    return True


def is_traced() -> bool:
    """Whether a tracer records this code, to run it later."""
    if is_dynamo_compiling():
        return True
    keys = torch._C._TorchDispatchModeKey
    return torch.compiler.is_compiling() or any(
        torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE)
    )


def is_transformed() -> bool:
    """Whether this runs under `torch.func` or forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
