"""Checks the arguments that the public functions share, and puts them in the ops' terms."""

import numbers
from typing import Any

import torch
from torch import Tensor

from ..graph import Graph
from ..graph.cache import Edges, pinned
from ..graph.inputs import FLOAT_DTYPES, Size, check_tensor, read_adjacency, read_size
from ..graph.topology import check_count
from ..mask import (
    Mask,
    Rate,
    Rates,
    Seed,
    check_mode,
    check_rate,
    check_rate_tensor,
    threshold_of,
    thresholds_of,
    unchecked_thresholds_of,
)
from .registry import define

MAX_WIDTH = 2**24


def check_width(width: int) -> None:
    if not 0 <= width <= MAX_WIDTH:
        raise ValueError(f"a message's width must be in [0, {MAX_WIDTH:,}], got {width:,}")


def check_features(x: Tensor) -> None:
    check_tensor(x, "x", FLOAT_DTYPES)
    shape = x.shape
    if len(shape) not in (2, 3):
        raise ValueError(f"x must have shape [N, F] or [N, H, F], got {list(shape)}")
    check_width(shape[1] if len(shape) == 2 else shape[1] * shape[2])


def check_reduce(reduce: str) -> None:
    if reduce not in ("sum", "mean", "max", "min"):
        raise ValueError(f"reduce must be one of sum, mean, max, min, got {reduce!r}")


def check_fits(edges: Edges, x: Tensor) -> None:
    if edges.edge_index.device != x.device:
        raise ValueError(f"the graph is on device {edges.edge_index.device}, but x on {x.device}")
    if edges.sources != x.shape[0]:
        raise ValueError(
            f"x has {x.shape[0]} rows, but the graph has {edges.sources} sources; "
            "give the graph its size="
        )


def read_graph(graph: Any, size: Size, x: Tensor) -> tuple[Edges, Tensor | None]:
    """The edges that `x` is sent along, and the values of a sparse matrix."""
    if isinstance(graph, Graph):
        edges = graph._edges
        read_size(size, (edges.sources, edges.targets))
        check_fits(edges, x)
        return edges, None
    edge_index, values, pair = read_adjacency(graph, size)
    check_count(x.shape[0], "nodes")
    edges = Edges(edge_index, None, None, None, *(pair or (x.shape[0], x.shape[0])))
    check_fits(edges, x)
    return pinned(edges), values


_thresholds_op = define(
    "thresholds(Tensor p) -> Tensor",
    lambda p: thresholds_of(p).contiguous(),
    lambda p: p.new_empty(p.shape, dtype=torch.int32),
)


def _check_seed(seed: Seed, device: torch.device) -> None:
    if isinstance(seed, Tensor):
        check_tensor(seed, "seed", (torch.int64,), device)
        if seed.numel() != 1:
            raise ValueError(f"seed must hold one element, got shape {list(seed.shape)}")
    elif not isinstance(seed, (int, numbers.Integral)):
        raise TypeError(f"seed must be an int, a tensor or None, got {seed!r}")
    elif not -(2**63) <= seed <= 2**64 - 1:
        raise ValueError(f"seed must be in [-2^63, 2^64), got {seed}")


def seed_tensor(seed: Seed, device: torch.device) -> Tensor:
    """A private tensor with the seed, so that backward sees it whatever the caller does next."""
    if seed is None:
        return torch.randint(-(2**63), 2**63 - 1, (1,), device=device)
    if isinstance(seed, Tensor):
        return seed.reshape(1).clone()
    signed = int(seed) - 2**64 if seed > 2**63 - 1 else int(seed)
    return torch.full((1,), signed, dtype=torch.int64, device=device)


def _read_rates(p: Tensor | Rates, sources: int | None, device: torch.device) -> Tensor:
    if isinstance(p, Rates):
        thresholds = p._thresholds
    else:
        check_rate_tensor(p)
        thresholds = _thresholds_op(p)
        if p.dim() == 0:
            return thresholds.cpu()
    if thresholds.device != device:
        raise ValueError(f"p is on device {thresholds.device}, but must be on {device}")
    if sources is not None and thresholds.shape[0] != sources:
        raise ValueError(f"p holds {thresholds.shape[0]} rates, but there are {sources} sources")
    return thresholds


def read_mask(
    p: Rate,
    training: bool,
    mode: str,
    seed: Seed,
    step: int,
    sources: int | None,
    device: torch.device,
) -> Mask:
    """Checks everything in either mode, but draws a seed only if something can be dropped."""
    check_mode(mode)
    if seed is not None:
        _check_seed(seed, device)
    if not isinstance(step, (int, numbers.Integral)):
        raise TypeError(f"step must be an int, got {step!r}")
    if not 0 <= step < 2**32:
        raise ValueError(f"step must be in [0, 2^32), got {step}")

    threshold, thresholds = 0, None
    if isinstance(p, (Tensor, Rates)):
        thresholds = _read_rates(p, sources, device)
    else:
        check_rate(p)
        if p == 0:
            return Mask()
        if torch.compiler.is_compiling():
            # As a factor of a tensor, a new rate is data to the compiler and not a new program.
            one = torch.ones((), dtype=torch.float64, device="cpu")
            thresholds = unchecked_thresholds_of(one * p)
        else:
            threshold = threshold_of(float(p))
    if not training:
        return Mask()
    return Mask(seed_tensor(seed, device), threshold, thresholds, int(step), mode)
