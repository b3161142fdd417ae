"""Computes what is asked of a record's steps: in a kernel written by hand, or as a program."""

from typing import NamedTuple

from torch import Tensor

from ..backends.interface import REAL, Call
from ..mask import KEEP_ALL, Mask
from ..ops.program import run_program, why_in_tiles
from ..ops.rowwise import VIEWS
from ..ops.sinks import MASKING
from ..ops.tiles import tile_bytes
from . import kernels
from .ends import Ends
from .nodes import on_nodes, pays_on_nodes, safe_to_keep
from .origins import NARROW
from .record import Built, Record, Step, ancestry, common_end, replay
from .sizes import holds
from .states import carried_state
from .writer import Writer, as_text


class Wanted(NamedTuple):
    how: str  # as in a program's Sink
    steps: list[Step]


def _orient(ends: Ends, steps: list[Step]) -> list[Step]:
    """Tells each step which of these ends it depends on. Returns all that are not computed yet."""
    lazy = [step for step in ancestry(steps, with_cheaper=True) if step.rows is None]
    for step in lazy:
        if step.op == "gather":
            step.end = ends.end_of(step.key, step.args[0].shape[0]) or "edge"
        else:
            step.end = common_end(step)
            if step.op not in VIEWS and not pays_on_nodes(ends, step):
                step.end = "edge"
    return lazy


def _misfit(record: Record, ends: Ends, steps: list[Step]) -> Step | None:
    """A step that has to be computed before a pass along these edges can read it."""
    for step in _orient(ends, steps):
        if step.op == "drop" and not ends.gives_the_mask_of(step.args[2], step.args[1]):
            return step
        if step.op == "gather" and step.end == "edge":  # its gradient is a table for each tile
            table = step.args[0]
            if holds(table.numel() * table.itemsize > max(tile_bytes(table.device), 1 << 16)):
                return step
    return None


def _prepare(record: Record, ends: Ends, steps: list[Step]) -> None:
    """Orients the steps, and computes those among them that one pass should not."""
    while True:
        if (step := _misfit(record, ends, steps)) is not None:
            _bypass(step.parents)
            record.settle(step, _plainly(step))
            if step.width > NARROW:
                reason = "it gathers or drops along other edges than it sums along"
                record.built.append(Built(step.count, step.width, reason))
        elif (step := carried_state(record, steps)) is not None:
            for parent in step.parents if step.op == "add" else ():
                if parent.summed is not None:
                    parent.summed.is_stored = True
            rows_of(record, step)
        else:
            return


def _without_mask(step: Step) -> tuple[Step, Mask]:
    fuses = step.op == "drop" and step.rows is None
    return (step.args[0], step.args[1]) if fuses else (step, KEEP_ALL)


def _as_a_program(record: Record, ends: Ends, wanted: list[Wanted]) -> list[Tensor]:
    plan, writer, sinks = ends.plan(), Writer(record, ends), []
    for how, steps in wanted:
        first, mask = steps[0], KEEP_ALL
        if how in MASKING and len([other for other in wanted if other.steps[0] is first]) == 1:
            first, mask = _without_mask(first)
        values = writer.literal([first, *steps[1:]])
        sinks.append(
            [how, values, writer.mask(mask), *writer.literal([first.columns, first.dtype])]
        )
    autocast = writer.literal(wanted[0].steps[0].modes.autocast)
    program = [writer.kinds, writer.steps, sinks, writer.row_bytes, autocast]
    arguments = as_text(program), plan, ends.backend, writer.tensors
    if record.is_explained():
        reason = why_in_tiles(*arguments)
        record.why_tiled = record.why_tiled or reason
    record.has_run_a_program = True
    return run_program(*arguments)


def _bypass(steps: list[Step]) -> None:
    for step in ancestry(steps):
        step.is_bypassed = step.rows is None


def _plainly(last: Step) -> Tensor:
    return replay(
        ancestry([last]),
        lambda step, value_of: (
            step.apply(lambda a: value_of(a) if isinstance(a, Step) else a)
            if step.rows is None
            else step.rows
        ),
    )


def _on_nodes(record: Record, ends: Ends, step: Step, is_saved: bool = True) -> Tensor:
    """What a kernel reads, and may save for backward."""
    nodes = on_nodes(record, ends, step)
    return safe_to_keep(record, step, nodes) if is_saved else nodes


def _in_one_pass(record: Record, step: Step) -> Tensor:
    if (ends := record.ends_of(step)) is None:
        _bypass(step.parents)
        return _plainly(step)
    ends.plan()
    _prepare(record, ends, [step])
    if step.rows is not None:
        return step.rows
    _bypass(step.parents)
    if pays_on_nodes(ends, step):
        rows = on_nodes(record, ends, step).index_select(0, ends.index(step.end))
    elif step.end == "edge" and (found := kernels.match_dot(step)) is not None:
        call = Call(ends.plan(), KEEP_ALL, ends.backend)
        rows = kernels.dot(call, found, lambda term: _on_nodes(record, ends, term))
        rows = rows.to(step.dtype).view(step.count, *step.columns)
    else:
        (rows,) = _as_a_program(record, ends, [Wanted("edges", [step])])
    if step.is_narrow:
        record.avoided += step.count * step.parents[0].width * step.dtype.itemsize
    return rows


def _needs_no_pass(step: Step) -> bool:
    is_tail = step.is_narrow and all(parent.width <= step.width for parent in step.parents)
    return is_tail or step.op in VIEWS or not step.parents or step.dtype not in REAL


def rows_of(record: Record, last: Step) -> Tensor:
    """The value itself. Nothing wider than it is built on the way, nor anything as wide if it is
    no score."""
    for step in ancestry([last], lambda step: step.rows is not None or not _needs_no_pass(step)):
        if step.rows is None and _needs_no_pass(step):
            record.settle(step, step.apply(lambda a: a.rows if isinstance(a, Step) else a))
        elif step.rows is None and (rows := _in_one_pass(record, step)) is not step.rows:
            record.settle(step, rows)
    assert last.rows is not None
    return last.rows


def _in_a_kernel(
    record: Record, ends: Ends, call: Call, product: kernels.Product, like: Step, how: str
) -> Tensor:
    """The sources come first, since computing a weight may orient their steps anew."""
    factors = [f.sample if isinstance(f, Step) else f for f, _ in product.factors]
    learns = any(isinstance(factor, Tensor) and factor.requires_grad for factor in factors)
    x = _on_nodes(record, ends, product.source, learns or how not in ("sum", "mean"))
    return kernels.reduce_product(call, product, like, how, x, lambda s: rows_of(record, s))


def reduce(record: Record, ends: Ends, wanted: list[Wanted]) -> list[Tensor]:
    """One tensor for each: `[targets, ...]`, `[2, ...]` for the "moments" of all edges, or the
    "edges" themselves, which the step is from then on."""
    plan, calls, every = ends.plan(), [], [step for _, steps in wanted for step in steps]
    _prepare(record, ends, every)
    for how, steps in wanted:
        step, mask = _without_mask(steps[0])
        product = kernels.match(step)
        if product is not None and kernels.can_reduce(product, how, mask):
            calls.append((Call(plan, mask, ends.backend), product, step, how))
    _bypass(every)
    if len(calls) == len(wanted) and (len(calls) == 1 or not any(c[1].factors for c in calls)):
        return [_in_a_kernel(record, ends, *call) for call in calls]
    found = list(_as_a_program(record, ends, wanted))
    for place, (how, (step, *_)) in enumerate(wanted):
        if how == "edges" and step.rows is None:
            found[place] = record.settle(step, found[place])
    return found


def dropped(record: Record, step: Step, mask: Mask, ends: Ends) -> Step:
    return step if mask.seed is None else record.step("drop", step, mask, ends)


def extremum(how: str, mask: Mask) -> str:
    """The name under which ties share a gradient as in torch's scatter, if nothing is dropped."""
    return f"a{how}" if how in ("max", "min") and mask.seed is None else how
