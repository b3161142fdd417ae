"""Sizes past 32 bits. Run with `pytest -m large`."""

import pytest
import torch

import dropmessage_kernels as dm

from .. import oracle

pytestmark = [
    pytest.mark.large,
    pytest.mark.parametrize(
        ("device", "backend"),
        [
            ("cpu", "cpu"),
            pytest.param("cuda", "cuda", marks=pytest.mark.gpu),
            pytest.param("cuda", "triton", marks=pytest.mark.gpu),
        ],
    ),
]


def test_nodes_times_width_above_2_to_31(device, backend):
    nodes, width = 2**21 + 3, 1024
    x = torch.zeros(nodes, width, dtype=torch.bfloat16, device=device)
    x[-2] = row = torch.arange(width) % 61
    edge, weight = torch.tensor([[nodes - 2], [nodes - 1]], device=device), x.new_ones(1).float()
    inputs = [x.requires_grad_(), weight.requires_grad_()]
    out = dm.drop_message(x, edge, weight, seed=1, backend=backend)
    factor = oracle.factors(torch.zeros(1), width, 0.5, seed=1)[0]
    assert out[-1].tolist() == (row * factor).tolist()
    assert not out[:-1].any()
    grad_x, grad_weight = torch.autograd.grad(out, inputs, out)
    assert grad_x[-2].tolist() == (row * factor**2).tolist()
    assert grad_weight.item() == (row * factor).square().sum()


def test_edges_times_width_above_2_to_32(device, backend):
    """Edges 2^32 elements apart go to rows of their own, and all others to one hub."""
    width, apart = 1024, 2**22
    watched = torch.tensor([0, 1, apart // 2, apart, apart + 1])
    edge_index = torch.zeros(2, apart + 2, dtype=torch.int32)
    edge_index[1, watched] = torch.arange(1, 6, dtype=torch.int32)
    x = torch.ones(6, width, device=device)
    out = dm.drop_message(x, edge_index.to(device), seed=1, backend=backend).cpu()
    assert out[1:].equal(oracle.factors(watched, width, 0.5, seed=1, edge_id=watched).float())
    assert len(out[1:].unique(dim=0)) == 5
    assert (out[0] - apart).abs().max() < 5 * apart**0.5
