"""The settings that every layer has: its rate, its mode and its back end."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends import check_backend
from ..mask import (
    DRAWS,
    KEEP_ALL,
    Mask,
    Rate,
    Rates,
    Seed,
    check_mode,
    check_rate,
    check_rate_tensor,
)
from ..ops.arguments import read_mask
from .context import Sending, context


def read_rate(rate: Rate) -> float | Rates:
    if isinstance(rate, Rates):
        return rate
    if isinstance(rate, Tensor):
        check_rate_tensor(rate)
        if rate.dim():
            return Rates(rate)
        rate = float(rate)
    check_rate(rate)
    return float(rate)


@torch.compiler.assume_constant_result
def warn(text: str) -> None:
    """Under the compiler, this warns while tracing and does not break the graph."""
    warnings.warn(text, RuntimeWarning, stacklevel=2)


def _needs_revert(layer: torch.nn.Module, what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} cannot take the converted layer {type(layer).__name__}; "
        "dm.revert(model) gives back plain PyG layers with the same parameters"
    )


class Dropping(torch.nn.Module):
    """Adds keywords to the constructor of the class that follows it in a list of bases.

    Args:
        message_dropout: The drop rate in training: a float, or one for each source node. It may be
            assigned between steps, and is not part of the `state_dict`.
        drop_mode: "message", "feature", "edge" or "node".
        backend: "auto", "cpu", "cuda", "triton" or "reference".
    """

    _warned: tuple[str, ...] = ()

    def __init__(
        self,
        *args: Any,
        message_dropout: Rate = 0.0,
        drop_mode: str = "message",
        backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._configure(message_dropout, drop_mode, backend)

    def _configure(self, message_dropout: Rate, drop_mode: str, backend: str) -> None:
        check_mode(drop_mode)
        check_backend(backend)
        self._rate, self.drop_mode, self.backend = read_rate(message_dropout), drop_mode, backend

    @property
    def message_dropout(self) -> Rate:
        return self._rate

    @message_dropout.setter
    def message_dropout(self, rate: Rate) -> None:
        self._rate = read_rate(rate)

    def _drops(self) -> bool:
        """Whether a mask of this layer can drop anything now."""
        rate = self._rate
        return self.training and (isinstance(rate, Rates) or rate * DRAWS >= 0.5)

    def _draw_mask(self, seed: Seed, sources: int | None, device: torch.device) -> Mask:
        if not self.training:  # rates for the training graph need not fit the one evaluated on
            return KEEP_ALL
        if seed is None and isinstance(self._rate, float) and self._rate * DRAWS < 0.5:
            seed = 0  # any will do, and a draw would shift the model's other random numbers
        elif seed is None and context.replayed is not None:
            seed = context.replayed.next_seed(self, device)
        return read_mask(self._rate, True, self.drop_mode, seed, 0, sources, device)

    def _refuse_tracing(self) -> None:
        """A trace would keep one graph's size, and ONNX has none of our ops."""
        if torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack():
            if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
                raise _needs_revert(self, "ONNX export")
        elif torch._C._is_tracing():
            raise _needs_revert(self, "torch.jit.trace or ONNX export")

    def __prepare_scriptable__(self) -> None:
        raise _needs_revert(self, "torch.jit.script")

    def _note_fused(self, edges: int, like: Tensor, node_dim: int = 0) -> None:
        """Tells `explain` of messages, shaped like the rows of `like`, that were never built."""
        if context.log is not None:
            row = like.movedim(node_dim, 0).shape[1:].numel() * like.itemsize
            context.log.append(Sending(self, None, edges * row))

    def _note_unfused(self, reason: str) -> None:
        text = f"{type(self).__name__} builds its message matrix, because {reason}"
        if torch.compiler.is_compiling():
            warn(text)
        elif context.log is not None:
            context.log.append(Sending(self, reason, 0))
        elif reason not in self._warned:
            self._warned = (*self._warned, reason)
            warn(text)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Dropping":
        if isinstance(self._rate, Rates):  # follows the layer's device, but not its dtype
            self._rate = self._rate.to(fn(torch.empty(0, device=self._rate.device)).device)
        return super()._apply(fn, recurse)
