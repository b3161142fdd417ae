"""The base of every converted MessagePassing layer: it picks the road for each `propagate`.

- Its own `message` on lazy values, wherever that can run: see propagation.py.
- PyG's `propagate` with the mask on the result of `message`, for hooks, explanations and layers
  that replace a part of PyG's machinery.
- PyG's `propagate` with our kernel inside `message_and_aggregate`, for a sparse matrix.
"""

import functools
import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from ..eager import is_transformed
from ..graph.inputs import is_sparse, is_sparse_class, read_adjacency
from ..mask import Mask, Rate
from .context import KnownEdges, Rows, Sending, context
from .dropping import Dropping, warn
from .entry import cache_names, wrap_forward
from .products import with_fused_products
from .propagation import REDUCTIONS, Arguments, propagate, update_edges
from .rows import mask_messages, needs_sources, taking_rows

_MACHINERY = ("propagate", "edge_updater", "_collect", "_lift", "_index_select")
_STAGES = ("message", "aggregate", "update")


def is_generated(method: Any) -> bool:
    """Whether PyG has written this `propagate` or `edge_updater` for one class."""
    return method.__module__.endswith(f"_{method.__name__}")


def _masked_result(layer: "Masked", run: Any, rows: Rows) -> Tensor:
    return mask_messages(layer, run(), rows)


class Masked(Dropping, MessagePassing):
    """Goes before a MessagePassing class in a list of bases, and masks that class's messages."""

    if TYPE_CHECKING:  # PyG's attributes have no types

        def __getattr__(self, name: str) -> Any: ...

    _templated = True  # stock PyG would run its generated code for this layer
    _escapes: dict[str, str] = {}  # noqa: RUF012 (never changed in place) stages that cannot be lazy
    _own_machinery: str | None = None
    _stores: tuple[str, ...] = ()  # its caches' names

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Wrapping the default here would hide the `message` of a class further down a later list.
        if not hasattr(cls.message, "masks") and cls.message is not MessagePassing.message:
            cls.message = taking_rows(cls.message, _masked_result)
        fused = cls.message_and_aggregate
        if not hasattr(fused, "masks") and fused is not MessagePassing.message_and_aggregate:
            cls.message_and_aggregate = taking_rows(fused, with_fused_products)
        for base in cls.__mro__[cls.__mro__.index(Masked) + 1 :]:
            for name in _MACHINERY[::-1] if issubclass(base, MessagePassing) else ():
                method = base.__dict__.get(name, getattr(MessagePassing, name))
                if method is not getattr(MessagePassing, name) and not is_generated(method):
                    cls._own_machinery = name
        # What PyG puts in the place of `propagate` when `explain` or `decomposed_layers` changes.
        cls._orig_propagate = cls._jinja_propagate = cls.propagate

    def _configure(self, message_dropout: Rate, drop_mode: str, backend: str) -> None:
        super()._configure(message_dropout, drop_mode, backend)
        self._stores = cache_names(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stores = cache_names(self)

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Keeps PyG from replacing `propagate` with one that it generates for TorchScript."""

    def why_unfused(self) -> str | None:
        """What makes this layer build its message matrix, whatever its input."""
        return self._why_pygs_road() or self._why_not_aggregated()

    def _why_pygs_road(self) -> str | None:
        if self._explain:
            return "explain is on"
        if self._own_machinery is not None:
            return f"it overrides {self._own_machinery}"
        if self._decomposed_layers > 1:
            return "decomposed_layers is set"
        if (
            self._propagate_forward_pre_hooks
            or self._propagate_forward_hooks
            or self._message_forward_pre_hooks
            or self._message_forward_hooks
            or self._aggregate_forward_pre_hooks
            or self._aggregate_forward_hooks
            or self._message_and_aggregate_forward_pre_hooks
            or self._message_and_aggregate_forward_hooks
            or self._edge_update_forward_pre_hooks
            or self._edge_update_forward_hooks
        ):
            return "it has message-passing hooks"
        return None

    def _why_not_aggregated(self) -> str | None:
        if type(self).aggregate is not MessagePassing.aggregate or "aggregate" in self.__dict__:
            return "it overrides aggregate"
        aggregation: Any = self._modules.get("aggr_module")
        if type(aggregation) not in REDUCTIONS:
            return f"the kernels do not have aggr={self.aggr}"
        if aggregation._forward_hooks or aggregation._forward_pre_hooks:
            return "its aggregation has hooks"
        return None

    def _why_not_lazy(self, args: tuple[Any, ...]) -> str | None:
        if args and (self._templated or len(args) > 1):
            return "it passes its arguments to PyG by position"
        return self._why_pygs_road() or ("torch.func is active" if is_transformed() else None)

    def _note_avoided(self, size: int) -> None:
        if context.log is not None and size:
            context.log.append(Sending(self, None, size))

    @staticmethod
    def _known(edge_index: Any) -> KnownEdges | None:
        known = context.known
        if known is None or known.edge_index is not edge_index:
            return None
        changed = not (torch.compiler.is_compiling() or edge_index.is_inference())
        return None if changed and known.plan is not None and edge_index._version else known

    def propagate(self, edge_index: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Draws a mask whose ids are the positions in this `edge_index`."""
        self._refuse_tracing()
        known = self._known(edge_index)
        if known is not None and known.mask is not None:
            mask = known.mask
        else:
            device = edge_index.device() if is_sparse_class(edge_index) else edge_index.device
            mask = self._draw_mask(None, None, device)
            if context.replayed is not None:
                context.replayed.hops[id(self)] += 1
        if not torch.compiler.is_compiling():
            context.propagated = True

        if self.fuse and not self._explain and is_sparse(edge_index):
            return self._pygs_propagate(Rows(mask, None), edge_index, args, kwargs)
        reason = self._why_not_lazy(args)
        if reason is None:
            size = args[0] if args else kwargs.get("size")
            return propagate(Arguments(self, _STAGES, edge_index, size, kwargs, known), mask)
        if not self._explain:
            self._note_unfused(reason)
        return self._pygs_propagate(self._rows(mask, edge_index, known), edge_index, args, kwargs)

    def edge_updater(self, edge_index: Any, *args: Any, **kwargs: Any) -> Tensor:
        self._refuse_tracing()
        if self._why_not_lazy(args) is not None:
            if self._templated or self._own_machinery:
                return super().edge_updater(edge_index, *args, **kwargs)
            return MessagePassing.edge_updater(self, edge_index, *args, **kwargs)
        size = kwargs.get("size") if self._templated else None  # PyG's plain code ignores it
        known = self._known(edge_index)
        return update_edges(Arguments(self, ("edge_update",), edge_index, size, kwargs, known))

    def _rows(self, mask: Mask, graph: Any, known: KnownEdges | None) -> Rows:
        source = None
        if mask.seed is not None and needs_sources(mask):
            flipped = self.flow == "target_to_source" and not is_sparse(graph)
            source = read_adjacency(graph, None).edge_index[int(flipped)]
        ids = () if known is None else (known.source_id, known.edge_id, known.weight)
        return Rows(mask, source, *ids)

    def _pygs_propagate(self, rows: Rows, graph: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        # torch 2.11 cannot compile a bare super() in this place.
        parent: Any = super(Masked, self)  # noqa: UP008
        run = parent.propagate
        # The generated code has no explanations and no chunks.
        plain = self._explain or self._decomposed_layers > 1 or not self._templated
        if plain and self._own_machinery != "propagate":
            run = functools.partial(MessagePassing.propagate, self)
        outer, context.rows = context.rows, rows
        try:
            out = run(graph, *args, **kwargs)
            if context.rows is rows and self._drops():
                warn(f"{type(self).__name__}.propagate did not call message, so it dropped nothing")
            return out
        finally:
            context.rows = outer


@functools.cache
def masked_class(base: Any) -> type[Masked]:
    """A subclass of any layer, under the same name, that masks its messages."""

    def reduce(self: Masked, protocol: int) -> tuple[Any, ...]:
        return restore_masked, (base,), self.__getstate__()

    forward = wrap_forward(base.forward, list(inspect.signature(base.forward).parameters)[1:])
    members = {"__reduce_ex__": reduce, "forward": forward, "_stock_class": base}
    members["message"] = taking_rows(base.message, _masked_result)
    return type(base.__name__, (Masked, base), members)


def restore_masked(base: type) -> Masked:
    """Pickles of converted models name this function."""
    return object.__new__(masked_class(base))
