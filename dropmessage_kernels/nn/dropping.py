"""The settings that every layer has: its rate, its mode and its back end."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends import check_backend
from ..mask import Mask, Rate, Rates, Seed, check_mode, check_rate, check_rate_tensor
from ..ops.arguments import read_mask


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


class Dropping(torch.nn.Module):
    """Adds keywords to the constructor of the class that follows it in a list of bases.

    Args:
        message_dropout: The drop rate in training: a float, or one for each source node. It may be
            assigned between steps, and is not part of the `state_dict`.
        drop_mode: "message", "feature", "edge" or "node".
        backend: "auto", "cpu", "cuda", "triton" or "reference".
    """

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

    def _draw_mask(self, seed: Seed, sources: int | None, device: torch.device) -> Mask:
        if not self.training:  # rates for the training graph need not fit the one evaluated on
            return Mask()
        return read_mask(self._rate, True, self.drop_mode, seed, 0, sources, device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Dropping":
        if isinstance(self._rate, Rates):  # follows the layer's device, but not its dtype
            self._rate = self._rate.to(fn(torch.empty(0, device=self._rate.device)).device)
        return super()._apply(fn, recurse)
