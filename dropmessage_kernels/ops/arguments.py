"""Checks the arguments that the public functions share, and puts them in the ops' terms."""

import numbers
from typing import Any

import torch
from torch import Tensor

from ..backends.interface import REAL
from ..graph import Graph
from ..graph.cache import plan_for
from ..graph.edges import RawEdges
from ..graph.inputs import (
    FLOAT_DTYPES,
    Size,
    check_tensor,
    is_torch_sparse,
    read_adjacency,
    read_size,
)
from ..graph.plan import Plan
from ..graph.topology import check_count
from ..mask import (
    DRAWS,
    KEEP_ALL,
    MAX_WIDTH,
    MODES,
    Mask,
    Rate,
    Rates,
    Seed,
    check_mode,
    check_rate,
    check_rate_tensor,
    thresholds_of,
    unchecked_thresholds_of,
)
from ..seeds import as_int64, draw_seed
from .traced import define

REDUCTIONS = ("sum", "mean", "max", "min")


def check_width(width: int) -> None:
    if type(width) is int and not 0 <= width <= MAX_WIDTH:
        raise ValueError(f"a message's width must be in [0, {MAX_WIDTH:,}], got {width:,}")


def check_features(x: Tensor, name: str = "x") -> None:
    check_tensor(x, name, FLOAT_DTYPES)
    shape = x.shape
    if len(shape) not in (2, 3):
        raise ValueError(f"{name} must have shape [N, F] or [N, H, F], got {list(shape)}")
    check_width(shape[1] if len(shape) == 2 else shape[1] * shape[2])


def check_sparse_features(x: Tensor) -> None:
    if x.layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        raise TypeError(f"x must be dense, COO, CSR or CSC, got layout {x.layout}")
    if x.dim() != 2 or x.dense_dim():
        raise ValueError(
            f"a sparse x must be a matrix [N, F] that is sparse in both dimensions, got shape "
            f"{list(x.shape)} with {x.dense_dim()} dense"
        )
    check_features(torch.empty((0, x.shape[1]), dtype=x.dtype))


def check_reduce(reduce: str) -> None:
    if reduce not in REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(REDUCTIONS)}, got {reduce!r}")


def read_graph(
    graph: Any,
    size: Size,
    x: Tensor,
    backend: str,
    targets: int | None = None,
    may_be_sparse: bool = False,
) -> tuple[Plan, Tensor | None]:
    """Checks `x`, and returns the plan that it is sent along and the values of a sparse matrix.

    `targets` sizes a graph that has no size of its own. Default: square.
    """
    usual = isinstance(x, Tensor) and x.dtype in REAL and x.layout == torch.strided
    if not (usual and x.dim() == 2 and type(x.shape[1]) is int and x.shape[1] <= MAX_WIDTH):
        is_sparse = may_be_sparse and is_torch_sparse(x)
        check_sparse_features(x) if is_sparse else check_features(x)
    rows = x.shape[0]
    if isinstance(graph, Graph):
        plan, values = graph._plan, None
        edge_index, sources = plan.edges.edge_index, plan.sources
        if size is not None:
            read_size(size, (sources, plan.targets))
    else:
        check_count(rows, "nodes")
        default = (rows, rows if targets is None else targets)
        edge_index, values, pair = read_adjacency(graph, size, default)
        plan, (sources, targets) = None, pair or default
    if edge_index.device != x.device:
        raise ValueError(f"the graph is on device {edge_index.device}, but x on {x.device}")
    if sources != rows:
        raise ValueError(
            f"x has {rows} rows, but the graph has {sources} sources; give the graph its size="
        )
    if plan is None:
        assert targets is not None
        plan = plan_for(RawEdges(edge_index, None, None, None), sources, targets, backend)
    return plan, values


_thresholds_op = define(
    "thresholds(Tensor p) -> Tensor",
    lambda p: thresholds_of(p).contiguous(),
    lambda p: p.new_empty(p.shape, dtype=torch.int32),
)


def _read_seed(seed: int | Tensor, device: torch.device) -> int | Tensor:
    if isinstance(seed, Tensor):
        check_tensor(seed, "seed", (torch.int64,), device)
        if seed.numel() != 1:
            raise ValueError(f"seed must hold one element, got shape {list(seed.shape)}")
        return seed.reshape(1).clone()  # backward must see it, whatever the caller does next
    if not isinstance(seed, (int, numbers.Integral)):
        raise TypeError(f"seed must be an int, a tensor or None, got {seed!r}")
    if not -(2**63) <= seed <= 2**64 - 1:
        raise ValueError(f"seed must be in [-2^63, 2^64), got {seed}")
    return as_int64(int(seed))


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
    if mode not in MODES:
        check_mode(mode)
    if seed is not None:
        seed = _read_seed(seed, device)
    if not isinstance(step, (int, numbers.Integral)):
        raise TypeError(f"step must be an int, got {step!r}")
    if not 0 <= step < 2**32:
        raise ValueError(f"step must be in [0, 2^32), got {step}")

    threshold, thresholds = 0, None
    if not isinstance(p, float) and isinstance(p, (Tensor, Rates)):
        thresholds = _read_rates(p, sources, device)
    else:
        if not (isinstance(p, float) and 0 <= p <= 1):
            check_rate(p)
        if p == 0 or not training:
            return KEEP_ALL
        if torch.compiler.is_dynamo_compiling():
            # As a factor of a tensor, a new rate is data to the compiler and not a new program.
            one = torch.ones((), dtype=torch.float64, device=device)
            thresholds = unchecked_thresholds_of(one * p)
        else:
            threshold = int(float(p) * DRAWS + 0.5)
    if not training:
        return KEEP_ALL
    return Mask(draw_seed(device) if seed is None else seed, threshold, thresholds, int(step), mode)
