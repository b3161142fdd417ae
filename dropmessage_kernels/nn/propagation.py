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
from .lazy.eager import Eager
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
        # Under target_to_source, PyG's generated code gathers a pair's sides against their sizes.
        crossed = layer._templated and i == 0 and None not in size and size[0] != size[1]
        sources = None if crossed else size[j]
        self.ends = Ends(edge_index, i == 0, sources, targets, layer.backend, known)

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


def _run(arguments: Arguments, stage: str, session: Session) -> Any:
    keywords = arguments.of(stage, session)
    with session:
        return getattr(arguments.layer, stage)(**keywords)


def _finish(session: Eager, layer: Any, widest: int) -> str | None:
    """Says why a value of over `widest` columns was gathered, if one was."""
    session.finish()
    layer._note_avoided(session.avoided)
    width, reason = max(session.gathered, key=lambda found: found[0], default=(0, None))
    return reason if width > widest else None


def update_edges(arguments: Arguments) -> Any:
    if is_traced():
        return _run(arguments, "edge_update", Traced(arguments.ends))
    session = Eager(arguments.ends)
    out = _run(arguments, "edge_update", session)
    width = out.numel() // max(session.edges, 1) if isinstance(out, Tensor) else 0
    if (reason := _finish(session, arguments.layer, width)) is not None:
        arguments.layer._note_unfused(reason)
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


def _traced_message(arguments: Arguments, reduce: str | None) -> tuple[Any, str | None]:
    session = Traced(arguments.ends)
    messages = _run(arguments, "message", session)
    recipe = session.recipe(messages)
    if recipe is None:
        return messages, "of an operation that dm.explain names"
    reason = _why_not_reduced(arguments, recipe, reduce)
    return recipe if reason is None else messages, reason


def _eager_message(arguments: Arguments, reduce: str | None) -> tuple[Any, str | None]:
    session = Eager(arguments.ends)
    messages = _run(arguments, "message", session)
    node = session.node(messages)
    if node is None:
        reason = _finish(session, arguments.layer, 0)
        return messages, reason or "its message is computed from no floating-point node tensor"
    del messages  # any lazy value that is left, the layer has kept, and may ask for its gradient
    reason = _why_not_reduced(arguments, node.recipe, reduce)
    if reason is None and not session.kept():
        return node.recipe, _finish(session, arguments.layer, node.recipe.width - 1)
    reason = reason or "it keeps a gathered value"
    (messages,) = session.gather_family([node], reason)
    session.finish()
    return messages, reason


def propagate(arguments: Arguments, mask: Mask) -> Any:
    layer = arguments.layer
    reduce = None if layer._why_not_aggregated() else REDUCTIONS[type(layer.aggr_module)]
    # A recipe or a built matrix, and why an edges x columns tensor was built on the way.
    messages, reason = (_traced_message if is_traced() else _eager_message)(arguments, reduce)
    if isinstance(messages, Recipe):
        assert reduce is not None
        out = _reduce(arguments, messages, mask, reduce)
    else:
        out = _aggregate_built(arguments, messages, mask, reduce)
    if reason is None:
        layer._note_fused(arguments.ends.count, out, layer.node_dim)
    else:
        layer._note_unfused(reason)
    return layer.update(out, **arguments.of("update"))
