"""Derivatives of every order, and the mask through checkpointing, autocast and seeding."""

import functools

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import dropmessage_kernels as dm
from dropmessage_kernels.backends.interface import Call
from dropmessage_kernels.mask import KEEP_ALL
from dropmessage_kernels.ops.extremum import gather_extremum

from ..cases import REDUCTIONS
from ..identities import IDENTITIES, loops_and_ones

RECOMPUTE = functools.partial(
    create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE
)
WRAPPERS = {
    "eager": lambda op, x: op(x),
    "reentrant": lambda op, x: checkpoint(op, x, use_reentrant=True),
    "non-reentrant": lambda op, x: checkpoint(op, x, use_reentrant=False),
    "selective": lambda op, x: checkpoint(op, x, use_reentrant=False, context_fn=RECOMPUTE),
}


def leaves(device, *shapes):
    return [torch.randn(s, dtype=float, device=device, requires_grad=True) for s in shapes]


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("weights", [(9,), (9, 2), None], ids=["by edge", "by head", "scatter"])
def test_first_and_second_derivatives(target, reduce, weights):
    if target.interpreted and (reduce, weights) not in (("mean", (9, 2)), ("max", (9,))):
        pytest.skip("slow in the interpreter")
    edge_index = torch.randint(4, (2, 9), device=target.device)
    options = {"p": 0.3, "seed": 1, "reduce": reduce, "backend": target.backend}
    graph = dm.Graph(edge_index, 4, edge_weight=torch.rand(9, device=target.device))

    def op(x, weight=None):
        if weights is None:
            return dm.drop_scatter(x, edge_index[1], 4, **options)
        return dm.drop_message(x, graph, weight, **options)

    inputs = leaves(target.device, *([(9, 3)] if weights is None else [(4, 2, 3), weights]))
    assert gradcheck(op, inputs, fast_mode=target.backend != "cpu")
    assert gradgradcheck(op, inputs, fast_mode=target.backend != "cpu")


def test_attention_has_every_derivative():
    edge_index, inputs = torch.randint(4, (2, 9)), leaves("cpu", (4, 2, 3), (4, 2))

    def op(x, dst):  # one score depends on x, as in a layer
        return dm.drop_attention(x, edge_index, x.sum(2), dst, seed=1)

    assert gradcheck(op, inputs, check_forward_ad=True)
    assert gradgradcheck(op, inputs)
    both = [torch.autograd.grad(op(*inputs).sum(), inputs, create_graph=c) for c in (False, True)]
    torch.testing.assert_close(*both)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_forward_mode_with_weights(reduce):
    edge_index, inputs = torch.randint(4, (2, 9)), leaves("cpu", (4, 2, 3), (9, 2))

    def op(x, weight):
        return dm.drop_message(x, edge_index, weight, seed=1, reduce=reduce)

    assert gradcheck(op, inputs, check_forward_ad=True)
    assert gradgradcheck(op, inputs, check_fwd_over_rev=True)


@pytest.mark.filterwarnings("ignore:.*torch.func is active")
@pytest.mark.parametrize("name", IDENTITIES)
def test_transforms_see_the_mask(name):
    loops, x = loops_and_ones("cpu")
    op, x = IDENTITIES[name](loops, "auto"), x.detach()
    with forward_ad.dual_level():
        pairs = [tuple(forward_ad.unpack_dual(op(forward_ad.make_dual(x, x))))]
    out, pull = torch.func.vjp(op, x)
    for out_, derivative in [*pairs, torch.func.jvp(op, (x,), (x,)), (out, *pull(x))]:
        assert set(out_.flatten().tolist()) == {0, 2}
        assert derivative.equal(out_)
    for randomness in ("same", "different"):
        first, second = torch.vmap(op, randomness=randomness)(torch.stack([x, x]))
        assert first.equal(second) == (randomness == "same")


def test_vmap_over_graphs():
    graphs, x = torch.randint(5, (3, 2, 11)), torch.randn(5, 4)
    op = functools.partial(dm.drop_message, x, seed=1)
    assert torch.vmap(op)(graphs).equal(torch.stack([op(graph) for graph in graphs]))


def test_batched_gradients():
    edge_index, (x,) = torch.randint(4, (2, 9)), leaves("cpu", (4, 3))
    op = functools.partial(dm.drop_message, graph=edge_index, seed=1)
    jacobians = [torch.autograd.functional.jacobian(op, x, vectorize=v) for v in (False, True)]
    assert torch.equal(*jacobians)


def check_masks(op, x):
    outs = [op(x), op(x)]
    assert not torch.equal(*outs)
    for out in outs:
        x.grad = None
        out.sum().backward()
        assert set(out.flatten().tolist()) == {0, 2}
        assert x.grad.equal(out)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", IDENTITIES)
def test_backward_sees_forwards_mask(device, name, wrapper):
    loops, x = loops_and_ones(device)
    check_masks(functools.partial(WRAPPERS[wrapper], IDENTITIES[name](loops, "auto")), x)


@pytest.mark.parametrize("name", IDENTITIES)
def test_backward_sees_forwards_mask_on_each_back_end(target, name):
    loops, x = loops_and_ones(target.device)
    with torch.autograd.graph.save_on_cpu():
        check_masks(IDENTITIES[name](loops, target.backend), x)


@pytest.mark.parametrize("name", IDENTITIES)
def test_manual_seed_reproduces_a_mask(device, name):
    loops, x = loops_and_ones(device)
    op, outs = IDENTITIES[name](loops, "auto"), []
    for _ in range(2):
        torch.manual_seed(7)
        outs.append(op(x))
    assert torch.equal(*outs)


def test_without_dropping_the_generator_is_untouched():
    loops, x = loops_and_ones("cpu")
    layers = [dm.nn.GATConv(16, 2), dm.nn.GCNConv(16, 2, message_dropout=0.5).eval()]
    state = torch.get_rng_state()
    for options in ({"p": 0.0}, {"training": False}, {"seed": 1}):
        dm.drop_message(x, loops, **options)
        dm.drop_rows(x, **options)
    for layer in layers:
        layer(x, loops)
    assert torch.get_rng_state().equal(state)


def test_autocast(target):
    loops, x = loops_and_ones(target.device)
    x, weight = x.detach().bfloat16().requires_grad_(), x.new_ones(len(x), requires_grad=True)
    with torch.autocast(target.device, torch.bfloat16):
        out = dm.drop_message(x, loops, weight, backend=target.backend)
    out.sum().backward()
    assert (out.dtype, x.grad.dtype, weight.grad.dtype) == (x.dtype, x.dtype, torch.float32)
    assert x.grad.equal(out)
    assert weight.grad.equal(out.float().sum(1))


@pytest.mark.parametrize("name", ["GCNConv", "GATConv", "SAGEConv", "GraphConv"])
def test_layers_under_autocast(device, name):
    layer = getattr(dm.nn, name)(8, 8, message_dropout=0.3).to(device)
    x, edge_index = torch.randn(20, 8, device=device), torch.randint(20, (2, 90), device=device)
    with torch.autocast(device, torch.bfloat16):
        out = layer(x, edge_index, seed=1)
    out.sum().backward()
    torch.testing.assert_close(out.float(), layer(x, edge_index, seed=1), atol=0.1, rtol=0.05)
    assert {parameter.grad.dtype for parameter in layer.parameters()} == {torch.float32}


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


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_ties_share_a_gradient_as_in_torchs_scatter(target, reduce):
    edge_index = torch.randint(4, (2, 30), device=target.device)
    x = torch.randint(-1, 2, (4, 5), device=target.device).double().requires_grad_()
    call = Call(dm.Graph(edge_index, 4)._plan, KEEP_ALL, target.backend)

    def ours(x):
        return gather_extremum(call, x, None, reduce, shares_ties=True).square()

    def torchs(x):
        index, rows = edge_index[1, :, None].expand(-1, 5), x[edge_index[0]]
        return (
            x.new_zeros(4, 5).scatter_reduce(0, index, rows, f"a{reduce}", include_self=False) ** 2
        )

    def derivatives(function):
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), x)
        return first, second, torch.func.jvp(function, (x.detach(),), (first.detach(),))

    torch.testing.assert_close(derivatives(ours), derivatives(torchs))
