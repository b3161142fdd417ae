"""Training from the command line, and `predict`, which applies a saved run to other tables."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .prediction import predict as predict


def __getattr__(name: str) -> Any:
    """Loads pandas and torch_geometric only when they are used."""
    if name == "predict":
        return importlib.import_module(".prediction", __name__).predict
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
