"""The stages of one `propagate` or `edge_updater`, which PyG's own code calls in its own order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from ..backends.interface import REAL, Call
from ..graph.inputs import is_sparse, read_adjacency
from ..lazy import calling
from ..lazy.ends import ANONYMOUS, Ends
from ..lazy.lowering import dropped, extremum
from ..lazy.record import NARROW
from ..lazy.session import Session
from ..mask import KEEP_ALL, Mask
from ..torch_internals import count_writes
from . import aggregation, pyg_internals
from .context import KnownEdges, Sent, context
from .hop import Hop, Recorded, send
from .products import with_fused_products
from .sums import Sums

_INDICES = {"index": "target", "edge_index_i": "target", "edge_index_j": "source"}
_IN_TILES = "no kernel computes its message"
_KEPT = "it keeps or returns a value for each edge"


class Ungathered(NamedTuple):
    """What PyG takes for `x_j` or `x_i`, until a stage is given it under that name."""

    nodes: Tensor
    writes: int


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    """A stage may return several tensors."""
    if type(value) in (tuple, list):
        return type(value)([_each(function, entry) for entry in value])
    if type(value) is dict:
        return {key: _each(function, entry) for key, entry in value.items()}
    return function(value)


def _has_own_aggregate(layer: Any) -> bool:
    method = type(layer).aggregate
    stock = method is MessagePassing.aggregate and pyg_internals.are_stock(method)
    return not stock or "aggregate" in layer.__dict__


def why_built(layer: Any) -> str | None:
    """What makes a layer build its message matrix, whatever its input."""
    by_aggregation = None if _has_own_aggregate(layer) else aggregation.why_built(layer.aggr_module)
    return pyg_internals.why_gathered(layer) or by_aggregation


def known_edges(edge_index: Any) -> KnownEdges | None:
    for known in context.known:
        if known.edge_index is edge_index:
            is_copy = known.identity.plan is not None and not torch.compiler.is_compiling()
            return None if is_copy and count_writes(edge_index) else known
    return None


class Stages:
    def __init__(self, layer: Any, graph: Any, mask: Mask = KEEP_ALL) -> None:
        self.layer, self.mask, self.given = layer, mask, graph
        self.reason = pyg_internals.why_gathered(layer) or calling.why_not_followed()
        self.sums: Sums | None = None
        self.is_followed = False  # all of a layer's own `propagate` runs under `sums`
        self._widened = graph
        self.begin(graph, [None, None])

    def run(self, method: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        layer, graph = self.layer, self.given
        if type(graph) is Tensor and graph.dtype == torch.int32:
            graph = graph.long()  # torch's scatter has a wrong gradient on the CPU otherwise
        self._widened = graph
        if pyg_internals.are_stock(method):
            return method(pyg_internals.Proxy(layer, self), graph, *args, **kwargs)
        proxy = pyg_internals.WholeProxy(layer, self)
        if self.mask.seed is None:
            return method(proxy, graph, *args, **kwargs)
        self.sums, self.is_followed = Sums(layer, self._drop, self._hold), True
        with self.sums:
            out = method(proxy, graph, *args, **kwargs)
        self.sums.check(out, name)
        return out

    def begin(self, graph: Any, size: list[Any]) -> None:
        self.graph, self.size = graph, size
        self._ends: Ends | None = None
        self.session: Session | None = None

    def ungathered(self, nodes: Tensor) -> Ungathered | None:
        if self.reason is not None:
            return None
        return Ungathered(nodes, 0 if torch.compiler.is_compiling() else count_writes(nodes))

    def ends(self, propagates: bool = True) -> Ends:
        if self._ends is not None:
            return self._ends
        graph = self.given if self.graph is self._widened else self.graph
        known, flipped = known_edges(graph), self.layer.flow == "target_to_source"
        if is_sparse(graph):
            graph = read_adjacency(graph, None).edge_index
        elif isinstance(graph, EdgeIndex):
            graph = graph.as_tensor()
        self._ends = ends = Ends(
            graph, flipped, self.layer.backend, known.identity if known else ANONYMOUS
        )
        sources, targets = self.size[::-1] if flipped else self.size
        if ends.identity.plan is None:  # a pair's sides may be crossed under target_to_source
            targets = sources if targets is None and propagates else targets
            ends.nodes = {
                "source": None if flipped and sources != targets else sources,
                "target": targets,
            }
        for end, count in (("source", sources), ("target", targets)) if ends.identity.plan else ():
            if count is not None and not ends.fits(end, count):
                raise ValueError(
                    f"x and size give {count} nodes, but the graph has {ends.nodes[end]}; "
                    "give it the right size="
                )
        return ends

    def _start(self, kwargs: dict[str, Any], propagates: bool) -> None:
        """Opens a session, unless the messages are to be built."""
        ends, dim = self.ends(propagates), self.layer.node_dim
        nodes = [value.nodes for value in kwargs.values() if isinstance(value, Ungathered)]
        features = [
            v
            for v in kwargs.values()
            if isinstance(v, Tensor) and v.dim() and v.is_floating_point()
        ]
        self.row_bytes = calling.row_bytes([*nodes, *features], dim)
        small = context.log is None and calling.is_small(ends.edge_index, [*nodes, *features], dim)
        self.session = None
        if self.reason is None and ends.count and not small:
            self.session = calling.open_session(ends)
            self.session.features = features

    def _keywords(
        self, kwargs: dict[str, Any], session: Session | None, scores: bool = False
    ) -> Any:
        layer, found = self.layer, dict(kwargs)
        for name, value in kwargs.items():
            if name in _INDICES and session is not None:
                session.indices.append((value, _INDICES[name]))
            if not isinstance(value, Ungathered):
                continue
            nodes, end = value.nodes, "source" if name[-1] == "j" else "target"
            if not torch.compiler.is_compiling() and count_writes(nodes) != value.writes:
                raise RuntimeError(
                    f"message changed {name[:-2]} in place, and {name} is still needed"
                )
            if session is None:
                found[name] = pyg_internals.gather(layer, nodes, self.ends().index(end))
                continue
            narrower = scores or calling.row_bytes([nodes], layer.node_dim) < self.row_bytes
            is_score = narrower and nodes.dim() <= 2 and nodes.shape[1:].numel() <= NARROW
            found[name] = session.lift(nodes, end, layer.node_dim, is_score)
        return found

    def _call(self, stage: Any, args: Any, kwargs: dict[str, Any], scores: bool = False) -> Any:
        session, keywords = self.session, self._keywords(kwargs, self.session, scores)
        if session is None:
            return stage(*args, **keywords)
        with session:
            return stage(*args, **keywords)

    def _note(self, width: int, itemsize: int, reason: str | None = None) -> None:
        """Tells `explain` how the messages were sent, or else warns, once, of a built matrix."""
        layer, session, ends = self.layer, self.session, self.ends()
        reason = self.reason or reason or (None if session is None else session.why_built(width))
        compiling = torch.compiler.is_compiling()
        if not compiling and context.log is not None:
            way, row_bytes = "built" if reason else "kernel", 0
            if session is not None and reason is None:
                kept = any(why is None and built >= width for built, why in session.built)
                reason = _KEPT if kept else _IN_TILES if session.tiled else None
                way = "tiles" if reason else way
                row_bytes = session.avoided // ends.count + (0 if kept else width * itemsize)
            context.log.append(
                Sent(layer, way, reason, ends.count, (*ends.nodes.values(),), row_bytes)
            )
        elif (
            reason is not None and not layer.explain and (compiling or reason not in layer._warned)
        ):
            if not compiling:
                layer._warned = (*layer._warned, reason)
            calling.warn(f"{type(layer).__name__} builds its message matrix, because {reason}")

    def edge_update(self, args: Any, kwargs: dict[str, Any]) -> Any:
        self._start(kwargs, False)
        out = self._call(self.layer.edge_update, args, kwargs, scores=True)
        if self.session is None:
            self._note(0, 0)
            return out
        out = _each(self.session.real, out)
        self.session.finish()
        self._note(NARROW, 0)
        return out

    def _recorded(self, value: Any) -> Any:
        session = self.session
        step = None if session is None else session.step_of(value)
        return value if session is None or step is None else Recorded(session, step)

    def message(self, args: Any, kwargs: dict[str, Any]) -> Any:
        self._start(kwargs, True)
        out = _each(self._recorded, self._call(self.layer.message, args, kwargs))
        if self.session is not None:
            self.session.finish()
        if self.is_followed and self.sums is not None:
            self.sums.carry(out, self.ends().count)
        return out

    def _value(self, messages: Any) -> Any:
        return (
            messages.session.value_of(messages.step) if isinstance(messages, Recorded) else messages
        )

    def _hold(self, value: Any) -> Callable[[], Any]:
        recorded = self._recorded(value)
        return lambda: self._value(recorded)

    def _drop(self, messages: Any, part: int = 0, dim: int | None = None) -> Any:
        """Each of several tensors that `message` returns has a mask of its own."""
        if self.mask.seed is None:
            return messages
        if not isinstance(messages, Tensor) or messages.dtype not in REAL:
            raise TypeError(
                f"{type(self.layer).__name__}.message must return floating-point tensors to be "
                f"masked, got {getattr(messages, 'dtype', type(messages).__name__)}"
            )
        mask, session = self.mask.at_step(self.mask.step + (part << 16)), self.session
        dim = (self.layer.node_dim if dim is None else dim) % messages.dim()
        step = None if session is None else session.step_of(messages)
        if session is not None and (step is not None or messages.shape[dim] == session.edges):
            step = step or session.leaf("edge", messages, dim)
            return session.value_of(dropped(session, step, mask))
        return self.ends().drop(messages.movedim(dim, 0), mask).movedim(0, dim)

    def aggregate(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_followed and self.sums is not None:
            self.sums.carry_sources(kwargs)
            self._note(0, 0)
            return self.layer.aggregate(*args, **kwargs)
        own = _has_own_aggregate(self.layer) or len(args) != 1
        out = self._own_aggregate(args, kwargs) if own else self._stock_aggregate(args[0], kwargs)
        self.mask = self.mask.at_step(self.mask.step + 1)  # for a further chunk of columns
        return out

    def _stock_aggregate(self, messages: Any, kwargs: dict[str, Any]) -> Any:
        layer, session, ends, module = self.layer, self.session, self.ends(), self.layer.aggr_module
        reason, width, fits = aggregation.why_built(module), 0, False
        if isinstance(messages, Recorded):
            step = messages.step
            fits = step.dtype in REAL and step.axis == layer.node_dim % (len(step.columns) + 1)
            width, fits = step.width, fits and messages.session.can_compute(step)
        elif isinstance(messages, Tensor) and messages.dtype in REAL and messages.dim():
            fits = messages.shape[layer.node_dim] == ends.count
        fits = fits and reason is None and kwargs["dim_size"] is not None
        fits = fits and ends.fits("target", kwargs["dim_size"])
        if fits and session is not None and not isinstance(messages, Recorded):
            if session.why_built(0) is None and not any(
                messages is own for own in session.features
            ):
                reason = "its message is computed from no floating-point node tensor"
            messages = Recorded(
                session, session.leaf("edge", messages, layer.node_dim % messages.dim())
            )

        if fits and isinstance(messages, Recorded):
            out = send(Hop(layer, Call(ends.plan(), self.mask, layer.backend), None), messages)
        elif fits and type(module) in aggregation.REDUCTIONS:
            how = extremum(aggregation.REDUCTIONS[type(module)], self.mask)
            rows = messages if messages.dim() == 2 and layer.node_dim in (0, -2) else None
            if rows is None:
                out = ends.reduce(messages.movedim(layer.node_dim, 0), self.mask, how)
                out = out.movedim(0, layer.node_dim)
            else:
                out = ends.reduce(rows, self.mask, how)
        else:
            messages = self._drop(self._value(messages))
            if session is not None:
                reason = reason or "its messages do not lie along node_dim, or a tracer lost them"
                messages = session.real(messages)
            out = layer.aggregate(messages, **kwargs)
        self._note(width, getattr(out, "itemsize", 0), reason)
        return out

    def _own_aggregate(self, args: Any, kwargs: dict[str, Any]) -> Any:
        layer, session = self.layer, self.session
        sums = self.sums = Sums(layer, self._drop, self._hold)
        widths = [0]
        _each(lambda m: widths.append(m.step.width if isinstance(m, Recorded) else 0), args)

        def followed(**keywords: Any) -> Any:
            if self.mask.seed is None:
                return layer.aggregate(*values, **keywords)
            sums.carry(values[0] if values else keywords.get("inputs"), self.ends().count)
            sums.carry_sources(keywords)
            with sums:
                return layer.aggregate(*values, **keywords)

        values = _each(self._value, args)
        if session is not None and layer._hands_back:  # so that the sums need not compute it again
            values = _each(session.real, values)
        out = self._call(followed, (), kwargs)
        if self.mask.seed is not None:
            sums.check(out, "aggregate")
        if session is not None:
            before, values = len(session.built), None
            sums.forget_edges()
            out = _each(session.real, out)
            session.finish()
            if len(session.built) > before and not torch.compiler.is_compiling():
                layer._hands_back = True
        self._note(max(widths), 4)
        return out

    def message_and_aggregate(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_followed and self.sums is not None:
            self.sums.is_excused = True
        keywords = self._keywords(kwargs, None)
        return with_fused_products(self.layer, self.mask, args, keywords)

    def update(self, args: Any, kwargs: dict[str, Any]) -> Any:
        keywords = self._keywords(kwargs, None)
        if self.sums is None or self.is_followed or self.mask.seed is None:
            return self.layer.update(*args, **keywords)
        with self.sums:  # it may divide one sum by another
            return self.layer.update(*args, **keywords)
