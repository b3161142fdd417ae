"""Opens the layers that earlier releases pickled."""

import functools
import importlib
import sys
import types
from typing import Any

from .normalisation import FirstGraph
from .pyg_attributes import CACHED_EDGES, CACHED_MATRIX

_MOVED = {  # a module that pickles name: the name in it, and where that is now
    "masked": ("restore_masked", "entry", "restore_converted"),
    "surroundings": ("open_graphs", "parents", "open_graphs"),
}
_DROPPED = ("_templated", "_filled", "_first_graph", "_hands_back")


def _look_up(module: str, wanted: str) -> object:
    name, home, now = _MOVED[module]
    if wanted != name:
        raise AttributeError(wanted)
    return getattr(importlib.import_module(f"{__package__}.{home}"), now)


def add_moved_modules() -> None:
    for module in _MOVED:
        moved = sys.modules[f"{__package__}.{module}"] = types.ModuleType(f"{__package__}.{module}")
        vars(moved)["__getattr__"] = functools.partial(_look_up, module)


def migrate(saved: dict[str, Any]) -> dict[str, Any]:
    """A layer's attributes."""
    state = {name: value for name, value in saved.items() if name not in _DROPPED}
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
