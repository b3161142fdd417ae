"""Keeps a masked result that a module has stored from being used again, above all in eval mode.

A layer's cache of node features, such as SGConv's, is known by its name, and is set aside. Any
other attribute is watched: a later call that reads it in the place of running a layer raises.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..lazy.calling import warn
from ..torch_internals import buffers_of, count_writes, tree_leaves
from .context import context
from .pyg_attributes import CACHE_PREFIX, OF_EVERY_LAYER

T = TypeVar("T")
ATTRIBUTE = "_written_by_forward"
"""A module's dict from names to the fields of a Written."""
_NO_RESULTS = frozenset(
    [*vars(torch.nn.Module()), *OF_EVERY_LAYER, ATTRIBUTE, "_stores", "_warned"]
)
_NEWEST = 8  # entries of a container


class Written(NamedTuple):
    """Of the call that wrote an attribute."""

    is_masked: bool
    layers: int = 0  # that ran
    with_rate: int = 0  # of those
    ids: tuple[int, int] | None = None  # of the module and the value


def cache_names(layer: Any) -> tuple[str, ...]:
    return tuple(
        [
            name
            for name in (*vars(layer), *buffers_of(layer), *vars(layer._stock_class))
            if "cache" in name
        ]
    )


def _features(value: Any) -> list[Tensor]:
    if isinstance(value, dict) and not torch.compiler.is_compiling():
        value = [*itertools.islice(reversed(value.values()), _NEWEST)][::-1]
    entries = value[-_NEWEST:] if isinstance(value, (list, tuple)) else [value]
    return [
        t
        for t in entries
        if type(t) in (Tensor, _Watched) and t.is_floating_point() and t.dim() > 1
    ]


def _held(module: Any, is_compiled: bool) -> dict[str, list[Tensor]]:
    if is_compiled:
        return {name: _features(getattr(module, name, None)) for name in module._stores}
    held, own, buffers = {}, vars(module), buffers_of(module)
    for name in (*own.keys() - _NO_RESULTS, *buffers):
        value = own[name] if name in own else buffers[name]
        if isinstance(value, (list, tuple, dict)) or (
            isinstance(value, Tensor) and value.dim() > 1
        ):
            held[name] = _features(value)
    return held


class _Watched(Tensor):
    """A tensor's class until it is first used."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in tree_leaves((args, kwargs)):
            if type(value) is _Watched:
                value.__class__ = Tensor  # type: ignore[assignment]
        return func(*args, **kwargs or {})


class Visit:
    """One call of a module's `forward`. A layer's `inputs` tell how many nodes there are."""

    def __init__(self, module: Any, is_layer: bool, inputs: Any = ()) -> None:
        self.module, self.is_layer, self.inputs = module, is_layer, inputs
        self.layers = self.with_rate = 0
        self.is_masked, self.is_compiled = False, torch.compiler.is_compiling()
        self.hidden: dict[str, Any] = {}
        self.watched: dict[str, list[Tensor]] = {}
        self.before = _held(module, self.is_compiled)
        for name in self.before if is_layer else ():
            written = self._written().get(name) if self._is_cache(name) else None
            if written is not None and (written.is_masked or module._drops()):
                self._hide(name, not written.is_masked)
            elif name.startswith(CACHE_PREFIX) and self._is_cache(name) and module._drops():
                self._hide(name, True)
        if not self.is_compiled:
            self.outer, context.visit = context.visit, self
            if self.before:
                self._watch()

    def _written(self) -> dict[str, Written]:
        return {name: Written(*w) for name, w in getattr(self.module, ATTRIBUTE, {}).items()}

    def _is_cache(self, name: str) -> bool:
        value = getattr(self.module, name, None) if "cache" in name else None
        if not (self.is_layer and isinstance(value, Tensor) and _features(value)):
            return False
        x = next(iter([t for t in self.inputs if isinstance(t, Tensor) and t.dim() > 1]), value)
        return value.size(self.module.node_dim) == x.size(self.module.node_dim)

    def _hide(self, name: str, is_clean: bool) -> None:
        if is_clean and name.startswith(CACHE_PREFIX):
            self.hidden[name] = getattr(self.module, name)
        setattr(self.module, name, None)
        self.before[name] = []

    def _watch(self) -> None:
        self.writes = {name: count_writes(*tensors) for name, tensors in self.before.items()}
        for name, (is_masked, _, _, ids) in self._written().items():
            tensors = self.before.get(name)
            replaced = tensors and ids and ids[0] == id(self.module) and ids[1] != id(tensors[-1])
            if is_masked and tensors and not replaced:
                self.watched[name] = tensors
        for tensor in tree_leaves(self.watched):
            tensor.__class__ = _Watched

    def count(self, layer: Any, drops: bool, is_first_sum: bool = True) -> None:
        self.layers += is_first_sum
        self.with_rate += is_first_sum and layer._rate != 0
        self.is_masked |= drops

    def _is_new(self, name: str, tensors: list[Tensor]) -> bool:
        before = self.before.get(name, [])
        same = len(before) == len(tensors) and all(
            a is b for a, b in zip(before, tensors, strict=True)
        )
        return len(tensors) > 0 and not (
            same and (self.is_compiled or self.writes[name] == count_writes(*tensors))
        )

    def _read(self, out: Any) -> list[str]:
        """Ends the watch. Returns the attributes that the call has used."""
        returned = tree_leaves(out)
        read = [
            name
            for name, tensors in self.watched.items()
            if any(type(t) is Tensor or any(t is value for value in returned) for t in tensors)
        ]
        for tensor in tree_leaves(self.watched):
            tensor.__class__ = Tensor
        return read

    def end(self, out: Any, has_failed: bool = False) -> None:
        module, read = self.module, []
        if self.is_compiled:
            self.is_masked = module._drops()
        else:
            context.visit, read = self.outer, self._read(out) if self.watched else []
            if self.outer is not None and self.is_layer:
                self.outer.count(module, self.is_masked)
            elif self.outer is not None:
                self.outer.layers += self.layers
                self.outer.with_rate += self.with_rate
                self.outer.is_masked |= self.is_masked
        held = _held(module, self.is_compiled)
        new = [name for name in held if self._is_new(name, held[name])] if held else []
        for name in new:
            if name.startswith(CACHE_PREFIX) and self.is_masked and self._is_cache(name):
                setattr(module, name, None)
            elif not name.startswith(CACHE_PREFIX):
                ids = None if self.is_compiled else (id(module), id(held[name][-1]))
                fields = (self.is_masked, self.layers, self.with_rate, ids)
                setattr(module, ATTRIBUTE, {**getattr(module, ATTRIBUTE, {}), name: fields})
        for name, value in self.hidden.items():
            setattr(module, name, value)
        if not (has_failed or self.is_compiled) and (read or not self.is_masked):
            self._check([name for name in read if name not in new])

    def _check(self, reused: list[str]) -> None:
        kind, written = type(self.module).__name__, self._written()
        for name in reused:
            if self.layers < written[name].layers and self.with_rate < written[name].with_rate:
                raise RuntimeError(
                    f"{kind} uses its attribute {name} in the place of running a layer, but "
                    "stored it while messages were dropped; set it to None between steps and "
                    "before eval, or leave those layers out with layers="
                )
        if self.is_layer and not self.layers and self.module._drops():
            if "propagate" in vars(self.module):
                raise RuntimeError(
                    f"{kind} has a propagate of its own that goes around the converted one, so it "
                    "cannot drop; assign it after convert, or leave the layer out with layers="
                )
            warn(f"{kind}.forward did not call propagate, so it dropped nothing")
        elif self.is_layer and not self.is_masked and self.module._drops():
            warn(f"{kind} dropped nothing: none of its sums has a rate; see dm.explain")


def visit(module: Any, is_layer: bool, inputs: Sequence[object], forward: Callable[[], T]) -> T:
    if context.replay is not None:
        context.replay.hops[id(module)] = 0
    own, out = Visit(module, is_layer, inputs), None
    try:
        out = forward()
    finally:
        own.end(out, has_failed=out is None)
    return out


def forget(module: Any) -> None:
    """Clears the caches that still hold a mask, and what is known of the module."""
    for name, (is_masked, *_) in vars(module).pop(ATTRIBUTE, {}).items():
        if is_masked and "cache" in name and hasattr(module, "_drops"):
            setattr(module, name, None)
