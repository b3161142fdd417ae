"""All that is known while a model, a layer or a message function is followed."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_true, statically_known_true

from ..backends.interface import REAL
from ..ops.tiles import tile_bytes
from ..torch_internals import Frames
from .edge_sets import EdgeSets, End
from .ends import Ends
from .functions import Role, Use, tensors_behind, tensors_in
from .origins import NARROW, NOWHERE, Origin, created_by, is_same, merged, off_the_edges, passed_on
from .record import Built, Record, Step, ancestry, index_rows, select_rows
from .rules import is_shared
from .sizes import holds
from .sums import KEPT, Call, Sum

T = TypeVar("T")
INDEX_DTYPES = (torch.int32, torch.int64)


class Session(Record):
    """A subclass says what stands for a step in the caller's hands, and how that becomes real."""

    def __init__(self) -> None:
        super().__init__()
        self.start = self.tick()
        self.calls: list[Call] = []
        self.sets = EdgeSets()
        self.sums: list[Sum] = []
        self.pauses: list[object] = [None]  # who has asked for each; None listens again
        self.has_origins = False  # of real tensors: needed for sums, states and built matrices
        self._buffers: list[Tensor] | None = None
        self._last_reason: str | None = None

    def is_listening(self) -> bool:
        return self.pauses[-1] is None

    def is_at_home(self) -> bool:
        """False inside an autograd.Function, a checkpoint or a transform that began after it."""
        raise NotImplementedError

    def frames(self) -> Frames:
        raise NotImplementedError

    def is_called_by_an_op(self) -> bool:
        """By one of this package's, which has its own mask. A tracer does not look into those."""
        return False

    def layout(self, tensor: Tensor) -> Hashable:
        """The same for all views of the same elements, until those are written to."""
        raise NotImplementedError

    def marked(self, tensor: Tensor) -> Origin | None:
        """None if it was made out of our sight."""
        raise NotImplementedError

    def step_of(self, value: object) -> Step | None:
        """That of a lazy value."""
        raise NotImplementedError

    def value_of(self, step: Step) -> Tensor:
        raise NotImplementedError

    def blank(self, step: Step) -> Tensor:
        """A tensor of the step's shape, to see what a view does to that."""
        raise NotImplementedError

    def overwrite(self, value: Tensor, step: Step, use: Use) -> Tensor | None:
        """Makes a lazy value stand for another step, if it can. `use` is the write itself."""
        raise NotImplementedError

    def attempt(self, rule: Callable[..., T], *args: object, **kwargs: object) -> T | None:
        return rule(*args, **kwargs)

    def run_real(self, use: Use) -> object:
        """Runs a function for which there is no rule."""
        raise NotImplementedError

    def before_write(self, tensors: list[Tensor]) -> None:
        """Gives a copy to whatever is yet to read them."""

    def can_compute(self, step: Step) -> bool:
        raise NotImplementedError

    def real(self, value: T, reason: str | None = None) -> T:
        """With its lazy values computed. With a reason, each counts as a built matrix."""
        raise NotImplementedError

    def keep(self, since: int = 0) -> None:
        """Makes real the values from after that time which someone has kept."""

    def finish(self) -> None:
        self.keep()

    def pause(self, owner: object) -> None:
        """Until `resume`, functions run unseen."""
        self.pauses.append(owner)

    def resume(self) -> None:
        self.pauses.pop()

    def paused(self, is_paused: bool = True) -> "_Pause":
        return _Pause(self, is_paused)

    def because(self, use: Use) -> str:
        return f"it calls {use.function.name} on gathered values at {self.frames().line}"

    def fits_one_tile(self, step: Step) -> bool:
        size = step.count * step.width * step.dtype.itemsize
        fits = statically_known_true(size <= tile_bytes(step.sample.device))
        return fits and not self.calls[-1].is_exact

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether it is a parameter or a buffer."""
        if isinstance(tensor, (torch.nn.Parameter, torch.nn.UninitializedBuffer)):
            return True
        if self._buffers is None:
            root = self.calls[0].owner
            self._buffers = [] if root is None else list(root.buffers())
        return any(tensor is buffer for buffer in self._buffers)

    def origin_of(self, tensor: Tensor) -> Origin:
        if (step := self.step_of(tensor)) is not None:
            return step.origin
        if not self.has_origins:
            return NOWHERE
        if (origin := self.marked(tensor)) is not None:
            is_old = origin.is_built and origin.gathered < self.start  # so the caller holds it
            return origin._replace(is_built=False) if is_old else origin
        if not tensor.is_floating_point() or self._was_there(tensor):
            return NOWHERE
        # TorchScript may have made it, of any value with as many rows.
        counts = [count for count in map(self.sets.count, tensor.shape) if count is not None]
        return counts[0].origin if counts else NOWHERE

    def _was_there(self, tensor: Tensor) -> bool:
        owner = self.calls[-1].owner
        attributes = () if owner is None else vars(owner).values()
        return any(tensor is value for value in attributes) or self.is_constant(tensor)

    def meet(self, tensors: list[Tensor], origin: Origin = NOWHERE) -> None:
        """Those that nothing is known of get this origin."""
        for tensor in tensors if self.has_origins else ():
            if self.step_of(tensor) is None and self.marked(tensor) is None:
                self.mark(tensor, origin)

    def mark_as_summed(self, results: object) -> None:
        """Those of code that ran unseen, and may have sent messages."""
        self.meet(tensors_behind(results), Origin(after=self.tick()))

    def run(self, use: Use) -> object:
        """Runs a function for real, and passes its arguments' origins on to its results."""
        result, role = self.run_real(use), use.function.role
        if not self.has_origins:
            return result
        outs = tensors_in(use.args[:1] if result is None and use.writes() else result)
        # What selects rows adds nothing to them, and a gradient is no gathered value.
        selects = role is Role.GATHERS and not any(out.is_floating_point() for out in outs)
        given = use.args[:1] if role is Role.ADAPTS or selects else [use.args, use.kwargs]
        is_new = role in (Role.CREATES, Role.DIFFERENTIATES) or not outs
        inputs = [] if is_new else tensors_in(given)
        origin = merged([*map(self.origin_of, inputs)]) if inputs else created_by(use.function.name)
        if origin.counts and (seen_by := 0 if self.is_at_home() else self.start) != origin.seen_by:
            origin = origin._replace(seen_by=seen_by)
        for out in outs:
            if role is Role.SCATTERS:
                self.mark(out, off_the_edges(origin))
            elif not (inputs and self.is_view(out, inputs[0]) and not use.writes()):
                own = passed_on(origin, out, inputs, role in (Role.RESIZES, Role.GATHERS))
                self.mark(out, self._copying(own, out, inputs[0]) if role is Role.ADAPTS else own)
            elif role in (Role.RESIZES, Role.GATHERS) and origin.counts:
                self.mark(out, passed_on(origin, out, inputs, True))
        return result

    def is_view(self, tensor: Tensor, other: Tensor) -> bool:
        raise NotImplementedError

    def _copying(self, origin: Origin, copy: Tensor, index: Tensor) -> Origin:
        """A cast or a repeat of an index is that index."""
        if not (copy.dtype in INDEX_DTYPES and index.dtype in INDEX_DTYPES):
            return origin
        axes = [i for i in range(index.dim()) if index.shape[i] > 1 and index.stride(i)]
        if len(axes) != 1 or copy.dim() != index.dim() or not copy.numel():
            return origin
        if not is_same(copy.shape[axes[0]], index.shape[axes[0]]):
            return origin
        own, first = (_line(tensor, axes[0]) for tensor in (copy, index))
        return origin._replace(copy_of=(self.layout(own), self.key_of(first)))

    def key_of(self, index: Tensor) -> Hashable:
        """An index is known by its storage, since each view of it is a new object."""
        key = self.layout(index if type(index) is Tensor else index.view(index.shape))
        copy_of = self.origin_of(index).copy_of
        key = copy_of[1] if copy_of is not None and copy_of[0] == key else key
        return self.sets.aliases[key][0] if key in self.sets.aliases else key

    def line_of(self, index: Tensor, axis: int) -> Tensor | None:
        """An index's one entry for each edge, if it only repeats those along its other axes."""
        if not guard_or_true(index.numel() != 0):
            return None
        line, copy_of = _line(index, axis), self.origin_of(index).copy_of
        varies = [i for i in range(index.dim()) if index.shape[i] > 1 and i != axis]
        is_repeat = copy_of is not None and copy_of[0] == self.layout(line)
        return line if is_repeat or not any(index.stride(i) for i in varies) else None

    def bind(self, ends: Ends) -> None:
        """Makes known the edges that a layer or a caller has named."""
        ends.keys = {end: self.key_of(ends.row(end)) for end in ("target", "source")}
        for end, key in ends.keys.items() if ends.edge_index.dtype != torch.int64 else ():
            self.alias(ends.index(end), key)
        self.sets.expect(ends.count, True)
        self.sets.add(ends)

    def alias(self, index: Tensor, key: Hashable) -> None:
        if (own := self.key_of(index)) != key:
            self.sets.aliases[own] = key, index

    def gathered(self, table: Tensor, end: End, kept: Origin = NOWHERE) -> Origin:
        """The origin of a table's rows."""
        before, count = self.origin_of(table), end.index.shape[0]
        self.sets.gathers[end.key] = end
        self.sets.note_nodes(end.nodes)
        own = Origin((end.key,), (count,), self.tick(), before.after)
        if table.is_floating_point():
            self.sets.expect_gathered(end, own)
        return merged([own, kept])

    def lift(
        self, nodes: Tensor, ends: Ends, side: str, dim: int = 0, is_score: bool = False
    ) -> Tensor:
        """The rows of `nodes` at each edge's "source" or "target": lazy, if they are floats."""
        nodes, index, self.device = self.real(nodes), ends.index(side), ends.edge_index.device
        origin = self.gathered(nodes, End(ends.keys[side], index, nodes.shape[dim]))
        usual = nodes.dtype in REAL and is_shared(self, nodes) and guard_or_true(nodes.numel() != 0)
        if not (usual and self.calls[-1].is_lazy and ends.fits(side, nodes.shape[dim])):
            rows = nodes.index_select(dim, index)
            self.mark(rows, origin)
            return rows
        step = self.gather(select_rows, nodes, dim % nodes.dim(), index, ends.keys[side], origin)
        step.is_narrow = is_score
        return self.value_of(step)

    def largest_ends(self, step: Step) -> list[End]:
        """Those that it gathers from, the largest table first."""
        found: list[tuple[int, End]] = []
        for leaf in ancestry([step]):
            if leaf.op == "gather" and leaf.rows is None:
                table, index = leaf.args
                end = End(leaf.key, index, table.shape[0], leaf.function is index_rows)
                is_new = not any(other.key == end.key for _, other in found)
                place = len([size for size, _ in found if holds(size >= table.numel(), True)])
                found[place:place] = [(table.numel(), end)] * is_new
        return [end for _, end in found]

    def ends_of(self, step: Step) -> Ends | None:
        call = self.calls[-1]
        if (own := call.ends_for(step.count)) is not None:
            return own
        if not self.sets.is_certain(step.count):
            return None
        wanted = self.largest_ends(step)[:2]
        known = self.sets.latest(step.count, wanted)
        if known is not None or not wanted:
            return known
        return self.sets.between(wanted[0], wanted[-1], call.backend)

    def note_built(self, step: Step, reason: str | None) -> None:
        if not step.is_narrow:
            self.built.append(Built(step.count, step.width, reason))

    def is_explained(self) -> bool:
        return len(self.calls) > 0 and self.calls[-1].is_exact

    def _way(self) -> str:
        return "tiles" if self.why_tiled else "generated" if self.has_run_a_program else "kernel"

    def account(self, found: Sum, count: int, width: int, itemsize: int, origin: Origin) -> None:
        """Says how a sum of such messages was computed, from what has happened since the last."""
        own = [built for built in self.built if is_same(built.edges, count)]
        self.built = [built for built in self.built if not is_same(built.edges, count)]
        reasons = [why for _, wide, why in own if why and (wide > NARROW or wide >= width)]
        self._last_reason = reasons[0] if reasons else self._last_reason
        if found.reason or reasons or (origin.is_built and self._last_reason):
            found.way, found.reason = "built", found.reason or self._last_reason
        else:
            found.is_kept = found.is_kept or any(w >= width for _, w, why in own if not why)
            found.way, found.reason = self._way(), self.why_tiled
            found.edges, found.row_bytes, found.avoided = count, width * itemsize, self.avoided
        self.has_run_a_program, self.why_tiled, self.avoided = False, None, 0
        self.sums.append(found)

    def account_for_the_rest(self) -> None:
        """A matrix that no sum follows is charged to the outermost call."""
        for count, width, reason in self.built:
            if self.sets.is_certain(count) and width > NARROW:
                found = Sum(self.calls[0].owner)
                found.way, found.reason = ("built", reason) if reason else (self._way(), KEPT)
                self.sums += [found] if reason or not self.calls[0].is_by_hand else []


class _Pause:
    """A class, since a generator's context takes several times as long."""

    def __init__(self, session: Session, is_paused: bool) -> None:
        self.session, self.changes = session, (session.pauses[-1] is None) == is_paused
        self.owner = is_paused or None

    def __enter__(self) -> None:
        if self.changes:
            self.session.pause(self.owner)

    def __exit__(self, *_: object) -> None:
        if self.changes:
            self.session.resume()


def _line(index: Tensor, axis: int) -> Tensor:
    for other in reversed(range(index.dim())):
        index = index if other == axis else index.select(other, 0)
    return index
