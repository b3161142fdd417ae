"""`propagate` and `edge_updater` for any layer, on lazy values. Arguments are found as PyG does."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import aggr

from ..backends.interface import REAL, Call
from ..eager import is_traced
from ..graph.inputs import is_sparse, read_adjacency
from ..mask import Mask
from .context import KnownEdges, Rows
from .lazy.algebra import weigh
from .lazy.placeholders import Eager
from .lazy.recipe import Recipe, can_reduce, recipe_of, reduce_recipe
from .lazy.session import Ends, Session
from .lazy.twins import Traced
from .rows import mask_messages

REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}
_NOT_GATHERED = ("edge_index_i", "edge_index_j", "size_i", "size_j")
_ORDINARY = (Tensor, torch.nn.Parameter)


class Arguments:
    """All that the stages of one call may ask for by name."""

    def __init__(
        self,
        layer: Any,
        stages: tuple[str, ...],
        graph: Any,
        size: Any,
        given: dict[str, Any],
        known: KnownEdges | None,
    ) -> None:
        self.layer, self.known = layer, known
        self.wanted = {stage: layer.inspector.get_signature(stage).param_dict for stage in stages}
        i, j = (1, 0) if layer.flow == "source_to_target" else (0, 1)
        size = layer._check_input(graph, size)
        self.nodes: dict[str, Any] = {}  # what each gathered argument is gathered from
        names = [name for stage in stages for name in self.wanted[stage]]
        for name in names:
            if name.endswith(("_i", "_j")) and name not in _NOT_GATHERED:
                self._find_nodes(name, given.get(name[:-2]), size, j if name[-1] == "j" else i)
        if known is not None and known.plan is not None:
            own = (known.plan.sources, known.plan.targets)
            for end in (0, 1):
                if size[end] is not None and size[end] != own[end]:
                    raise ValueError(
                        f"x and size give {size[end]} nodes, but the graph has {own[end]}; "
                        "give it the right size="
                    )
            size = list(own)

        self.values = {**given, "edge_index": graph, "adj_t": None, "ptr": None, "size": size}
        edge_index = self._read_graph(graph, names, i)
        size_i, size_j = size[j if size[i] is None else i], size[i if size[j] is None else j]
        self.values.update(size_i=size_i, size_j=size_j, dim_size=size_i)
        # Aggregating holds the targets to size_i. Nothing but a gather holds the sources to theirs.
        targets = size_i if "aggregate" in stages else size[i]
        self.ends = Ends(edge_index, i == 0, size[j], targets, layer.backend, known)

    def _find_nodes(self, name: str, data: Any, size: list[int | None], end: int) -> None:
        if isinstance(data, (tuple, list)):
            for side in (0, 1):
                if isinstance(data[side], Tensor):
                    self.layer._set_size(size, side, data[side])
            # PyG's generated code reads a pair as (sources, targets) whatever the flow.
            data = data[int(name[-1] == "i") if self.layer._templated else end]
        elif isinstance(data, Tensor):
            self.layer._set_size(size, end, data)
        self.nodes[name] = data

    def _read_graph(self, graph: Any, names: list[str], i: int) -> Tensor:
        if isinstance(graph, EdgeIndex):
            if "ptr" in names and (graph.is_sorted_by_col if i else graph.is_sorted_by_row):
                self.values["ptr"] = (graph.get_csc() if i else graph.get_csr())[0][0]
            return graph.as_tensor()
        if not is_sparse(graph):
            return graph
        edge_index, values, _ = read_adjacency(graph, None)
        self.values.update(edge_index=None, adj_t=graph)
        if not isinstance(graph, Tensor):
            self.values["ptr"] = graph.csr()[0]
        plain = not self.layer._templated
        filled = [name for name in ("edge_weight", "edge_attr", "edge_type") if name in names]
        for name in filled if plain else filled[:1]:
            is_vector = values is not None and values.dim() == 1
            unused = name == "edge_attr" and is_vector and (isinstance(graph, Tensor) or not plain)
            if self.values.get(name) is None:
                self.values[name] = None if unused else values
        return edge_index

    def _value(self, name: str, default: Any) -> Any:
        if name in ("index", "edge_index_i"):
            return self.ends.target
        return self.ends.source if name == "edge_index_j" else self.values.get(name, default)

    def of(self, stage: str, session: Session | None = None) -> dict[str, Any]:
        """A stage's keywords. Node tensors are lazy in a session, and gathered without one."""
        keywords, layer = {}, self.layer
        for name, parameter in self.wanted[stage].items():
            nodes = self.nodes.get(name)
            if not isinstance(nodes, Tensor):
                keywords[name] = (
                    nodes if name in self.nodes else self._value(name, parameter.default)
                )
                if keywords[name] is inspect.Parameter.empty:
                    raise TypeError(f"{type(layer).__name__}.{stage} needs the argument {name}")
                continue
            end = "source" if name[-1] == "j" else "target"
            if session is not None and _can_stay(nodes, session):
                keywords[name] = session.lift(nodes, end, layer.node_dim)
            else:
                keywords[name] = layer._index_select(nodes, getattr(self.ends, end))
        return keywords

    def rows(self, mask: Mask) -> Rows:
        known = self.known
        ids = () if known is None else (known.source_id, known.edge_id, known.weight)
        return Rows(mask, self.ends.source, *ids)


def _can_stay(nodes: Tensor, session: Session) -> bool:
    device = session.ends.edge_index.device
    usual = nodes.dtype in REAL and nodes.layout == torch.strided and nodes.device == device
    ordinary = isinstance(session, Traced) or type(nodes) in _ORDINARY
    return usual and ordinary and 0 not in nodes.shape


def _run(arguments: Arguments, stage: str) -> tuple[Any, Session | None]:
    """A stage's result, which may be lazy, and the session that knows."""
    layer = arguments.layer
    method = getattr(layer, stage)
    if is_traced():
        traced = Traced(arguments.ends)
        keywords = arguments.of(stage, traced)
        with traced:
            return method(**keywords), traced
    if stage not in layer._escapes:
        session = Eager(arguments.ends)
        try:
            keywords = arguments.of(stage, session)
            with session:
                out = method(**keywords)
            if session.escaped is None:
                return out, session
        except Exception:
            if session.escaped is None:
                raise
        layer._escapes = {**layer._escapes, stage: session.escaped}
    layer._note_unfused(layer._escapes[stage])
    return method(**arguments.of(stage)), None


def _finish(session: Session | None, layer: Any, widest: int) -> str | None:
    """Gathers the values that the layer has kept. Says why one of over `widest` columns was."""
    if not isinstance(session, Eager):
        return None
    session.force_all("it keeps a gathered value")
    return next((reason for width, reason in session.gathered if width > widest), None)


def update_edges(arguments: Arguments) -> Any:
    out, session = _run(arguments, "edge_update")
    if isinstance(session, Eager):
        session.force(out, "edge_update returns a gathered value")
        width = out.numel() // max(session.edges, 1) if isinstance(out, Tensor) else 0
        layer = arguments.layer
        if (reason := _finish(session, layer, width)) is not None:
            layer._note_unfused(reason)
        layer._note_avoided(session.avoided)
    return out


def _why_not_reduced(arguments: Arguments, recipe: Recipe, reduce: str | None) -> str | None:
    layer, ends = arguments.layer, arguments.ends
    if reduce is None:
        return layer._why_not_aggregated()
    if ends.sources is None or ends.targets is None:
        return "nothing says how many sources it has"
    if recipe.axis != layer.node_dim % (len(recipe.columns) + 1):
        return "its messages have their edges on another axis than node_dim"
    if recipe.other is not None:
        return "it multiplies two edges x columns tensors"
    return None if can_reduce(recipe, reduce) else f"it takes the {reduce} of a sum of terms"


def _reduce(arguments: Arguments, recipe: Recipe, mask: Mask, reduce: str) -> Tensor:
    layer, known = arguments.layer, arguments.known
    if known is not None and known.weight is not None:
        weighted = weigh(recipe, known.weight[:, None])
        assert weighted is not None
        recipe = weighted
    call = Call(arguments.ends.plan(), mask, layer.backend)
    return reduce_recipe(recipe, call, reduce, reduce in ("max", "min") and not layer._drops())


def _aggregate_built(arguments: Arguments, messages: Any, mask: Mask, reduce: str | None) -> Any:
    """One kernel masks and sums a message matrix, so that it needs no masked copy."""
    layer = arguments.layer
    if mask.seed is not None and isinstance(messages, Tensor) and messages.dtype in REAL:
        recipe = recipe_of(messages, "edge", layer.node_dim)
        fits = messages.shape[layer.node_dim] == arguments.ends.count
        if fits and reduce is not None and _why_not_reduced(arguments, recipe, reduce) is None:
            return _reduce(arguments, recipe, mask, reduce)
    masked = mask_messages(layer, messages, arguments.rows(mask))
    return layer.aggregate(masked, **arguments.of("aggregate"))


def _why_gathered(session: Session) -> str:
    if not isinstance(session, Eager):
        return "of an operation that dm.explain names"
    if not session.gathered:
        return "its message is computed from no floating-point node tensor"
    return max(session.gathered, key=lambda found: found[0])[1]


def propagate(arguments: Arguments, mask: Mask) -> Any:
    layer = arguments.layer
    reduce = None if layer._why_not_aggregated() else REDUCTIONS[type(layer.aggr_module)]
    messages, session = _run(arguments, "message")
    recipe = None if session is None else session.recipe(messages)
    reason = None if recipe is None else _why_not_reduced(arguments, recipe, reduce)
    if recipe is not None and reason is None:
        assert reduce is not None
        out = _reduce(arguments, recipe, mask, reduce)
        del messages
        reason = _finish(session, layer, recipe.width - 1)
        if reason is None:
            layer._note_fused(arguments.ends.count, out, layer.node_dim)
    else:
        if session is not None:
            session.force(messages, reason or "its message is not one tensor")
            _finish(session, layer, 0)
            reason = reason or _why_gathered(session)
        out = _aggregate_built(arguments, messages, mask, reduce)
    if reason is not None:
        layer._note_unfused(reason)
    if isinstance(session, Eager):
        layer._note_avoided(session.avoided)
    return layer.update(out, **arguments.of("update"))
