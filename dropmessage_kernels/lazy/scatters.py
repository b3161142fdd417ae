"""Recognises a sum in each of its spellings, names it, and masks its messages.

A sum of messages is a scatter of values that were gathered by another index than its own, or that a
layer has handed to its own `aggregate`. There they are also masked where they leave their edges in
any other way.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.interface import REAL
from ..mask import KEEP_ALL, Mask
from ..torch_internals import is_eager
from .edge_sets import End
from .ends import Ends, drop_rows, is_by_source
from .functions import Role, Use, tensors_in
from .lowering import Wanted, dropped, extremum, reduce
from .origins import NARROW, NOWHERE, Origin, is_among, is_same, merged
from .record import Step, read_modes
from .session import INDEX_DTYPES, Session
from .sums import Call, Sum, Summing, why_not_followed

_REDUCTIONS = {"sum": "sum", "add": "sum", "mean": "mean", "amax": "max", "amin": "min"}


class Scatter(NamedTuple):
    rows: Tensor
    index: Tensor | None = None  # type: ignore[assignment]
    axis: int | None = None
    out: Tensor | None = None
    how: str | None = None  # "sum", "mean", "max" or "min", if it is just that
    accumulates: bool = True
    wraps: bool = False
    with_out: bool = True  # what `out` holds takes part


def _read_index_put(use: Use) -> Scatter | None:
    out = use.argument(0, "input")
    indices, rows = tensors_in(use.argument(1, "indices")), use.argument(2, "values")
    if not (isinstance(out, Tensor) and isinstance(rows, Tensor) and indices):
        return None
    accumulates = bool(use.argument(3, "accumulate"))
    is_plain = len(use.argument(1, "indices")) == 1 and indices[0].dtype in INDEX_DTYPES  # type: ignore[arg-type]
    how = "sum" if accumulates and is_plain and indices[0].dim() == 1 else None
    return Scatter(rows, indices[0], 0 if how else None, out, how, accumulates, True)


def _read(use: Use) -> Scatter | None:
    name, tensors = use.function.name, tensors_in([use.args, use.kwargs])
    out, accumulates = use.argument(0, "input"), use.function.role is Role.SCATTERS
    if name == "index_put":
        return _read_index_put(use)
    if name not in ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_reduce"):
        into = use.function.role is Role.PLACES and name != "sparse_coo_tensor"
        floats = [tensor for tensor in tensors[into:] if tensor.is_floating_point()]
        indices = [tensor for tensor in tensors if tensor.dtype in INDEX_DTYPES]
        first = indices[0] if indices else None
        return Scatter(floats[0], first, accumulates=accumulates) if floats else None

    dim, index, rows = (
        use.argument(1, "dim"),
        use.argument(2, "index"),
        use.argument(3, "src", "source"),
    )
    if not (isinstance(out, Tensor) and isinstance(index, Tensor) and isinstance(rows, Tensor)):
        return None
    if not (isinstance(dim, int) and -rows.dim() <= dim < rows.dim()):
        return None
    given = use.argument(4, "reduce", default=None if name == "scatter" else "sum")
    accumulates, takes_part = given is not None, use.kwargs.get("include_self", True)
    is_partial = name.startswith("scatter") and index.shape != rows.shape
    is_plain = not (is_partial or "out" in use.kwargs or use.kwargs.get("alpha", 1) != 1)
    how = _REDUCTIONS.get(str(given)) if is_plain else None
    return Scatter(rows, index, dim % rows.dim(), out, how, accumulates, False, bool(takes_part))


def _edge_axis(call: Call, rows: Tensor, counts: tuple[int, ...]) -> int | None:
    for axis in [call.node_dim % rows.dim(), *range(rows.dim())] if rows.dim() else []:
        if is_among(rows.shape[axis], counts):
            return axis
    return None


def is_sent(session: Session, value: Tensor) -> bool:
    """Whether it carries what the running layer has handed to its own `aggregate`, on the edges."""
    call = session.calls[-1]
    if not call.sent or call.ends is None or call.mask_of is None or not value.is_floating_point():
        return False
    is_on_edges = _edge_axis(call, value, (call.ends.count,)) is not None
    return is_on_edges and session.origin_of(value).sent == call.sent


def send(session: Session, values: list[Tensor]) -> None:
    """From now on, the running call's sums of messages are those that carry one of these."""
    call = session.calls[-1]
    assert call.ends is not None
    call.sent = session.tick()
    for value in values:
        origin = merged([session.origin_of(value), Origin((), (call.ends.count,), sent=call.sent)])
        origin = origin._replace(seen_by=0)
        if (step := session.step_of(value)) is not None:
            step.origin = origin
        else:
            session.mark(value, origin)


def _other_indices(session: Session, scatter: Scatter, key: Hashable) -> list[Hashable]:
    """One that has also gathered the scatter's index only selects or orders the rows."""
    own = () if scatter.index is None else session.origin_of(scatter.index).indices
    return [k for k in session.origin_of(scatter.rows).indices if k != key and k not in own]


def begin_sum(
    session: Session, origin: Origin, target: Hashable, device: torch.device
) -> tuple[Sum, Mask, Origin]:
    """Names the running call's next sum. Also returns its mask, and the origin of its result.

    It is told apart from all sums of what was gathered in the same call, so that a module which
    only scatters cannot hide a normaliser.
    """
    call, (site, line) = session.calls[-1], session.frames()
    assert call.mask_of is not None
    homes = [c for c in session.calls if c.is_by_hand and c.start < origin.gathered]
    home = homes[-1] if homes and call.ends is None else call
    number = max(call.next_number, len([s for s in home.sums if s.sum.owner is call.owner]))
    found, mask = Sum(call.owner, number, line), call.mask_of(number, device)
    is_at_home = session.is_at_home()
    if mask.seed is not None and (not is_at_home or origin.seen_by not in (0, session.start)):
        raise NotImplementedError(
            f"{type(call.owner).__name__} sums its messages at {line}, inside an autograd.Function "
            "or a checkpoint, whose backward would not draw the same mask. Give the checkpoint a "
            "module that both gathers and sums, or leave it out with layers="
        )
    if not is_at_home and torch.compiler.is_compiling():
        return found, mask, NOWHERE
    summing = Summing(found, call, site, target, origin.after)
    summing.time, summing.is_unnamed = session.tick(), mask.seed is not None and not call.names_sums
    call.next_number = number + 1
    home.sums.append(summing)
    return found, mask, Origin(after=summing.time)


def _masking_ends(
    session: Session, scatter: Scatter, target: End | None, key: Hashable, count: int, mask: Mask
) -> Ends | None:
    """Those whose ids and sources the mask goes by. None goes by the rows' positions."""
    call = session.calls[-1]
    if (own := call.ends_for(count)) is not None or not is_by_source(mask):
        return own
    others = _other_indices(session, scatter, key)
    known = [session.sets.gathers[key] for key in others if key in session.sets.gathers]
    sources = [end for end in known if is_same(end.index.shape[0], count)]
    if len(sources) != 1:
        raise ValueError(
            f"the sum at {session.frames().line} has no one index of sources, which its drop_mode "
            'or a rate for each node needs; use "message" or "edge", and one rate'
        )
    return session.sets.between(sources[0], target or sources[0], call.backend)


def _summing_ends(session: Session, step: Step | None, target: End, masking: Ends | None) -> Ends:
    call = session.calls[-1]
    if masking is not None and masking.end_of(target.key, target.nodes) == "target":
        return masking
    if step is None and not target.wraps:  # then nothing reads the sources
        ends = Ends(target.index.expand(2, -1), False, call.backend)
        ends.nodes["target"] = target.nodes
        return ends
    gathered = [] if step is None else session.largest_ends(step)
    sources = [end for end in gathered if end.key != target.key]
    return session.sets.between(sources[0] if sources else target, target, call.backend)


def _shares_ties_alike(session: Session, rows: Tensor, out: Tensor) -> bool:
    """torch counts `out` among the ties of an extremum, and our kernels take that for zeros."""
    if not torch.is_grad_enabled():
        return True
    return not out.requires_grad and (not rows.requires_grad or session.origin_of(out).is_zero)


def _reduced(
    session: Session, scatter: Scatter, target: End, found: Sum | None, mask: Mask
) -> Tensor | None:
    """The rows, masked and reduced by one kernel or in tiles, or None if the user's op has to."""
    rows, axis, out, how = scatter.rows, scatter.axis, scatter.out, scatter.how
    assert axis is not None
    if how is None or out is None or out.dtype != rows.dtype or rows.dtype not in REAL:
        return None
    count, step = target.index.shape[0], session.step_of(rows)
    shape = (*out.shape[:axis], count, *out.shape[axis + 1 :])
    if shape != tuple(rows.shape) or not session.is_at_home():
        return None
    if how in ("max", "min") and mask.seed is None and not _shares_ties_alike(session, rows, out):
        return None
    call, is_narrow = session.calls[-1], step is not None and step.is_narrow
    if mask.seed is None and axis == 0 and (is_narrow or (step is None and is_eager(rows))):
        own = call.sorted_by(target.key, target.nodes)
        return None if own is None else own.reduce(session.real(rows), mask, extremum(how, mask))
    if step is not None and (is_narrow or step.axis != axis):
        step = None
    if step is not None and not (
        step.modes == read_modes(rows.device) and session.can_compute(step)
    ):
        step = None
    if step is None and (mask.seed is None or session.step_of(rows) is not None):
        return None
    masking = _masking_ends(session, scatter, target, target.key, count, mask)
    ends = _summing_ends(session, step, target, masking)
    if step is None:
        fits = ends.gives_the_mask_of(masking, mask)
        return ends.reduce(rows.movedim(axis, 0), mask, how).movedim(0, axis) if fits else None
    wanted = [Wanted(extremum(how, mask), [dropped(session, step, mask, masking or ends)])]
    step.summed, call.has_summed = found, True
    if found is not None and found.number in call.kept_sums and step.parents:
        wanted.append(Wanted("edges", [step]))
    return reduce(session, ends, wanted)[0].movedim(0, axis)


def _into_out(session: Session, use: Use, scatter: Scatter, target: End, part: Tensor) -> Tensor:
    assert scatter.out is not None
    assert scatter.axis is not None
    out, writes = session.real(scatter.out), use.writes()
    if writes:
        session.before_write([out])
    if scatter.how == "sum" and scatter.with_out:
        return out.add_(part) if writes else out + part
    index, before = target.index.long(), out.clone() if writes else out
    count = index.new_zeros(target.nodes).index_add(0, index, index.new_ones(1).expand_as(index))
    count = count.view(-1, *[1] * (out.dim() - scatter.axis - 1))
    if scatter.with_out and scatter.how == "mean":
        part = (part * count + before) / (count + 1)
    elif scatter.with_out:
        loses = part < before if scatter.how == "max" else part > before
        part = before.where(loses | before.isnan(), part)
    result = part.where(count > 0, before)
    return out.copy_(result) if writes else result


def _with_mask(
    session: Session, use: Use, rows: Tensor, axis: int, mask: Mask, ends: Ends | None
) -> Use:
    if mask.seed is None:
        return use
    if rows.dtype not in REAL:
        raise TypeError(f"messages must be float16 to float64 to be masked, got {rows.dtype}")
    is_lazy = session.step_of(rows) is not None
    real = session.real(rows, session.because(use)) if is_lazy else rows
    masked = drop_rows(real.movedim(axis, 0), mask, ends).movedim(0, axis)
    session.mark(masked, NOWHERE)
    args = [masked if value is rows else value for value in use.args]
    kwargs = {name: masked if value is rows else value for name, value in use.kwargs.items()}
    return Use(use.function, use.func, args, kwargs)


def _account(session: Session, found: Sum, rows: Tensor, axis: int, was_lazy: bool) -> None:
    width = math.prod([*rows.shape[:axis], *rows.shape[axis + 1 :]])
    found.is_kept = found.is_kept or (not was_lazy and width > NARROW)
    found.reason = why_not_followed() if width > NARROW else None
    itemsize = rows.itemsize if session.step_of(rows) is not None else 0
    session.account(found, rows.shape[axis], width, itemsize, session.origin_of(rows))


def _target(session: Session, scatter: Scatter, axis: int) -> End | None:
    if scatter.index is None or scatter.index.dtype not in INDEX_DTYPES:
        return None
    index, count = session.real(scatter.index), scatter.rows.shape[axis]
    along = axis if index.dim() == scatter.rows.dim() else 0
    if not (index.dim() and is_same(index.shape[along], count)):
        return None
    if (line := session.line_of(index, along)) is None:
        return None
    nodes = 0 if scatter.out is None else scatter.out.shape[min(axis, scatter.out.dim() - 1)]
    return End(session.key_of(line), line, nodes, scatter.wraps)


def follow(session: Session, use: Use) -> object:
    call, scatter = session.calls[-1], _read(use)
    if scatter is None or not scatter.rows.is_floating_point():
        return session.run(use)
    rows, origin = scatter.rows, session.origin_of(scatter.rows)
    axis = _edge_axis(call, rows, origin.counts) if scatter.axis is None else scatter.axis
    was_lazy, has_sums = session.step_of(rows) is not None, call.mask_of is not None
    may_be_message = axis is not None and has_sums and is_among(rows.shape[axis], origin.counts)
    may_be_sorted = axis == 0 and scatter.how and call.ends_for(rows.shape[0]) and is_eager(rows)
    if axis is None or not (was_lazy or may_be_message or may_be_sorted):
        return session.run(use)
    target, count = _target(session, scatter, axis), rows.shape[axis]
    key = None if target is None else target.key
    is_message = is_sent(session, rows) and scatter.index is not None
    if call.is_by_hand and has_sums and scatter.accumulates and not is_message:
        are_edges = is_among(count, origin.counts) and (
            target is not None or session.sets.is_certain(count)
        )
        is_message = are_edges and len(_other_indices(session, scatter, key)) > 0
        is_message = is_message and not session.is_called_by_an_op()
    found, mask, after = None, KEEP_ALL, Origin(after=origin.after)
    if is_message:
        found, mask, after = begin_sum(session, origin, key, rows.device)
    if not session.is_at_home() and torch.compiler.is_compiling():
        return use.run()
    if is_message:
        session.sets.expect(count, True)

    part = None
    if target is not None and scatter.out is not None:
        session.sets.note_nodes(target.nodes)
        after = merged([after, session.origin_of(scatter.out)])
        if session.sets.is_certain(count):
            part = _reduced(session, scatter, target, found, mask)
    if part is not None and target is not None:
        result: object = _into_out(session, use, scatter, target, part)
    else:
        by = None if target is None or scatter.out is None else target
        ends = _masking_ends(session, scatter, by, key, count, mask)
        result = session.run_real(_with_mask(session, use, rows, axis, mask, ends))
    for out in tensors_in(use.args[:1] if result is None else result):
        session.mark(out, after if is_message or use.function.role is Role.SCATTERS else origin)
    if found is not None:
        _account(session, found, rows, axis, was_lazy)
    return result


def regroup(session: Session, use: Use) -> object:
    """Runs a function that may take a layer's messages off their edges, such as a reshape."""
    call = session.calls[-1]
    sent = [t for t in tensors_in(use.args) if is_sent(session, t)] if call.sent else []
    if not sent or call.ends is None or use.function.name in ("cat", "concat", "concatenate"):
        return session.run(use)
    counts, rows, origin = (call.ends.count,), sent[0], session.origin_of(sent[0])
    reorders = use.function.role is Role.GATHERS and tensors_in(use.args[1:])
    result = session.run(use)
    if not reorders and all(_edge_axis(call, t, counts) is not None for t in tensors_in(result)):
        return result
    axis = _edge_axis(call, rows, counts) or 0
    found, mask, after = begin_sum(session, origin, None, rows.device)
    result = session.run_real(_with_mask(session, use, rows, axis, mask, call.ends))
    for out in tensors_in(result):
        if not session.is_view(out, rows):
            session.mark(out, after)
    _account(session, found, rows, axis, True)
    return result
