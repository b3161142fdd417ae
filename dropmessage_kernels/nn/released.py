"""Opens the layers that earlier releases pickled."""

import importlib
import sys
import types
from typing import Any

from .normalisation import FirstGraph
from .pyg_internals import CACHED_EDGES, CACHED_MATRIX

_MOVED = {  # a module that pickles name: the name in it, and where that is now
    "masked": ("restore_masked", "entry", "restore_converted"),
    "surroundings": ("open_graphs", "parents", "open_graphs"),
}


def add_moved_modules() -> None:
    for module, (name, home, now) in _MOVED.items():
        moved = sys.modules[f"{__package__}.{module}"] = types.ModuleType(f"{__package__}.{module}")
        setattr(moved, name, getattr(importlib.import_module(f"{__package__}.{home}"), now))


def migrate(saved: dict[str, Any]) -> dict[str, Any]:
    """A layer's attributes."""
    state = {k: v for k, v in saved.items() if k not in ("_templated", "_filled", "_first_graph")}
    if (first := saved.get("_first_graph")) is not None:  # release 03d8084
        *tensors, nodes, _, form, weight, kind = first
        fill = (2.0 if saved.get("improved") else 1.0) if saved["add_self_loops"] else None
        graph, cache = (
            (*tensors, nodes, "flip" in form, weight, kind),
            FirstGraph.__new__(FirstGraph),
        )
        cache.__setstate__({"graph": graph, "fill": fill, "dtype": None})
        state[CACHED_MATRIX if kind == "torch_sparse" else CACHED_EDGES] = cache
    for name in saved.get("_filled", ()):  # release 21fe9ac
        state.setdefault("_written_by_forward", {})[name] = (False,)
    return state
