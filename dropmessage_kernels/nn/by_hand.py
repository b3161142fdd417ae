"""Modules that are no PyG layer, whose gathers and scatters are followed through `forward`."""

import functools
from collections.abc import Callable, Iterator

import torch

from ..lazy import calling
from ..lazy.functions import tensors_behind
from ..mask import Mask
from ..torch_internals import exporter
from .context import context, report
from .memos import visit
from .settings import Settings, any_drops, is_from, is_layer, needs_revert, subclass


def is_by_hand(module: torch.nn.Module) -> bool:
    return isinstance(module, Settings) and not is_layer(module)


def has_own_forward(module: torch.nn.Module) -> bool:
    """None of torch's own modules sums messages, and we cannot see into TorchScript."""
    if isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule)):
        return False
    return not is_from(type(module).forward, "torch")


def outside_layers(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Those that can be followed. A Sequential around all lets lazy values pass through it."""
    inner = {part for layer in model.modules() if is_layer(layer) for part in layer.modules()}
    is_chain = isinstance(model, torch.nn.Sequential) and any(map(has_own_forward, model.modules()))
    for name, module in model.named_modules():
        if module not in inner and (has_own_forward(module) or (module is model and is_chain)):
            yield name, module


def _wrap(forward: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(forward)
    def followed_forward(self: Settings, *args: object, **kwargs: object) -> object:
        if (name := exporter()) is not None:
            raise needs_revert(self, name)

        def mask_of(number: int, device: torch.device) -> Mask:
            return self._draw_mask(None, None, device, number)

        def follow() -> object:
            call, given = self._new_call(mask_of), tensors_behind([args, kwargs])
            call.is_by_hand = True
            out = calling.follow(call, given, lambda: forward(self, *args, **kwargs), report)
            if self._converted_as == "" and not torch.compiler.is_compiling():
                _check_something_dropped(self)
            return out

        return follow() if torch.compiler.is_compiling() else visit(self, False, (), follow)

    return followed_forward


def _check_something_dropped(model: Settings) -> None:
    if model.training and not context.visit.is_masked and any_drops(model):
        kind = type(model).__name__
        calling.warn(f"{kind} dropped nothing: no sum of messages has a rate; see dm.explain")


@functools.cache
def by_hand_class(base: type[torch.nn.Module]) -> type[Settings]:
    return subclass(base, Settings, _wrap, restore_by_hand)


def restore_by_hand(base: type) -> Settings:
    """Pickles of converted models name this function."""
    return object.__new__(by_hand_class(base))
