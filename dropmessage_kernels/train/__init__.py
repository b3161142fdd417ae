"""`train` a model on tables or a data set, and `predict` with the saved run on other tables."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .commands import train as train
    from .prediction import predict as predict

_HOMES = {"train": ".commands", "predict": ".prediction"}


def __getattr__(name: str) -> Any:
    """Loads pandas and torch_geometric only when they are used."""
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
