"""Tensors that are derived from a graph when they are first needed, and kept."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Memo:
    """Two threads may both build a missing value. They build equal ones, and the first is kept."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.values: dict[Hashable, Any] = {}

    def get(self, key: Hashable, build: Callable[[], T], *, waits: bool = False) -> T:
        """The value for `key`. `waits` says that building it reads results from the device."""
        if key in self.values:
            return self.values[key]
        if is_capturing(self._device):
            if waits:
                raise RuntimeError(
                    "the graph cannot be sorted during CUDA graph capture; "
                    "call Graph.prepare(), or run one warm-up step, before the capture"
                )
            return build()  # filled only by a replay, so it must not be kept
        # A later call may need gradients, which inference tensors do not allow.
        with torch.inference_mode(False), torch.no_grad():
            value = build()
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()  # it may be used on any stream
        return self.values.setdefault(key, value)


class NoMemo(Memo):
    """For a graph that lives for one call: nothing is kept, so nothing waits."""

    def get(self, key: Hashable, build: Callable[[], T], *, waits: bool = False) -> T:
        return build()
