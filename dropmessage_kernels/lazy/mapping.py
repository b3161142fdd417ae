"""map_messages: any function of an edge's ends and features, dropped and aggregated."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends import check_backend
from ..backends.interface import REAL
from ..distributed import Shard, seed_for
from ..graph import Graph
from ..graph.inputs import Size, read_adjacency, read_size
from ..mask import Rate, Seed
from ..ops.arguments import check_reduce, read_mask
from . import calling
from .ends import Ends, Identity
from .lowering import Wanted, dropped, reduce

Rows = Tensor | tuple[Tensor, ...] | list[Tensor] | None


def _listed(rows: Rows, name: str) -> list[Tensor]:
    listed = [] if rows is None else list(rows) if isinstance(rows, (tuple, list)) else [rows]
    for tensor in listed:
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or not tensor.dim():
            got = (
                f"shape {list(tensor.shape)}, {tensor.layout}"
                if isinstance(tensor, Tensor)
                else type(tensor).__name__
            )
            raise TypeError(f"{name} must be a dense tensor of rows, or a tuple of them, got {got}")
    return listed


def _read_ends(graph: Any, size: Size, given: dict[str, list[Tensor]], backend: str) -> Any:
    """Also the graph's own weights."""
    nodes = [tensors[0].shape[0] for tensors in (given["source"], given["target"]) if tensors]
    if isinstance(graph, Graph):
        plan = graph._plan
        edges, pair = plan.edges, read_size(size, graph.size)
        identity, weight = Identity(plan, edges.edge_id, edges.source_id), edges.weight
        ends = Ends(edges.edge_index, False, backend, identity)
    else:
        default = (nodes[0], nodes[-1]) if nodes else None
        edge_index, weight, pair = read_adjacency(graph, size, default)
        ends, pair = Ends(edge_index, False, backend), pair or default
    if pair is None:
        raise ValueError("without source= or target=, the graph needs its size=")
    ends.nodes = {"source": pair[0], "target": pair[1]}
    for name, count in (("source", pair[0]), ("target", pair[1]), ("edge", ends.count)):
        for tensor in given[name]:
            if tensor.shape[0] != count:
                raise ValueError(
                    f"{name} has {tensor.shape[0]} rows, but the graph has {count} {name}s"
                )
            if tensor.device != (device := ends.edge_index.device):
                raise ValueError(f"the graph is on device {device}, but {name} on {tensor.device}")
    return ends, weight


def _messages(
    fn: Callable[..., Tensor], rows: list[Tensor], weight: Tensor | None, edges: int
) -> Tensor:
    out = fn(*rows)
    if not isinstance(out, Tensor) or out.dtype not in REAL:
        got = getattr(out, "dtype", type(out).__name__)
        raise TypeError(f"fn must return one floating-point tensor, got {got}")
    if not out.dim() or out.shape[0] != edges:
        raise ValueError(
            f"fn must return a row for each of {edges} edges, got shape {list(out.shape)}"
        )
    return out if weight is None else (out * weight.view(-1, *[1] * (out.dim() - 1))).to(out.dtype)


def map_messages(
    fn: Callable[..., Tensor],
    graph: Any,
    *,
    source: Rows = None,
    target: Rows = None,
    edge: Rows = None,
    p: Rate = 0.5,
    training: bool = True,
    reduce: str = "sum",
    size: Size = None,
    mode: str = "message",
    seed: Seed = None,
    step: int = 0,
    backend: str = "auto",
) -> Tensor:
    """`drop_scatter(fn(source[j], target[i], edge), i)` over the edges j to i, without the matrix.

    `fn` runs once, on rows that are not gathered yet. What it did is then done in a kernel or in
    tiles of edges, and again in backward. If it does something that mixes edges, the matrix is
    built, with a warning that says why.

    Args:
        fn: Takes the rows of `source`, `target` and `edge`, in that order, and returns `[E, ...]`.
            It may hold parameters, `BatchNorm` and dropout.
        graph: A `Graph`, anything that `Graph` takes, or a `Shard`. Its weights multiply them.
        source: `[sources, ...]`, or a tuple of such tensors.
        target: `[targets, ...]`, or a tuple.
        edge: `[E, ...]` in the graph's edge order, or a tuple.

    The other arguments are those of `drop_message`.

    Returns:
        `[targets, ...]`.

    Example:
        >>> x, edge_index = torch.tensor([[1.0], [4.0]]), torch.tensor([[0, 1], [1, 0]])
        >>> map_messages(lambda j, i: (j - i).square(), edge_index, source=x, target=x, p=0.0)
        tensor([[9.],
                [9.]])
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    check_reduce(reduce)
    check_backend(backend)
    given = {"source": source, "target": target, "edge": edge}
    listed = {name: _listed(rows, name) for name, rows in given.items()}
    if isinstance(graph, Shard):
        listed["source"] = [graph.gather(nodes) for nodes in listed["source"]]
        seed, graph = seed_for(graph, seed, p, training), graph.graph
    ends, weight = _read_ends(graph, size, listed, backend)
    plan = ends.plan()
    mask = read_mask(p, training, mode, seed, step, plan.sources, ends.edge_index.device)
    lifted = [(nodes, end) for end in ("source", "target") for nodes in listed[end]]

    reason = calling.why_not_followed()
    if (
        reason is not None
        or not ends.count
        or calling.is_small(ends.edge_index, listed.values(), 0)
    ):
        rows = [nodes.index_select(0, ends.index(end)) for nodes, end in lifted]
        out = ends.reduce(_messages(fn, [*rows, *listed["edge"]], weight, ends.count), mask, reduce)
    else:
        out, reason = _follow(fn, ends, lifted, listed["edge"], weight, mask, reduce)
    if reason is not None:
        calling.warn(f"map_messages builds its message matrix, because {reason}")
    return out


def _follow(
    fn: Any, ends: Ends, lifted: Any, edge: list[Tensor], weight: Any, mask: Any, how: str
) -> tuple[Tensor, str | None]:
    session = calling.open_session(ends)
    session.features = edge
    rows = [session.lift(nodes, end) for nodes, end in lifted]
    with session:
        messages = _messages(fn, [*rows, *edge], weight, ends.count)
    step = session.step_of(messages)
    if step is None or not session.can_compute(step):
        step = session.leaf("edge", messages)
    del rows, messages
    session.finish()
    (out,) = reduce(session, [Wanted(how, [dropped(session, step, mask)])])
    return out, session.why_built(step.width if step.op != "edge" else 0)
