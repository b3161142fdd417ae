"""Recognises a gather in each of its spellings, and leaves its rows ungathered."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.interface import REAL
from ..torch_internals import is_eager
from . import scatters
from .edge_sets import End
from .functions import Use, tensors_in
from .origins import MOST_HEADS, NARROW, NOWHERE, is_among, is_same
from .record import Built, index_rows, select_rows
from .rules import is_shared, is_whole
from .session import INDEX_DTYPES, Session
from .sizes import are_few, holds


class Gather(NamedTuple):
    table: Tensor
    axis: int
    index: Tensor  # type: ignore[assignment]
    is_plain: bool = True  # its result is the table's rows, one for each entry of a vector
    wraps: bool = False
    columns: tuple[Any, ...] = ()  # a subscript of the table that picks some, before the gather


def _is_index(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in INDEX_DTYPES and value.dim() > 0


def _read_subscript(table: Tensor, subscript: object) -> Gather | None:
    entries: list[Any] = list(subscript) if isinstance(subscript, tuple) else [subscript]
    places = [place for place, entry in enumerate(entries) if _is_index(entry)]
    if not places:
        return None
    place, others = places[0], [*entries[: places[0]], *entries[places[0] + 1 :]]
    from_the_end = any(entry is Ellipsis for entry in entries[:place])
    axis = table.dim() - len(entries) + place if from_the_end else place
    is_plain = all(entry is Ellipsis or is_whole(entry) for entry in others)
    picks = all(
        entry is None or entry is Ellipsis or type(entry) in (int, slice) for entry in others
    )
    if picks and not is_plain and place == 0 and entries[0].dim() == 1:
        return Gather(table, 0, entries[0], True, True, (slice(None), *others))
    return Gather(table, axis, entries[place], is_plain and entries[place].dim() == 1, True)


def _read(session: Session, use: Use) -> Gather | None:
    name, first, second = use.function.name, use.argument(0, "input"), use.argument(1, "weight")
    if name == "__getitem__":
        return _read_subscript(first, second) if isinstance(first, Tensor) else None
    if name == "embedding":
        if use.func is not F.embedding or not isinstance(first, Tensor):
            return None
        is_plain = use.argument(2, "padding_idx") is use.argument(3, "max_norm") is None
        changes_gradient = use.argument(5, "scale_grad_by_freq") or use.argument(6, "sparse")
        is_plain = is_plain and not changes_gradient and first.dim() == 1
        return Gather(second, 0, first, is_plain) if isinstance(second, Tensor) else None
    dim, index = use.argument(1, "dim"), use.argument(2, "index")
    if name == "take_along_dim":
        dim, index = use.argument(2, "dim"), use.argument(1, "indices")
    if not (isinstance(first, Tensor) and isinstance(index, Tensor) and isinstance(dim, int)):
        return None
    if not (_is_index(index) and -first.dim() <= dim < first.dim()):
        return None
    axis, is_plain = (
        dim % first.dim(),
        not use.kwargs.get("sparse_grad") and "out" not in use.kwargs,
    )
    if name == "index_select":
        return Gather(first, axis, index, is_plain and index.dim() == 1)
    fits = index.dim() == first.dim() and session.step_of(index) is None
    if not fits or (line := session.line_of(index, axis)) is None:
        return None
    columns = [is_same(index.shape[i], first.shape[i]) for i in range(first.dim()) if i != axis]
    return Gather(first, axis, line, is_plain and all(columns))


def _count(session: Session, index: Tensor) -> int:
    """Of the edges, which an index of pairs has on either axis."""
    return next(iter([n for n in index.shape if session.sets.is_likely(n)]), index.shape[-1])


def _is_wide(session: Session, gather: Gather, key: object, width: int) -> bool:
    """Whether its rows would be a matrix of the edges that is worth avoiding."""
    call, (table, axis, index) = session.calls[-1], gather[:3]
    count = _count(session, index)
    if not (call.is_lazy and table.dtype in REAL and session.sets.is_likely(count)):
        return False
    if call.ends is None:
        is_small = are_few(count, table.device) and not call.is_exact
        spreads = session.sets.is_certain(count) or holds(count > table.shape[axis])
        return width > NARROW and spreads and not is_small
    if not is_same(count, call.ends.count):
        return False
    if key not in call.ends.keys.values():
        return width > 1 and holds(table.shape[axis] < count)
    # A softmax of real scores gathers its sums like this, and is best left alone.
    return width > (1 if call.has_summed else MOST_HEADS)


def _spread(session: Session, gather: Gather, key: Hashable) -> Tensor | None:
    """The targets' real rows, if their gradient can be summed by a kernel."""
    table = gather.table
    learns = table.requires_grad and torch.is_grad_enabled() and table.dtype in REAL
    if not (learns and is_eager(table)) or gather.axis or gather.columns:
        return None
    ends = session.calls[-1].sorted_by(key, table.shape[0])
    return None if ends is None else ends.spread(table)


def follow(session: Session, use: Use) -> object:
    """None if it is no gather, or one by an index that is lazy itself."""
    gather = _read(session, use)
    if gather is None or session.step_of(gather.index) is not None:
        return None
    table, axis, index, is_plain, wraps, picked = gather
    if not 0 <= axis < table.dim() or table.layout != torch.strided:
        return None
    if scatters.is_sent(session, table):
        return None
    is_at_home, before = session.is_at_home(), session.origin_of(table)
    if not is_at_home and torch.compiler.is_compiling():
        return None
    columns = [*table.shape[:axis], *table.shape[axis + 1 :]]
    if any(is_among(size, before.counts) for size in columns) and not is_among(
        table.shape[axis], before.counts
    ):
        return None  # it picks columns of the edges' values

    if picked:
        is_plain = session.step_of(table) is None
        columns = list(table[picked].shape[1:]) if is_plain else columns
    count, width, key = _count(session, index), math.prod(columns), session.key_of(index)
    origin = NOWHERE
    if not session.is_constant(table):
        are_edges = session.sets.is_certain(table.shape[axis])
        line = index if index.dim() == 1 else index.flatten()[:count]
        end = End(key, line, table.shape[axis], wraps)
        origin = session.gathered(
            table, end, before._replace(is_built=False) if are_edges else NOWHERE
        )
        if index.dim() > 1:
            del session.sets.gathers[key]  # it has no one source for each edge
        origin = origin if is_at_home else origin._replace(seen_by=session.start)
    session.device = index.device
    is_wide = _is_wide(session, gather, key, width) and not session.is_called_by_an_op()
    if is_wide and is_plain and is_at_home and is_shared(session, table) and table.numel():
        table = session.real(table)  # an edge state, as for triplets
        table = table[picked] if picked else table
        function = index_rows if wraps else select_rows
        index = index if type(index) is Tensor else index.view(count)
        return session.value_of(session.gather(function, table, axis, index, key, origin))
    if is_wide and origin is not NOWHERE:
        place = session.frames().line
        session.built.append(
            Built(count, width, f"it gathers in a way that is not followed at {place}")
        )
        origin, session.has_origins = origin._replace(is_built=True), True
    result: object = _spread(session, gather, key) if is_plain and is_at_home else None
    result = session.run_real(use) if result is None else result
    for rows in tensors_in(result):
        session.mark(rows, origin)
    return result
