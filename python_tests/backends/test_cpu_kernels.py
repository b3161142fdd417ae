"""What is particular to the CPU kernels: rows against batches, and loops without a row's end."""

import pytest
import torch

import dropmessage_kernels as dm

from .. import hosted, oracle
from ..cases import DTYPES, assert_matches
from ..conftest import ISAS, Target, usable

# Short rows in every order, rows that end on, before and after a batch's last edge, more empty
# rows than a batch has runs, and a row that spans tasks.
DEGREES = [
    *(degree for a in range(4) for b in range(4) for degree in (a, b)),
    *(208, 256, 255, 1, 257, 31, 32, 33),
    *[0] * 300,
    *[1] * 300,
    *(8300, 0, 2, 0),
]
NARROW = (1, 3, 4, 5, 8, 9, 12, 13, 16, 17)


@pytest.fixture(params=[*ISAS, *(name for name in hosted.NAMES if "cuda" not in name)])
def backend(request):
    return usable(Target(request.param, "cpu")).backend


def shuffled_edges(degrees, sources):
    target = torch.arange(len(degrees)).repeat_interleave(torch.tensor(degrees))
    edge_index = torch.stack([torch.randint(sources, target.shape), target])
    return edge_index[:, torch.randperm(len(target))]


@pytest.mark.parametrize("p", [0.0, 0.5])
def test_narrow_sums_are_exact_for_rows_of_any_length(backend, p):
    edge_index, size = shuffled_edges(DEGREES, 50), (50, len(DEGREES))
    weight = torch.randint(-2, 3, edge_index.shape[1:]).float()
    graph = dm.Graph(edge_index, size, edge_weight=weight)
    for number, width in enumerate(NARROW * 2):
        dtype = DTYPES[number % 4] if number >= len(NARROW) else torch.float32
        x = torch.randint(-3, 4, (50, width)).to(dtype)
        factors = oracle.factors(edge_index[0], width, p, seed=1)
        expected = oracle.aggregate(x.double(), edge_index, size[1], factors, weight)
        out = dm.drop_message(x, graph, p=p, seed=1, backend=backend)
        assert torch.equal(out, expected.to(dtype)), (width, dtype)


@pytest.mark.parametrize("p", [0.0, 0.5])
@pytest.mark.parametrize("width", [3, 7, 16, 40])
def test_nan_reaches_no_other_row_or_column(backend, width, p):
    edge_index, size = shuffled_edges(DEGREES[:40], 200), (200, 40)
    x = torch.randn(200, width)
    x[torch.rand_like(x) < 0.03] = torch.nan
    x[torch.rand_like(x) < 0.03] = torch.inf
    factors = oracle.factors(edge_index[0], width, p, seed=1)
    expected = oracle.aggregate(x.double(), edge_index, 40, factors).float()
    assert expected.isnan().any()
    assert expected.isfinite().any()
    out = dm.drop_message(x, edge_index, p=p, size=size, seed=1, backend=backend)
    torch.testing.assert_close(out, expected, equal_nan=True, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 7), (5, 3), (4, 16)], ids=str)
@pytest.mark.parametrize("flipped", [False, True])
def test_attention_over_rows_of_any_length(backend, shape, flipped):
    """Forward walks each target's edges, and backward each source's."""
    edge_index, size = shuffled_edges(DEGREES, 50), (50, len(DEGREES))
    if flipped:
        edge_index, size = edge_index.flip(0), size[::-1]
    factors = oracle.factors(edge_index[0], shape[0] * shape[1], 0.5, seed=1)

    def fused(x, src, dst):
        return dm.drop_attention(x, edge_index, src, dst, size=size, seed=1, backend=backend)

    def materialised(x, src, dst):
        alpha = oracle.attention_weights(edge_index, src, dst, 0.2)
        return oracle.aggregate(x, edge_index, size[1], factors, alpha)

    inputs = [torch.randn(size[0], *shape), *(torch.randn(nodes, shape[0]) for nodes in size)]
    assert_matches(fused, materialised, inputs, torch.randn(size[1], *shape), "cpu")


@pytest.mark.parametrize("learned", range(3))
@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_each_of_attentions_gradients_alone(name, learned):
    edge_index = torch.randint(9, (2, 40))
    inputs = [torch.randn(9, 2, 3), torch.randn(9, 2), torch.randn(9, 2)]

    def gradients(wanted):
        x, src, dst = (t.detach().requires_grad_(i in wanted) for i, t in enumerate(inputs))
        dm.drop_attention(x, edge_index, src, dst, seed=1, backend=name).square().sum().backward()
        return [x.grad, src.grad, dst.grad]

    assert torch.equal(gradients([learned])[learned], gradients(range(3))[learned])


def test_narrow_rows_have_the_same_bits_at_any_thread_count(set_threads):
    edge_index = shuffled_edges(DEGREES * 4, 500)
    x, results = torch.randn(500, 7), []
    for threads in (1, 2, 3):
        set_threads(threads)
        options = {"size": (500, 4 * len(DEGREES)), "seed": 1, "reduce": "mean"}
        results.append(
            torch.cat([dm.drop_message(x, edge_index, p=p, **options) for p in (0, 0.3)])
        )
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])
