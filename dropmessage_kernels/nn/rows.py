"""The mask on a message matrix that a layer has built."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..mask import PER_SOURCE_MODES, Mask
from ..ops.scatter import mask_rows, row_thresholds
from .context import Rows, context


def needs_sources(mask: Mask) -> bool:
    per_node = mask.thresholds is not None and mask.thresholds.dim() > 0
    return per_node or mask.mode in PER_SOURCE_MODES


def mask_messages(layer: Any, messages: Any, rows: Rows) -> Any:
    if rows.mask.seed is None and rows.weight is None:
        return messages
    if type(messages) in (tuple, list):  # each gets a mask of its own
        steps = [rows.mask.at_step(rows.mask.step + (i << 16)) for i in range(len(messages))]
        masked = [
            mask_messages(layer, m, Rows(s, *rows[1:]))
            for m, s in zip(messages, steps, strict=True)
        ]
        return type(messages)(masked)
    if not isinstance(messages, Tensor) or not messages.is_floating_point():
        if not layer._drops() and rows.weight is None:
            return messages
        raise TypeError(
            f"{type(layer).__name__}.message must return floating-point tensors to be masked, "
            f"got {getattr(messages, 'dtype', type(messages).__name__)}"
        )
    by_edge = messages.movedim(layer.node_dim, 0)
    out, mask = by_edge.unsqueeze(-1).flatten(1), rows.mask
    for per_edge in (rows.source, rows.edge_id):
        if per_edge is not None and per_edge.shape[0] != out.shape[0]:
            raise ValueError(
                f"{type(layer).__name__}.message returned {out.shape[0]} rows "
                f"for {per_edge.shape[0]} edges"
            )
    if rows.weight is not None:
        out = out * rows.weight[:, None]
    if mask.thresholds is not None and mask.thresholds.dim():
        mask = mask.with_thresholds(row_thresholds(mask.thresholds, rows.source))
    if mask.seed is not None and mask.mode in PER_SOURCE_MODES:
        ids = rows.source if rows.source_id is None else rows.source_id[rows.source]
        out = mask_rows(out, mask, ids, None, layer.backend)
    elif mask.seed is not None:
        out = mask_rows(out, mask, None, rows.edge_id, layer.backend)
    return out.reshape(by_edge.shape).movedim(0, layer.node_dim)


def taking_rows(method: Callable[..., Any], apply: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a layer's method, for PyG's own `propagate` to call. Hooks would not do: PyG skips
    them when compiling. `apply(layer, run, rows)` gives the masked result of `run()`."""

    @functools.wraps(method)
    def masked(self: Any, *args: Any, **kwargs: Any) -> Any:
        rows = context.rows
        if rows is None:
            return method(self, *args, **kwargs)
        context.rows = None  # meanwhile, so that a call of super()'s method is not masked as well
        out = apply(self, lambda: method(self, *args, **kwargs), rows)
        # With decomposed_layers, each further chunk of columns gets a mask of its own.
        context.rows = Rows(rows.mask.at_step(rows.mask.step + 1), *rows[1:])
        return out

    masked.masks = True  # type: ignore[attr-defined]
    return masked
