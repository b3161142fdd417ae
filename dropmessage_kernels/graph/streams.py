"""Keeps what is derived from a graph, so that any thread and any stream may use it later."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..torch_internals import current_stream

T = TypeVar("T")


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def outside_inference(build: Callable[..., T], *args: Any) -> T:
    """Builds tensors that a later call may differentiate with, which inference tensors forbid."""
    if not torch.is_inference_mode_enabled():
        return build(*args)
    with torch.inference_mode(False):
        return build(*args)


def _tensors(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """Those in a value, its containers and its attributes."""
    if isinstance(value, Tensor):
        yield value
    elif id(value) not in seen and not isinstance(value, Fence):
        seen.add(id(value))
        parts = value if isinstance(value, (tuple, list, dict)) else getattr(value, "__dict__", ())
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from _tensors(part, seen)


class Fence:
    """Orders other streams after those that built a graph's arrays, without stopping the host. It
    also tells the allocator of them, which would else reuse a freed array under a queued kernel."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._on_gpu = device, device.type == "cuda"
        self._events: dict[int, torch.cuda.Event] = {}  # each building stream's last
        self._ordered: set[int] = set()  # the streams that come after all of those
        self._arrays: dict[int, weakref.WeakValueDictionary[int, Tensor]] = {}  # by their stream

    def wait(self) -> None:
        """Before the current stream reads the arrays. A capture starts on an idle device."""
        if not self._on_gpu or (stream := current_stream(self.device)) in self._ordered:
            return
        if not is_capturing(self.device):
            ordered, current = self._ordered, torch.cuda.current_stream(self.device)
            for builder, event in list(self._events.items()):
                current.wait_event(event)
                for array in list(self._arrays[builder].values()) if builder != stream else ():
                    array.record_stream(current)
            ordered.add(stream)

    def signal(self, built: Any) -> None:
        """After the current stream has been given the work of writing the arrays in `built`."""
        if self._on_gpu:
            stream = current_stream(self.device)
            arrays = self._arrays.setdefault(stream, weakref.WeakValueDictionary())
            arrays.update({id(array): array for array in _tensors(built, set())})
            self._events[stream] = torch.cuda.current_stream(self.device).record_event()
            self._ordered = {stream} if len(self._events) == 1 else set()

    def keep(self, kept: dict[Any, Any], key: Hashable, build: Callable[..., T], *args: Any) -> T:
        """`kept[key]`, built if it is missing. Two threads may both build it; the first is kept."""
        if key in kept:
            return kept[key]
        if not self._on_gpu:
            return kept.setdefault(key, outside_inference(build, *args))
        if is_capturing(self.device):
            return build(*args)  # only a replay fills it, so it must not be kept
        self.wait()
        value = outside_inference(build, *args)
        self.signal(value)
        return kept.setdefault(key, value)


class NoFence(Fence):
    """For a graph that lives for one call, on that call's stream."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._on_gpu = False

    def keep(self, kept: dict[Any, Any], key: Hashable, build: Callable[..., T], *args: Any) -> T:
        return kept[key] if key in kept else build(*args)
