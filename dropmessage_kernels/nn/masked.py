"""PyG's own path, with the mask on the result of a layer's `message`.

Hooks would not do: PyG skips them when compiling. So `propagate` leaves the mask in a thread-local
place, and a wrapper around `message` takes it from there.
"""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from ..graph.inputs import is_sparse, read_adjacency
from ..mask import PER_SOURCE_MODES, Mask
from ..ops.scatter import mask_rows, row_thresholds
from .dropping import Dropping


class Rows(NamedTuple):
    """What the mask needs to know about the rows of one message matrix."""

    mask: Mask
    source: Tensor | None  # needed for per-node rates and per-source modes
    source_id: Tensor | None = None  # [sources]
    edge_id: Tensor | None = None
    weight: Tensor | None = None  # a factor that `message` does not apply itself


class _Pending(threading.local):
    def __init__(self) -> None:
        self.rows: Rows | None = None


_pending = _Pending()


@torch.compiler.assume_constant_result
def warn(text: str) -> None:
    """Under the compiler, this warns while tracing and does not break the graph."""
    warnings.warn(text, RuntimeWarning, stacklevel=2)


def _mask_messages(layer: "Masked", messages: Tensor, rows: Rows) -> Tensor:
    if not isinstance(messages, Tensor) or not messages.is_floating_point():
        raise TypeError(
            f"{type(layer).__name__}.message must return one floating-point tensor to be masked, "
            f"got {getattr(messages, 'dtype', type(messages).__name__)}"
        )
    by_edge = messages.movedim(layer.node_dim, 0)
    out, mask = by_edge.unsqueeze(-1).flatten(1), rows.mask
    if rows.source is not None and rows.source.shape[0] != out.shape[0]:
        raise ValueError(
            f"{type(layer).__name__}.message returned {out.shape[0]} rows "
            f"for {rows.source.shape[0]} edges"
        )
    if rows.weight is not None:
        out = out * rows.weight[:, None]
    if mask.thresholds is not None and mask.thresholds.dim():
        mask = Mask(mask.seed, 0, row_thresholds(mask.thresholds, rows.source), *mask[3:])
    if mask.seed is not None and mask.mode in PER_SOURCE_MODES:
        ids = rows.source if rows.source_id is None else rows.source_id[rows.source]
        out = mask_rows(out, mask, ids, None, layer.backend)
    elif mask.seed is not None:
        out = mask_rows(out, mask, None, rows.edge_id, layer.backend)
    return out.reshape(by_edge.shape).movedim(0, layer.node_dim)


def _masking(message: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(message)
    def masked_message(self: "Masked", *args: Any, **kwargs: Any) -> Tensor:
        # Taken away meanwhile, so that a call of super().message is not masked as well.
        rows, _pending.rows = _pending.rows, None
        messages = message(self, *args, **kwargs)
        if rows is None:
            return messages
        # With decomposed_layers, each further chunk of columns gets a mask of its own.
        _pending.rows = Rows(rows.mask.at_step(rows.mask.step + 1), *rows[1:])
        return _mask_messages(self, messages, rows)

    masked_message.masks = True  # type: ignore[attr-defined]
    return masked_message


class Masked(Dropping, MessagePassing):
    """Goes before a MessagePassing class in a list of bases, and masks that class's messages."""

    if TYPE_CHECKING:  # PyG's attributes have no types

        def __getattr__(self, name: str) -> Any: ...

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not hasattr(cls.message, "masks") and cls.message is not MessagePassing.message:
            cls.message = _masking(cls.message)
        # What PyG puts in the place of `propagate` when `explain` or `decomposed_layers` changes.
        cls._orig_propagate = cls._jinja_propagate = cls.propagate

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Keeps PyG from replacing `propagate` with one that it generates for TorchScript."""

    @property
    def fuse(self) -> bool:
        """Whether PyG may skip `message` for `message_and_aggregate`."""
        return _pending.rows is None and self.__dict__["fuse"]

    @fuse.setter
    def fuse(self, fuse: bool) -> None:
        self.__dict__["fuse"] = fuse

    def _with_mask(self, rows: Rows | None, propagate: Any, *args: Any, **kwargs: Any) -> Tensor:
        outer, _pending.rows = _pending.rows, rows
        try:
            out = propagate(*args, **kwargs)
            left = _pending.rows
            if rows is not None and left is not None and left.mask.step == rows.mask.step:
                warn(
                    f"{type(self).__name__}.propagate did not call message, so nothing was dropped"
                )
            return out
        finally:
            _pending.rows = outer

    def propagate(self, edge_index: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Draws a mask whose ids are the positions in this `edge_index`."""
        propagate = super().propagate
        if self.explain or self.decomposed_layers > 1:
            # torch 2.11 cannot compile a bare super() in this place.
            propagate = getattr(super(Masked, self), "_orig_propagate", propagate)  # noqa: UP008
        device = edge_index.device if isinstance(edge_index, Tensor) else edge_index.device()
        mask, rows = self._draw_mask(None, None, device), None
        if mask.seed is not None:
            per_node = mask.thresholds is not None and mask.thresholds.dim()
            needs_source = per_node or mask.mode in PER_SOURCE_MODES
            rows = Rows(mask, self._sources_of(edge_index) if needs_source else None)
        return self._with_mask(rows, propagate, edge_index, *args, **kwargs)

    def _sources_of(self, graph: Any) -> Tensor:
        flipped = self.flow == "target_to_source" and not is_sparse(graph)
        return read_adjacency(graph, None).edge_index[int(flipped)]


@functools.cache
def masked_class(base: Any) -> type[Masked]:
    """A subclass of any layer, under the same name, that masks its messages."""

    def reduce(self: Masked, protocol: int) -> tuple[Any, ...]:
        return restore_masked, (base,), self.__getstate__()

    members = {"__reduce_ex__": reduce, "message": _masking(base.message)}
    return type(base.__name__, (Masked, base), members)


def restore_masked(base: type) -> Masked:
    """Pickles of converted models name this function."""
    return object.__new__(masked_class(base))
