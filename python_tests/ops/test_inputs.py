"""Awkward inputs and their right results, on every back end."""

import numpy as np
import pytest
import torch

import dropmessage_kernels as dm

from .. import oracle
from ..cases import REDUCTIONS, with_gradients

INF = float("inf")
OPS = {
    **{
        reduce: lambda x, edges, reduce=reduce, **k: dm.drop_message(x, edges, reduce=reduce, **k)
        for reduce in REDUCTIONS
    },
    "attention": lambda x, edges, **k: dm.drop_attention(x, edges, x.sum(2), x.sum(2), **k),
    "scatter": lambda x, edges, **k: dm.drop_scatter(x[edges[0]], edges[1], len(x), **k),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_are_exact(target, dtype):
    nodes = torch.arange(16384, device=target.device)
    star = torch.stack([nodes, 0 * nodes])
    x = torch.ones(16384, 1, dtype=dtype, device=target.device)
    options = {"p": 0.0, "backend": target.backend}
    assert dm.drop_message(x, star, size=(16384, 1), **options).item() == 16384
    assert dm.drop_scatter(x, star[1], **options).item() == 16384
    hub = x[:1].clone().requires_grad_()
    dm.drop_message(hub, star.flip(0), size=(1, 16384), **options).sum().backward()
    assert hub.grad.item() == 16384


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("nodes", "edges", "shape"),
    [(5, 0, (2, 3)), (0, 0, (2, 3)), (5, 2, (2, 0)), (5, 2, (0, 3)), (5, 2, (2, 3))],
)
def test_empty_and_isolated_parts_give_zeros(target, op, nodes, edges, shape):
    x = torch.randn(nodes, *shape, device=target.device, requires_grad=True)
    edge_index = torch.tensor([[0, 1], [1, 0]], device=target.device)[:, :edges]
    out = OPS[op](x, edge_index, backend=target.backend)
    out.sum().backward()
    for result in (out, x.grad):
        assert result.shape == x.shape
        assert result.isfinite().all()
        assert not result[edges:].any()


@pytest.mark.parametrize(("edges", "width"), [(0, 3), (2, 0)])
def test_weights_of_empty_messages_get_zero_gradients(target, edges, width):
    weight = torch.ones(edges, device=target.device, requires_grad=True)
    x, edge_index = weight.new_ones(2, width), weight.new_zeros(2, edges, dtype=int)
    dm.drop_message(x, edge_index, weight, backend=target.backend).sum().backward()
    assert weight.grad.tolist() == [0] * edges


@pytest.mark.parametrize("op", OPS)
def test_strided_tensors_equal_contiguous_copies(target, op):
    x = torch.randn(10, 2, 18, device=target.device).permute(2, 1, 0)[::2, :, 1:]
    edge_index = torch.randint(9, (40, 2), device=target.device).t()[:, ::2]
    grad = torch.ones((), device=target.device).expand(x.shape)

    def run(lay_out):
        def op_of(x):
            return OPS[op](x, lay_out(edge_index), seed=1, backend=target.backend)

        return with_gradients(op_of, [x], grad, lay_out)

    torch.testing.assert_close(run(lambda tensor: tensor), run(torch.Tensor.contiguous))


def test_lazy_tensors():
    x, edge_index = torch.randn(4, 3, requires_grad=True), torch.arange(4).expand(2, 4)
    assert dm.drop_message(torch._neg_view(x), edge_index, p=0.0).equal(-x)
    dm.drop_message(x, edge_index).sgn().sum().backward()  # its gradient has no memory
    assert not x.grad.any()


def test_numpy_scalars_are_numbers():
    x, edges, score = torch.randn(4, 1, 3), torch.randint(4, (2, 9)), torch.randn(4, 1)
    plain = {"p": 0.5, "seed": 3, "step": 2, "size": 4, "negative_slope": 2}
    scalars = {name: np.array(value)[()] for name, value in plain.items()}
    assert torch.equal(*(dm.drop_attention(x, edges, score, score, **k) for k in (plain, scalars)))


def test_a_doubled_edge_is_dropped_twice(target):
    x = torch.ones(1, 8000, device=target.device)
    out = dm.drop_message(x, x.new_zeros(2, 2, dtype=int), p=0.5, backend=target.backend)
    shares = [(out == value).double().mean().item() for value in (0, 2, 4)]
    assert shares == pytest.approx([0.25, 0.5, 0.25], abs=0.025)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("p", [1.0, 1 - 1e-6, torch.ones(4)])
def test_rate_one_gives_zeros(target, op, p):
    x, edge_index = (
        torch.randn(4, 2, 5).to(target.device),
        torch.randint(4, (2, 9)).to(target.device),
    )
    options = {"p": p.to(target.device) if torch.is_tensor(p) else p, "backend": target.backend}
    options |= {"source": edge_index[0]} if op == "scatter" else {}
    results = with_gradients(lambda x: OPS[op](x, edge_index, **options), [x], x, torch.clone)
    assert not torch.stack(results).any()


@pytest.mark.parametrize("value", [INF, float("nan")])
@pytest.mark.parametrize("where", ["x", "weight"])
def test_a_dropped_element_is_zero_whatever_it_held(build, value, where):
    loops = torch.arange(3, device=build.device).expand(2, 3)
    x = torch.full((3, 21), value if where == "x" else 1.0, device=build.device)
    weight = torch.full((3,), value if where == "weight" else 1.0, device=build.device)
    out = dm.drop_message(x, loops, weight, seed=5, backend=build.backend)
    assert torch.equal(out != 0, dm.message_mask(loops, 21, 0.5, seed=5))


def test_learned_weights_on_unsorted_edges_over_two_steps(target):
    x, edge_index = torch.randn(8, 5, dtype=float), torch.randint(8, (2, 30))
    graph = dm.Graph(edge_index).to(target.device)

    def fused(weight, step):
        on_device = (x.to(target.device), graph, weight.to(target.device))
        return dm.drop_message(*on_device, seed=0, step=step, backend=target.backend)

    def materialised(weight, step):
        return oracle.aggregate(
            x, edge_index, 8, oracle.factors(edge_index[0], 5, 0.5, 0, step), weight
        )

    gradients = {fused: [], materialised: []}
    for op, seen in gradients.items():
        weight = torch.linspace(-1, 1, 30, dtype=float, requires_grad=True)
        optimiser = torch.optim.SGD([weight], lr=0.01)
        for step in range(2):
            optimiser.zero_grad()
            op(weight, step).square().sum().backward()
            seen.append(weight.grad.clone())
            optimiser.step()
    torch.testing.assert_close(gradients[fused], gradients[materialised])


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_a_ties_gradient_goes_to_the_earliest_edge(target, reduce):
    x = torch.ones(600, 1, device=target.device, requires_grad=True)
    source = torch.randperm(600, device=target.device)
    edges = torch.stack([source, 0 * source])
    dm.drop_message(
        x, edges, p=0.0, reduce=reduce, size=(600, 1), backend=target.backend
    ).backward()
    assert x.grad.flatten().nonzero().tolist() == [[source[0]]]


@pytest.mark.parametrize(
    ("scores", "weights"),
    [
        ([1, -1], [0.7685, 0.2315]),
        ([-INF, 50], [0, 1]),
        ([-INF, -INF], [0, 0]),
        ([1e4, -1e4], [1, 0]),
        ([-1e4, -1e4], [0.5, 0.5]),
    ],
)
def test_extreme_scores_leave_other_nodes_alone(build, scores, weights):
    x = torch.eye(2, device=build.device).repeat(2, 1).view(4, 1, 2).requires_grad_()
    edges = torch.tensor([[0, 1, 2, 3], [0, 0, 1, 1]], device=build.device)
    src = x.new_tensor([*scores, 0, 0]).view(4, 1).requires_grad_()
    dst = x.new_zeros(4, 1, requires_grad=True)
    out = dm.drop_attention(x, edges, src, dst, p=0.0, backend=build.backend)
    assert out[:2].flatten().tolist() == pytest.approx([*weights, 0.5, 0.5], abs=5e-5)
    assert all(g.isfinite().all() for g in torch.autograd.grad(out[..., 0].sum(), [x, src, dst]))


@pytest.mark.parametrize("slope", [0.0, -0.5, 0.2])
def test_a_score_of_minus_infinity_weighs_nothing_under_any_slope(target, slope):
    x = torch.eye(3, device=target.device)[:, None].requires_grad_()
    src = x.new_tensor([[-torch.inf], [-torch.inf], [1.0]]).requires_grad_()
    edge_index = torch.tensor([[0, 1, 0, 2], [0, 0, 1, 1]], device=target.device)
    options = {"p": 0.0, "negative_slope": slope, "backend": target.backend}
    out = dm.drop_attention(x, edge_index, src, torch.zeros_like(src), **options)
    assert out[:, 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 0, 0]]
    for create_graph in (False, True):
        gradients = torch.autograd.grad(out.sum(), (x, src), None, True, create_graph)
        assert all(gradient.isfinite().all() for gradient in gradients)
