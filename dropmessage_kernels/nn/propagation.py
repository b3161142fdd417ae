"""The stages of one `propagate` or `edge_updater`, which PyG's own code calls in its own order."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from ..backends.interface import REAL
from ..graph.inputs import is_sparse, read_adjacency
from ..lazy import calling, scatters
from ..lazy.ends import ANONYMOUS, Ends
from ..lazy.functions import tensors_in
from ..lazy.lowering import extremum
from ..lazy.origins import NARROW, NOWHERE
from ..lazy.record import Step
from ..lazy.session import Session
from ..lazy.sizes import is_small, row_bytes
from ..lazy.sums import Sum, mask_of_sum, why_not_followed
from ..mask import KEEP_ALL, Mask
from ..torch_internals import count_writes
from . import aggregation, pyg_internals
from .context import KnownEdges, context, report
from .products import with_fused_products
from .settings import Settings

_INDICES = {"index": "target", "edge_index_i": "target", "edge_index_j": "source"}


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


def _masks(layer: Settings, first: Mask) -> Callable[[int, torch.device], Mask]:
    def mask_of(number: int, device: torch.device) -> Mask:
        own = layer._draw_mask(first.seed, None, device, number) if number else first
        return mask_of_sum(own.at_step(first.step), number)

    return mask_of


class Stages:
    """PyG's code runs unseen, and hands us each gather. A layer's own is followed like any."""

    def __init__(self, layer: Any, graph: Any, mask: Mask = KEEP_ALL) -> None:
        self.layer, self.mask, self.given = layer, mask, graph
        self.reason = pyg_internals.why_gathered(layer) or why_not_followed()
        self.is_own = pyg_internals.gathers_by_itself(layer)
        self.defers_gathers = self.reason is None and not self.is_own
        self.session: Session | None = None  # none is needed to build for a stock aggregation
        self.call, self.has_multiplied, self._widened = layer._new_call(), False, graph
        self.begin(graph, [None, None])

    def run(self, method: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        layer, graph, call = self.layer, self.given, self.call
        if type(graph) is Tensor and graph.dtype == torch.int32:
            graph = graph.long()  # torch's scatter has a wrong gradient on the CPU otherwise
        self._widened, call.node_dim, values = graph, layer.node_dim, (*args, *kwargs.values())
        proxy = (pyg_internals.WholeProxy if self.is_own else pyg_internals.Proxy)(layer, self)
        has_sums = name == "propagate" and (self.is_own or _has_own_aggregate(layer))
        call.mask_of = _masks(layer, self.mask) if has_sums else None
        is_list = isinstance(graph, Tensor) and graph.layout == torch.strided and graph.dim() == 2
        is_large = call.is_exact or not (is_list and is_small(graph, values, layer.node_dim))
        call.is_lazy = self.reason is None and is_large
        needs_sums = has_sums and (layer._drops() or self.reason is not None)
        if not (call.is_lazy or needs_sums or calling.listening_session() is not None):
            return method(proxy, graph, *args, **kwargs)

        def followed() -> object:
            self.session = calling.open_session()
            with self._paused():
                given = self._real(args), self._real(kwargs)
            with self._paused(not self.is_own):
                out = method(proxy, graph, *given[0], **given[1])
            if has_sums and self.is_own:
                self._check_sums("propagate")
            return out

        return calling.follow(call, tensors_in([graph, values]), followed, report)

    def _paused(self, is_paused: bool = True) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.session is None else self.session.paused(is_paused)

    def _real(self, values: Any) -> Any:
        """The filters that `forward` has deferred, if someone is going to look at them."""
        session = self.session
        return values if session is None or not self.reason else session.real(values, self.reason)

    def _check_sums(self, stage: str) -> None:
        has_edges = self._ends is None or self._ends.count != 0
        if self.layer._drops() and not (self.call.next_number or self.has_multiplied) and has_edges:
            raise NotImplementedError(
                f"{type(self.layer).__name__} sums no message into the nodes in its own {stage}, "
                "so no rule says where its mask belongs; leave it out with layers="
            )

    def begin(self, graph: Any, size: list[Any]) -> None:
        self.graph, self.size = graph, size
        self._ends: Ends | None = None

    def ungathered(self, nodes: Tensor) -> Ungathered | None:
        if not self.defers_gathers:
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
        """By now PyG has found the sizes."""
        ends, session, call = self.ends(propagates), self.session, self.call
        if session is None:
            return
        nodes = [value.nodes for value in kwargs.values() if isinstance(value, Ungathered)]
        tensors = [value for value in kwargs.values() if isinstance(value, Tensor)]
        call.features = [t for t in tensors if t.dim() and t.is_floating_point()]
        self.row_bytes = row_bytes([*nodes, *call.features], self.layer.node_dim)
        if call.ends is not ends:
            call.ends, call.is_lazy = ends, call.is_lazy and bool(ends.count != 0)
            session.bind(ends)
        if self.graph is self._widened and self.graph is not self.given:
            for end, key in ends.keys.items():
                session.alias(self.graph[int(ends.flipped == (end == "source"))], key)

    def _keywords(self, kwargs: dict[str, Any], scores: bool = False) -> dict[str, Any]:
        layer, found = self.layer, dict(kwargs)
        session = None if self.call.ends is None else self.session
        for name, value in kwargs.items():
            if name in _INDICES and session is not None and not self.is_own:
                session.alias(value, self.ends().keys[_INDICES[name]])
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
            narrower = scores or row_bytes([nodes], layer.node_dim) < self.row_bytes
            is_score = narrower and nodes.dim() <= 2 and nodes.shape[1:].numel() <= NARROW
            found[name] = session.lift(nodes, self.ends(), end, layer.node_dim, is_score)
        return found

    def _call(self, stage: Any, args: Any, keywords: dict[str, Any]) -> Any:
        with self._paused(False):
            return stage(*args, **keywords)

    def edge_update(self, args: Any, kwargs: dict[str, Any]) -> Any:
        with self._paused():
            self._start(kwargs, False)
            return self._call(self.layer.edge_update, args, self._keywords(kwargs, True))

    def message(self, args: Any, kwargs: dict[str, Any]) -> Any:
        with self._paused():
            self._start(kwargs, True)
            session, self.call.sent = self.session, 0
            since = 0 if session is None else session.tick()
            out = self._call(self.layer.message, args, self._keywords(kwargs))
            if session is not None and self.is_own:
                scatters.send(session, tensors_in(out))
            elif session is not None and self.defers_gathers:
                # Only `aggregate` gets them, so a lazy value that is still alive has been kept.
                out = _each(lambda value: session.step_of(value) or value, out)
                session.keep(since)
            return out

    def _value(self, messages: Any) -> Any:
        session = self.session
        return session.value_of(messages) if session and isinstance(messages, Step) else messages

    def aggregate(self, args: Any, kwargs: dict[str, Any]) -> Any:
        with self._paused():
            is_stock = not _has_own_aggregate(self.layer) and len(args) == 1
            if is_stock and self.is_own and self.session is not None:
                is_stock = self._sums_along_its_edges(self.session, args[0], kwargs)
            out = (
                self._stock_aggregate(args[0], kwargs)
                if is_stock
                else self._own_aggregate(args, kwargs)
            )
        if not self.is_own:  # for a further chunk of columns
            self.mask, call = self.mask.at_step(self.mask.step + 1), self.call
            call.mask_of = None if call.mask_of is None else _masks(self.layer, self.mask)
            call.check()
            call.sent, call.next_number, call.sums = 0, 0, []
        return out

    def _sums_along_its_edges(
        self, session: Session, messages: Any, kwargs: dict[str, Any]
    ) -> bool:
        """Whether a layer's own `propagate` calls `aggregate` as PyG's would."""
        index, ends = kwargs.get("index"), self.call.ends
        if not (
            isinstance(messages, Tensor) and isinstance(index, Tensor) and "dim_size" in kwargs
        ):
            return False
        is_sent = ends is not None and scatters.is_sent(session, messages)
        return is_sent and session.key_of(index) == self.ends().keys["target"]

    def _stock_aggregate(self, messages: Any, kwargs: dict[str, Any]) -> Any:
        layer, session, ends = self.layer, self.session, self.ends()
        found, mask, origin = Sum(layer), self.mask, NOWHERE
        if session is not None and isinstance(messages, (Step, Tensor)):
            origin = messages.origin if isinstance(messages, Step) else session.origin_of(messages)
        if session is not None and self.is_own:
            key, device = ends.keys["target"], ends.edge_index.device
            found, mask, _ = scatters.begin_sum(session, origin, key, device)
            messages = session.step_of(messages) or messages
        found.reason = self.reason or (
            aggregation.why_built(layer.aggr_module) if self.call.is_lazy else None
        )
        is_step = isinstance(messages, Step)
        out = self._reduce(messages, kwargs, mask, found)
        if session is not None:
            session.mark_as_summed(out)
            itemsize, found.nodes = getattr(out, "itemsize", 0), tuple(ends.nodes.values())
            session.account(found, ends.count, messages.width if is_step else 0, itemsize, origin)
        elif self.reason is not None:
            found.way = "built"
            report([found])
        return out

    def _reduce(self, messages: Any, kwargs: dict[str, Any], mask: Mask, found: Sum) -> Any:
        layer, session, ends = self.layer, self.session, self.ends()
        module, dim, fits = layer.aggr_module, layer.node_dim, False
        if session is not None and isinstance(messages, Step):
            fits = messages.dtype in REAL and messages.axis == dim % (len(messages.columns) + 1)
            fits = fits and session.can_compute(messages)
        elif isinstance(messages, Tensor) and messages.dtype in REAL and messages.dim():
            fits = messages.shape[dim] == ends.count
        fits = fits and aggregation.why_built(module) is None and kwargs["dim_size"] is not None
        fits = fits and ends.fits("target", kwargs["dim_size"])
        if fits and session is not None and self.call.is_lazy and not isinstance(messages, Step):
            is_given = any(messages is own for own in self.call.features)
            if not (is_given or session.built or session.origin_of(messages).is_built):
                found.reason = "its message is computed from no floating-point node tensor"
            messages = session.leaf(messages, dim % messages.dim())

        if fits and session is not None and isinstance(messages, Step):
            return aggregation.aggregate_lazily(module, session, ends, messages, mask)
        if fits and type(module) in aggregation.REDUCTIONS:
            how = extremum(aggregation.REDUCTIONS[type(module)], mask)
            if messages.dim() == 2 and dim in (0, -2):
                return ends.reduce(messages, mask, how)
            return ends.reduce(messages.movedim(dim, 0), mask, how).movedim(0, dim)
        if self.call.is_lazy:
            found.reason = (
                found.reason or "its messages do not lie along node_dim, or a tracer lost them"
            )
        if session is not None:
            messages = session.real(_each(self._value, messages))
        if mask.seed is not None:
            if not isinstance(messages, Tensor) or messages.dtype not in REAL:
                raise TypeError(
                    f"{type(layer).__name__}.message must return floating-point tensors to be "
                    f"masked, got {getattr(messages, 'dtype', type(messages).__name__)}"
                )
            messages = ends.drop(messages.movedim(dim, 0), mask).movedim(0, dim)
        return layer.aggregate(messages, **kwargs)

    def _own_aggregate(self, args: Any, kwargs: dict[str, Any]) -> Any:
        session, values, keywords = self.session, _each(self._value, args), self._keywords(kwargs)
        if session is None or self.call.ends is None:
            return self._call(self.layer.aggregate, values, keywords)
        messages = tensors_in(values[:1] or keywords.get("inputs"))
        # A source's features that are narrower than the messages are a weight, or a position.
        size, first = max([0, *[tensor.numel() for tensor in messages]]), len(session.sums)
        sources = [value for name, value in keywords.items() if name.endswith("_j")]
        sources = [t for t in tensors_in(sources) if t.is_floating_point() and t.numel() >= size]
        if sources or not self.is_own:
            scatters.send(session, sources or messages)
        out = self._call(self.layer.aggregate, values, keywords)
        if not self.is_own:
            self._check_sums("aggregate")
        for found in session.sums[first:] if self.reason is not None else ():
            found.way, found.reason = "built", self.reason
        return out

    def message_and_aggregate(self, args: Any, kwargs: dict[str, Any]) -> Any:
        self.has_multiplied = True
        with self._paused():
            keywords = self._keywords(kwargs)
            if self.session is not None:
                keywords = self.session.real(keywords)
            out = with_fused_products(self.layer, self.mask, args, keywords)
            if self.session is not None:
                self.session.mark_as_summed(out)
            return out

    def update(self, args: Any, kwargs: dict[str, Any]) -> Any:
        with self._paused():
            return self._call(self.layer.update, args, self._keywords(kwargs))
