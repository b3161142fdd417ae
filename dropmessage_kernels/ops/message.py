"""drop_message: the fused gather, mask, scale and scatter."""

from typing import Any

import torch
from torch import Tensor

from ..backends import check_backend
from ..backends.interface import Call, real_dtype
from ..graph.inputs import FLOAT_DTYPES, Size, check_shape, check_tensor
from ..mask import Rate, Seed
from .arguments import REDUCTIONS, check_reduce, read_graph, read_mask
from .dispatch import run
from .extremum import gather_extremum
from .sparse import reduce_sparse


def read_weight(weight: Tensor, name: str, x: Tensor, edges: int) -> Tensor:
    """Per-call weights for `x`, in the dtype that its sums run in."""
    check_tensor(weight, name, FLOAT_DTYPES, x.device)
    check_shape(weight, name, (edges,), (edges, x.shape[1] if x.dim() == 3 else 1))
    weight = weight.to(real_dtype(x.dtype))
    return weight.squeeze(1) if weight.dim() == 2 and weight.shape[1] == 1 else weight


def reduce_messages(
    call: Call, x: Tensor, weight: Tensor | None, reduce: str, shares_ties: bool = False
) -> Tensor:
    """drop_message on arguments that have been checked."""
    if x.layout != torch.strided:
        return reduce_sparse(call, x, weight, reduce)
    if reduce in ("max", "min"):
        return gather_extremum(call, x, weight, reduce, shares_ties)
    return run("gather_reduce", x, weight, None, None, 1.0, 0.0, reduce == "mean", False, call)


def drop_message(
    x: Tensor,
    graph: Any,
    edge_weight: Tensor | None = None,
    p: Rate = 0.5,
    training: bool = True,
    *,
    reduce: str = "sum",
    size: Size = None,
    mode: str = "message",
    seed: Seed = None,
    step: int = 0,
    backend: str = "auto",
) -> Tensor:
    """Aggregates messages along edges, dropping single elements of them, without storing any.

    For each edge e from source j to target i, and each column f::

        out[i, f] += edge_weight[e] * keep[e, f] * scale * x[j, f]

    Args:
        x: `[sources, F]` or `[sources, H, F]`; float32, float64, float16 or bfloat16. For a sum
            or a mean on the CPU, also a sparse matrix: it gets the same mask, and a dense result.
        graph: A `Graph`, or anything that `Graph` takes.
        edge_weight: `[E]` or `[E, H]` in the graph's edge order. Differentiable, and multiplied
            with the graph's own weights.
        p: The drop rate: a float in [0, 1], or one for each source as a tensor or `Rates`.
        training: If false, nothing is dropped.
        reduce: "sum", "mean", "max" or "min". A target without edges gets 0.
        size: The node count, or `(sources, targets)`. Default: the graph's own, else `x`'s rows.
        mode: What one draw decides: "message" (one element), "feature" (a column of a source),
            "edge" or "node".
        seed: An int, or one int64 on `x`'s device. Default: drawn from torch's generator.
        step: Tells apart several masks of one seed; in [0, 2^32).
        backend: "auto", "cpu", "cuda", "triton" or "reference".

    Returns:
        `[targets, F]` or `[targets, H, F]`, in `x`'s dtype.

    Example:
        >>> import torch
        >>> edge_index = torch.tensor([[0, 1], [1, 0]])
        >>> drop_message(torch.ones(2, 4), edge_index, p=0.5, seed=0)[1]
        tensor([2., 0., 0., 2.])
    """
    if reduce not in REDUCTIONS or backend != "auto":
        check_reduce(reduce)
        check_backend(backend)
    plan, values = read_graph(graph, size, x, backend, may_be_sparse=True)
    weight = None
    if edge_weight is not None:
        weight = read_weight(edge_weight, "edge_weight", x, plan.positions)
    if values is not None:
        values = values if values.is_floating_point() else values.to(real_dtype(x.dtype))
        values = read_weight(values, "the sparse graph's values", x, plan.positions)
        weight = values if weight is None else (weight.t() * values.t()).t()
    mask = read_mask(p, training, mode, seed, step, plan.sources, x.device)
    return reduce_messages(Call(plan, mask, backend), x, weight, reduce)
