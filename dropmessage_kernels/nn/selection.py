"""Which layers `convert` takes, and with which settings."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch

from ..mask import Rate

T = TypeVar("T")
LayerFilter = str | Iterable[str] | Callable[[str, torch.nn.Module], bool] | None
LayerRates = Rate | Mapping[str, Rate] | Callable[[str, torch.nn.Module], Rate]
LayerModes = str | Mapping[str, str] | Callable[[str, torch.nn.Module], str] | None


def _matches(name: str, pattern: str) -> bool:
    exact = name == pattern or name.startswith(f"{pattern}.")  # a name may hold brackets
    return exact or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _check_patterns(patterns: Iterable[str], layers: dict[str, Any], argument: str) -> None:
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} takes names of layers, got {pattern!r}")
        if not any(_matches(name, pattern) for name in layers):
            names = ", ".join(map(repr, layers)) or "none"
            raise ValueError(f"{pattern!r} in {argument} matches no layer; there are {names}")


def choose_layers(layers: dict[str, Any], wanted: LayerFilter) -> dict[str, Any]:
    if wanted is None:
        return layers
    if isinstance(wanted, (type, torch.nn.Module)):
        raise TypeError(f"layers takes names, or a function of a name and a layer, got {wanted!r}")
    if callable(wanted):
        return {name: layer for name, layer in layers.items() if wanted(name, layer)}
    patterns = [wanted] if isinstance(wanted, str) else list(wanted)
    _check_patterns(patterns, layers, "layers")
    return {name: layers[name] for name in layers if any(_matches(name, p) for p in patterns)}


def choose_values(
    layers: dict[str, Any], given: Any, argument: str, read: Callable[[Any], T], default: T
) -> dict[str, T]:
    """From one value for all, a dict of patterns, or a function of a name and a layer."""
    if callable(given):
        return {name: read(given(name, layer)) for name, layer in layers.items()}
    if not isinstance(given, Mapping):
        return dict.fromkeys(layers, read(given))
    _check_patterns(given, layers, argument)
    values = {pattern: read(value) for pattern, value in given.items()}
    return {
        name: next((values[p] for p in values if _matches(name, p)), default) for name in layers
    }
