"""edge_dot: the dot product of each edge's two ends."""

from typing import Any

from torch import Tensor

from ..backends import check_backend
from ..backends.interface import Call
from ..graph.inputs import Size, check_shape, check_tensor
from ..mask import KEEP_ALL
from .arguments import check_features, read_graph
from .linear import dot_messages


def edge_dot(
    x: Tensor, y: Tensor, graph: Any, *, size: Size = None, backend: str = "auto"
) -> Tensor:
    """`(x[j] * y[i]).sum(-1)` for each edge from j to i, without gathering either.

    The graph's own weights are ignored. Differentiable to any order.

    Args:
        x: `[sources, F]` or `[sources, H, F]`.
        y: `[targets, F]` or `[targets, H, F]`, in `x`'s dtype.
        graph: A `Graph`, or anything that `Graph` takes.
        size: `(sources, targets)`. Default: the graph's own, else the rows of `x` and `y`.

    Returns:
        `[E]` or `[E, H]` in the graph's edge order, in `x`'s dtype.

    Example:
        >>> import torch
        >>> z = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> edge_dot(z, z, torch.tensor([[0, 1], [1, 1]]))
        tensor([11., 25.])
    """
    check_backend(backend)
    check_features(y, "y")
    plan, _ = read_graph(graph, size, x, backend, y.shape[0])
    check_tensor(y, "y", (x.dtype,), x.device)
    check_shape(y, "y", (plan.targets, *x.shape[1:]))
    call = Call(plan.unweighted(), KEEP_ALL, backend)
    return dot_messages(call, x, y, by_head=x.dim() == 3).to(x.dtype)
