"""drop_attention: GAT's scores, softmax, mask and sum in one pass."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..backends import check_backend
from ..backends.interface import Dot, Reduction, Softmax, real_dtype
from ..graph.cache import Edges
from ..graph.inputs import FLOAT_DTYPES, Size, check_shape, check_tensor
from ..library import empty
from ..mask import Mask, Rate, Seed
from .arguments import check_features, read_graph, read_mask
from .primitives import edge_dot, gather_reduce, per_edge_output
from .registry import Call, Gradients, define_on_graph, prepare, refuse_forward_ad


def _attention(
    x: Tensor, score_src: Tensor, score_dst: Tensor, negative_slope: float, call: Call
) -> tuple[Tensor, Tensor, Tensor]:
    backend, messages = prepare(call, x, by_head=True)
    out = empty(x, (messages.csr.rows, *x.shape[1:]))
    peak, total = empty(score_dst, score_dst.shape), empty(score_dst, score_dst.shape)
    if not out.numel():
        return out, peak.zero_(), total.zero_()
    softmax = Softmax(score_src.contiguous(), score_dst.contiguous(), peak, total, negative_slope)
    backend.gather_reduce(messages, softmax, Reduction("softmax", out))
    return out, peak, total


def _attention_fake(x: Tensor, score_src: Tensor, score_dst: Tensor, *_: Any) -> tuple[Tensor, ...]:
    shape = score_dst.shape
    return x.new_empty((*shape, x.shape[2])), score_dst.new_empty(shape), score_dst.new_empty(shape)


def _attention_edges(
    x: Tensor,
    grad: Tensor,
    delta: Tensor,
    score_src: Tensor,
    score_dst: Tensor,
    peak: Tensor,
    total: Tensor,
    negative_slope: float,
    call: Call,
) -> tuple[Tensor, Tensor]:
    """Each edge's attention weight, and the gradient of its score: both `[positions, heads]`."""
    backend, messages = prepare(call, x, by_head=True)
    shape = (messages.topology.positions, messages.heads)
    alpha, grad_score = per_edge_output(messages, shape), per_edge_output(messages, shape)
    if messages.csr.slots and messages.width:
        score_src, score_dst, peak, total = map(
            Tensor.contiguous, (score_src, score_dst, peak, total)
        )
        softmax = Softmax(score_src, score_dst, peak, total, negative_slope)
        to = Dot(grad.contiguous(), grad_score, delta.contiguous(), alpha)
        backend.edge_dot(messages, softmax, to)
    return alpha, grad_score


def _attention_edges_fake(x: Tensor, grad: Tensor, delta: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    shape = (rest[-1].edges.positions, x.shape[1])
    return delta.new_empty(shape), delta.new_empty(shape)


def _attention_save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, ...]) -> None:
    ctx.negative_slope = inputs[3]
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.mark_non_differentiable(*output[1:])


def sum_edges(call: Call, values: Tensor, by_source: bool = False) -> Tensor:
    """Sums `[positions, heads]` values over each target's edges, or each source's."""
    nodes = call.edges.targets if by_source else call.edges.sources
    ones = values.new_ones((nodes, values.shape[1], 1))
    plain = Call(call.edges, Mask(), call.backend)
    return gather_reduce(plain, ones, values, transposed=by_source).squeeze(2)


def _attention_backward(ctx: Any, grad: Tensor, *_: Tensor | None) -> Gradients:
    x, score_src, score_dst, out, peak, total = ctx.saved_tensors
    call, needs = ctx.call, ctx.needs_input_grad
    grad = grad.contiguous()
    delta = edge_dot(Call(Edges.diagonal(out), Mask(), call.backend), grad, out, by_head=True)
    alpha, grad_score = _attention_edges_op(
        x, grad, delta, score_src, score_dst, peak, total, ctx.negative_slope, call
    )
    grad_src = sum_edges(call, grad_score, by_source=True) if needs[1] else None
    grad_dst = sum_edges(call, grad_score) if needs[2] else None
    del grad_score
    grad_x = gather_reduce(call, grad, alpha, transposed=True) if needs[0] else None
    return grad_x, grad_src, grad_dst


_attention_op = define_on_graph(
    "attention(Tensor x, Tensor score_src, Tensor score_dst, float negative_slope, "
    "Call call) -> (Tensor, Tensor, Tensor)",
    _attention,
    _attention_fake,
    _attention_save,
    _attention_backward,
)
_attention_edges_op = define_on_graph(
    "attention_edges(Tensor x, Tensor grad, Tensor delta, Tensor score_src, Tensor score_dst, "
    "Tensor peak, Tensor total, float negative_slope, Call call) -> (Tensor, Tensor)",
    _attention_edges,
    _attention_edges_fake,
)


def attend(call: Call, x: Tensor, score_src: Tensor, score_dst: Tensor, slope: float) -> Tensor:
    """drop_attention on arguments that have been checked, and a graph without weights."""
    refuse_forward_ad(x, score_src, score_dst)
    real = real_dtype(x.dtype)
    return _attention_op(x, score_src.to(real), score_dst.to(real), float(slope), call)[0]


def drop_attention(
    x: Tensor,
    graph: Any,
    score_src: Tensor,
    score_dst: Tensor,
    p: Rate = 0.5,
    training: bool = True,
    *,
    negative_slope: float = 0.2,
    size: Size = None,
    mode: str = "message",
    seed: Seed = None,
    step: int = 0,
    backend: str = "auto",
) -> Tensor:
    """GAT's aggregation with DropMessage. The mask touches the messages, never the softmax.

    An edge from j to i weighs `x[j]` by the softmax, over i's edges, of
    `leaky_relu(score_src[j] + score_dst[i])`. The graph's own weights are ignored, and a target
    whose scores are all -inf gets zeros.

    Args:
        x: `[sources, H, F]`.
        score_src: `[sources, H]`.
        score_dst: `[targets, H]`.

    The other arguments are those of `drop_message`.

    Returns:
        `[targets, H, F]`, in `x`'s dtype.

    Example:
        >>> import torch
        >>> x, edge_index = torch.eye(2).view(2, 1, 2), torch.tensor([[0, 1], [0, 0]])
        >>> scores = torch.tensor([[1.0], [-1.0]])
        >>> drop_attention(x, edge_index, scores, torch.zeros(2, 1), p=0.0)[0]
        tensor([[0.7685, 0.2315]])
    """
    check_features(x)
    if x.dim() != 3:
        raise ValueError(f"x must have shape [N, H, F], got {list(x.shape)}")
    check_backend(backend)
    edges, _ = read_graph(graph, size, x)
    for name, score, nodes in (
        ("score_src", score_src, edges.sources),
        ("score_dst", score_dst, edges.targets),
    ):
        check_tensor(score, name, FLOAT_DTYPES, x.device)
        check_shape(score, name, (nodes, x.shape[1]))
    mask = read_mask(p, training, mode, seed, step, edges.sources, x.device)
    call = Call(edges.then("unweighted"), mask, backend)
    return attend(call, x, score_src, score_dst, negative_slope)
