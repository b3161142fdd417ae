"""Which layers `convert` takes, and at which rate."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch

from ..mask import Rate, Rates
from .dropping import read_rate

LayerFilter = str | Iterable[str] | Callable[[str, torch.nn.Module], bool] | None
LayerRates = Rate | Mapping[str, Rate] | Callable[[str, torch.nn.Module], Rate]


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


def choose_rates(layers: dict[str, Any], rates: LayerRates) -> dict[str, float | Rates]:
    if callable(rates):
        return {name: read_rate(rates(name, layer)) for name, layer in layers.items()}
    if not isinstance(rates, Mapping):
        return dict.fromkeys(layers, read_rate(rates))
    _check_patterns(rates, layers, "message_dropout")
    read = {pattern: read_rate(rate) for pattern, rate in rates.items()}
    return {name: next((read[p] for p in read if _matches(name, p)), 0.0) for name in layers}
