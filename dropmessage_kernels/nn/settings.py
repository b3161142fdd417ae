"""The one base of all that `convert` changes: a rate, a mode and a back end, for each sum."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..backends import check_backend
from ..lazy.sums import Call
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
from ..torch_internals import is_saving_hooked
from . import memos
from .context import Replay, context
from .selection import BySum, for_sum, read_by_sum

Forward = Callable[..., object]
OWN_ATTRIBUTES = (
    "message_dropout", "drop_mode", "backend", "_rate", "_warned", "_kept_sums", "_converted_as",
    "_stores", memos.ATTRIBUTE,
)  # fmt: skip


def _read_one_rate(rate: Rate) -> float | Rates:
    if isinstance(rate, Rates):
        return rate
    if isinstance(rate, Tensor):
        check_rate_tensor(rate)
        if rate.dim():
            return Rates(rate)
        rate = float(rate)
    check_rate(rate)
    return float(rate)


def _read_one_mode(mode: str) -> str:
    check_mode(mode)
    return mode


def read_rate(rate: Rate | Mapping[str, Rate]) -> BySum[float | Rates]:
    return read_by_sum(_read_one_rate, rate)


def read_mode(mode: BySum[str]) -> BySum[str]:
    return read_by_sum(_read_one_mode, mode)


def _can_drop(rate: BySum[float | Rates]) -> bool:
    if isinstance(rate, dict):
        return any(_can_drop(own) for own in rate.values())
    return rate._any if isinstance(rate, Rates) else rate * DRAWS >= 0.5


def needs_revert(layer: torch.nn.Module, what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} cannot take the converted layer {type(layer).__name__}; "
        "dm.revert(model) gives back plain layers with the same parameters"
    )


def is_pyg_loaded() -> bool:
    """Otherwise no module can be one of PyG's, and we need not import it."""
    return "torch_geometric.nn" in sys.modules


def is_from(forward: Forward, *packages: str) -> bool:
    """Code that was given to `exec` may belong to no module."""
    return (getattr(forward, "__module__", None) or "").partition(".")[0] in packages


def is_layer(module: torch.nn.Module) -> bool:
    """One of PyG's or of ours, converted or not."""
    if isinstance(module, Settings):
        return module._is_layer
    return is_pyg_loaded() and isinstance(module, sys.modules["torch_geometric.nn"].MessagePassing)


def any_drops(model: torch.nn.Module) -> bool:
    return any(isinstance(module, Settings) and module._drops() for module in model.modules())


def _with_one_mask(
    block: torch.nn.Module, forward: Forward, inverse: Forward
) -> tuple[Forward, Forward]:
    """A reversible block runs its layers three times for one step: forward, inverted, and again."""
    if not any_drops(block):
        return forward, inverse
    replay = context.replay or Replay()
    return replay.of(forward), replay.of(inverse)


class Settings(torch.nn.Module):
    """Goes before a module's class in a list of bases, and adds keywords to its constructor.

    Args:
        message_dropout: The drop rate in training: a float, or one for each source node, or a dict
            of those for each sum, as `{"#0": 0.1}`. It may be assigned between steps, and is not
            part of the `state_dict`.
        drop_mode: "message", "feature", "edge" or "node", or such a dict.
        backend: "auto", "cpu", "cuda", "triton" or "reference".
    """

    if TYPE_CHECKING:  # PyG's attributes have no types

        def __getattr__(self, name: str) -> Any: ...

    _is_layer = _wraps_forward = False
    _converted_as: str | None = None  # its name in the model
    _warned: tuple[str, ...] = ()  # the reasons for which it has built a matrix
    _kept_sums: tuple[int, ...] = ()  # those whose messages it has been seen to store

    def __init__(
        self,
        *args: object,
        message_dropout: Rate | Mapping[str, Rate] = 0.0,
        drop_mode: BySum[str] = "message",
        backend: str = "auto",
        **kwargs: object,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._configure(message_dropout, drop_mode, backend)

    def _configure(self, rate: Rate | Mapping[str, Rate], mode: BySum[str], backend: str) -> None:
        check_backend(backend)
        self._rate, self.drop_mode, self.backend = read_rate(rate), read_mode(mode), backend
        self._set_up()

    def _set_up(self) -> None:
        if is_pyg_loaded():
            from .pyg_internals import wrap_reversible_blocks

            # On PyG's class, since a block may hold layers that `convert` has never seen.
            wrap_reversible_blocks(_with_one_mask)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._set_up()

    @property
    def message_dropout(self) -> BySum[float | Rates]:
        return self._rate

    @message_dropout.setter
    def message_dropout(self, rate: Rate | Mapping[str, Rate]) -> None:
        self._rate = read_rate(rate)

    def _drops(self) -> bool:
        """Whether a mask of this module can drop anything now."""
        return self.training and _can_drop(self._rate)

    def _draw_mask(
        self, seed: Seed, sources: int | None, device: torch.device, number: int = 0
    ) -> Mask:
        """That of one sum, in one `propagate` or one `forward`."""
        rate: Any = self._rate
        mode = self.drop_mode
        if isinstance(rate, dict) or isinstance(mode, dict):
            rate, mode = for_sum(rate, number, 0.0), for_sum(mode, number, "message")
        drops = self.training and _can_drop(rate)
        if context.visit is not None and not torch.compiler.is_compiling():
            context.visit.count(self, drops, number == 0)
        if not drops:  # rates for the training graph need not fit the one evaluated on
            return KEEP_ALL
        if seed is None and context.on_shard is not None:
            seed = context.on_shard.shard.shared_seed()
        elif seed is None and context.replay is not None:
            seed = context.replay.next_seed(self, device)
        return read_mask(rate, True, mode, seed, 0, sources, device)

    def _new_call(self, mask_of: Callable[[int, torch.device], Mask] | None = None) -> Call:
        call, is_eager = Call(self, mask_of), not torch.compiler.is_compiling()
        call.name, call.backend, call.is_lazy = self._converted_as or "", self.backend, True
        call.names_sums = isinstance(self._rate, dict)
        call.is_exact = is_eager and context.log is not None
        call.kept_sums = self._kept_sums if is_eager and not is_saving_hooked() else ()
        return call

    def __repr__(self) -> str:
        text, own = super().__repr__(), f"message_dropout={self._rate}"
        own += "" if self.drop_mode == "message" else f", drop_mode={self.drop_mode}"
        if text.endswith("\n)"):
            return f"{text[:-2]}\n  {own}\n)"
        return f"{text.removesuffix(')')}{'' if text.endswith('()') else ', '}{own})"

    def __prepare_scriptable__(self) -> None:
        raise needs_revert(self, "torch.jit.script")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Settings":
        def moved(rate: float | Rates) -> float | Rates:  # to the device, but not to the dtype
            if not isinstance(rate, Rates):
                return rate
            return rate.to(fn(torch.empty(0, device=rate.device)).device)

        self._rate = read_by_sum(moved, self._rate)
        return super()._apply(fn, recurse)


def subclass(
    base: type[torch.nn.Module],
    mixin: type[Settings],
    wrap: Callable[[Forward], Forward],
    restore: Callable[[type], Settings],
) -> type[Settings]:
    """Under the same name, with a wrapped `forward`. Its pickles name `restore` and `base`."""

    def reduce(self: Settings, protocol: int) -> tuple[object, ...]:
        return restore, (base,), self.__getstate__()

    @functools.wraps(base.forward)
    def forward(self: Settings, *args: object, **kwargs: object) -> object:
        return base.forward(self, *args, **kwargs)  # whatever that is by now

    members = {"__reduce_ex__": reduce, "forward": wrap(forward), "_stock_class": base}
    return type(base.__name__, (mixin, base), {**members, "_wraps_forward": True})


def is_converted_class(module: torch.nn.Module) -> bool:
    """Whether `subclass` made its class."""
    return isinstance(module, Settings) and module._wraps_forward
