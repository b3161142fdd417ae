"""Functions that describe a mask or a graph's rates, without aggregating anything."""

from typing import Any

import torch
from torch import Tensor

from ..graph import Graph
from ..graph.inputs import read_adjacency
from ..graph.plan import Plan
from ..mask import PER_COLUMN_MODES, PER_SOURCE_MODES, Rate, Rates, draws
from .arguments import check_width, read_mask

_CHUNK_ELEMENTS = 1 << 20


def _plan(graph: Any, sources: int | None = None) -> Plan:
    """`sources` sizes a graph that has no size of its own."""
    if isinstance(graph, Graph):
        return graph._plan
    edge_index, _, size = read_adjacency(graph, None)
    if size is None and sources is not None and edge_index.numel():
        size = (sources, max(int(edge_index[1].max()) + 1, 0))
    return Graph(edge_index, size or sources)._plan


def message_mask(
    graph: Any, width: int, p: Rate, *, seed: int | Tensor, mode: str = "message", step: int = 0
) -> Tensor:
    """The elements that the ops keep, as bool `[E, width]` in the graph's edge order.

    With heads, `width` is `H * F`. This is the one function that builds an edges x columns matrix.

    Example:
        >>> message_mask(torch.tensor([[0], [1]]), 4, 0.5, seed=0)
        tensor([[ True, False, False,  True]])
    """
    check_width(width)
    if seed is None:
        raise TypeError("seed must be an int or a tensor, got None")
    per_node = isinstance(p, Rates) or (isinstance(p, Tensor) and p.dim() == 1)
    edges, _, sources, _, _ = _plan(graph, len(p) if per_node else None)  # type: ignore[arg-type]
    source, device = edges.edge_index[0].long(), edges.edge_index.device
    mask = read_mask(p, True, mode, seed, step, sources, device)
    keep = torch.ones((len(source), width), dtype=torch.bool, device=device)
    if mask.seed is None or width == 0:
        return keep

    if mode in PER_SOURCE_MODES:
        ids = source if edges.source_id is None else edges.source_id[source]
    else:
        ids = torch.arange(len(source), device=device) if edges.edge_id is None else edges.edge_id
    thresholds = torch.tensor(mask.threshold) if mask.thresholds is None else mask.thresholds
    thresholds = thresholds[source] if per_node else thresholds.to(device).expand(len(source))
    per_column, length = mode in PER_COLUMN_MODES, max(_CHUNK_ELEMENTS // width, 1)
    for start in range(0, len(source), length):
        chunk = slice(start, start + length)
        drawn = draws(ids[chunk].long(), width, mask.seed, step, per_column)
        keep[chunk] = drawn >= thresholds[chunk, None]
    return keep


def diversity_rates(graph: Any, width: int) -> Tensor:
    """For each source, the highest rate that keeps information diversity in expectation.

    That is `1 - max(1 / max(out-degree, 1), 1 / width)`, from Theorem 3 of the DropMessage paper.
    The paper's Equation 6 prints `min`, but its Equations 4 and 5 and its Table 3 give `max`.

    Returns:
        `[sources]`, to pass as `p`.

    Example:
        >>> diversity_rates(torch.tensor([[0, 0, 1], [1, 2, 2]]), 16)
        tensor([0.5000, 0.0000, 0.0000])
    """
    if width < 1:
        raise ValueError(f"width must be at least 1, got {width}")
    edges, _, sources, _, _ = _plan(graph)
    degree = edges.edge_index[0].bincount(minlength=sources)
    return 1 - 1 / degree.clamp(1, width)
