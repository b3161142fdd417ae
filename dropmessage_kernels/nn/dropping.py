"""The base of PyG's layers once they are converted, and of ours: their `propagate`."""

from typing import Any

from torch import Tensor

from ..distributed import Shard
from ..graph import Graph
from ..mask import KEEP_ALL
from ..torch_internals import exporter
from . import memos, released
from .context import context
from .propagation import known_edges
from .pyg_internals import KeepsOurPropagate
from .settings import Settings, needs_revert
from .staging import run_stages


class Dropping(KeepsOurPropagate, Settings):
    _is_layer = True
    _weight_name: str | None = "edge_weight"  # the argument through which `message` takes weights

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if Dropping in cls.__bases__:
            cls._stock_class = cls.__bases__[-1]

    def _set_up(self) -> None:
        super()._set_up()
        self._stores = memos.cache_names(self)  # the compiler cannot list attributes in torch 2.11

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(released.migrate(state))

    def propagate(self, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        """PyG's, with a mask whose ids are the positions in this `edge_index`."""
        if (name := exporter()) is not None:  # a trace keeps one size, and ONNX lacks our ops
            raise needs_revert(self, name)
        if isinstance(edge_index, (Graph, Shard)):
            raise TypeError(
                f"{type(self).__name__}.propagate got a {type(edge_index).__name__} that was no "
                "argument of its forward; pass it to the layer, which then opens it"
            )
        known = known_edges(edge_index) if context.known else None
        if known is not None and known.mask is not None:
            mask = known.mask
        else:
            device = edge_index.device if isinstance(edge_index, Tensor) else edge_index.device()
            mask = self._draw_mask(None, None, device)
        return run_stages(self, "propagate", edge_index, mask, args, kwargs)

    def edge_updater(self, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        if (name := exporter()) is not None:
            raise needs_revert(self, name)
        return run_stages(self, "edge_updater", edge_index, KEEP_ALL, args, kwargs)
