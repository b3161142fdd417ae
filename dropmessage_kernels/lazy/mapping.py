"""map_messages: any function of an edge's ends and features, dropped and aggregated."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from ..backends import check_backend
from ..backends.interface import REAL
from ..distributed import Shard, seed_for
from ..graph import Graph
from ..graph.inputs import Size, read_adjacency, read_size
from ..mask import Mask, Rate, Seed
from ..ops.arguments import check_reduce, read_mask
from . import calling
from .ends import Ends, Identity
from .functions import tensors_in
from .lowering import Wanted, dropped, reduce, rows_of
from .origins import NOWHERE
from .record import Step
from .session import Session
from .sizes import is_small
from .sums import Call, Sum, mask_of_sum, why_not_followed

T = TypeVar("T")
Rows = Tensor | tuple[Tensor, ...] | list[Tensor] | None
ForEach: TypeAlias = T | tuple[T, ...] | list[T]  # result
Results = TypeVar("Results", Tensor, tuple[Tensor, ...])


class _Sink(NamedTuple):
    """What becomes of one result."""

    how: str
    mask: Mask


def _listed(rows: Rows, name: str) -> list[Tensor]:
    listed = [] if rows is None else list(rows) if isinstance(rows, (tuple, list)) else [rows]
    for tensor in listed:
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or not tensor.dim():
            got = (
                f"shape {list(tensor.shape)}, {tensor.layout}"
                if isinstance(tensor, Tensor)
                else type(tensor).__name__
            )
            raise TypeError(f"{name} must be a dense tensor of rows, or a tuple of them, got {got}")
    return listed


def _read_ends(graph: Any, size: Size, given: dict[str, list[Tensor]], backend: str) -> Any:
    """Also the graph's own weights."""
    nodes = [tensors[0].shape[0] for tensors in (given["source"], given["target"]) if tensors]
    if isinstance(graph, Graph):
        plan = graph._plan
        edges, pair = plan.edges, read_size(size, graph.size)
        identity, weight = Identity(plan, edges.edge_id, edges.source_id), edges.weight
        ends = Ends(edges.edge_index, False, backend, identity)
    else:
        default = (nodes[0], nodes[-1]) if nodes else None
        edge_index, weight, pair = read_adjacency(graph, size, default)
        ends, pair = Ends(edge_index, False, backend), pair or default
    if pair is None:
        raise ValueError("without source= or target=, the graph needs its size=")
    ends.nodes = {"source": pair[0], "target": pair[1]}
    for name, count in (("source", pair[0]), ("target", pair[1]), ("edge", ends.count)):
        for tensor in given[name]:
            if tensor.shape[0] != count:
                raise ValueError(
                    f"{name} has {tensor.shape[0]} rows, but the graph has {count} {name}s"
                )
            if tensor.device != (device := ends.edge_index.device):
                raise ValueError(f"the graph is on device {device}, but {name} on {tensor.device}")
    return ends, weight


def _read_sinks(
    p: ForEach[Rate],
    how: ForEach[str],
    mode: ForEach[str],
    read: Callable[[Rate, str, Seed], Mask],
    seed: Seed,
) -> list[_Sink] | _Sink:
    """One for each result, or one that holds for all."""
    counts = {len(given) for given in (p, how, mode) if isinstance(given, (tuple, list))}
    if len(counts) > 1 or 0 in counts:
        raise ValueError(
            f"p, reduce and mode have {sorted(counts)} entries; give one for each result"
        )
    count, sinks = max(counts, default=1), []
    rates: list[Rate] = _entries(p, count)
    names: list[list[str]] = [_entries(how, count), _entries(mode, count)]
    for place, (rate, own, own_mode) in enumerate(zip(rates, *names, strict=True)):
        if own != "none":
            check_reduce(own)
        elif isinstance(p, (tuple, list)) and (not isinstance(rate, (int, float)) or rate):
            raise ValueError(f'p[{place}] must be 0: a result with reduce="none" is never masked')
        mask = read(0.0 if own == "none" else rate, own_mode, seed)
        seed = seed if mask.seed is None else mask.seed
        sinks.append(_Sink(own, mask))
    return sinks if counts else sinks[0]


def _entries(given: ForEach[T], count: int = 1) -> list[T]:
    return list(given) if isinstance(given, (tuple, list)) else [given] * count


class _Job:
    def __init__(
        self,
        fn: Callable[..., object],
        ends: Ends,
        rows: dict[str, list[Tensor]],
        weight: Tensor | None,
        sinks: list[_Sink] | _Sink,
    ) -> None:
        self.fn, self.ends, self.weight, self.sinks = fn, ends, weight, sinks
        self.nodes = [(nodes, end) for end in ("source", "target") for nodes in rows[end]]
        self.features, self.is_single = rows["edge"], True

    def _sink(self, place: int) -> _Sink:
        how, mask = self.sinks[place] if isinstance(self.sinks, list) else self.sinks
        return _Sink(how, mask_of_sum(mask, place))

    def _messages(self, gathered: list[Tensor]) -> list[Tensor]:
        out = self.fn(*gathered, *self.features)
        self.is_single = not isinstance(out, (tuple, list))
        results: list[Any] = list(out) if isinstance(out, (tuple, list)) else [out]
        edges = self.ends.count
        wanted = len(self.sinks) if isinstance(self.sinks, list) else max(len(results), 1)
        if len(results) != wanted:
            raise ValueError(f"fn must return {wanted} results, got {len(results)}")
        for place, result in enumerate(results):
            if not isinstance(result, Tensor) or result.dtype not in REAL:
                got = getattr(result, "dtype", type(result).__name__)
                raise TypeError(f"fn must return floating-point tensors, got {got}")
            if not result.dim() or result.shape[0] != edges:
                shape = list(result.shape)
                raise ValueError(
                    f"fn must return a row for each of {edges} edges, got shape {shape}"
                )
            if self.weight is not None and self._sink(place).how != "none":
                factor = self.weight.view(-1, *[1] * (result.dim() - 1))
                results[place] = (result * factor).to(result.dtype)
        return results

    def built(self) -> list[Tensor]:
        gathered = [nodes.index_select(0, self.ends.index(end)) for nodes, end in self.nodes]
        outs = []
        for place, messages in enumerate(self._messages(gathered)):
            how, mask = self._sink(place)
            outs.append(messages if how == "none" else self.ends.reduce(messages, mask, how))
        return outs

    def _recorded(self, session: Session) -> list[Step]:
        gathered = [session.lift(nodes, self.ends, end) for nodes, end in self.nodes]
        with session.paused(False):
            results = self._messages(gathered)
        steps = []
        for result in results:
            step = session.step_of(result)
            steps.append(step if step and session.can_compute(step) else session.leaf(result))
        return steps

    def followed(self) -> list[Tensor]:
        """All results come from one pass over the edges."""
        session, ends = calling.open_session(), self.ends
        assert session is not None
        with session.paused():
            session.bind(ends)
            steps = self._recorded(session)
            session.keep()
            wanted: dict[int, Wanted] = {}
            for place, step in enumerate(steps):
                how, mask = self._sink(place)
                if how != "none":
                    wanted[place] = Wanted(how, [dropped(session, step, mask, ends)])
                elif step.rows is None:
                    wanted[place] = Wanted("edges", [step])
            found = reduce(session, ends, list(wanted.values())) if wanted else []
            outs = dict(zip(wanted, found, strict=True))
            width = max([step.width if step.op != "edge" else 0 for step in steps])
            session.account(Sum(None), ends.count, width, 0, NOWHERE)
            return [outs[i] if i in outs else rows_of(session, s) for i, s in enumerate(steps)]


def _warn(reasons: list[str | None]) -> None:
    if reasons := [reason for reason in reasons if reason is not None]:
        calling.warn(f"map_messages builds its message matrix, because {reasons[0]}")


def _report(sums: list[Sum]) -> None:
    _warn([found.reason for found in sums if found.way == "built"])


def map_messages(
    fn: Callable[..., Results],
    graph: Any,
    *,
    source: Rows = None,
    target: Rows = None,
    edge: Rows = None,
    p: ForEach[Rate] = 0.5,
    training: bool = True,
    reduce: ForEach[str] = "sum",
    size: Size = None,
    mode: ForEach[str] = "message",
    seed: Seed = None,
    step: int = 0,
    backend: str = "auto",
) -> Results:
    """`drop_scatter(fn(source[j], target[i], edge), i)` over the edges j to i, without the matrix.

    `fn` runs once, on rows that are not gathered yet. What it did is then done in a kernel or in
    tiles of edges, and again in backward. If it does something that mixes edges, the matrix is
    built, with a warning that says why.

    Args:
        fn: Takes the rows of `source`, `target` and `edge`, in that order, and returns `[E, ...]`,
            or a tuple of such results. It may hold parameters, `BatchNorm` and dropout.
        graph: A `Graph`, anything that `Graph` takes, or a `Shard`. Its weights multiply them.
        source: `[sources, ...]`, or a tuple of such tensors.
        target: `[targets, ...]`, or a tuple.
        edge: `[E, ...]` in the graph's edge order, or a tuple.
        reduce: As in `drop_message`, or "none" for an edge state, which comes back as it is.
            Like `p` and `mode`, it may be a tuple with an entry for each result.

    The other arguments are those of `drop_message`. Each result has a mask of its own.

    Returns:
        `[targets, ...]`, or a tuple if `fn` returns one.

    Example:
        >>> x, edge_index = torch.tensor([[1.0], [4.0]]), torch.tensor([[0, 1], [1, 0]])
        >>> map_messages(lambda j, i: (j - i).square(), edge_index, source=x, target=x, p=0.0)
        tensor([[9.],
                [9.]])
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    check_backend(backend)
    given = {"source": source, "target": target, "edge": edge}
    listed = {name: _listed(rows, name) for name, rows in given.items()}
    outs: list[Tensor] = []
    calling.step_aside(listed, listed, None)
    try:
        if isinstance(graph, Shard):
            listed["source"] = [graph.gather(nodes) for nodes in listed["source"]]
            rates: list[Rate] = _entries(p)
            for rate in rates:
                seed = seed_for(graph, seed, rate, training)
            graph = graph.graph
        ends, weight = _read_ends(graph, size, listed, backend)
        sources, device = ends.plan().sources, ends.edge_index.device

        def read(rate: Rate, own: str, seed: Seed) -> Mask:
            return read_mask(rate, training, own, seed, step, sources, device)

        job = _Job(fn, ends, listed, weight, _read_sinks(p, reduce, mode, read, seed))
        reason = why_not_followed()
        if reason is not None or not ends.count or is_small(ends.edge_index, listed.values(), 0):
            outs = job.built()
            _warn([reason])
        else:
            call = Call(ends=ends)
            call.is_lazy, call.features, call.backend = True, listed["edge"], backend
            outs = calling.follow(call, tensors_in(listed), job.followed, _report)
    finally:
        calling.step_back(listed, outs)
    return cast(Results, outs[0] if job.is_single else tuple(outs))
