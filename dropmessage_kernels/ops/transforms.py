"""The primitives under `torch.func` and forward-mode AD, which a registered op cannot serve."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .primitive import PRIMITIVES
from .traced import RAW_LENGTH, flatten, unflatten


class _Transformed(torch.autograd.Function):
    """Takes a primitive's name and its flat arguments, so that a transform sees every tensor."""

    @staticmethod
    def forward(*flat: Any) -> Any:
        return getattr(torch.ops.dropmessage, flat[-1]).default(*flat[:-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.primitive, own = PRIMITIVES[inputs[-1]], unflatten(inputs[:-1])
        ctx.primitive.save(ctx, own, output)
        ctx.set_materialize_grads(False)
        ctx.options = [None if isinstance(value, Tensor) else value for value in own]
        tensors = [value if isinstance(value, Tensor) else None for value in own]
        ctx.save_for_forward(*tensors, *(output if isinstance(output, tuple) else [output]))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        own = () if grads[0] is None else ctx.primitive.backward(ctx, *grads)
        return (*own, *[None] * (len(ctx.needs_input_grad) - len(own)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        saved, count = ctx.saved_tensors, len(ctx.options)
        inputs = [o if t is None else t for t, o in zip(saved, ctx.options, strict=False)]
        tangent = ctx.primitive.tangent(inputs, saved[count:], tangents[: -RAW_LENGTH - 1])
        tangent = torch.zeros_like(saved[count]) if tangent is None else tangent
        others = len(saved) - count - 1
        return (tangent, *[None] * others) if others else tangent

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], *flat: Any) -> tuple[Any, Any]:
        """One launch for each sample: any argument may differ, the graph and the seed included."""
        pairs = list(zip(flat, in_dims, strict=True))
        outputs = [
            _Transformed.apply(*[v if dim is None else v.select(dim, i) for v, dim in pairs])
            for i in range(info.batch_size)
        ]
        if isinstance(outputs[0], Tensor):
            return torch.stack(outputs), 0
        return tuple(map(torch.stack, zip(*outputs, strict=True))), (0,) * len(outputs[0])


def run_transformed(name: str, inputs: Sequence[Any]) -> Any:
    return _Transformed.apply(*inputs[:-1], *flatten(inputs[-1]), name)
