"""The one base of all layers: their rate, mode and back end, and their `propagate`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..backends import check_backend
from ..distributed import Shard
from ..graph import Graph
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
from ..torch_internals import exporter
from . import memos, released
from .context import Replay, context
from .propagation import known_edges
from .pyg_internals import KeepsOurPropagate, wrap_reversible_blocks
from .staging import run_stages

OWN_ATTRIBUTES = (
    "message_dropout", "drop_mode", "backend", "_rate", "_warned", "_hands_back", "_stores",
    memos.ATTRIBUTE,
)  # fmt: skip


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


def needs_revert(layer: torch.nn.Module, what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} cannot take the converted layer {type(layer).__name__}; "
        "dm.revert(model) gives back plain PyG layers with the same parameters"
    )


def _with_one_mask(block: torch.nn.Module, forward: Any, inverse: Any) -> tuple[Any, Any]:
    """A reversible block runs its layers three times for one step: forward, inverted, and again."""
    if not any(isinstance(layer, Dropping) and layer._drops() for layer in block.modules()):
        return forward, inverse
    replay = context.replay or Replay()
    return replay.of(forward), replay.of(inverse)


class Dropping(KeepsOurPropagate, torch.nn.Module):
    """Goes before a layer's class in a list of bases, and adds keywords to its constructor.

    Args:
        message_dropout: The drop rate in training: a float, or one for each source node. It may be
            assigned between steps, and is not part of the `state_dict`.
        drop_mode: "message", "feature", "edge" or "node".
        backend: "auto", "cpu", "cuda", "triton" or "reference".
    """

    if TYPE_CHECKING:  # PyG's attributes have no types

        def __getattr__(self, name: str) -> Any: ...

    _warned: tuple[str, ...] = ()  # the reasons for which it has built a matrix
    _hands_back = False  # its own `aggregate` has been seen to keep or return the messages
    _weight_name: str | None = "edge_weight"  # the argument through which `message` takes weights

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if Dropping in cls.__bases__:
            cls._stock_class = cls.__bases__[-1]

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
        self._set_up()

    def _set_up(self) -> None:
        self._stores = memos.cache_names(self)  # the compiler cannot list attributes in torch 2.11
        # On PyG's class, since a block may hold layers that `convert` has never seen.
        wrap_reversible_blocks(_with_one_mask)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(released.migrate(state))
        self._set_up()

    @property
    def message_dropout(self) -> Rate:
        return self._rate

    @message_dropout.setter
    def message_dropout(self, rate: Rate) -> None:
        self._rate = read_rate(rate)

    def _drops(self) -> bool:
        """Whether a mask of this layer can drop anything now."""
        rate = self._rate
        return self.training and (rate._any if isinstance(rate, Rates) else rate * DRAWS >= 0.5)

    def _draw_mask(self, seed: Seed, sources: int | None, device: torch.device) -> Mask:
        """Once for each `propagate`, or for each `forward` of a layer of ours."""
        drops = self._drops()
        if context.visit is not None and not torch.compiler.is_compiling():
            context.visit.count(self, drops)
        if not drops:  # rates for the training graph need not fit the one evaluated on
            return KEEP_ALL
        if seed is None and context.on_shard is not None:
            seed = context.on_shard.shard.shared_seed()
        elif seed is None and context.replay is not None:
            seed = context.replay.next_seed(self, device)
        return read_mask(self._rate, True, self.drop_mode, seed, 0, sources, device)

    def propagate(self, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        """PyG's, with a mask whose ids are the positions in this `edge_index`."""
        if (name := exporter()) is not None:  # a trace keeps one size, and ONNX lacks our ops
            raise needs_revert(self, name)
        if isinstance(edge_index, (Graph, Shard)):
            raise TypeError(
                f"{type(self).__name__}.propagate got a {type(edge_index).__name__} that was no "
                "argument of its forward; pass it to the layer, which then opens it"
            )
        known = known_edges(edge_index) if context.known else None
        if known is not None and known.mask is not None:
            mask = known.mask
        else:
            device = edge_index.device if isinstance(edge_index, Tensor) else edge_index.device()
            mask = self._draw_mask(None, None, device)
        return run_stages(self, "propagate", edge_index, mask, args, kwargs)

    def edge_updater(self, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        if (name := exporter()) is not None:
            raise needs_revert(self, name)
        return run_stages(self, "edge_updater", edge_index, KEEP_ALL, args, kwargs)

    def __repr__(self) -> str:
        text, own = super().__repr__(), f"message_dropout={self._rate}"
        own += "" if self.drop_mode == "message" else f", drop_mode={self.drop_mode}"
        if text.endswith("\n)"):
            return f"{text[:-2]}\n  {own}\n)"
        return f"{text.removesuffix(')')}{'' if text.endswith('()') else ', '}{own})"

    def __prepare_scriptable__(self) -> None:
        raise needs_revert(self, "torch.jit.script")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Dropping":
        if isinstance(self._rate, Rates):  # follows the layer's device, but not its dtype
            self._rate = self._rate.to(fn(torch.empty(0, device=self._rate.device)).device)
        return super()._apply(fn, recurse)
