"""The gated primitives and edge_dot on every build, against the matrices that they stand for."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import dropmessage_kernels as dm
from dropmessage_kernels.backends.interface import Call
from dropmessage_kernels.ops.arguments import read_mask
from dropmessage_kernels.ops.gated import Gate, Terms, gated_dot, gated_sum

from .. import oracle
from ..cases import MODES

SHAPES = [(1, 1), (1, 7), (3, 5), (4, 8), (2, 16), (1, 40), (2, 150), (5, 3)]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float32, torch.float16]


def some_terms(present, size, columns, dtype, device):
    """Quarters, so that every dtype adds them exactly and agrees on the gate. Some sums are 0."""
    return Terms(*[
        (torch.randint(-8, 9, (rows, *columns), device=device) / 4).to(dtype).requires_grad_()
        if present >> place & 1 else None
        for place, rows in enumerate(size)
    ])  # fmt: skip


def added_up(terms, edge_index):
    places = (*edge_index, slice(None))
    return sum(t.double()[at] for t, at in zip(terms, places, strict=True) if t is not None)


@pytest.mark.parametrize("number", range(16))
def test_values_and_gradients(build, number):
    if build.interpreted and number % 4 != 3:
        pytest.skip("slow in the interpreter")
    torch.manual_seed(number)
    columns, dtype, mode = SHAPES[number % 8], DTYPES[number % 5], MODES[number // 2 % 4]
    size = (9, 7, 40 if build.interpreted else 15_000 if number in (1, 6) else 300)
    edge_index = torch.stack([torch.randint(8, size[2:]), torch.randint(1, 7, size[2:])])
    edge_index[0, ::2], edge_index[1, 1::2] = 3, 4  # hubs
    p = torch.rand(9) * 0.8 if number % 3 == 0 else 0.0 if number == 4 else 0.3
    factors = oracle.factors(edge_index[0], columns[0] * columns[1], p, 7, 2, mode)
    edge_index, factors = edge_index.to(build.device), factors.to(build.device).view(-1, *columns)
    p = p.to(build.device) if torch.is_tensor(p) else p

    value, other, gate = (
        some_terms(present, size, columns, dtype, build.device)
        for present in (1 + number % 7, 1 + number * 3 % 7, number * 5 % 8)
    )
    real = torch.promote_types(dtype, torch.float32)
    weight = torch.rand(size[2], columns[0], dtype=real, device=build.device).requires_grad_()
    mask = read_mask(p, True, mode, 7, 2, 9, edge_index.device)
    call = Call(dm.Graph(edge_index, size[:2])._plan, mask, build.backend)
    above, below, mean = (1.0, 0.0, False) if number % 2 else (0.5, -0.25, True)
    gated = Gate(*gate, above, below)
    actual = [
        gated_sum(call, value, weight, gated, mean=mean),
        gated_sum(call, value, weight[:, 0], gated, to="edge"),
        gated_dot(call, value, other, gated, by_head=True),
    ]

    is_open = torch.as_tensor(added_up(gate, edge_index) > 0, device=build.device)
    messages = added_up(value, edge_index) * factors * torch.where(is_open, above, below)
    weighted = (messages * weight[:, :, None]).flatten(1)
    summed = weighted.new_zeros(7, weighted.shape[1]).index_add(0, edge_index[1], weighted)
    degree = edge_index[1].bincount(minlength=7).clamp(min=1)[:, None] if mean else 1
    expected = [
        (summed / degree).view(7, *columns),
        messages * weight[:, :1, None],
        (messages * added_up(other, edge_index)).sum(2),
    ]

    leaves = [t for t in (*value, *other, weight) if t is not None]
    tolerance = {torch.float64: 1e-12, torch.float32: 1e-5}.get(dtype, 2e-2)
    for got, wanted in zip(actual, expected, strict=True):
        grad = torch.randn_like(got)
        found = torch.autograd.grad(got, leaves, grad, materialize_grads=True)
        known = torch.autograd.grad(wanted, leaves, grad.double(), True, materialize_grads=True)
        for a, b in zip((got, *found), (wanted, *known), strict=True):
            assert (a - b).abs().max() <= tolerance * b.abs().max()


def test_second_and_forward_derivatives():
    edge_index, size = torch.randint(3, (2, 7)), (3, 3, 7)
    call = Call(
        dm.Graph(edge_index, 3)._plan, read_mask(0.3, True, "message", 1, 0, 3, "cpu"), "cpu"
    )
    inputs = [torch.randn(rows, 2, 2, dtype=float, requires_grad=True) for rows in size]

    def op(*terms):
        gate = Gate(*terms, 1.0, 0.2)
        score = gated_dot(call, Terms(*terms), Terms(target=terms[1]), gate, by_head=True)
        return gated_sum(call, Terms(*terms), score, gate, mean=True)

    assert gradcheck(op, inputs, check_forward_ad=True)
    assert gradgradcheck(op, inputs)


def test_a_shut_gate_acts_like_relu_on_special_values(target):
    x = torch.tensor([[-torch.inf, torch.inf, torch.nan, -1.0]], device=target.device)
    graph = dm.Graph(torch.zeros(2, 1, dtype=int, device=target.device))
    call = Call(graph._plan, read_mask(0.0, True, "message", 0, 0, 1, x.device), target.backend)
    out = gated_sum(call, Terms(x), None, Gate(x, None, None, 1.0, 0.0))
    torch.testing.assert_close(out, x.relu(), equal_nan=True)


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


@pytest.mark.parametrize("columns", [(5,), (2, 5)])
def test_edge_dot(target, columns):
    x, y = (torch.randn(n, *columns, dtype=float, device=target.device) for n in (4, 6))
    edge_index = torch.stack([torch.randint(4, (9,)), torch.randint(6, (9,))]).to(target.device)
    weighted = dm.Graph(edge_index, (4, 6), edge_weight=x.new_zeros(9))
    for graph in (edge_index, weighted):
        out = dm.edge_dot(x, y, graph, backend=target.backend)
        torch.testing.assert_close(out, (x[edge_index[0]] * y[edge_index[1]]).sum(-1))
    if target.backend == "cpu":
        inputs = (x.requires_grad_(), y.requires_grad_(), edge_index)
        assert gradcheck(dm.edge_dot, inputs)
        assert gradgradcheck(dm.edge_dot, inputs)
        with pytest.raises(ValueError, match=r"y must have shape \[6, "):
            dm.edge_dot(x, y[:5], weighted)
