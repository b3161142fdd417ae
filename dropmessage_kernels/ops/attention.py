"""drop_attention: GAT's scores, softmax, mask and sum in one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import check_backend, select
from ..backends.interface import Call, Messages, Softmax, real_dtype
from ..backends.native import Cpu
from ..graph.cache import diagonal_plan
from ..graph.inputs import FLOAT_DTYPES, Size, check_shape, check_tensor
from ..library import empty
from ..mask import KEEP_ALL, Rate, Seed
from ..torch_internals import is_transformed
from .arguments import check_features, read_graph, read_mask
from .dispatch import run
from .extremum import gather_extremum
from .linear import (
    GatherReduce,
    dot_messages,
    gather_reduce,
    per_edge_output,
    spread_to_edges,
    sum_edges,
)
from .primitive import Gradients, Primitive, primitive


def _softmax(m: Messages, score_src: Tensor, *of_targets: Tensor, slope: float) -> Softmax:
    score_dst, peak, total = (m.by_head("score_dst", t, m.csr.rows) for t in of_targets)
    return Softmax(m.by_head("score_src", score_src, m.csr.nodes), score_dst, peak, total, slope)


def edge_softmax(call: Call, score: Tensor) -> Tensor:
    """The softmax of `[positions, heads]` scores over each target's edges, from the primitives."""
    plain = Call(call.plan.unweighted(), KEEP_ALL, call.backend)
    ones = score.new_ones((call.plan.sources, score.shape[1], 1))
    peak = gather_extremum(plain, ones, score.detach(), "max").squeeze(2)
    share = (score - spread_to_edges(call, peak.where(peak != -torch.inf, 0))).exp()
    total = spread_to_edges(call, sum_edges(call, share))
    return share / total.where(total != 0, 1)


def attention_weights(call: Call, src: Tensor, dst: Tensor, slope: float) -> Tensor:
    """`[positions, heads]`, from both ends' scores."""
    score = spread_to_edges(call, src, of_source=True) + spread_to_edges(call, dst)
    return edge_softmax(call, score.where((score > 0) | (score == -torch.inf), score * slope))


def _attend_in_steps(call: Call, x: Tensor, src: Tensor, dst: Tensor, slope: float) -> Tensor:
    """The same result from the linear primitives, which have every derivative."""
    return gather_reduce(call, x, attention_weights(call, src, dst, slope))


@primitive("attention")
class Attention(Primitive):
    """Returns the output, and the softmax's peak and total for each target and head."""

    @staticmethod
    def launch(
        x: Tensor, score_src: Tensor, score_dst: Tensor, slope: float, call: Call
    ) -> tuple[Tensor, Tensor, Tensor]:
        m = Messages(call, x, by_head=True)
        out = empty(x, (m.csr.rows, *m.columns))
        peak, total = (empty(x, (m.csr.rows, m.heads), m.real) for _ in range(2))
        softmax = _softmax(m, score_src, score_dst, peak, total, slope=slope)
        if not out.numel():
            return out, peak.zero_(), total.zero_()
        select(call.backend, m.device).gather_reduce(m, "softmax", out, softmax=softmax)
        return out, peak, total

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        Attention.save(ctx, inputs, output := Attention.launch(*inputs))
        return output

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.slope, ctx.call = inputs[3:]
        ctx.save_for_backward(*inputs[:3], *output)
        ctx.mark_non_differentiable(*output[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor | None) -> Gradients:
        x, score_src, score_dst, out, peak, total = ctx.saved_tensors
        call, needs = ctx.call, ctx.needs_input_grad
        if torch.is_grad_enabled():  # this gradient will be differentiated in turn
            # Aliases, so that a score that was computed from x counts once.
            inputs = [t.view_as(t) for t in (x, score_src, score_dst)]
            wanted = [t for t, needed in zip(inputs, needs, strict=False) if needed]
            again = _attend_in_steps(call, inputs[0], inputs[1], inputs[2], ctx.slope)
            found = iter(torch.autograd.grad(again, wanted, grad, create_graph=True))
            return (*[next(found) if needed else None for needed in needs[:3]], None, None)

        grad = grad.contiguous()
        delta = dot_messages(Call(diagonal_plan(out), KEEP_ALL, call.backend), grad, out, True)
        saved = (score_src, score_dst, peak, total)
        found = run("attention_gradients", x, grad, delta, *saved, ctx.slope, needs[0], call)
        return (*[found[i] if needs[i] else None for i in range(3)], None, None)


@primitive("attention_gradients")
class AttentionGradients(Primitive):
    """Those of x, which is empty without `for_x`, and of both scores. Only backward calls this."""

    @staticmethod
    def launch(*inputs: Any) -> tuple[Tensor, ...]:
        x, grad, delta, *scores, slope, for_x, call = inputs
        m = Messages(call, x, by_head=True)
        softmax, backend = _softmax(m, *scores, slope=slope), select(call.backend, m.device)
        grad, delta = m.features("grad", grad, m.csr.rows), m.by_head("delta", delta, m.csr.rows)
        if not (m.positions and m.width):
            grad_x, *of_scores = (t.new_zeros(t.shape) for t in (x, *scores[:2]))
        elif isinstance(backend, Cpu):
            grad_x, *of_scores = _gradients_in_one_pass(backend, call, m, grad, delta, softmax)
        else:
            alpha, grad_score = per_edge_output(m, x, True), per_edge_output(m, x, True)
            backend.edge_dot(m, grad, grad_score, softmax, delta, alpha)
            of_scores = [_sum_scores(call, grad_score, by_source) for by_source in (True, False)]
            del grad_score
            grad_x = _weighted_sum(call, grad, alpha, transposed=True) if for_x else x
        return (grad_x if for_x else x.new_empty(0), *of_scores)


def _gradients_in_one_pass(
    backend: Cpu, call: Call, m: Messages, grad: Tensor, delta: Tensor, softmax: Softmax
) -> tuple[Tensor, Tensor, Tensor]:
    assert m.x is not None
    # Side by side, so that an edge finds all four of its target's in one place.
    fields = (softmax.score_dst, softmax.peak, softmax.total, delta)
    of_target = torch.stack(fields, 1, out=empty(delta, (m.csr.rows, len(fields), m.heads)))
    found = (
        empty(m.x, m.x.shape),
        empty(delta, softmax.score_src.shape),
        empty(delta, delta.shape),
    )
    backend.attention_gradient(
        Messages(call, grad, by_head=True, transposed=True),
        m.direction,
        (m.x, softmax.score_src, of_target),
        softmax.negative_slope,
        (empty(delta, (m.positions, m.heads)), *found),
    )
    return found


def _weighted_sum(call: Call, x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    return GatherReduce.launch(x, weight, None, None, 1.0, 0.0, False, transposed, call)


def _sum_scores(call: Call, values: Tensor, by_source: bool) -> Tensor:
    """`sum_edges`, below the dispatcher."""
    nodes = call.plan.targets if by_source else call.plan.sources
    ones = values.new_ones((nodes, values.shape[1], 1))
    return _weighted_sum(call._replace(mask=KEEP_ALL), ones, values, by_source).squeeze(2)


def attend(call: Call, x: Tensor, score_src: Tensor, score_dst: Tensor, slope: float) -> Tensor:
    """drop_attention on arguments that have been checked, and a graph without weights."""
    real = real_dtype(x.dtype)
    if is_transformed():
        return _attend_in_steps(call, x, score_src.to(real), score_dst.to(real), slope)
    return run("attention", x, score_src.to(real), score_dst.to(real), float(slope), call)[0]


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
    plan, _ = read_graph(graph, size, x, backend)
    for name, score, nodes in (
        ("score_src", score_src, plan.sources),
        ("score_dst", score_dst, plan.targets),
    ):
        check_tensor(score, name, FLOAT_DTYPES, x.device)
        check_shape(score, name, (nodes, x.shape[1]))
    mask = read_mask(p, training, mode, seed, step, plan.sources, x.device)
    return attend(Call(plan.unweighted(), mask, backend), x, score_src, score_dst, negative_slope)
