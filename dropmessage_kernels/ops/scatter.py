"""drop_scatter and drop_rows, for messages that a layer has had to compute itself.

Both are drop_message on a graph whose source e is row e of the messages.
"""

import math

from torch import Tensor

from ..backends import check_backend
from ..backends.interface import Call
from ..graph.cache import check_once, diagonal_plan, plan_for
from ..graph.edges import RawEdges
from ..graph.inputs import FLOAT_DTYPES, INDEX_DTYPES, check_ids, check_tensor, read_count
from ..graph.streams import is_capturing
from ..graph.topology import LIMIT, check_count
from ..mask import PER_SOURCE_MODES, Mask, Rate, Rates, Seed
from ..torch_internals import is_recorded
from .arguments import check_reduce, check_width, read_mask
from .message import reduce_messages
from .traced import define


def _check_sources(source: Tensor, rates: int) -> None:
    if (outside := (source < 0) | (source >= rates)).any():
        raise IndexError(
            f"source holds the index {int(source[outside][0])}, but p has {rates} rates"
        )


def _checked_thresholds(thresholds: Tensor, source: Tensor) -> Tensor:
    _check_sources(source, len(thresholds))
    return thresholds[source]


_thresholds_op = define(
    "row_thresholds(Tensor thresholds, Tensor source) -> Tensor",
    _checked_thresholds,
    lambda thresholds, source: thresholds.new_empty(source.shape),
)


def row_thresholds(thresholds: Tensor, source: Tensor, is_checked: bool = False) -> Tensor:
    """Each row's source's. On a GPU, checking an unchanged `source` waits only the first time."""
    if source.is_cpu or is_recorded() or not len(thresholds):
        return _thresholds_op(thresholds, source)
    if not (is_checked or is_capturing(source.device)):
        check_once(source, len(thresholds), _check_sources)
    return thresholds[source.clamp(0, len(thresholds) - 1)]  # a write may have gone unseen


def _as_rows(messages: Tensor, source: Tensor | None, edge_id: Tensor | None) -> Tensor:
    """The messages as `[E, width]`, after checking them and their ids."""
    check_tensor(messages, "messages", FLOAT_DTYPES)
    if messages.dim() == 0:
        raise ValueError("messages must have shape [E, ...], got []")
    rows, width = messages.shape[0], math.prod(messages.shape[1:])
    check_count(rows, "edges")
    check_width(width)
    check_ids(source, "source", rows, messages.device)
    check_ids(edge_id, "edge_id", rows, messages.device)
    return messages.reshape(rows, width)


def _read_row_mask(
    rows: Tensor, source: Tensor | None, p: Rate, training: bool, mode: str, seed: Seed, step: int
) -> Mask:
    per_node = isinstance(p, Rates) or (isinstance(p, Tensor) and p.dim() > 0)
    if source is None and (per_node or mode in PER_SOURCE_MODES):
        need = "one rate for each node" if per_node else f"mode={mode!r}"
        raise ValueError(f"{need} needs source=, the node that each row comes from")
    mask = read_mask(p, training, mode, seed, step, None, rows.device)
    if per_node and mask.thresholds is not None and source is not None:
        return mask.with_thresholds(row_thresholds(mask.thresholds, source))
    return mask


def mask_rows(
    rows: Tensor, mask: Mask, source_id: Tensor | None, edge_id: Tensor | None, backend: str
) -> Tensor:
    """drop_rows on checked `[E, width]` messages, whose mask has one threshold for each row."""
    # Copies, so that backward sees these ids whatever the caller does next.
    source_id, edge_id = (ids if ids is None else ids.clone() for ids in (source_id, edge_id))
    plan = diagonal_plan(rows, edge_id, source_id)
    return reduce_messages(Call(plan, mask, backend), rows, None, "sum")


def drop_rows(
    messages: Tensor,
    p: Rate = 0.5,
    training: bool = True,
    *,
    source: Tensor | None = None,
    edge_id: Tensor | None = None,
    mode: str = "message",
    seed: Seed = None,
    step: int = 0,
    backend: str = "auto",
) -> Tensor:
    """The mask alone: `keep * scale * messages`. Unlike `F.dropout`, it saves no mask.

    Args:
        messages: `[E, ...]`; row e is edge e.
        source: `[E]`, the node that each row comes from. Needed for the modes "feature" and
            "node", and for one rate for each node.
        edge_id: `[E]`, each row's identity for the mask. Default: its position.

    The other arguments are those of `drop_message`.

    Example:
        >>> import torch
        >>> drop_rows(torch.ones(1, 4), p=0.5, seed=0)
        tensor([[2., 0., 0., 2.]])
    """
    check_backend(backend)
    rows = _as_rows(messages, source, edge_id)
    mask = _read_row_mask(rows, source, p, training, mode, seed, step)
    if mask.seed is None:
        return messages
    if mode in PER_SOURCE_MODES:
        return mask_rows(rows, mask, source, None, backend).view(messages.shape)
    return mask_rows(rows, mask, None, edge_id, backend).view(messages.shape)


def drop_scatter(
    messages: Tensor,
    index: Tensor,
    dim_size: int | None = None,
    p: Rate = 0.5,
    training: bool = True,
    *,
    reduce: str = "sum",
    source: Tensor | None = None,
    edge_id: Tensor | None = None,
    mode: str = "message",
    seed: Seed = None,
    step: int = 0,
    backend: str = "auto",
) -> Tensor:
    """Replaces `torch_scatter.scatter(F.dropout(messages, p), index, 0)`.

    Args:
        messages: `[E, ...]`; row e is edge e.
        index: `[E]`, each row's target.
        dim_size: The number of targets. Default: the largest index plus one.

    The other arguments are those of `drop_rows` and `drop_message`.

    Returns:
        `[dim_size, ...]`.

    Example:
        >>> import torch
        >>> drop_scatter(torch.ones(3, 2), torch.tensor([1, 1, 0]), p=0.0)
        tensor([[1., 1.],
                [2., 2.]])
    """
    check_backend(backend)
    check_reduce(reduce)
    rows = _as_rows(messages, source, edge_id)
    check_tensor(index, "index", INDEX_DTYPES)
    check_ids(index, "index", rows.shape[0], rows.device)
    if dim_size is None:
        dim_size = max(int(index.max()) + 1, 0) if index.numel() else 0
        if dim_size > LIMIT:
            raise IndexError(
                f"index holds the index {dim_size - 1}, but a graph has at most {LIMIT:,} nodes"
            )
    targets = read_count(dim_size, "dim_size")
    plan = plan_for(RawEdges(index[None], None, edge_id, source), rows.shape[0], targets, backend)
    mask = _read_row_mask(rows, source, p, training, mode, seed, step)
    out = reduce_messages(Call(plan, mask, backend), rows, None, reduce)
    return out.view(targets, *messages.shape[1:])
