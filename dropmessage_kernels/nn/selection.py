"""Which layers `convert` takes, and with which settings for each of their sums."""

import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias, TypeVar

import torch

from ..mask import Rate

T = TypeVar("T")
BySum: TypeAlias = T | dict[str, T]
"""One value for all sums of a module, or one for each of "#0", "#1" and, for the rest, "#*"."""
LayerFilter = str | Iterable[str] | Callable[[str, torch.nn.Module], bool] | None
LayerRates = Rate | Mapping[str, Rate] | Callable[[str, torch.nn.Module], BySum[Rate]]
LayerModes = str | Mapping[str, str] | Callable[[str, torch.nn.Module], BySum[str]] | None

_SUM = re.compile(r"(.*)(#(?:0|[1-9][0-9]*|\*))", re.DOTALL)


def read_by_sum(read: Callable[..., T], given: object) -> BySum[T]:
    if not isinstance(given, Mapping):
        return read(given)
    for key in given:
        if not (isinstance(key, str) and (found := _SUM.fullmatch(key)) and not found[1]):
            raise ValueError(f'a module names its sums "#0", "#1" and so on, or "#*", got {key!r}')
    return {key: read(value) for key, value in given.items()}


def for_sum(setting: T | dict[str, T], number: int, default: T) -> T:
    if not isinstance(setting, dict):
        return setting
    for key, value in setting.items():
        if key in (f"#{number}", "#*"):
            return value
    return default


def _matches(name: str, pattern: str) -> bool:
    exact = name == pattern or name.startswith(f"{pattern}.")  # a name may hold brackets
    return exact or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _chosen_sum(name: str, pattern: str, layers: dict[str, Any]) -> str | None:
    """As "#0", or "" for the whole layer. PyG puts a "#" into a name that had a dot."""
    found = _SUM.fullmatch(pattern)
    if found is None or any(f"{other}.".startswith(f"{pattern}.") for other in layers):
        return "" if _matches(name, pattern) else None
    return found[2] if name == found[1] or fnmatchcase(name, found[1]) else None


def _check_patterns(patterns: Iterable[str], layers: dict[str, Any], argument: str) -> None:
    wanted = {""} if argument == "layers" else None
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} takes names of layers, got {pattern!r}")
        sums = {_chosen_sum(name, pattern, layers) for name in layers} - {None}
        if not sums or (wanted and sums != wanted):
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
    values, chosen = {pattern: read(value) for pattern, value in given.items()}, {}
    for name in layers:
        own: dict[str, T] = {}
        for pattern, value in values.items():
            if (key := _chosen_sum(name, pattern, layers)) is not None:
                own.setdefault(key, value)
        if "" in list(own)[:1] or not own:
            chosen[name] = own.get("", default)
        else:
            chosen[name] = read({key or "#*": value for key, value in own.items()})
    return chosen
